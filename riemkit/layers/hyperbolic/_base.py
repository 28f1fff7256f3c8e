"""What the hyperbolic layers share: the maps at the origin, and the sizes of points."""

from collections.abc import Sequence
from typing import Any, cast

from riemkit.backend import Tensor
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument, ManifoldLayer
from riemkit.manifolds.protocol import Hyperbolic, Shape, from_features, to_features


class HyperbolicLayer(ManifoldLayer):
    """A layer on a model of hyperbolic space."""

    manifold: Hyperbolic

    def __init__(self, manifold: ManifoldArgument, **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        if not isinstance(self.manifold, Hyperbolic):
            raise TypeError(
                f"{type(self).__name__}: `manifold` must be a Poincare or a Hyperboloid, or a "
                f"Stereographic; got {self.manifold!r}."
            )

    def _dimensions(self, input_shape: InputShape, leading: Sequence[str] = ("batch",)) -> int:
        """Check that the input holds points, and return the dimension of their space."""
        size = cast(int, self._expect_points(input_shape, leading)[-1])
        return size - self.manifold.time_coordinates

    def _exp0(self, features: Tensor) -> Tensor:
        return from_features(self.manifold, features)

    def _log0(self, points: Tensor) -> Tensor:
        return to_features(self.manifold, points)


def widened(shape: InputShape, more: int) -> Shape:
    """`shape` with `more` added to its last size, if that is known."""
    return (*shape[:-1], shape[-1] and shape[-1] + more)
