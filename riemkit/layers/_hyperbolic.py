"""The layers of Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018).

Each works on the ball, the hyperboloid and `Stereographic`. Sizes count dimensions of space, so on
the hyperboloid a point has one more coordinate, its time.
"""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.layers._arguments import checked_size
from riemkit.layers._base import InputShape, ManifoldLayer, ManifoldOrConfig
from riemkit.layers._masks import point_mask
from riemkit.manifolds.protocol import (
    Hyperbolic,
    Shape,
    fixed_shape,
    from_features,
    require_geodesics,
    to_features,
)
from riemkit.numerics._matrix import matmul, transpose


class HyperbolicLayer(ManifoldLayer):
    """A layer on a model of hyperbolic space."""

    manifold: Hyperbolic

    def __init__(self, manifold: ManifoldOrConfig, **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        if not isinstance(self.manifold, Hyperbolic):
            raise TypeError(
                f"{type(self).__name__}: `manifold` must be a Poincare or a Hyperboloid, or a "
                f"Stereographic; got {self.manifold!r}."
            )

    def _dimensions(self, input_shape: InputShape) -> int | None:
        """Check that the input holds points, and return the dimension of their space."""
        return _widened(self._expect_points(input_shape), -self.manifold.time_coordinates)[-1]

    def _exp0(self, features: Tensor) -> Tensor:
        return from_features(self.manifold, features)

    def _log0(self, points: Tensor) -> Tensor:
        return to_features(self.manifold, points)


class OriginMap(ManifoldLayer):
    """A map between features and the points of hyperbolic space, or of a product."""

    _has_weights = False

    def __init__(self, manifold: ManifoldOrConfig, **kwargs: Any) -> None:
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
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`; or a `Product` or `Reshaped` of
            any geometries that have `exp` and `log`.

    Examples:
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
            return _widened(input_shape, self.manifold.time_coordinates)
        return (*input_shape[:-1], *(fixed_shape(self.manifold) or ()))


@keras.saving.register_keras_serializable(package="riemkit")
class LogMap0(OriginMap):
    """From hyperbolic space or a product to Euclidean features: the inverse of `ExpMap0`.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). Where several tangents
    lead to a point, as on a sphere, it gives the features of a shortest one.

    Args:
        manifold: As in `ExpMap0`.

    Examples:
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
            return _widened(input_shape, -self.manifold.time_coordinates)
        return (*input_shape[: -self.manifold.ndims], self.manifold.dim(fixed_shape(self.manifold)))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask, with one boolean for each point."""
        return point_mask(mask, len(inputs.shape) - self.manifold.ndims)


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicDense(HyperbolicLayer):
    """`y = (kernelᵀ ⊗ x) ⊕ bias`, and then `exp0(activation(log0(y)))`.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). The kernel is a
    plain weight, and the bias a point that starts at the origin.

    Args:
        units: The dimensions of the output's space.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`.
        activation: A Keras activation, or its name.
        use_bias: Whether to add the bias.
        kernel_initializer: As in `keras.layers.Dense`.
        bias_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Dense`.
        kernel_constraint: As in `keras.layers.Dense`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> tuple(HyperbolicDense(3, Poincare(), "relu")(ops.zeros((4, 8))).shape)
        (4, 3)
    """

    def __init__(
        self,
        units: int,
        manifold: ManifoldOrConfig,
        activation: Any = None,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.units = checked_size("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[d, units]` for a space of `d` dimensions, and `bias` if `use_bias`."""
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self._dimensions(input_shape), self.units),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self._add_points(
                self.manifold,
                name="bias",
                shape=(self.units + self.manifold.time_coordinates,),
                initializer=self.bias_initializer,
            )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The images of points. One outside the ball is refused, unless it is masked."""
        y = self._exp0(matmul(self._log0(self._points(inputs, mask)), self._floats(self.kernel)))
        if self.use_bias:
            y = self.manifold.mobius_add(y, self.bias)
        if self.activation is keras.activations.linear:
            return y
        return self._exp0(self.activation(self._log0(y)))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., units]` in the ball, and `[..., units + 1]` on the hyperboloid."""
        return (*input_shape[:-1], self.units + self.manifold.time_coordinates)

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this layer."""
        return super().get_config() | {"activation": keras.activations.serialize(self.activation)}


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicMLR(HyperbolicLayer):
    """Multinomial logistic regression: a logit is `|a|` times the signed distance to a hyperplane.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). The plane of
    class `k` passes through the point `offsets[k]`, which starts at the origin. Its normal `a` is
    `kernel[:, k]`, a plain weight, transported there from the origin.

    Args:
        classes: The number of logits.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`.
        kernel_initializer: As in `keras.layers.Dense`.
        offsets_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Dense`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> tuple(HyperbolicMLR(10, Poincare())(ops.zeros((4, 2))).shape)
        (4, 10)
    """

    def __init__(
        self,
        classes: int,
        manifold: ManifoldOrConfig,
        *,
        kernel_initializer: Any = "glorot_uniform",
        offsets_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.classes = checked_size("classes", classes)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.offsets_initializer = keras.initializers.get(offsets_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[d, classes]` for a space of `d` dimensions, and the points `offsets`."""
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self._dimensions(input_shape), self.classes),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
        )
        self.offsets = self._add_points(
            self.manifold,
            name="offsets",
            shape=(self.classes, input_shape[-1]),
            initializer=self.offsets_initializer,
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits of points. One outside the ball is refused, unless it is masked."""
        x = self._points(inputs, mask)
        offsets, kernel = self._floats(self.offsets), self._floats(self.kernel)
        rows = ops.reshape(x, (-1, x.shape[-1]))
        logits = self.manifold.hyperplane_logits(rows, offsets, transpose(kernel))
        return ops.reshape(logits, (*ops.shape(x)[:-1], self.classes))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., classes]`."""
        return (*input_shape[:-1], self.classes)


def _widened(shape: InputShape, more: int) -> Shape:
    """`shape` with `more` added to its last size, if that is known."""
    return (*shape[:-1], shape[-1] and shape[-1] + more)
