"""The unit sphere."""

import dataclasses
import math

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._fused import FusedKernel, LinearCombination, TangentCoefficients, row_dot
from riemkit.manifolds._manifold import SLACK, Manifold
from riemkit.numerics._arc import Arc
from riemkit.numerics._batches import prepend_zero
from riemkit.numerics._chords import Array, Chords, chords, squared_lengths
from riemkit.numerics._circle import planar_mean
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import clip_angle, dot, length, normalize
from riemkit.numerics._pairwise import pairwise_sine
from riemkit.numerics._scalar import cos_sqrt, nan_where, sinc_sqrt, versinc_sqrt


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sphere(Manifold):
    """Unit vectors along the last axis, with the metric of the space around them.

    Examples:
        >>> round(float(Sphere().dist([1.0, 0.0], [0.0, 1.0])), 4)
        1.5708
    """

    ndims = 1
    _points_are = "vectors of length 1"

    def projx(self, x: Tensor) -> Tensor:
        """x / |x|, and the first axis for 0."""
        return normalize(x, default=_axis(x, 0))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − (x·u) x`."""
        return u - dot(x, u) * x

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`proju(x, ehess − (x·egrad) u)`."""
        return self.proju(x, ehess - dot(x, egrad) * u)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the great circle: cos(|u|) x + sinc(|u|) u."""
        u = clip_angle(u, 1)
        angle2 = dot(u, u)
        return self.projx(cos_sqrt(angle2) * x + sinc_sqrt(angle2) * u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent towards `y` whose length is the angle; for `y = −x`, one of many."""
        return self._arc(x, y).log(default=self._any_direction(x))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Rotate the part of `v` that lies along the great circle. It holds at `y = −x` too."""
        u = self.log(x, y)
        angle2 = dot(u, u)
        return v - dot(u, v) * (versinc_sqrt(angle2) * u + sinc_sqrt(angle2) * x)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The angle between `x` and `y`, accurate also near 0 and π."""
        return self._per_point(self._arc(x, y).angle(), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        return self._per_point(self._arc(x, y).angle2(), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` after the reflection that takes `x` to the first axis, without its first entry."""
        return _reflect(x, u)[..., 1:]

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The same reflection of `(0, c)`."""
        return _reflect(x, prepend_zero(c))

    def fused_kernel(self, x: Tensor, g: Tensor, v: Tensor | None) -> FusedKernel:
        """`egrad2rgrad`, `inner` and `retr_transp` from the dot products of each row."""
        return _SphereKernel(x, g, v)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return shape[0] - 1

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        cos = matmul(self.projx(xs), transpose(self.projx(ys)))
        return ops.arctan2(pairwise_sine(cos, self.dist, xs, ys, 1), cos)

    def _chords(self, x: Array) -> Chords:
        squares = squared_lengths(x)
        x = x * (1 / np.sqrt(squares))[:, None]
        off = abs(squares - 1)  # `dist` errs by a fraction of this.
        return chords(x, np.ones_like(off), 2 + 4 * off, is_on=off < SLACK, curvature=1.0)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return ops.abs(ops.norm(x, axis=-1, keepdims=True) - 1) > SLACK

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        if points.shape[-1] == 2:
            return planar_mean(points[..., None], weights, 2 * math.pi)[..., 0]
        return super()._mean_guess(points, weights)

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        return math.pi / 2 if shape[0] > 2 else math.inf

    def _arc(self, x: Tensor, y: Tensor) -> Arc:
        cos = dot(x, y)
        # The offset from the nearer of x and −x is exact where `y − cos * x` would cancel.
        offset = y - ops.where(cos < 0, -x, x)
        once = self.proju(x, offset)
        across = self.proju(x, once)
        # What a second projection removes was rounding along x, which has no direction to give.
        is_noise = (cos < 0) & (length(across) < length(once) / 2)
        return Arc(ops.where(is_noise, ops.zeros_like(across), across), cos)

    def _any_direction(self, x: Tensor) -> Tensor:
        """A unit tangent: towards the first axis, or the last if `x` is close to the first."""
        axis = ops.where(ops.abs(x[..., :1]) < 0.75, _axis(x, 0), _axis(x, -1))
        return normalize(self.proju(x, axis), default=ops.zeros_like(x))


def _axis(x: Tensor, index: int) -> Tensor:
    size = x.shape[-1]
    if native.compiles:  # A constant is quicker to trace. Eager code would copy it from the host.
        return constant(np.arange(size) == index % size, x)
    return ops.cast(native.arange(size, x) == index % size, dtype_of(x))


def _reflect(x: Tensor, u: Tensor) -> Tensor:
    """The Householder reflection of `u` that takes `x` to the far end of the first axis."""
    axis = _axis(x, 0)
    normal = x + ops.where(x[..., :1] < 0, -axis, axis)
    return u - 2 * dot(normal, u) / dot(normal, normal) * normal


class _SphereKernel(FusedKernel):
    """The sphere's fused kernel. `r` is the Riemannian gradient, and `xv` is `x·v`, and so on."""

    def __init__(self, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        def products(x: Tensor, g: Tensor, v: Tensor | None) -> tuple[Tensor, ...]:
            xg = row_dot(x, g)
            r = native.combine([(-xg, x)], g)  # Near an optimum, |g|² − (x·g)² would cancel.
            return (
                row_dot(x, x),
                xg,
                row_dot(r, r),
                row_dot(x, v),
                row_dot(g, v),
                row_dot(x if v is None else v, v),
            )

        def from_dots(xx: Tensor, xg: Tensor, gg: Tensor, *with_v: Tensor) -> tuple[Tensor, ...]:
            # In float64 this difference keeps more digits than `r` has.
            return xx, xg, abs(gg - xg * xg * (2 - xx)), *(with_v or [0 * xx] * 3)

        found = native.from_row_dots(from_dots, *([x, g] if v is None else [x, g, v]))
        xx, xg, self.rr, self.xv, gv, self.vv = found or native.map_rows(products, x, g, v)
        self.xx = nan_where(ops.abs(xx - 1) > 0.01, xx)  # Not on the sphere.
        self.along, self.xr, self.rv = -xg, xg * (1 - xx), gv - xg * self.xv

    def retr_transp(
        self, u: TangentCoefficients, w: TangentCoefficients
    ) -> tuple[LinearCombination, LinearCombination]:
        xu, xw = (t.r * self.xr + t.v * self.xv for t in (u, w))
        length2 = self.xx + 2 * xu + self._length2(u, w, self.along, longest=1)
        length2 = nan_where(length2 < 0.5, length2)  # A `v` that is not tangent cancels `x`.
        shrink, normal_part = 1 / ops.sqrt(length2), -(xw + self.inner(u, w)) / length2
        return self._sum(shrink - 1, (shrink, u)), self._sum(normal_part, (1, w), (normal_part, u))
