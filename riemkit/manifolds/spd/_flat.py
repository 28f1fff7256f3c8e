"""Geometries of positive definite matrices that a logarithm makes flat."""

import abc
from typing import Protocol, Self

from riemkit.backend import Tensor
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.spd._base import SPD
from riemkit.manifolds.spd._saturation import saturated
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._norms import dot, length


class Chart(Protocol):
    """The logarithm near a batch of points. `w` is a change of its value."""

    def value(self) -> Tensor: ...

    def push(self, u: Tensor) -> Tensor:
        """The derivative."""

    def frame(self, u: Tensor) -> Tensor:
        """`push` in any orthonormal basis."""

    def pull(self, w: Tensor) -> Tensor:
        """The inverse of `push`."""

    def gradient(self, g: Tensor) -> Tensor:
        """The transpose of `pull`."""

    def offset(self, other: Self) -> Tensor:
        """`other.value() − value()`, to its own relative accuracy."""

    def moved(self, w: Tensor) -> Tensor:
        """The points whose logarithm is `value() + w`."""


class FlatSPD(SPD):
    """A geometry that is Euclidean in the values of a `Chart`."""

    @abc.abstractmethod
    def _at(self, x: Tensor) -> Chart: ...

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """The tangent `r` with `inner(x, r, v) == sum(g * v)` for every symmetric `v`."""
        chart = self._at(x)
        return chart.pull(chart.gradient(g))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The same as `ptransp`."""
        return self.ptransp(x, y, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent that changes the logarithm of `x` by its difference from that of `y`."""
        chart = self._at(x)
        return chart.pull(chart.offset(self._at(y)))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The tangent at `y` that changes the logarithm as `v` does at `x`."""
        return self._at(y).pull(self._at(x).push(v))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The matrix whose logarithm is the mean of those of `x` and `y`."""
        chart = self._at(x)
        return saturated(chart.moved(chart.offset(self._at(y)) / 2), power=2)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The Frobenius distance between the logarithms of `x` and `y`."""
        return self._per_point(length(self._at(x).offset(self._at(y)), 2), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        w = self._at(x).offset(self._at(y))
        return self._per_point(dot(w, w, 2), keepdims)

    def _frame(self, x: Tensor) -> Linear:
        return self._at(x).frame

    def _chart(self, x: Tensor) -> Tensor:
        return self._at(x).value()

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        average = weighted_sum(weights, self._chart(points))
        return saturated(self._at(self.origin_like(average)).moved(average), power=2)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        chart = self._at(x)
        return chart.moved(chart.push(u))
