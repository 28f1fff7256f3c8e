"""Hyperbolic space, as the Poincaré ball."""

import dataclasses
import functools

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._fused import (
    LONGEST_TERM,
    FusedKernel,
    LinearCombination,
    TangentCoefficients,
    row_dot,
)
from riemkit.manifolds._validation import validated
from riemkit.manifolds.hyperbolic._conformal import Conformal
from riemkit.manifolds.hyperbolic._saturation import MARGIN, inside_rim, slack
from riemkit.numerics._ball import pairwise_squares, rim_gap
from riemkit.numerics._close_pairs import refined_sqrt
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import clip_length, dot, length, total
from riemkit.numerics._scalar import asinhc_sqrt, nan_where, nonzero, sech2_sqrt, tanhc_sqrt


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Poincare(Conformal):
    """The open ball of radius `1/√c`, with curvature `−c` and conformal factor `2 / (1 − c|x|²)`.

    The operations are those of Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018),
    rearranged around the gap `1 − c|x|²` and the offset `y − x` so that no sum cancels at the rim.
    Results saturate at `1 − 1e-5` of the radius in float32, and `1 − 1e-14` in float64.

    Args:
        curvature: A negative number, or a tensor or variable of them that broadcasts over the
            batch and receives gradients.

    Examples:
        >>> ball = Poincare()
        >>> round(float(ball.dist([0.0, 0.0], ball.exp0([0.0, 1.5]))), 4)
        3.0
    """

    _points_are = "vectors shorter than the radius, 1 / sqrt(-curvature)"

    def projx(self, x: Tensor) -> Tensor:
        """`x`, shortened if it is beyond the bound at which results saturate."""
        return inside_rim(x, self._radius(x), dtype_of(x))

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`g / λ²`, where `λ` is the conformal factor at `x`."""
        return ops.square(self._gap(x) / 2) * g

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """`λ² u·v`, where `λ` is the conformal factor at `x`."""
        return self._per_point(ops.square(2 / self._gap(x)) * dot(u, v), keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`projx(x + u)`."""
        y = x + u
        if not self._validates and native.can_branch_on(y):  # `transp` needs this gap anyway.
            is_fixed, least = not self.has_tensor_parameters, 3 * MARGIN[dtype_of(y)]
            if is_fixed and native.is_known_between(self._gap(y), least, 1):
                return y
        return self.projx(y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Rescale `v` to keep its length: parallel transport without its rotation."""
        return self._gap(y) / self._gap(x) * v

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x ⊕ exp0(u / (1 − c|x|²))`."""
        gap = self._gap(x)
        w, w_gap = self._from_origin(u, gap)
        return self._add(x, gap, w, w_gap)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`(1 − c|x|²) log0((−x) ⊕ y)`."""
        x_gap, y_gap, offset2 = self._gap(x), self._gap(y), self._c_dot(y - x, y - x)
        sinh2 = offset2 / (x_gap * y_gap)
        return asinhc_sqrt(sinh2) * ops.rsqrt(1 + sinh2) / y_gap * (x_gap * (y - x) - offset2 * x)

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Rescale the gyration gyr[y, −x] v, which is a rotation in the plane of `x` and `y`."""
        x_gap, y_gap, offset = self._gap(x), self._gap(y), y - x
        offset2 = self._c_dot(offset, offset)
        # The shorter of y ∓ x spans the same plane with x, and does so without cancellation.
        side = ops.where(dot(x, y) < 0, y + x, offset)

        def turn(w: Tensor) -> Tensor:
            return self._c_dot(x, w) * side - self._c_dot(side, w) * x

        turned = turn(v)
        change = (2 * turn(turned) - (x_gap + y_gap + offset2) * turned) / (x_gap * y_gap + offset2)
        return y_gap / x_gap * (v + change)

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The normalised sum of the two points on the hyperboloid, brought back to the ball."""
        x_gap, y_gap = self._gap(x), self._gap(y)
        gaps = x_gap * y_gap
        weight = x_gap + y_gap - gaps + ops.sqrt(gaps * (gaps + self._c_dot(y - x, y - x)))
        return self.projx((y_gap * x + x_gap * y) / weight)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`2 asinh(√c |y − x| / √((1 − c|x|²)(1 − c|y|²))) / √c`."""
        chord = length(y - x) * ops.rsqrt(self._gap(x) * self._gap(y))
        return self._per_point(self._dist(chord), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        chord2 = dot(y - x, y - x) / (self._gap(x) * self._gap(y))
        return self._per_point(self._dist2(chord2), keepdims)

    @validated("p", gives_point=True)
    def exp0(self, u: Tensor) -> Tensor:
        """`exp` at the origin: tanh(√c|u|) u / (√c|u|)."""
        return self.projx(self._from_origin(u, constant(1, u))[0])

    @validated("p")
    def log0(self, y: Tensor) -> Tensor:
        """`log` at the origin: artanh(√c|y|) y / (√c|y|)."""
        gap = self._gap(y)
        return asinhc_sqrt(self._c_dot(y, y) / gap) * ops.rsqrt(gap) * y

    @validated("pp", gives_point=True, reads_all=True)
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y: the image of `y` under the translation that takes the origin to `x`."""
        return self._add(x, self._gap(x), y, self._gap(y))

    @validated("p")
    def to_hyperboloid(self, x: Tensor) -> Tensor:
        """The same point on the hyperboloid `t² − |s|² = 1/c`, as `(t, s)`."""
        factor = 2 / self._gap(x)
        return ops.concatenate([(factor - 1) * self._radius(x), factor * x], axis=-1)

    def fused_kernel(self, x: Tensor, g: Tensor, v: Tensor | None) -> FusedKernel:
        """`egrad2rgrad`, `inner` and `retr_transp` from the dot products of each row."""
        return _BallKernel(-self.curvature, x, g, v)

    def pairwise_dist2(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The table of `dist2`, from matrix products alone, and smooth where points coincide."""
        squares = pairwise_squares(xs, ys, self._exact_c(xs))[0]
        return self._dist2(squares / self._gap(xs) / transpose(self._gap(ys)), like=xs)

    def log0_of_midpoints(self, weights: Tensor, points: Tensor) -> Tensor:
        """`log0` of the weighted midpoint of `points` for each row of `weights`; 0 for zeros.

        The midpoint is `Σ wᵢ xᵢ` on the hyperboloid, scaled to the sheet. That sum's Minkowski
        square cancels to nothing for close points far out. It equals `W² + c L Σ wᵢ λᵢ |xᵢ − m|²`,
        where `W = Σ wᵢ`, `L = Σ wᵢ λᵢ` and `m = Σ wᵢ λᵢ xᵢ / L` in the ball.
        """
        scaled = weights * transpose(2 / self._gap(points))
        mass, spatial, count = total(scaled), matmul(scaled, points), total(weights)
        is_empty = ops.equal(mass, 0)
        squares = pairwise_squares(spatial / nonzero(mass, is_empty), points, self._exact_c(points))
        size2 = count * count + mass * self._c(points) * dot(scaled, squares[0])
        spatial = spatial * ops.rsqrt(nonzero(size2, is_empty))
        return asinhc_sqrt(self._c_dot(spatial, spatial)) * spatial / 2

    @memoized
    def _gap(self, x: Tensor) -> Tensor:
        """1 − c|x|². A point that has rounded to the rim counts as one rounding inside it."""
        gap, least = rim_gap(x, self._exact_c(x)), epsilon(dtype_of(x)) / 2
        if not native.compiles:  # One operation. A compiler's maximum may lose NaN.
            return ops.maximum(gap, least)
        floor = constant(least, x)
        return ops.where(gap < floor, floor, gap)

    def project_input(self, x: Tensor) -> Tensor:
        return ops.where(self._c_dot(x, x) < 1, x, self.projx(x))

    def has_no_projection(self, x: Tensor) -> Tensor | None:
        return self.is_far_off(x, dtype_of(x))

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        squares, bound = pairwise_squares(xs, ys, self._exact_c(xs))
        offsets = refined_sqrt(squares, bound, Euclidean(1).unchecked().dist, xs, ys, 1)
        return self._dist(offsets * ops.rsqrt(self._gap(xs)) * transpose(ops.rsqrt(self._gap(ys))))

    def _from_origin(self, u: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
        """exp0(u / divisor) and its gap, which stays accurate where the point rounds to the rim."""
        # Half a diameter of the saturated ball is under 17 radii; the cut keeps squares finite.
        u = clip_length(u, 40 * self._radius(u) * divisor) / divisor
        t2 = self._c_dot(u, u)
        return tanhc_sqrt(t2) * u, sech2_sqrt(t2)

    def _add(self, x: Tensor, x_gap: Tensor, y: Tensor, y_gap: Tensor) -> Tensor:
        total = x + y
        change = x_gap * (total - y_gap * x) / (x_gap * y_gap + self._c_dot(total, total))
        return self.projx(x + change)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.exp0(noise * self._noise_scale(noise) / 2)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return rim_gap(x, self._exact_c(x)) > 0  # An open set: no tolerance reaches its rim.

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        if not native.is_concrete(x):  # The compiler shares this gap with the formula's.
            return rim_gap(x, self._exact_c(x)) < -2 * rounding
        norm = ops.norm(x, axis=-1, keepdims=True)
        if self.has_tensor_parameters:
            return norm > constant(1 + rounding, x) * self._radius(x)
        return norm > constant((1 + rounding) / (-self.curvature) ** 0.5, x)

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        return x if dtype == dtype_of(x) else ops.cast(inside_rim(x, self._radius(x), dtype), dtype)


class _BallKernel(FusedKernel):
    """The ball's fused kernel.

    It measures the new point's `1 − c|x|²` in a pass over the rows: deriving that from dot
    products would take more passes.
    """

    def __init__(self, c: float, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        self.c, self.rows = c, (x, g, v)
        gap, gg = native.map_rows(lambda x, g: (self._gap(x), row_dot(g, g)), x, g)
        self.gap = nan_where(gap < epsilon("float32"), gap)
        self.scale = ops.square(self.gap / 2)
        self.rr = self.scale * gg

    @functools.cached_property  # Few rules ask for these two.
    def rv(self) -> Tensor:
        return native.map_rows(lambda _, g, v: row_dot(g, v), *self.rows)

    @functools.cached_property
    def vv(self) -> Tensor:
        return (
            native.map_rows(lambda x, _, v: row_dot(x if v is None else v, v), *self.rows)
            / self.scale
        )

    def retr_transp(
        self, u: TangentCoefficients, w: TangentCoefficients
    ) -> tuple[LinearCombination, LinearCombination]:
        def end_gap(step: LinearCombination, x: Tensor, g: Tensor, v: Tensor | None) -> Tensor:
            return self._gap(x + step.of(x, g, v))

        step = LinearCombination(None, native.fusion_barrier(u.r * self.scale), u.v)
        gap, least = native.map_rows(end_gap, step, *self.rows), 1 - (1 - MARGIN["float32"]) ** 2
        # From far outside, or from long terms that cancel, rounding could cross the margin.
        is_far = (gap < -1) | ~(self.c * self.scale * self.rr * u.r * u.r < LONGEST_TERM**2)
        gap = nan_where(is_far, gap)
        if native.is_known_between(gap, least, 1):  # No row saturates.
            ratio = gap / self.gap
            return step, LinearCombination(None, ratio * (w.r * self.scale), ratio * w.v)
        # Twice the slack, as a gap goes by the square of a length.
        is_out = gap < least - 2 * slack("float32")
        excess = ops.where(is_out, (least - gap) / (1 - gap), 0)
        cut = -excess / (1 + ops.sqrt(1 - excess))  # The factor that saturates, less 1.
        ratio = ops.where(is_out, least, gap) / self.gap
        return self._sum(cut, (1 + cut, u)), self._sum(0, (ratio, w))._replace(x=None)

    def _gap(self, x: Tensor) -> Tensor:
        gap = native.squared_norm_gap(x, 1 / self.c)
        return gap if self.c == 1 else self.c * gap
