"""Hyperbolic space, as the upper sheet of a hyperboloid."""

import dataclasses
from typing import Any, Literal

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._fused import FusedKernel, LinearCombination, TangentCoefficients, row_dot
from riemkit.manifolds._manifold import SLACK, Seed
from riemkit.manifolds._mixins import FactoredMetric, Linear
from riemkit.manifolds._validation import as_static_shape, validated
from riemkit.manifolds.hyperbolic._base import Hyperbolic
from riemkit.manifolds.hyperbolic._saturation import DEEPEST, FARTHEST, inside_rim, slack, within
from riemkit.numerics._ball import pairwise_squares
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._chords import Array, Chords, chords, squared_lengths
from riemkit.numerics._close_pairs import refined_sqrt
from riemkit.numerics._compensated import split_mantissa
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import clip_length, dot, every, length, normalize, total
from riemkit.numerics._pairwise import ROUNDED
from riemkit.numerics._scalar import asinhc_sqrt, nan_where, nonzero, sinhc_sqrt


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hyperboloid(Hyperbolic, FactoredMetric):
    """The points `(t, s)` with `t² − |s|² = 1/c` and `t > 0`, with the Minkowski metric.

    Far from the origin, Minkowski products cancel to nothing. So formulas read only the spatial
    part `s` of a point or tangent, from which its time follows, and use `τ = √c t`.

    Args:
        curvature: `−c`: a negative number, or a tensor or variable of them that broadcasts over
            the batch and receives gradients.

    Examples:
        >>> space = Hyperboloid()
        >>> round(float(space.dist([1.0, 0.0, 0.0], space.exp0([0.0, 0.0, 9.0]))), 4)
        9.0
    """

    time_coordinates, _origin_factor = 1, 1
    _points_are = "vectors (t, s) with the time first: t = sqrt(|s|^2 - 1 / curvature)"

    def projx(self, x: Tensor) -> Tensor:
        """Keep the spatial part, and put the time right."""
        return self._point(_spatial(x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """u + c⟨x, u⟩x. A product within its rounding counts as 0, as `x` would amplify it."""
        s, along = _spatial(x), _spatial(x) * _spatial(u)
        timelike = self._tau(s) * self._radius(s) * u[..., :1]
        product = total(along) - timelike
        noise = 8 * epsilon(dtype_of(x)) * (total(ops.abs(along)) + ops.abs(timelike))
        product = straight_through(
            product, ops.where(ops.abs(product) < noise, 0 * product, product)
        )
        return self._tangent(s, _spatial(u) + self._c(s) * product * s)

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`proju` of `g` with the sign of its time changed."""
        s = _spatial(x)
        g = _spatial(g) + g[..., :1] * self._time_gradient(s)
        return self._tangent(s, g + self._c_dot(s, g) * s)

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`egrad2rgrad(x, ehess) + c (x·egrad) u`, with the Euclidean product `x·egrad`."""
        return self.egrad2rgrad(x, ehess) + self._c_dot(x, egrad) * u

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp`, but a point does not move out beyond the depth that the dtype resolves."""
        s = _spatial(x)
        deepest = constant(DEEPEST[dtype_of(x)], x) * self._radius(s)
        limit = ops.maximum(deepest, ops.stop_gradient(length(s)))
        return self._point(within(self._exp(s, _spatial(u)), limit))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport by way of the origin."""
        return self._from_origin(_spatial(y), self._to_origin(_spatial(x), _spatial(v)))

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`cosh(θ) x + sinh(θ) u / θ`, where `θ = √c norm(x, u)`."""
        return self._point(self._exp(_spatial(x), _spatial(u)))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`(y − x cosh θ) θ / sinh θ`, where `θ = √c dist(x, y)`."""
        s, z = _spatial(x), _spatial(y)
        chord = self._chord(s, z)
        sinh2 = self._c_dot(chord, chord)  # Of half the distance.
        ratio = asinhc_sqrt(sinh2) * ops.rsqrt(1 + sinh2)
        return self._tangent(s, ratio * (z - s) - (2 * ratio * sinh2) * s)

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v + c⟨y, v⟩(x + y) / (1 + cosh θ)`, where `θ = √c dist(x, y)`."""
        # The product is taken at the origin.
        s, z, v = _spatial(x), _spatial(y), _spatial(v)
        chord = self._chord(s, z)
        sinh2 = self._c_dot(chord, chord)
        toward = (self._offset(s, z) - 2 * sinh2 * (s / self._tau(s))) / (2 + 2 * sinh2)
        return self._tangent(z, v + self._c_dot(toward, self._to_origin(s, v)) * (s + z))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """`x + y`, scaled to the sheet."""
        chord = self._chord(_spatial(x), _spatial(y))
        return self._point(_spatial(x + y) * ops.rsqrt(4 + 4 * self._c_dot(chord, chord)))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`acosh(−c⟨x, y⟩) / √c`, in a form that stays accurate for close and for deep points."""
        return self._per_point(self._dist(length(self._chord(_spatial(x), _spatial(y)))), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        chord = self._chord(_spatial(x), _spatial(y))
        return self._per_point(self._dist2(dot(chord, chord)), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The spatial part of `u` after parallel transport to the origin."""
        return self._to_origin(_spatial(x), _spatial(u))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """Parallel transport of `(0, c)` from the origin to `x`."""
        return self._from_origin(_spatial(x), c)

    def random_tangent(self, x: Tensor, seed: Seed = None) -> Tensor:
        """A unit tangent, drawn at the origin: projected noise would be nearly all radial."""
        return self.ptransp0(x, super().random_tangent(self.projx(ops.zeros_like(x)), seed))

    @validated("p", gives_point=True)
    def exp0(self, u: Tensor) -> Tensor:
        """`exp` at the origin `(1/√c, 0, …)`, whose tangents have time 0."""
        return self._point(self._exp0(_spatial(u)))

    @validated("p")
    def log0(self, y: Tensor) -> Tensor:
        """`log` at the origin."""
        s = _spatial(y)
        return self.from_spatial(asinhc_sqrt(self._c_dot(s, s)) * s)

    @validated("pp")
    def ptransp0(self, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport of `v` from the origin to `y`."""
        return self._from_origin(_spatial(y), _spatial(v))

    @validated("pp", gives_point=True, reads_all=True)
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y: the image of `y` under the boost that takes the origin to `x`."""
        return self._point(self._add(_spatial(x), _spatial(y)))

    @validated("mp", gives_point=True)
    def mobius_matvec(self, m: Tensor, x: Tensor) -> Tensor:
        """m ⊗ x = exp0(m log0(x)), where `m`, `[..., outputs, inputs]`, acts on spatial parts."""
        return self._point(self._exp0(self._matvec(m, _spatial(self.log0(x)))))

    @validated("p")
    def to_poincare(self, x: Tensor) -> Tensor:
        """The same point in the ball of the same curvature, which saturates at its own bound."""
        s = _spatial(x)
        return inside_rim(s / (1 + self._tau(s)), self._radius(s), dtype_of(x))

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the last axis has the time and at least one spatial coordinate."""
        return super().check_shape(shape_or_tensor) and as_static_shape(shape_or_tensor)[-1] != 1

    @property
    def shape_requirement(self) -> str:
        return "a last axis of at least 2: the time, and then the spatial coordinates"

    def fused_kernel(self, x: Tensor, g: Tensor, v: Tensor | None) -> FusedKernel:
        """`egrad2rgrad`, `inner` and `retr_transp` from the dot products of each row."""
        return _HyperboloidKernel(-self.curvature, x, g, v)

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """In the ball, where a matrix product gives the offsets without cancelling."""

        def offset(x: Tensor, y: Tensor, c: Tensor) -> Tensor:
            space, s, z = self._copy_with(_bound_c=c), _spatial(x), _spatial(y)
            factors = (1 + space._tau(s)) * (1 + space._tau(z))
            return (2 * length(space._chord(s, z)) * ops.rsqrt(factors))[..., 0]

        (a, x_factor), (b, y_factor) = self._in_ball(xs), self._in_ball(ys)
        squares, bound = pairwise_squares(a, b, self._exact_c(xs))
        offsets = refined_sqrt(squares, bound + ROUNDED * dot(a, a), offset, xs, ys, 1, self._c(xs))
        return self._dist(offsets * (ops.sqrt(x_factor) / 2) * transpose(ops.sqrt(y_factor)))

    def _chords(self, x: Array) -> Chords:
        """In the ball, whose gap is `2 / (1 + τ)`."""
        order: Literal["F", "C"] = "F" if x.shape[1] <= 32 else "C"  # Short rows are slow.
        s, c = np.array(x[:, 1:], order=order), -self.curvature
        squares = squared_lengths(s)
        tau = np.sqrt(1 + c * squares)
        shrink, is_on = 1 / (1 + tau), abs(x[:, 0] / tau * c**0.5 - 1) < SLACK / 2
        s *= shrink[:, None]
        return chords(s, squares * shrink * shrink, 2 * shrink, is_on, self.curvature)

    # From spatial parts to ambient coordinates

    @memoized
    def _tau(self, s: Tensor) -> Tensor:
        """τ = √(1 + c|s|²): the time coordinate, in radii."""
        return ops.sqrt(1 + self._c_dot(s, s))

    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor = 1 + self._tau(_spatial(x))
        return _spatial(x) / factor, factor

    def _time_gradient(self, s: Tensor) -> Tensor:
        """The gradient of the time coordinate in the spatial part `s`."""
        return s / (self._tau(s) * self._radius(s))

    def _point(self, s: Tensor) -> Tensor:
        """The point with the spatial part `s`, saturated."""
        s = within(s, constant(FARTHEST[dtype_of(s)], s) * self._radius(s))
        return ops.concatenate([self._tau(s) * self._radius(s), s], axis=-1)

    def _tangent(self, s: Tensor, u: Tensor) -> Tensor:
        """The tangent with the spatial part `u`, at the point with the spatial part `s`."""
        time = dot(self._time_gradient(s), u)
        return ops.concatenate([time, u + ops.zeros_like(time)], axis=-1)

    # The geometry of spatial parts

    def _metric_factor(self, x: Tensor) -> Linear:
        return lambda u: self._to_origin(_spatial(x), _spatial(u))

    def _to_origin(self, s: Tensor, u: Tensor) -> Tensor:
        """Parallel transport to the origin, which divides the part of `u` along `s` by τ."""
        tau, (head, tail) = self._tau(s), split_mantissa(s)
        # That part may be τ times the rest. Most of it is taken out by exact products.
        radial = split_mantissa(self._c_dot(s, u) / (tau * tau))[0]
        rest = (u - radial * head) - radial * tail
        return rest + (radial - self._c_dot(s, rest) / (1 + tau)) * (s / tau)

    def _from_origin(self, s: Tensor, w: Tensor) -> Tensor:
        """Parallel transport of `(0, w)` from the origin, as a whole tangent."""
        return self._tangent(s, w + self._c_dot(s / (1 + self._tau(s)), w) * s)

    def _offset(self, s: Tensor, z: Tensor) -> Tensor:
        """`_to_origin(s, z − s)`, without that subtraction where it would round."""
        near = 16 * dot(z - s, z - s) <= dot(s, s)
        moved = self._to_origin(s, ops.where(near, z - s, z))
        return ops.where(near, moved, moved - s / self._tau(s))

    def _chord(self, s: Tensor, z: Tensor) -> Tensor:
        """A vector of length sinh(√c d/2) / √c.

        With `k = 1 + c s·z`, `cosh(√c d) − 1` is `τ τ′ − k`. Where `k > 0` that cancels, and its
        product with `τ τ′ + k` is used, which is `c τ² |offset|²`.
        """
        tau, offset = self._tau(s), self._offset(s, z)
        k = 1 / tau + self._c_dot(s / tau, z)
        opposed = k < 0
        size = (self._tau(z) + ops.where(opposed, -k, k)) / 2  # `abs` has no slope at 0.
        factor2 = ops.where(
            opposed, size / nonzero(self._c_dot(offset, offset), ~opposed), 0.25 / size
        )
        return offset * ops.sqrt(tau * factor2)

    def _exp0(self, w: Tensor) -> Tensor:
        # Past this many radii the result saturates; the cut keeps its square finite.
        limit = {"float32": 30, "float64": 190}[dtype_of(w)]
        w = clip_length(w, limit * self._radius(w))
        return sinhc_sqrt(self._c_dot(w, w)) * w

    def _exp(self, s: Tensor, u: Tensor) -> Tensor:
        u = clip_length(u, constant(FARTHEST[dtype_of(u)] * 1e3, u) * self._radius(s))
        w = self._to_origin(s, u)
        angle2 = self._c_dot(w, w)
        long = angle2 > 1  # On the way back in, cosh · s and sinh · u cancel.
        is_short = native.is_known_between(angle2, 0, 1)
        angle2 = angle2 if is_short else nonzero(angle2, long)
        step = sinhc_sqrt(angle2) * u + angle2 / 2 * ops.square(sinhc_sqrt(angle2 / 4)) * s
        return s + step if is_short else ops.where(long, self._add(s, self._exp0(w)), s + step)

    def _add(self, s: Tensor, z: Tensor) -> Tensor:
        """The boost, by the sum of the two points in the ball, so that only that sum cancels."""
        above = 1 + self._tau(z)
        both = s / (1 + self._tau(s)) + z / above
        return above * (both + self._c_dot(both, both) / 2 * s)

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """The sum of the points scaled to the sheet, but no farther out than they are on average.

        The flat average lies as far out as they do, where a search could not resolve its steps.
        """
        s = _spatial(points) / self._radius(points)
        tau, space = self._tau(_spatial(points)), weighted_sum(weights, s)
        axis = normalize(space, default=space)
        along = dot(s, axis)
        across = s - along * axis
        # τ − along, which would cancel for a point that is near the axis.
        deficits = ops.where(
            along > 0, (1 + dot(across, across)) / (tau + ops.abs(along)), tau - along
        )
        size2 = weighted_sum(weights, deficits) * weighted_sum(weights, tau + along)
        depth = weighted_sum(weights, ops.arcsinh(length(s)))
        return self._point(clip_length(space * ops.rsqrt(size2), ops.sinh(depth)) * self._radius(s))

    def _mean_resolution(self, mean: Tensor) -> Tensor:
        """It is NaN well beyond `DEEPEST`, where the gradient of a search is mostly rounding."""
        depth = self._tau(_spatial(mean))
        rounding = constant(8 * epsilon(dtype_of(mean)), mean) * depth * self._radius(mean)
        return nan_where(depth > constant(2 * DEEPEST[dtype_of(mean)], mean), rounding)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.exp0(noise * self._noise_scale(_spatial(noise)))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        s = _spatial(x)
        time = length(ops.concatenate([ops.zeros_like(s[..., :1]) + self._radius(s), s], axis=-1))
        return (ops.abs(x[..., :1] - time) <= atol + rtol * time) & every(ops.isfinite(x))

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        time, tau = x[..., :1] / self._radius(x), self._tau(_spatial(x))
        is_padding = ops.equal(time, 0) & ops.equal(tau, 1)  # Zeros stand for the origin.
        return (ops.abs(time / tau - 1) > SLACK) & ~is_padding

    def _is_tangent(self, x: Tensor, u: Tensor, atol: float, rtol: float) -> Tensor:
        return self._close(self._tangent(_spatial(x), _spatial(u)), u, atol, rtol)

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        if dtype != "float16":
            return ops.cast(x, dtype)
        return ops.cast(self._point(clip_length(_spatial(x), constant(1e4, x))), dtype)


@memoized
def _spatial(x: Tensor) -> Tensor:
    return x[..., 1:]


class _HyperboloidKernel(FusedKernel):
    """The hyperboloid's fused kernel, which splits each tangent into two parts.

    The spatial part `u` is `radial · s + rest`, where `radial = c s·u / τ²`.
    Then `⟨u, u′⟩ = rest·rest′ + radial · radial′ / c`, which cancels at no depth.
    """

    def __init__(self, c: float, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        self.c = c
        root = c**0.5

        def products(x: Tensor, g: Tensor, v: Tensor | None) -> tuple[Tensor, ...]:
            t, g0 = x[..., :1], g[..., :1]
            tau2 = 1 + c * ops.relu(row_dot(x, x) - t * t)
            tau = ops.sqrt(nan_where(c * t * t > 2 * tau2, tau2))  # A wrong time swamps |s|².
            along = c * row_dot(x, g) + g0 * (root * tau - c * t)
            time_term = g0 * root / tau
            rest = native.with_first_column(native.combine([(time_term, x)], g), None)
            found = tau, along, g0, along - time_term, row_dot(rest, rest)
            if v is None:
                return *found, *[ops.zeros_like(t)] * 3
            radial = c * (row_dot(x, v) - t * v[..., :1]) / tau2
            rest = native.combine([(-radial, x)], v)  # Its time is 0 but for rounding.
            rest2 = ops.relu(row_dot(rest, rest) - ops.square(v[..., :1] - radial * t))
            return *found, radial, rest2, row_dot(g, v) + g0 * (radial * tau / root - v[..., :1])

        found = native.map_rows(products, x, g, v)
        self.tau, self.along, self.normal, self.r_radial, r2, self.v_radial, v2, self.rv = found
        self.rr, self.vv = r2 + ops.square(self.r_radial) / c, v2 + ops.square(self.v_radial) / c

    def retr_transp(
        self, u: TangentCoefficients, w: TangentCoefficients
    ) -> tuple[LinearCombination, LinearCombination]:
        c, tau = self.c, self.tau
        u_radial, w_radial = (
            native.fusion_barrier(t.r * self.r_radial + t.v * self.v_radial) for t in (u, w)
        )
        # Inwards, a longer step cancels the point or its tangent.
        angle2 = c * self._length2(u, w, self.normal, longest=0.5 / c**0.5)
        # For an angle up to 1/2, the first terms left out are below rounding.
        sinhc = native.fusion_barrier(1 + angle2 / 6 * (1 + angle2 / 20 * (1 + angle2 / 42)))
        cosh_less_1 = angle2 / 2 * (1 + angle2 / 12 * (1 + angle2 / 30 * (1 + angle2 / 56)))
        reached = tau * (1 + cosh_less_1 + sinhc * u_radial)
        # So far out, τ is the length of the spatial part in radii.
        limit = ops.maximum(tau, DEEPEST["float32"])
        end_tau = ops.where(reached > limit * (1 + slack("float32")), limit, reached)
        kept = end_tau / reached
        growth, step_scale = (kept - 1) + kept * cosh_less_1, kept * sinhc
        # Down to the origin, which takes `drop · s` from `w`, and up to the new point.
        drop = w_radial * tau / (1 + tau)
        turn = c * self.inner(u, w) + u_radial * drop * tau
        height = (1 + growth) * w_radial * tau + step_scale * turn
        lift = height / (1 + end_tau)
        change = self._sum(growth, (step_scale, u))
        transported = self._sum(lift * (1 + growth) - drop, (1, w), (lift * step_scale, u))
        return change._replace(first=end_tau / c**0.5), transported._replace(first=height / c**0.5)
