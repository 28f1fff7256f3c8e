"""The formulas of `Stereographic` for a curvature `k >= 0`.

The point `x` is the projection of `(s, t / √k)` on the sphere of radius `1/√k`, where `s = λx` and
`t = λ − 1`. Seen from `x`, a point at the angle θ has a *cosine* and a *sine*: the vector of length
`sin θ / √k` that points towards it, in the coordinates of `to_coordinates`. Seen from the origin,
those are `t` and `s`. Changing the viewpoint is a rotation, so nothing cancels near infinity.

Short arcs take no root of `k`. So the formulas are smooth through 0, and hold for `k < 0` while no
argument is longer than a quarter of the radius.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds.hyperbolic._saturation import NEAR_INFINITY, within
from riemkit.numerics._close_pairs import refined_sqrt
from riemkit.numerics._compensated import power_of_two
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot, every, largest, length, normalize, some
from riemkit.numerics._pairwise import CANCELLED
from riemkit.numerics._scalar import nonzero, sinc_and_cos_sqrt, small_atanc_sqrt

# Beyond this `k|x|²`, within 56° of infinity, `retr` and `transp` work in the inverted chart.
POLAR = 3.5
_SHORT = 0.6  # The cosine of the longest arc that `small_atanc_sqrt` serves.


def select(condition: Tensor, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> Tensor:
    """`where(condition, first(), second())`. Eager code leaves out a branch that no point takes."""
    if native.is_known(condition):
        return first()
    return second() if native.is_known(~condition) else ops.where(condition, first(), second())


def only(condition: Tensor, u: Tensor) -> Tensor:
    """`u` where `condition` holds and 0 elsewhere, which keeps an unused branch finite."""
    return ops.where(condition, u, ops.zeros_like(u))


class _Point(NamedTuple):
    """`x = z / scale`, where a constant power of two keeps the entries of `z` within two radii."""

    x: Tensor
    z: Tensor
    scale: Tensor
    gap: Tensor  # scale² + k|z|²
    s: Tensor
    factor: Tensor  # λ


class ProjectedSphere(NamedTuple):
    """The methods take checked tensors, and keep the point's axis."""

    k: Tensor

    def projx(self, x: Tensor) -> Tensor:
        return self._shortened(x, NEAR_INFINITY[dtype_of(x)])

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        is_polar = self._dot(x, x) > POLAR

        def inverted() -> Tensor:
            p = self._point(only(is_polar, x))
            end = p.z - p.scale * only(is_polar, u)  # A mirror image of the end in that chart.
            z2, end2, far = dot(p.z, p.z), dot(end, end), self._past_saturation(x)
            is_infinite = self.k * z2 * z2 >= ops.square(far * p.scale) * end2
            end2 = nonzero(end2, is_infinite | ~is_polar)
            y = 2 * dot(p.z, end) / end2 * p.z - z2 / end2 * end
            return ops.where(is_infinite, far * p.z, y / p.scale)

        return self.projx(select(is_polar, inverted, lambda: x + u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        is_polar, p, q = self._dot(x, x) > POLAR, self._point(x), self._point(y)

        def inverted() -> Tensor:
            first = normalize(nonzero(x, ~is_polar), default=x)
            second = normalize(nonzero(y, ~is_polar), default=first)
            mirrored = v - 2 * dot(first, v) * first
            return mirrored - 2 * dot(second, mirrored) * second

        return _rescale(p, q, select(is_polar, inverted, lambda: v))

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        p = self._point(x)
        return self._walk(p, 2 * p.scale / p.gap * (p.scale * u))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        p = self._point(x)
        return self._unroll(*self._arc(p, self._point(y))) * (p.gap / 2 / p.scale) / p.scale

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        p, q = self._point(x), self._point(y)
        u = self._unroll(*self._arc(p, q))
        sinc, cos = sinc_and_cos_sqrt(self._dot(u, u) / 4)
        along = self._dot(u, v) * sinc
        s, t = self._from_view(p, v - along * sinc / 2 * u, -along * cos)
        return _rescale(p, q, self._to_view(q, s, t))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        p = self._point(x)
        return self._walk(p, self._unroll(*self._arc(p, self._point(y))) / 2)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = True) -> Tensor:
        p, q = self._point(x), self._point(y)
        return self._dist(p, q, *self._arc(p, q))

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = True) -> Tensor:
        p, q = self._point(x), self._point(y)
        sine, cos = self._arc(p, q)

        def smooth() -> Tensor:
            u = self._short(sine, cos, ndims=1)
            return dot(u, u)

        is_smooth = self._is_close(p, q) & (cos > _SHORT)
        return select(is_smooth, smooth, lambda: ops.square(self._dist(p, q, sine, cos)))

    def exp0(self, u: Tensor) -> Tensor:
        u = self._clip_angle(u)
        sinc, cos = sinc_and_cos_sqrt(self._dot(u, u))
        return self.projx(sinc / cos * u)

    def log0(self, y: Tensor) -> Tensor:
        q = self._point(y)
        return self._unroll(q.s, q.factor - 1) / 2

    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        q = self._point(y)
        return self._arrive(self._point(x), q.s, self._depth(q, 2 * self.k))

    def to_unit_sphere(self, x: Tensor) -> Tensor:
        """`(t, √k s)`, for `k > 0`."""
        p = self._point(x)
        return _join(p.factor - 1, ops.sqrt(self.k) * p.s)

    def from_unit_sphere(self, x: Tensor) -> Tensor:
        return self.projx(self._project(x[..., 1:] * ops.rsqrt(self.k), x[..., :1]))

    def hyperplane_logits(self, xs: Tensor, offsets: Tensor, normals: Tensor) -> Tensor:
        """A plane is a great sphere, and the sine of the distance is a product with its pole."""
        q, p, size = self._point(xs), self._point(offsets), length(normals)
        size = nonzero(size, ops.equal(size, 0))  # A zero normal still trains.
        s, t = self._from_view(p, normals / size, ops.zeros_like(size))
        sine = matmul(q.s, transpose(s)) - (q.factor - 1) * transpose(dot(p.s, normals / size))
        cos2 = 1 - self.k * sine * sine
        is_clear = cos2 > 0.25

        def near_a_pole() -> Tensor:  # There `cos2` cancels.
            sphere, root = Sphere().unchecked(), ops.sqrt(nonzero(self.k, ~some(~is_clear, 2)))
            points = sphere.projx(_join(q.factor - 1, root * q.s))
            poles = sphere.projx(_join(t / root, s))
            return ops.abs(ops.sin(sphere.pairwise_dist(points, poles)))

        cos = select(is_clear, lambda: ops.sqrt(nonzero(cos2, ~is_clear)), near_a_pole)
        return 2 * transpose(size) * self._length(sine, cos)

    # Under the names that the ball has for them

    def _gap(self, x: Tensor) -> Tensor:
        return 1 + self._dot(x, x)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return every(ops.isfinite(x))

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """From the sine and the cosine of half the angle. Each is recomputed where it is small."""
        p, q = self._point(xs), self._point(ys)
        h, g = self._depth(p), self._depth(q)
        mixed = matmul(p.s, transpose(q.s)) / 2 + 2 * (self.k * h) * transpose(g)
        squares, limits = h + transpose(g) - mixed, np.finfo(dtype_of(xs))

        def half_sine(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
            half = ProjectedSphere(k).dist(x, y) / 2
            return (half * sinc_and_cos_sqrt(k * half * half)[0])[:, 0]

        def half_cos(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
            half = ProjectedSphere(k).dist(x, y) / 2
            return ops.abs(sinc_and_cos_sqrt(k * half * half)[1])[:, 0]

        k, bound = self.k + ops.zeros_like(h), CANCELLED * h + constant(limits.tiny / limits.eps, h)
        sine = refined_sqrt(squares, bound, half_sine, xs, ys, 1, k)
        cos = refined_sqrt(1 - self.k * squares, constant(CANCELLED, h), half_cos, xs, ys, 1, k)
        return 2 * self._length(sine, cos)

    # Between the chart and the sphere

    def _point(self, x: Tensor) -> _Point:
        size = ops.sqrt(ops.relu(ops.stop_gradient(self.k))) * largest(
            ops.abs(ops.stop_gradient(x))
        )
        most = constant(np.finfo(dtype_of(x)).max / 16, x)
        scale = ops.reciprocal(power_of_two(ops.minimum(ops.maximum(size, 1), most)))
        # Without the `where`, XLA would regroup `z * z` for a constant `x`, and square `x` itself.
        z = ops.where(scale < 1, scale * x, x)
        gap = scale * scale + self._dot(z, z)
        weight = 2 * scale / gap
        return _Point(x, z, scale, gap, weight * z, weight * scale)

    def _depth(self, p: _Point, times: Tensor = 1) -> Tensor:
        """A multiple of `(1 − t) / 2k`, the square of half the chord from the origin."""
        is_far = p.factor < 1  # There the derivative of the other form cancels.
        far = (1 - p.factor / 2) / nonzero(self.k, ~is_far)
        return ops.where(is_far, times * far, dot(times * p.z / p.gap, p.z))

    def _project(self, s: Tensor, t: Tensor) -> Tensor:
        """`s / (1 + t)`, where on the far side `1 + t = k|s|² / (1 − t)`."""
        is_far, far = t < 0, self._past_saturation(s)
        factor = ops.where(is_far, self._dot(s, s) / (1 - only(is_far, t)), 1 + t)
        is_infinite = factor * far * far < 2

        def beyond() -> Tensor:  # The direction's derivative has no bound here.
            direction = normalize(ops.stop_gradient(s), default=ops.ones_like(s))
            return far * ops.rsqrt(nonzero(self.k, ~is_infinite)) * direction

        return select(is_infinite, beyond, lambda: s / nonzero(factor, is_infinite))

    def _to_view(self, p: _Point, s: Tensor, t: Tensor) -> Tensor:
        """The sine of `(s, t)`, as seen from `p`."""
        return s - 2 * (self._dot(p.z, s) + p.scale * t) / p.gap * p.z

    def _from_view(self, p: _Point, sine: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
        """The `(s, t)` that is seen from `p` at this sine and cosine."""
        return self._to_view(p, sine, -cos), cos * (p.factor - 1) - self._dot(p.s, sine)

    # Arcs

    def _is_close(self, p: _Point, q: _Point) -> Tensor:
        """Whether the offset is short beside `p.x` or the radius, as it is wherever `k <= 0`."""
        offset = p.scale * q.x - p.z
        return self._dot(offset, offset) < p.gap / 4

    def _arc(self, p: _Point, q: _Point) -> tuple[Tensor, Tensor]:
        """The sine and the cosine of `q`, as seen from `p`."""
        is_close = self._is_close(p, q)

        def from_offset() -> Tensor:
            d = only(is_close, p.scale * q.x - p.z)
            y_gap = p.scale * p.scale + self._dot(p.z + d, p.z + d)
            return 2 * p.scale / y_gap * (d + self._dot(d, d) / p.gap * p.z)

        sine = select(is_close, from_offset, lambda: self._to_view(p, q.s, q.factor - 1))
        return sine, self._dot(p.s, q.s) + (p.factor - 1) * (q.factor - 1)

    def _dist(self, p: _Point, q: _Point, sine: Tensor, cos: Tensor) -> Tensor:
        is_close = self._is_close(p, q)

        def by_chords() -> Tensor:  # Near infinity the view turns fast, which spoils derivatives.
            root = ops.sqrt(nonzero(self.k, is_close))
            to_q = _join(q.factor - p.factor, root * (q.s - p.s))
            to_antipode = _join(q.factor + p.factor - 2, root * (q.s + p.s))
            chords = (length(nonzero(z, is_close)) for z in (to_q, to_antipode))
            return 2 * ops.arctan2(*chords) / root

        return select(is_close, lambda: self._length(length(sine), cos), by_chords)

    def _length(self, sine: Tensor, cos: Tensor) -> Tensor:
        """The length of an arc whose sine is given as a number, with that number's sign."""
        return select(
            cos > _SHORT, lambda: self._short(sine, cos, 0), lambda: self._long(sine, cos)
        )

    def _unroll(self, sine: Tensor, cos: Tensor) -> Tensor:
        """The coordinates of the tangent that spans an arc; for half a turn, one of many."""

        def long() -> Tensor:
            across = nonzero(sine, cos > _SHORT)
            diagonal = ops.ones_like(sine) / constant(math.sqrt(sine.shape[-1]), sine)
            return self._long(length(across), cos) * normalize(across, default=diagonal)

        return select(cos > _SHORT, lambda: self._short(sine, cos, ndims=1), long)

    def _short(self, sine: Tensor, cos: Tensor, ndims: int) -> Tensor:
        tangent = only(cos > _SHORT, sine) / (1 + nonzero(cos, cos <= _SHORT))  # Of half the angle.
        return 2 * small_atanc_sqrt(dot(self.k * tangent, tangent, ndims)) * tangent

    def _long(self, sine: Tensor, cos: Tensor) -> Tensor:
        root = ops.sqrt(nonzero(self.k, cos > _SHORT))
        return ops.arctan2(root * nonzero(sine, cos > _SHORT), cos) / root

    def _walk(self, p: _Point, u: Tensor) -> Tensor:
        """`exp`, for the coordinates of a tangent."""
        u = self._clip_angle(u)
        half2 = self._dot(u, u) / 4
        sinc, cos = sinc_and_cos_sqrt(half2)
        return self._arrive(p, sinc * cos * u, 2 * half2 * sinc * sinc)

    def _arrive(self, p: _Point, sine: Tensor, versine: Tensor) -> Tensor:
        """The point that is seen from `p` at this sine, and at the cosine `1 − versine`."""
        rise = versine * (1 - p.factor) - self._dot(p.s, sine)  # Of λ.
        is_level = ops.abs(rise) < p.factor / 2

        def by_offset() -> Tensor:
            return p.x + (sine - only(is_level, versine) * p.x) / nonzero(
                p.factor + rise, ~is_level
            )

        def by_sphere() -> Tensor:
            return self._project(*self._from_view(p, sine, 1 - versine))

        return self.projx(select(is_level, by_offset, by_sphere))

    # Lengths

    def _dot(self, u: Tensor, v: Tensor) -> Tensor:
        """k u·v, in an order that does not overflow where `k` is tiny."""
        return dot(self.k * u, v)

    def _past_saturation(self, like: Tensor) -> Tensor:
        return constant(2 * NEAR_INFINITY[dtype_of(like)], like)

    def _clip_angle(self, u: Tensor) -> Tensor:
        """A step, shortened to where its rounding error is a radian."""
        return self._shortened(u, 1 / float(np.finfo(dtype_of(u)).eps))

    def _shortened(self, u: Tensor, radii: float) -> Tensor:
        is_long = self._dot(u, u) > constant(radii**2, u)

        def clipped() -> Tensor:
            return within(
                only(is_long, u), constant(radii, u) * ops.rsqrt(nonzero(self.k, ~is_long))
            )

        return select(is_long, clipped, lambda: u + 0 * self.k)  # It has a derivative in `k`.


def _join(t: Tensor, s: Tensor) -> Tensor:
    return ops.concatenate([t, s], axis=-1)


def _rescale(p: _Point, q: _Point, v: Tensor) -> Tensor:
    """`v λ(p) / λ(q)`."""
    ratio = p.scale / q.scale
    return ratio * q.gap / p.gap * (ratio * v)
