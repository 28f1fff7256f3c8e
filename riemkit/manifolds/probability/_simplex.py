"""Probability vectors."""

import dataclasses

import keras

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._mixins import BOUND
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds.probability._fisher import Fisher
from riemkit.numerics._arc import Arc
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot, total
from riemkit.numerics._pairwise import pairwise_sine
from riemkit.numerics._scalar import nonzero, safe_sqrt

_SPHERE = Sphere().unchecked()


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simplex(Fisher):
    """Positive vectors that sum to 1, with the Fisher metric `Σ uv / x`.

    `2√x` is an isometry to a part of the sphere of radius 2, so the distance is `2 acos Σ√(xy)`. It
    also takes vectors with zeros. `exp` holds until the boundary, and is mirrored there.

    Examples:
        >>> round(float(Simplex().dist([1.0, 0.0], [0.5, 0.5])), 4)
        1.5708
    """

    ndims = 1

    def projx(self, x: Tensor) -> Tensor:
        """Raise the entries to 1e-15 (1e-150 in float64), and divide by their sum."""
        floor = 1 / BOUND[dtype_of(x)]
        x = self._positive(x, floor)
        x = x / total(x)
        return ops.where(x < constant(floor, x), constant(floor, x), x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − x Σu`, which sums to 0."""
        once = u - x * total(u)
        return once - x * total(once)  # Near a corner, the first leaves mostly rounding.

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the great circle through `√x`, and square the end."""
        root = ops.sqrt(x)
        return self.projx(ops.square(_SPHERE.exp(root, u / (2 * root))))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent along the great circle from `√x` to `√y`, of length `dist(x, y)`."""
        return 2 * safe_sqrt(x) * _arc(x, y).log(default=ops.zeros_like(x))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the great circle from `√x` to `√y`."""
        start, end = ops.sqrt(x), ops.sqrt(y)
        w = v / start
        return end * (w - dot(end, w) / (1 + dot(start, end)) * (start + end))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """`(√x + √y)²`, divided by its sum."""
        return self.projx(ops.square(safe_sqrt(x) + safe_sqrt(y)))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`2 acos Σ√(xy)`, in a form that stays accurate for close points."""
        return self._per_point(2 * _arc(x, y).angle(), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        return self._per_point(4 * _arc(x, y).angle2(), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The sphere's coordinates of `u / √x` at `√x`."""
        return _SPHERE.to_coordinates(ops.sqrt(x), u / ops.sqrt(x))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`√x` times the sphere's tangent at `√x` with these coordinates."""
        return ops.sqrt(x) * _SPHERE.from_coordinates(ops.sqrt(x), c)

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        a, b = (safe_sqrt(z / total(z)) for z in (xs, ys))
        cos = matmul(a, transpose(b))
        return 2 * ops.arctan2(pairwise_sine(cos, lambda x, y: self.dist(x, y) / 2, xs, ys, 1), cos)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return shape[0] - 1


def _arc(x: Tensor, y: Tensor) -> Arc:
    """The arc from √x to √y, whose offset comes from `y − x` and so keeps its accuracy."""
    start, end = safe_sqrt(x), safe_sqrt(y)
    offset = (y - x) / nonzero(start + end, ops.equal(start + end, 0))
    across = _SPHERE.proju(start, _SPHERE.proju(start, offset))
    return Arc(across, dot(start, end))
