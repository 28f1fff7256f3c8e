"""Evaluate the cost around the point where a descent has ended, for tests that run in NumPy."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from riemkit.solvers._objective import Oracle
from riemkit.solvers.optimality._certificate import reach

Array: TypeAlias = Any  # In NumPy: float64 vectors `[problem, size]`, or numbers `[problem]`.


class Sample(NamedTuple):
    """The end of a step from `x`. Its tangents are at `x`."""

    end: Array
    step: Array  # As it was taken, after the rounding of `end`.
    lowered: Array  # The metric times `step`: its dot product with a tangent is their inner one.
    gradient: Array  # The Riemannian gradient at `end`.
    egrad: Array  # The Euclidean one.
    cost: Array

    def is_finite(self) -> Array:
        return np.isfinite(self.cost) & np.isfinite(dot(self.gradient, self.lowered))

    def length(self) -> Array:
        return np.sqrt(np.abs(dot(self.step, self.lowered)))


class Neighbourhood:
    """The cost near a point of each problem.

    Steps are given as fractions of the `reach` in their direction.

    Args:
        oracle: The cost, for NumPy arrays.
        x: The points.
        least_unit: The unit of a coordinate that is smaller than this. A larger one is its own.
        given_units: Where positive, the unit of a coordinate whatever its size.
        generic: A pseudorandom tangent, with a component of about 1 along each direction.
    """

    def __init__(
        self, oracle: Oracle, x: Array, least_unit: Array, given_units: Array, generic: Array
    ) -> None:
        self._oracle, self.x, self.generic = oracle, x, generic
        self.dtype, self.epsilon = oracle.space.dtype, oracle.space.epsilon
        self.units = np.where(given_units > 0, given_units, np.maximum(np.abs(x), least_unit))
        self._x, self._units = self._as_vector(x), self._as_vector(self.units)
        self._size = oracle.space.size_of(self._x, self._units)
        self.centre = self.sample(generic, 0.0, np.zeros(len(x), bool))

    def around(self, x: Array) -> "Neighbourhood":
        """The same for points that are close to these."""
        return Neighbourhood(self._oracle, x, self.units, 0, self.generic)

    def sample(self, direction: Array, fraction: Array, active: Array) -> Sample:
        """The end of one step for each problem. One that is not `active` stays at `x`."""
        space, x = self._oracle.space, self._x
        direction = direction / np.abs(direction).max(axis=1, keepdims=True)
        moves = active & np.isfinite(direction).all(axis=1) & (fraction > 0)
        once = space.proju(x, self._as_vector(np.where(moves[:, None], direction, 0.0)))
        u = space.proju(x, once)
        norm = space.norm(x, u)
        # A tangent survives a second projection; rounding noise does not.
        moves = moves & np.ravel(2 * norm > space.norm(x, once))
        longest = np.ravel(reach(space, self._size, self._units, u, norm))
        step = self._as_vector(np.where(moves, fraction * longest, np.nan)[:, None] * u)
        end = self._oracle.evaluate(x, np.stack([step, np.zeros_like(x)])).point
        step, gradient = space.proju(x, end.x - x), space.proju(x, end.gradient)
        vectors = map(self._as_rows, (end.x, step, space.lower(x, step), gradient, end.egrad))
        return Sample._make([*vectors, self._as_rows(end.cost)[:, 0]])

    def extent(self, step: Array) -> Array:
        """The largest change that `step` makes to a coordinate, in that coordinate's unit."""
        return np.abs(step / self.units).max(axis=1)

    def overall_extent(self, step: Array) -> Array:
        """The same in the largest unit, whose rounding reaches the other coordinates too."""
        return np.abs(step).max(axis=1) / self.units.max(axis=1)

    def rounding(self, sample: Sample) -> Array:
        """The rounding error of a cost, as far as its value and gradient show."""
        return self.epsilon * (np.abs(sample.cost) + np.abs(sample.end * sample.egrad).sum(axis=1))

    def _as_vector(self, rows: Array) -> Array:
        return rows.astype(self.dtype, copy=False).reshape(*self._oracle.space.batch, -1)

    def _as_rows(self, vector: Array) -> Array:
        return np.asarray(vector, "float64").reshape(len(self.x), -1)


def dot(u: Array, v: Array) -> Array:
    return np.einsum("...i,...i->...", u, v)
