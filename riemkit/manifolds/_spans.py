"""Short steps on the sphere, the ball and the hyperboloid, from the dot products of three vectors.

A point `x`, its gradient `g` and a tangent `v` span a space that no step and no transport of these
geometries leaves. So a table is read once for its dot products, the geometry is done on a few
numbers for each row, and the results are written as combinations of the rows. The formulas are
those of each manifold's `egrad2rgrad`, `inner` and `retr_transp`, for float32.

Dot products lose accuracy where the terms of a combination cancel. A row for which they might
gives NaN, and the caller takes the manifold's own methods.
"""

import abc
import functools
import operator
from typing import Any, NamedTuple

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import epsilon
from riemkit.manifolds._hyperbolic_edge import DEEPEST, MARGIN, slack
from riemkit.manifolds._hyperboloid import Hyperboloid
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._poincare import Poincare
from riemkit.manifolds._sphere import Sphere
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import nan_where

_EPSILON, _SLACK = epsilon("float32"), slack("float32")
_SHORTEST = 1e-13  # A square may underflow, so no vector counts as shorter than this.
# A combination is off by a rounding of its longest term. So in a step, no term may be longer than
# this many radii; nor, in a tangent, the gradient's normal part this many times the tangent.
_LONGEST_TERM, _MOST_NORMAL = 4, 64


class Tangent(NamedTuple):
    """Two factors: `r` of the Riemannian gradient, and `v` of the given tangent."""

    r: Tensor
    v: Tensor


class Combination(NamedTuple):
    """Factors of the given rows, where None is 0. `first` replaces the first coordinate."""

    x: Tensor
    g: Tensor
    v: Tensor
    first: Tensor | None = None

    def of(self, x: Tensor, g: Tensor, v: Tensor | None) -> Tensor:
        """The sum, before `first` is put in."""
        pairs = (self.x, x), (self.g, g), (self.v, v)
        terms = (factor * row for factor, row in pairs if not (factor is None or row is None))
        return functools.reduce(operator.add, terms)


class Span(abc.ABC):
    """The geometry of each row. Without a tangent, `v` is None and counts as zero."""

    # Set by a subclass: the Riemannian gradient is `scale g + along x`, and `rr`, `rv` and `vv`
    # are the inner products of it and `v`.
    scale: Tensor = 1.0
    along: Tensor = 0.0
    rr: Tensor
    rv: Tensor
    vv: Tensor

    @abc.abstractmethod
    def __init__(self, manifold: Any, x: Tensor, g: Tensor, v: Tensor | None) -> None: ...

    @abc.abstractmethod
    def retr_transp(self, u: Tangent, w: Tangent) -> tuple[Combination, Combination]:
        """`retr(x, u) − x`, and `w` at the new point. `first` is a coordinate, not its change."""

    def inner(self, a: Tangent, b: Tangent) -> Tensor:
        return a.r * (b.r * self.rr + b.v * self.rv) + a.v * (b.r * self.rv + b.v * self.vv)

    def _length2(self, u: Tangent, w: Tangent, normal: Tensor, longest: float) -> Tensor:
        """⟨u, u⟩, or NaN if the terms of `u` or `w` are too long. `g` has the `normal` part."""
        r_size, v_size = ops.sqrt(self.rr) + _SHORTEST, ops.sqrt(self.vv) + _SHORTEST
        u_size, w_size = (ops.abs(t.r) * r_size + ops.abs(t.v) * v_size for t in (u, w))
        reach = u_size + ops.abs(u.r * normal) / _LONGEST_TERM
        is_tangent = ops.abs(w.r * normal) <= _MOST_NORMAL * w_size
        return native.stored(nan_where(~((reach <= longest) & is_tangent), self.inner(u, u)))

    def _sum(self, x: Tensor, *terms: tuple[Tensor, Tangent]) -> Combination:
        """A multiple of the point, plus multiples of tangents."""
        r, v = (sum(factor * tangent[i] for factor, tangent in terms) for i in range(2))
        return Combination(x + r * self.along, r * self.scale, v)


class _SphereSpan(Span):
    def __init__(self, manifold: Sphere, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        def products(x: Tensor, g: Tensor, v: Tensor | None) -> tuple[Tensor, ...]:
            xg = _dot(x, g)
            r = g - xg * x  # Near an optimum, |g|² − (x·g)² would cancel.
            return (
                _dot(x, x),
                xg,
                _dot(r, r),
                _dot(x, v),
                _dot(g, v),
                _dot(x if v is None else v, v),
            )

        xx, xg, self.rr, self.xv, gv, self.vv = native.map_rows(products, x, g, v)
        self.xx = nan_where(ops.abs(xx - 1) > 0.01, xx)  # Not on the sphere.
        self.along, self.xr, self.rv = -xg, xg * (1 - xx), gv - xg * self.xv

    def retr_transp(self, u: Tangent, w: Tangent) -> tuple[Combination, Combination]:
        xu, xw = (t.r * self.xr + t.v * self.xv for t in (u, w))
        length2 = self.xx + 2 * xu + self._length2(u, w, self.along, longest=1)
        length2 = nan_where(length2 < 0.5, length2)  # A `v` that is not tangent cancels `x`.
        shrink, lean = 1 / ops.sqrt(length2), -(xw + self.inner(u, w)) / length2
        return self._sum(shrink - 1, (shrink, u)), self._sum(lean, (1, w), (lean, u))


class _BallSpan(Span):
    """The new point's gap is measured, in fewer passes than the products with `v` would take."""

    def __init__(self, manifold: Poincare, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        self.c, self.rows = -manifold.curvature, (x, g, v)
        gap, gg = native.map_rows(lambda x, g: (self._gap(x), _dot(g, g)), x, g)
        self.gap = nan_where(gap < _EPSILON, gap)
        self.scale = ops.square(self.gap / 2)
        self.rr = self.scale * gg

    @functools.cached_property  # Few rules ask for these two.
    def rv(self) -> Tensor:
        return native.map_rows(lambda _, g, v: _dot(g, v), *self.rows)

    @functools.cached_property
    def vv(self) -> Tensor:
        return (
            native.map_rows(lambda x, _, v: _dot(x if v is None else v, v), *self.rows) / self.scale
        )

    def retr_transp(self, u: Tangent, w: Tangent) -> tuple[Combination, Combination]:
        def end_gap(step: Combination, x: Tensor, g: Tensor, v: Tensor | None) -> Tensor:
            return self._gap(x + step.of(x, g, v))

        step = Combination(None, native.stored(u.r * self.scale), u.v)
        gap, least = native.map_rows(end_gap, step, *self.rows), 1 - (1 - MARGIN["float32"]) ** 2
        # From far outside, or from long terms that cancel, rounding could cross the margin.
        is_far = (gap < -1) | ~(self.c * self.scale * self.rr * u.r * u.r < _LONGEST_TERM**2)
        gap = nan_where(is_far, gap)
        is_out = gap < least - 2 * _SLACK  # Twice, as a gap goes by the square of a length.
        excess = ops.where(is_out, (least - gap) / (1 - gap), 0)
        cut = -excess / (1 + ops.sqrt(1 - excess))  # The factor that saturates, less 1.
        ratio = ops.where(is_out, least, gap) / self.gap
        return self._sum(cut, (1 + cut, u)), self._sum(0, (ratio, w))._replace(x=None)

    def _gap(self, x: Tensor) -> Tensor:
        return self.c * native.shortfall(x, 1 / self.c)


class _HyperboloidSpan(Span):
    """A tangent with the spatial part `u` is `share · s + rest`, where `share = c s·u / τ²`.

    Then `⟨u, u′⟩ = rest·rest′ + share · share′ / c`, which cancels at no depth.
    """

    def __init__(self, manifold: Hyperboloid, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        c = self.c = -manifold.curvature
        root = c**0.5

        def products(x: Tensor, g: Tensor, v: Tensor | None) -> tuple[Tensor, ...]:
            t, g0 = x[..., :1], g[..., :1]
            tau2 = 1 + c * ops.relu(_dot(x, x) - t * t)
            tau = ops.sqrt(nan_where(c * t * t > 2 * tau2, tau2))  # A wrong time swamps |s|².
            along = c * _dot(x, g) + g0 * (root * tau - c * t)
            pull = g0 * root / tau
            rest = (g + pull * x) * ops.cast(ops.arange(x.shape[-1]) > 0, "float32")
            found = tau, along, g0, along - pull, _dot(rest, rest)
            if v is None:
                return *found, *[ops.zeros_like(t)] * 3
            share = c * (_dot(x, v) - t * v[..., :1]) / tau2
            rest = v - share * x  # Its time is 0 but for rounding.
            rest2 = ops.relu(_dot(rest, rest) - ops.square(v[..., :1] - share * t))
            return *found, share, rest2, _dot(g, v) + g0 * (share * tau / root - v[..., :1])

        found = native.map_rows(products, x, g, v)
        self.tau, self.along, self.normal, self.r_share, r2, self.v_share, v2, self.rv = found
        self.rr, self.vv = r2 + ops.square(self.r_share) / c, v2 + ops.square(self.v_share) / c

    def retr_transp(self, u: Tangent, w: Tangent) -> tuple[Combination, Combination]:
        c, tau = self.c, self.tau
        u_share, w_share = (native.stored(t.r * self.r_share + t.v * self.v_share) for t in (u, w))
        # Inwards, a longer step cancels the point or its tangent.
        angle2 = c * self._length2(u, w, self.normal, longest=0.5 / c**0.5)
        # For an angle up to 1/2, the first terms left out are below rounding.
        sinhc = native.stored(1 + angle2 / 6 * (1 + angle2 / 20 * (1 + angle2 / 42)))
        cosh_less_1 = angle2 / 2 * (1 + angle2 / 12 * (1 + angle2 / 30 * (1 + angle2 / 56)))
        reached = tau * (1 + cosh_less_1 + sinhc * u_share)
        # So far out, τ is the length of the spatial part in radii.
        limit = ops.maximum(tau, DEEPEST["float32"])
        end_tau = ops.where(reached > limit * (1 + _SLACK), limit, reached)
        kept = end_tau / reached
        growth, stride = (kept - 1) + kept * cosh_less_1, kept * sinhc
        # Down to the origin, which takes `drop · s` from `w`, and up to the new point.
        drop = w_share * tau / (1 + tau)
        turn = c * self.inner(u, w) + u_share * drop * tau
        height = (1 + growth) * w_share * tau + stride * turn
        lift = height / (1 + end_tau)
        change = self._sum(growth, (stride, u))
        carried = self._sum(lift * (1 + growth) - drop, (1, w), (lift * stride, u))
        return change._replace(first=end_tau / c**0.5), carried._replace(first=height / c**0.5)


def _dot(a: Tensor, b: Tensor | None) -> Tensor:
    """Stored, as XLA's kernel for sums is slow at any arithmetic on columns that it takes in."""
    return ops.zeros_like(a[..., :1]) if b is None else native.stored(dot(a, b))


def span_of(manifold: Manifold | None) -> type[Span] | None:
    """The class for exactly this geometry: a subclass may have other formulas."""
    spans: dict[type, type[Span]] = {
        Sphere: _SphereSpan,
        Poincare: _BallSpan,
        Hyperboloid: _HyperboloidSpan,
    }
    return spans.get(type(manifold))
