"""The layers that lead from Euclidean features to points, and back."""

from typing import Any

import keras

from riemkit.backend import Tensor
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument, ManifoldLayer
from riemkit.layers._masks import point_mask
from riemkit.layers.hyperbolic._base import widened
from riemkit.manifolds.protocol import (
    Hyperbolic,
    Shape,
    fixed_shape,
    from_features,
    require_geodesics,
    to_features,
)


class OriginMap(ManifoldLayer):
    """A map between features and the points of hyperbolic space, or of a product."""

    _has_weights = False

    def __init__(self, manifold: ManifoldArgument, **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        if not (isinstance(self.manifold, Hyperbolic) or fixed_shape(self.manifold)):
            raise TypeError(
                f"{type(self).__name__}: `manifold` must be a Poincare or a Hyperboloid, a "
                f"Stereographic, a Product or a Reshaped; got {self.manifold!r}. Give it the shape "
                f"of its points, as Product(({self.manifold!r}, shape))."
            )
        require_geodesics(self.manifold, type(self).__name__)


@keras.saving.register_keras_serializable(package="riemkit")
class ExpMap0(OriginMap):
    """From Euclidean features to hyperbolic space or a product, by `exp` at the origin.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). On the hyperboloid, `d`
    features are the spatial part of a tangent, and give `d + 1` outputs.

    A `Product` or `Reshaped` takes `manifold.dim(shape)` features, and gives each factor in turn as
    many as it has dimensions, whatever its weight. A factor that is not hyperbolic reads them as
    the coordinates of a tangent: a sphere of `d + 1` coordinates takes `d`, at `(1, 0, …)`.

    Args:
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, or a `LearnedCurvature`; or a
            `Product` or `Reshaped` of any geometries that have `exp` and `log`.

    Examples:
        >>> from keras import ops
        >>> from riemkit.manifolds import Hyperboloid, Product, Sphere
        >>> tuple(ExpMap0(Hyperboloid())(ops.ones((4, 2))).shape)
        (4, 3)
        >>> mixed = Product((Hyperboloid(), 3), (Sphere(), 4))
        >>> tuple(ExpMap0(mixed)(ops.ones((4, 2 + 3))).shape)
        (4, 7)
    """

    _needs_32_bits = False  # It takes features.

    def build(self, input_shape: InputShape) -> None:
        """Check the input's shape. There are no weights."""
        shape = self._expect(input_shape, "(batch, ..., features)", rank=2, known=1)
        if (point := fixed_shape(self.manifold)) and shape[-1] != (dim := self.manifold.dim(point)):
            self._refuse(shape, f"(batch, ..., {dim}), for the dimensions of {self.manifold!r}")

    def call(self, inputs: Tensor) -> Tensor:
        """The points of features, `[..., d]`."""
        return from_features(self.manifold, self._floats(inputs))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., d]` in the ball, and `[..., d + 1]` on the hyperboloid; else `[..., *point]`."""
        if isinstance(self.manifold, Hyperbolic):
            return widened(input_shape, self.manifold.time_coordinates)
        return (*input_shape[:-1], *(fixed_shape(self.manifold) or ()))


@keras.saving.register_keras_serializable(package="riemkit")
class LogMap0(OriginMap):
    """From hyperbolic space or a product to Euclidean features: the inverse of `ExpMap0`.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). Where several tangents
    lead to a point, as on a sphere, it gives the features of a shortest one.

    Args:
        manifold: As in `ExpMap0`.

    Examples:
        >>> from keras import ops
        >>> from riemkit.manifolds import Poincare
        >>> round(float(LogMap0(Poincare())(ops.array([[0.5]]))[0, 0]), 4)
        0.5493
    """

    def build(self, input_shape: InputShape) -> None:
        """Check the input's shape. There are no weights."""
        self._expect_points(input_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The features of points. One outside the ball is refused, unless it is masked."""
        return to_features(self.manifold, self._points(inputs, mask))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., d]`, for a space of `d` dimensions."""
        if isinstance(self.manifold, Hyperbolic):
            return widened(input_shape, -self.manifold.time_coordinates)
        return (*input_shape[: -self.manifold.ndims], self.manifold.dim(fixed_shape(self.manifold)))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask, with one boolean for each point."""
        return point_mask(mask, len(inputs.shape) - self.manifold.ndims)
