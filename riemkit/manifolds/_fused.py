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
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import nan_where

_SHORTEST = 1e-13  # A square may underflow, so no vector counts as shorter than this.
# A combination is off by a rounding of its longest term. So in a step, no term may be longer than
# this many radii; nor, in a tangent, the gradient's normal part this many times the tangent.
LONGEST_TERM, _MOST_NORMAL = 4, 64


class TangentCoefficients(NamedTuple):
    """Two factors: `r` of the Riemannian gradient, and `v` of the given tangent."""

    r: Tensor
    v: Tensor


class LinearCombination(NamedTuple):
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


class FusedKernel(abc.ABC):
    """The geometry of each row. Without a tangent, `v` is None and counts as zero."""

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
        """`retr(x, u) − x`, and `w` at the new point. `first` is a coordinate, not its change."""

    def inner(self, a: TangentCoefficients, b: TangentCoefficients) -> Tensor:
        return a.r * (b.r * self.rr + b.v * self.rv) + a.v * (b.r * self.rv + b.v * self.vv)

    def _length2(
        self, u: TangentCoefficients, w: TangentCoefficients, normal: Tensor, longest: float
    ) -> Tensor:
        """⟨u, u⟩, or NaN if the terms of `u` or `w` are too long. `g` has the `normal` part."""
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
    """Stored, as XLA's kernel for sums is slow at any arithmetic on columns that it takes in."""
    return ops.zeros_like(a[..., :1]) if b is None else native.fusion_barrier(dot(a, b))
