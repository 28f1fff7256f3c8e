"""Fused kernels: a whole optimizer step on a table, from a few dot products of each row.

The sphere, the ball and the hyperboloid each have one, beside their formulas.

A point `x`, its gradient `g` and a tangent `v` span a space that no step and no transport of these
geometries leaves. So a table is read once for its dot products, the geometry is done on a few
numbers for each row, and the results are written as combinations of the rows. The formulas are
those of each manifold's `egrad2rgrad`, `inner` and `retr_transp`, for float32.

Dot products lose accuracy where the terms of a combination cancel. A row for which they might
gives NaN, and the caller takes the manifold's own methods.
"""

import abc
from typing import NamedTuple

from riemkit.backend import Tensor, native, ops
from riemkit.numerics._scalar import nan_where

_SHORTEST = 1e-13  # A square may underflow, so no vector counts as shorter than this.
# A combination is off by a rounding of its longest term. So in a step, no term may be longer than
# this many radii; nor, in a tangent, the gradient's normal part this many times the tangent.
LONGEST_TERM, _MOST_NORMAL = 4, 64


class TangentCoefficients(NamedTuple):
    """The tangent `r · (the Riemannian gradient) + v · (the tangent to transport)`."""

    r: Tensor
    v: Tensor


class LinearCombination(NamedTuple):
    """The coefficients of the point `x`, the gradient `g` and the tangent `v` in each row.

    None stands for 0. `first`, if not None, is the value of the result's first coordinate.
    """

    x: Tensor
    g: Tensor
    v: Tensor
    first: Tensor | None = None

    def of(self, x: Tensor, g: Tensor, v: Tensor | None) -> Tensor:
        """The combination of these rows. It is for the caller to write `first` into it."""
        pairs = (self.x, x), (self.g, g), (self.v, v)
        return native.combine([(f, rows) for f, rows in pairs if not (f is None or rows is None)])


class FusedKernel(abc.ABC):
    """A geometry's operations on `TangentCoefficients`, for one table. A missing `v` is zero."""

    # Set by a subclass: the Riemannian gradient is `scale g + along x`, and `rr`, `rv` and `vv`
    # are the inner products of it and `v`.
    scale: Tensor = 1.0
    along: Tensor = 0.0
    rr: Tensor
    rv: Tensor
    vv: Tensor

    @abc.abstractmethod
    def retr_transp(
        self, u: TangentCoefficients, w: TangentCoefficients
    ) -> tuple[LinearCombination, LinearCombination]:
        """The change of the point, `retr(x, u) − x`, and `w` transported to the new point.

        A `first` in the change is the new coordinate itself, not a difference.
        """

    def inner(self, a: TangentCoefficients, b: TangentCoefficients) -> Tensor:
        """The inner product of two tangents, for each row."""
        return a.r * (b.r * self.rr + b.v * self.rv) + a.v * (b.r * self.rv + b.v * self.vv)

    def _length2(
        self, u: TangentCoefficients, w: TangentCoefficients, normal: Tensor, longest: float
    ) -> Tensor:
        """⟨u, u⟩, or NaN for a row whose terms are so long that they might cancel.

        Args:
            u: The step.
            w: The tangent to transport.
            normal: The size of the part of `g` that is normal to the manifold.
            longest: The longest step for which the kernel is accurate.
        """
        r_size, v_size = ops.sqrt(self.rr) + _SHORTEST, ops.sqrt(self.vv) + _SHORTEST
        u_size, w_size = (ops.abs(t.r) * r_size + ops.abs(t.v) * v_size for t in (u, w))
        reach = u_size + ops.abs(u.r * normal) / LONGEST_TERM
        is_tangent = ops.abs(w.r * normal) <= _MOST_NORMAL * w_size
        return native.fusion_barrier(
            nan_where(~((reach <= longest) & is_tangent), self.inner(u, u))
        )

    def _sum(self, x: Tensor, *terms: tuple[Tensor, TangentCoefficients]) -> LinearCombination:
        """A multiple of the point, plus multiples of tangents."""
        r, v = (sum(factor * tangent[i] for factor, tangent in terms) for i in range(2))
        return LinearCombination(x + r * self.along, r * self.scale, v)


def row_dot(a: Tensor, b: Tensor | None) -> Tensor:
    """The dot product of each row, which is 0 without `b`."""
    return ops.zeros_like(a[..., :1]) if b is None else native.row_dot(a, b)
