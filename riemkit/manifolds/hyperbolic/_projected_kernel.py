"""The fused kernel of `Stereographic` for a curvature `k >= 0`."""

import math

from riemkit.backend import Tensor, native, ops
from riemkit.manifolds._fused import FusedKernel, LinearCombination, TangentCoefficients, row_dot
from riemkit.manifolds.hyperbolic._projected_sphere import POLAR
from riemkit.numerics._scalar import nan_where, nonzero

_WIDEST_GAP = 1e6  # Gradients shrink as `1 + k|x|²` grows, and their squares could underflow.


class ProjectedKernel(FusedKernel):
    """`ProjectedSphere.retr` and `transp`. `xv` is the Euclidean product `x·v`, and so on."""

    def __init__(self, k: float, x: Tensor, g: Tensor, v: Tensor | None) -> None:
        def products(x: Tensor, g: Tensor, v: Tensor | None) -> tuple[Tensor, ...]:
            pairs = (x, x), (x, g), (g, g), (x, v), (g, v), (x if v is None else v, v)
            return tuple(row_dot(a, b) for a, b in pairs)

        def from_dots(xx: Tensor, xg: Tensor, gg: Tensor, *with_v: Tensor) -> tuple[Tensor, ...]:
            return xx, xg, gg, *(with_v or [0 * xx] * 3)

        found = native.from_row_dots(from_dots, *([x, g] if v is None else [x, g, v]))
        self.xx, xg, gg, self.xv, self.rv, vv = found or native.map_rows(products, x, g, v)
        self.k, gap = k, 1 + k * self.xx
        self.gap = nan_where(gap > _WIDEST_GAP, gap)
        self.scale = ops.square(self.gap / 2)
        self.rr, self.vv, self.xr = self.scale * gg, vv / self.scale, self.scale * xg

    def retr_transp(
        self, u: TangentCoefficients, w: TangentCoefficients
    ) -> tuple[LinearCombination, LinearCombination]:
        xx, is_polar = self.xx, self.k * self.xx > POLAR
        is_plain = not self.k or native.is_known(~is_polar)
        longest = 2 / math.sqrt(self.k) if self.k > 1e-60 else math.inf
        if not is_plain:  # Terms of a quarter of `x` cancel nothing in `x − u`.
            longest = ops.where(is_polar, ops.sqrt(xx) / (2 * self.gap), longest)
        uu = self.scale * self._length2(u, w, 0.0, longest)
        xu, xw = (t.r * self.xr + t.v * self.xv for t in (u, w))
        if is_plain:
            ratio = (self.gap + self.k * (2 * xu + uu)) / self.gap
            step = LinearCombination(None, u.r * self.scale, u.v)
            return step, LinearCombination(None, ratio * w.r * self.scale, ratio * w.v)
        # In the inverted chart, `w` is mirrored along `x − u` and then along `x`.
        end2, inverts = nonzero(xx - 2 * xu + uu, ~is_polar), ops.cast(is_polar, "float32")
        stretch = nonzero(xx / end2, ~is_polar)
        first = inverts * 2 * (xw - self.scale * self.inner(u, w)) / end2
        second = inverts * 2 * (xw - first * (xx - xu)) / nonzero(xx, ~is_polar)
        ratio = (1 + self.k * ops.where(is_polar, stretch * xx, xx + 2 * xu + uu)) / self.gap
        carried = self._sum(-ratio * (first + second), (ratio, w), (ratio * first, u))
        return self._sum(-inverts * uu / end2, (stretch, u)), carried
