"""Positive numbers."""

import dataclasses
import math

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._mixins import BOUND, FactoredMetric, Linear, ceiling
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._norms import length
from riemkit.numerics._scalar import clamp, log_ratio

LONGEST_STEP = 2  # Of an optimizer, in `log x`.


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Positive(FactoredMetric):
    """Positive numbers, with the metric `uv / x²` in which `log x` is a straight line.

    Each entry is a point. Results saturate at 1e±30 in float32 and 1e±300 in float64.

    Examples:
        >>> round(float(Positive().pairmean(1.0, 100.0)), 4)
        10.0
    """

    ndims = 0
    _points_are = "numbers above 0"

    def projx(self, x: Tensor) -> Tensor:
        """`x`, with 1e-15 (1e-150 in float64) in place of a number that is not positive."""
        bound = BOUND[dtype_of(x)]
        return _within(ops.where(x <= 0, constant(1 / bound, x), x), bound**2)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` itself: every number is a tangent."""
        return u

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`x² g`."""
        return x * (x * g)

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`x² ehess + x egrad u`."""
        return x * (x * ehess + egrad * u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp`, but it does not rise past 1e15 (1e150 in float64) from below."""
        y, high = self.exp(x, u), ceiling(x)
        return ops.where(y > high, high, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The same as `ptransp`."""
        return self.ptransp(x, y, v)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x exp(u / x)`: a short step as a change of `x`, and a long one in two halves."""
        bound = BOUND[dtype_of(x)] ** 2
        step = u / x
        if native.is_concrete(step) and ops.all(ops.abs(step) < 0.25):  # In half the passes.
            return _within(x + x * ops.expm1(step), bound)
        end = ops.stop_gradient(ops.log(x) + step)
        beyond = ops.abs(end) > constant(math.log(bound), x)
        step = ops.where(beyond, ops.zeros_like(u), u) / x
        half = ops.exp(step / 2)  # It rounds to 1 for the shortest steps, which take the series.
        series = x + x * step * (1 + step / 2 * (1 + step / 3))
        y = ops.where(ops.abs(step) < epsilon(dtype_of(x)) ** 0.5, series, x * half * half)
        return ops.where(beyond, ops.where(end > 0, constant(bound, x), constant(1 / bound, x)), y)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`x log(y / x)`."""
        return x * log_ratio(y, x, y - x)

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v y / x`."""
        return v / x * y

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The geometric mean, `√(x y)`."""
        return ops.sqrt(x) * ops.sqrt(y)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`|log(y / x)|`, for each entry."""
        return length(log_ratio(y, x, y - x), 0)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`log(y / x)²`, for each entry."""
        return ops.square(log_ratio(y, x, y - x))

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """`u / x`, with a last axis of 1."""
        return (u / x)[..., None]

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`x c`."""
        return x * c[..., 0]

    @property
    def limits_steps(self) -> bool:
        return True

    def limit_step(self, x: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
        return limit_entries(LONGEST_STEP * x, u, *momenta)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return 1

    def _metric_factor(self, x: Tensor) -> Linear:
        return lambda u: u / x

    def _chart(self, x: Tensor) -> Tensor:
        return ops.log(x)

    def project_input(self, x: Tensor) -> Tensor:
        return ops.where((x > 0) & ops.isfinite(x), x, self.projx(x))

    def has_no_projection(self, x: Tensor) -> Tensor:
        return x <= 0

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        return ops.exp(weighted_sum(weights, ops.log(points)))

    def _from_noise(self, noise: Tensor) -> Tensor:
        return ops.exp(noise / 16)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return (x > 0) & ops.isfinite(x)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return x <= 0

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        return ops.cast(_within(x, BOUND[dtype]) if dtype == "float16" else x, dtype)


def limit_entries(limit: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
    """`Manifold.limit_step` for a step whose entries may each be at most `limit` in size."""
    size = ops.abs(u)
    if native.is_concrete(size) and not ops.any(size > limit):  # Uncompiled, each pass counts.
        return u, *momenta
    step, fraction = clamp(u, -limit, limit), limit / ops.maximum(size, limit)
    return step, *(v * fraction * fraction for v in momenta)


def _within(x: Tensor, bound: float) -> Tensor:
    return clamp(x, constant(1 / bound, x), constant(bound, x))
