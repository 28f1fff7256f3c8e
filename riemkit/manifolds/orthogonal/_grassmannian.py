"""The Grassmann manifold of subspaces."""

import dataclasses
import math

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds.orthogonal._frames import (
    Frames,
    bending,
    geodesic_flow,
    grassmann_tangent,
    normal_coordinates,
    normal_part,
)
from riemkit.manifolds.orthogonal._tiled import TiledFrames
from riemkit.numerics._batches import broadcast, max_weight_entry
from riemkit.numerics._close_pairs import refined_sqrt
from riemkit.numerics._derivatives import with_distance_gradient
from riemkit.numerics._matrix import (
    finite_or_identity,
    identity,
    matmul,
    polynomial,
    reorthonormalize,
    sym,
    tmatmul,
    transpose,
)
from riemkit.numerics._norms import clip_angle, dot, length
from riemkit.numerics._pairwise import CANCELLED, all_pairs
from riemkit.numerics.linalg._orthonormal import polar_factor, polar_form


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grassmannian(Frames):
    """The `p`-dimensional subspaces of Rⁿ, each given by an orthonormal `n x p` basis.

    The distance is the 2-norm of the principal angles, whatever the bases. A tangent is expressed
    in the basis of its point: if `u` is tangent at `x`, the same tangent at `x r` is `u r`.

    Examples:
        >>> round(float(Grassmannian().dist([[1.0], [0.0]], [[0.0], [-1.0]])), 4)
        1.5708
    """

    _period = math.pi

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − x xᵀu`: the part of `u` that is orthogonal to the subspace."""
        return grassmann_tangent(x, u)

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`proju(x, ehess − u sym(xᵀegrad))`."""
        return self.proju(x, ehess - bending(x, egrad, u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project `v` on the tangent space at `y`, and express it in the basis of `y`."""
        return matmul(self.proju(y, v), transpose(self._alignment(x, y)))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The polar factor `y` of `x + u`, and `proju(y, v)`."""
        y = self.retr(x, u)
        return y, self.proju(y, v)  # The polar factor is already aligned with x.

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`(x b cos θ + a sin θ) bᵀ`, for the singular value decomposition `u = a θ bᵀ`."""
        u = self.proju(x, clip_angle(u, 2))
        return polar_factor(geodesic_flow(x, ops.zeros_like(tmatmul(x, u)), u))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """A shortest tangent to the subspace of `y`. `exp` of it may be another basis of that."""
        return matmul(self._across(x, y), self._log_factor(tmatmul(x, y)))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v − (x + y)(I + xᵀy)⁻¹ yᵀv` in aligned bases, where `I + xᵀy` has condition <= 2."""
        alignment = self._alignment(x, y)
        y = matmul(y, alignment)
        system = identity(x) + sym(tmatmul(x, y))
        inverse = native.factorize(ops.inv, finite_or_identity(system))
        moved = v - matmul(x + y, matmul(inverse, tmatmul(y, v)))
        return matmul(moved, transpose(alignment))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The 2-norm of the principal angles between the two subspaces."""
        return self._per_point(self._distance(x, y, squared=False), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The sum of the squared principal angles, which is smooth where they are 0."""
        return self._per_point(self._distance(x, y, squared=True), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The entries of `qᵀu`, for an orthonormal basis `q` of the complement of `x`."""
        return normal_coordinates(x, u)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`q` times `c` as an `(n − p) x p` matrix."""
        return normal_part(x, c)

    def tiled(self) -> TiledFrames:
        return TiledFrames(grassmann_tangent)  # A polar factor is aligned, so transport projects.

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """By a `p x p` product for each pair, whose singular values are the cosines."""
        overlap = tmatmul(*all_pairs(reorthonormalize(xs), reorthonormalize(ys), 2))
        factor = self._log_factor(overlap)
        value = dot(matmul(identity(overlap) - tmatmul(overlap, overlap), factor), factor, 2)
        gradient = -transpose(factor)
        squares = with_distance_gradient(value, [(overlap, gradient)], squared=True)[..., 0, 0]
        bound = constant(CANCELLED * xs.shape[-1], xs)
        return refined_sqrt(squares, bound, self.dist, xs, ys, 2)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        n, p = shape
        return (n - p) * p

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        """In the basis nearest to that of the heaviest point, as are the bases it starts from."""
        anchor = max_weight_entry(weights, points)
        aligned = matmul(points, ops.stop_gradient(self._alignment(anchor, points)))
        return self._aligned(anchor, super()._mean(aligned, weights, solve))

    def _aligned(self, anchor: Tensor, x: Tensor) -> Tensor:
        return matmul(x, self._alignment(anchor, x))

    def _distance(self, x: Tensor, y: Tensor, *, squared: bool) -> Tensor:
        """Its gradient needs no derivative of the alignment, which blows up at the cut locus."""
        x, y = broadcast(x, y)
        # These are I but for rounding. They orthonormalise a basis that a derivative has moved.
        fix_x, fix_y = (1.5 * identity(z) - tmatmul(z, z) / 2 for z in (x, y))
        overlap = matmul(matmul(fix_x, tmatmul(x, y)), fix_y)
        u = matmul(self._across(x, y), matmul(fix_y, self._log_factor(overlap)))
        value = dot(u, u, 2) if squared else length(u, 2)
        # No rotation of space changes the distance, so the moments at its two ends cancel.
        along_x = matmul(fix_x, matmul(matmul(tmatmul(u, y), fix_y), fix_y))
        in_y = matmul(u, matmul(overlap, fix_y)) - matmul(x, along_x)
        return with_distance_gradient(value, [(x, -matmul(u, fix_x)), (y, in_y)], squared=squared)

    def _across(self, x: Tensor, y: Tensor) -> Tensor:
        """The part of `y` that is orthogonal to `x`."""
        # From y − x, so that it is exact for close bases; twice, so that it is tangent for others.
        return self.proju(x, self.proju(x, y - x))

    def _log_factor(self, overlap: Tensor) -> Tensor:
        """From `xᵀy`, the matrix that takes the part of `y` orthogonal to `x` to the logarithm.

        In aligned bases `y = x cos + sin`, and the logarithm is `sin · θ / sin θ`.
        """
        alignment = polar_form(transpose(overlap), self._field)
        return matmul(alignment, _angle_over_sine(sym(matmul(overlap, alignment))))

    def _alignment(self, x: Tensor, y: Tensor) -> Tensor:
        """The orthogonal `r` that brings `y r` nearest to `x`, which makes `xᵀ y r` symmetric."""
        return polar_form(tmatmul(y, x), self._field)


def _angle_over_sine(cos: Tensor) -> Tensor:
    """θ / sin θ of the matrix cos θ, for principal angles θ in [0, π/2].

    It is the series ₂F₁(1, 1; 3/2; z) in `z = (1 − cos θ) / 2 <= 1/2`, which gains a bit with each
    term. It needs no eigenvectors, so equal angles have right derivatives.
    """
    k = np.arange(1, np.finfo(dtype_of(cos)).nmant + 2)
    return polynomial([1.0, *np.cumprod(2 * k / (2 * k + 1))], (identity(cos) - cos) / 2)
