"""Positive semidefinite matrices of a fixed rank, as their factors."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold, MeanSolver
from riemkit.manifolds._validation import as_static_shape, validated
from riemkit.manifolds.low_rank._full_rank import have_full_rank, to_full_rank, well_conditioned
from riemkit.manifolds.orthogonal._frames import normal_coordinates, normal_part
from riemkit.manifolds.spd._horizontal_transport import transport_lift
from riemkit.numerics._batches import broadcast, max_weight_entry, weighted_sum
from riemkit.numerics._close_pairs import refined_sqrt
from riemkit.numerics._derivatives import straight_through, with_distance_gradient
from riemkit.numerics._matrix import identity, matmul, skew, sym, tmatmul, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import dot, every, length, range_scale
from riemkit.numerics._pairwise import CANCELLED, all_pairs
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._eigen import Spectrum, eigh
from riemkit.numerics.linalg._lyapunov_root import lyapunov_root
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._spectral import sylvester
from riemkit.numerics.linalg._triangles import pack_symmetric, unpack_symmetric


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PSDFixedRank(Manifold):
    """The positive semidefinite `n x n` matrices of rank `k`, as `Y Yᵀ`. A point is `Y`.

    Points have the shape `[n, k]`. For any orthogonal `Q`, `Y Q` is the same point, and a cost must
    give it the same value. A tangent `U` has a symmetric `YᵀU`, changes the matrix by
    `U Yᵀ + Y Uᵀ`, and at `Y Q` is `U Q`.

    The metric is the Euclidean one of the factors, so the distance is the least `|Y − Z Q|`: that
    of Bures and Wasserstein between the matrices. See Massart and Absil, "Quotient geometry with
    simple geodesics for the manifold of fixed-rank positive-semidefinite matrices" (2020). Lower
    ranks are at a finite distance, and `dist` and `log` take them too.

    Examples:
        >>> round(float(PSDFixedRank().dist([[3.0], [0.0]], [[-1.0], [0.0]])), 4)
        2.0
    """

    ndims = 2

    @validated("p", needs_points=False)
    def to_matrix(self, x: Tensor) -> Tensor:
        """The `[..., n, n]` matrix `Y Yᵀ`."""
        return sym(matmul(x, transpose(x)))

    def projx(self, x: Tensor) -> Tensor:
        """`x`, with its least singular values raised if it is rank-deficient to rounding."""
        return to_full_rank(x, by_column=False)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − x Ω`, for the skew `Ω` with `xᵀx Ω + Ω xᵀx = xᵀu − uᵀx`."""
        axes, gram = _principal_axes(x)
        least = gram.values[..., -1:] * constant(4 * epsilon(dtype_of(x)), x) ** 2
        turn = sylvester(gram, 2 * skew(matmul(tmatmul(axes, u), gram.basis)), least)
        return native.subtract_product(u, axes, matmul(turn, transpose(gram.basis)))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`proju(x, ehess)`, as the factors are flat."""
        return self.proju(x, broadcast(ehess, u)[0])

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Express `v` in the factor `y`, and project it on the tangent space there."""
        return self.proju(y, matmul(v, transpose(_alignment(x, y))))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`y = x + u`, and `proju(y, v)`: the transport along that step, even if it is long."""
        y = self.retr(x, u)
        return y, self.proju(y, v)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x + u`. A geodesic that reaches a lower rank goes straight on."""
        return self.retr(x, u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`y q − x`, for the orthogonal `q` that makes it shortest."""
        return self._log(x, y, _alignment(x, y))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Integrate the equation of parallel transport, and express its end in the factor `y`."""
        alignment, lift = _alignment(x, y), self.proju(x, v)
        moved = transport_lift(x, matmul(y, alignment), lift, "PSDFixedRank.ptransp")
        return matmul(moved, transpose(alignment))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The Procrustes distance: the least `|y q − x|` for an orthogonal `q`."""
        return self._per_point(self._distance(x, y, squared=False), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        return self._per_point(self._distance(x, y, squared=True), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """Those of the symmetric `s` in `u = q s h + rest`, for `x = q h`, and then of the rest.

        The metric scales an entry of `s` by `√((λᵢ + λⱼ) / 2)` in the eigenbasis of `xᵀx`.
        """
        q, (axes, gram) = polar_factor(x), _principal_axes(x)
        s = sylvester(gram, gram.to_eigenbasis(matmul(tmatmul(q, u), _modulus(q, axes, gram))))
        inside = pack_symmetric(gram.from_eigenbasis(lyapunov_root(gram, s)))
        return ops.concatenate([inside, normal_coordinates(q, u)], axis=-1)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent `q s h + rest` with these coordinates."""
        q, (axes, gram), k = polar_factor(x), _principal_axes(x), x.shape[-1]
        count = math.comb(k + 1, 2)
        inside = gram.to_eigenbasis(unpack_symmetric(c[..., :count], k))
        s = gram.from_eigenbasis(sylvester(gram, lyapunov_root(gram, inside)))
        return matmul(q, matmul(s, _modulus(q, axes, gram))) + normal_part(q, c[..., count:])

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the shape is `[..., n, k]` with `n >= k >= 1`."""
        if not super().check_shape(shape_or_tensor):
            return False
        n, k = as_static_shape(shape_or_tensor)[-2:]
        return n is None or k is None or n >= k

    @property
    def shape_requirement(self) -> str:
        return "a shape [..., n, k] with n >= k >= 1 (a rank k that is at most the size n)"

    def _log(self, x: Tensor, y: Tensor, alignment: Tensor) -> Tensor:
        """From `y − x`, so that it is accurate for close factors.

        Of `x (alignment − I)`, the projection removes the skew part. The symmetric part follows
        from orthogonality, without the rounding error of `alignment`.
        """
        plain = matmul(y, alignment) - x
        turn = ops.stop_gradient(alignment) - identity(x)
        precise = self.proju(x, matmul(y - x, alignment) - matmul(x, tmatmul(turn, turn)) / 2)
        precise = ops.where(dot(turn, turn, 2) < 0.25, precise, plain)
        return straight_through(plain, ops.where(every(ops.equal(x, y), 2), 0 * plain, precise))

    def _distance(self, x: Tensor, y: Tensor, *, squared: bool) -> Tensor:
        """Its gradient needs no derivative of the alignment, which blows up at the cut locus."""
        alignment = _alignment(x, y)
        u = self._log(x, y, alignment)
        value = dot(u, u, 2) if squared else length(u, 2)
        gradients = zip(broadcast(x, y), (-u, matmul(u, transpose(alignment))), strict=True)
        return with_distance_gradient(value, list(gradients), squared=squared)

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """`|x|² + |y|²`, less twice the sum of the singular values of a `k x k` product."""
        x, y = all_pairs(xs, ys, 2)
        overlap, info = tmatmul(x, y), np.finfo(dtype_of(xs))
        alignment = polar_factor(overlap)
        shared = with_distance_gradient(
            dot(alignment, overlap, 2), [(overlap, alignment / 2)], squared=True
        )
        squares = (dot(x, x, 2) + dot(y, y, 2) - 2 * shared)[..., 0, 0]
        squares = ops.where(ops.isfinite(squares), squares, ops.zeros_like(squares))
        bound = 16 * CANCELLED * dot(x, x, 2)[..., 0, 0] + constant(info.tiny / info.eps, xs)
        return refined_sqrt(squares, bound, self.dist, xs, ys, 2)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        n, k = shape
        return n * k - math.comb(k, 2)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return well_conditioned(noise)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return have_full_rank(x, slack=2)

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        """In the factor nearest to that of the heaviest point, as are those it starts from."""
        anchor = max_weight_entry(weights, points)
        aligned = matmul(points, ops.stop_gradient(_alignment(anchor, points)))
        # In units that keep the squares of the search's steps in range.
        unit = 1 / range_scale(weighted_sum(weights, aligned), 2)
        return self._aligned(anchor, unit * super()._mean(aligned / unit, weights, solve))

    def _aligned(self, anchor: Tensor, x: Tensor) -> Tensor:
        return matmul(x, _alignment(anchor, x))

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        return 0.0  # The curvature has no bound near a lower rank.


@memoized
def _principal_axes(x: Tensor) -> tuple[Tensor, Spectrum]:
    """`x` in the basis of its right singular vectors, and the spectrum of its Gram matrix.

    Both are divided by a constant, the size of `x`. The vectors come from the polar decomposition,
    as rounding the Gram matrix would lose the small singular values.
    """
    size = length(ops.stop_gradient(x), 2)
    x = x / nonzero(size, ops.equal(size, 0))
    fixed = ops.stop_gradient(x)
    values, basis = eigh(tmatmul(polar_factor(fixed), fixed))
    axes = matmul(x, basis)
    return axes, Spectrum(values * values, basis, tmatmul(axes, axes))


def _modulus(q: Tensor, axes: Tensor, gram: Spectrum) -> Tensor:
    """The `h` of `x = q h`, in the unit of `_principal_axes`."""
    return matmul(tmatmul(q, axes), transpose(gram.basis))


def _alignment(x: Tensor, y: Tensor) -> Tensor:
    """The orthogonal `q` that brings `y q` nearest to `x`: the polar factor of `yᵀx`.

    In the principal axes of `x`, a small singular value has a small column of that product to
    itself, which the rounding of the large ones does not reach.
    """
    axes, gram = _principal_axes(x)
    return matmul(polar_factor(tmatmul(y * range_scale(y, 2), axes)), transpose(gram.basis))
