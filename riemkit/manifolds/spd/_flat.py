"""Geometries of positive definite matrices that a logarithm makes flat."""

import abc
from typing import Protocol, Self

from riemkit.backend import Tensor
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.spd._base import SPD
from riemkit.manifolds.spd._saturation import saturate
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._norms import dot, length


class Chart(Protocol):
    """A global isometry, the logarithm, from the manifold to a Euclidean space.

    An instance holds a batch of points and their factorisations. `u` is a tangent at them, and `w`
    a change of their logarithm.
    """

    def value(self) -> Tensor:
        """The logarithm of the points."""

    def differential(self, u: Tensor) -> Tensor:
        """The change of the logarithm along `u`."""

    def isometry(self, u: Tensor) -> Tensor:
        """`differential` in whichever orthonormal basis is cheapest."""

    def inverse_differential(self, w: Tensor) -> Tensor:
        """The inverse of `differential`."""

    def pull_gradient(self, g: Tensor) -> Tensor:
        """The Euclidean gradient `g` in the chart: the transpose of `inverse_differential`."""

    def pull_change(self, g: Tensor, u: Tensor) -> Tensor:
        """The change of `pull_gradient(g)` along `u`, for a constant `g`."""

    def difference(self, other: Self) -> Tensor:
        """`other.value() − value()`, to its own relative accuracy."""

    def translate(self, w: Tensor) -> Tensor:
        """The points whose logarithm is `value() + w`."""


class FlatSPD(SPD):
    """A geometry that is Euclidean in the values of a `Chart`."""

    @abc.abstractmethod
    def _chart_at(self, x: Tensor) -> Chart: ...

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """The tangent `r` with `inner(x, r, v) == sum(g * v)` for every symmetric `v`."""
        chart = self._chart_at(x)
        return chart.inverse_differential(chart.pull_gradient(g))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """The tangent that changes the logarithm as `u` changes the cost's gradient in it."""
        chart = self._chart_at(x)
        return chart.inverse_differential(chart.pull_gradient(ehess) + chart.pull_change(egrad, u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The same as `ptransp`."""
        return self.ptransp(x, y, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent that changes the logarithm of `x` by its difference from that of `y`."""
        chart = self._chart_at(x)
        return chart.inverse_differential(chart.difference(self._chart_at(y)))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The tangent at `y` that changes the logarithm as `v` does at `x`."""
        return self._chart_at(y).inverse_differential(self._chart_at(x).differential(v))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The matrix whose logarithm is the mean of those of `x` and `y`."""
        chart = self._chart_at(x)
        return saturate(chart.translate(chart.difference(self._chart_at(y)) / 2))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The Frobenius distance between the logarithms of `x` and `y`."""
        return self._per_point(length(self._chart_at(x).difference(self._chart_at(y)), 2), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        w = self._chart_at(x).difference(self._chart_at(y))
        return self._per_point(dot(w, w, 2), keepdims)

    def _metric_factor(self, x: Tensor) -> Linear:
        return self._chart_at(x).isometry

    def _chart(self, x: Tensor) -> Tensor:
        return self._chart_at(x).value()

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        average = weighted_sum(weights, self._chart(points))
        return saturate(self._chart_at(self.origin_like(average)).translate(average))

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        chart = self._chart_at(x)
        return chart.translate(chart.differential(u))
