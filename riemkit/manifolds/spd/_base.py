"""What the geometries of symmetric positive definite matrices share."""

import abc
import math
from typing import ClassVar

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import SLACK, MeanSolver
from riemkit.manifolds._mixins import BOUND, FactoredMetric, Square
from riemkit.manifolds.spd._saturation import (
    LIMITS,
    cast_definite,
    is_definite,
    project_to_cone,
    saturate,
)
from riemkit.manifolds.spd.in_numpy._route import NumpyRoute, are_ordinary
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._matrix import diagonal, identity, matmul, skew, sym, transpose
from riemkit.numerics._norms import clip_length, every, largest, length
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import expm


class SPD(Square, FactoredMetric):
    """A geometry of symmetric positive definite matrices. Tangents are symmetric matrices."""

    _points_are = "symmetric positive definite matrices"
    _uses_cholesky = False  # Whether formulas start from the factor, which is NaN outside the cone.
    _numpy_route: ClassVar[NumpyRoute | None] = None

    @abc.abstractmethod
    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp`, finite for a step of any length, but perhaps singular."""

    def projx(self, x: Tensor) -> Tensor:
        """The symmetric part, moved inside the cone unless it is safely definite."""
        return project_to_cone(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The symmetric part of `u`."""
        return sym(u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp`, but it does not rise past 1e15 (1e150 in float64) from below."""
        return saturate(self._exp(x, clip_step(x, u)), start=x)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic. It saturates at 1e-35 and 1e30; in float64, at 1e±300."""
        return saturate(self._exp(x, clip_step(x, u)))

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The `[..., n, m]` table of distances between `n` points and `m` points."""
        route = self._numpy_route if self.is_builtin else None
        table = None if route is None else route.pairwise_dist(xs, ys)
        return super().pairwise_dist(xs, ys) if table is None else table

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.comb(shape[0] + 1, 2)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return expm(Spectrum.of(noise / constant(4 * math.sqrt(noise.shape[-1]), noise)))

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        # In units that keep the squares of the search's steps in range.
        unit = ops.stop_gradient(length(weighted_sum(weights, points), 2))
        return unit * super()._mean(points / unit, weights, solve)

    def _eager_mean(self, points: Tensor, weights: Tensor, axis: int) -> Tensor | None:
        route = self._numpy_route if self.is_builtin else None
        return None if route is None else route.mean(points, weights, axis)

    def _mean_resolution(self, mean: Tensor) -> Tensor:
        # A change of the diagonal alone reaches the least eigenvalue, whatever its direction.
        rounding = constant(8 * epsilon(dtype_of(mean)), mean) * identity(mean) * mean
        return self.norm(mean, rounding, keepdims=True)

    def project_input(self, x: Tensor) -> Tensor:
        (low, high), size = LIMITS[dtype_of(x)], largest(diagonal(ops.stop_gradient(x)))[..., 0, 0]
        is_tiny = (size > 0) & (size < constant(low, x))
        return refuse_where(
            is_tiny | ((size > constant(high, x)) & ops.isfinite(size)),
            self.projx(x),
            lambda index: (
                f"{self!r}: the matrix {list(index)} is outside the range from {low} to {high} in "
                f"which {dtype_of(x)} serves. Rescale the data, or use float64."
            ),
        )

    def has_no_projection(self, x: Tensor) -> Tensor:
        rounding = self._tolerances(x, dtype_of(x), None, None)[0]
        return (every(ops.isfinite(x), 2) & ~is_definite(sym(x), margin=-rounding))[..., 0, 0]

    @property
    def needs_32_bits(self) -> bool:
        return True

    def origin_like(self, x: Tensor) -> Tensor:
        return identity(x) + ops.zeros_like(ops.stop_gradient(x))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return self._close(transpose(x), x, atol, rtol) & is_definite(sym(x), margin=0)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        # The test below takes dozens of operations, which are cheap only on PyTorch.
        if native.compiles and (arrays := native.host_arrays(x)) and are_ordinary(arrays[0], x):
            return native.full((*x.shape[:-2], 1, 1), False, x, "bool")
        is_skew = length(skew(x), 2) > SLACK * length(x, 2)
        if self._uses_cholesky and not native.is_concrete(x):
            return is_skew
        return is_skew | (every(ops.isfinite(x), 2) & ~self._is_in_cone(sym(x), rounding))

    def _is_in_cone(self, x: Tensor, rounding: float) -> Tensor:
        return is_definite(x, margin=0)

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        return x if dtype == dtype_of(x) else cast_definite(x, dtype)


def clip_step(x: Tensor, u: Tensor) -> Tensor:
    """The symmetric part of `u`, shortened to the `saturating_length`."""
    return sym(clip_length(u, saturating_length(x), 2))


def saturating_length(x: Tensor) -> Tensor:
    """The Euclidean length of a step from `x` that saturates every SPD geometry."""
    bound = constant(BOUND[dtype_of(x)], x)
    return ops.minimum(length(ops.stop_gradient(x), 2), bound * 1e6) * bound


def from_factor(new: Tensor, change: Tensor, *, near: Tensor, x: Tensor) -> Tensor:
    """The point `new newᵀ`, where `x = near nearᵀ` and `new = near + change`.

    A short step is made of `change` and added to `x`, as rounding `new` may have dropped it.
    """
    new = clip_length(new, constant(2 * new.shape[-1] * BOUND[dtype_of(x)], x), 2)
    short = 4 * length(new - near, 2) < length(near, 2)
    if native.is_known(short):
        return sym(x + matmul(change, transpose(new + near)))
    left, right = ops.where(short, change, new), ops.where(short, new + near, new)
    return sym(ops.where(short, x, ops.zeros_like(x)) + matmul(left, transpose(right)))
