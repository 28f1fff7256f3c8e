"""Evaluate the cost around the point where a descent has ended, for tests that run in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._certificate import reach
from riemkit.solvers._space import Space, finite_or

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
        evaluate: `take_step`, the cost and `pack_sample`, from one NumPy array to another.
        x: The points.
        dtype: That in which the cost is computed.
        least_unit: The unit of a coordinate that is smaller than this. A larger one is its own.
        given_units: Where positive, the unit of a coordinate whatever its size.
        generic: A pseudorandom tangent, with a component of about 1 along each direction.
    """

    def __init__(
        self,
        evaluate: Callable[[Array], Array],
        x: Array,
        dtype: str,
        least_unit: Array,
        given_units: Array,
        generic: Array,
    ) -> None:
        self._evaluate, self.x, self.dtype, self.generic = evaluate, x, dtype, generic
        self.epsilon = float(np.finfo(dtype).eps)
        self.units = np.where(given_units > 0, given_units, np.maximum(np.abs(x), least_unit))
        self.centre = self.sample(generic, 0.0, np.zeros(len(x), bool))

    def around(self, x: Array) -> "Neighbourhood":
        """The same for points that are close to these."""
        return Neighbourhood(self._evaluate, x, self.dtype, self.units, 0, self.generic)

    def sample(self, direction: Array, fraction: Array, active: Array) -> Sample:
        """The end of one step for each problem. One that is not `active` stays at `x`."""
        direction = direction / np.abs(direction).max(axis=1, keepdims=True)
        moves = active & np.isfinite(direction).all(axis=1)
        fractions = np.where(moves, fraction, 0.0)[:, None]
        request = [self.x, self.units, np.where(moves[:, None], direction, 0.0), fractions]
        packed = self._evaluate(np.concatenate(request, axis=1, dtype=self.dtype)).astype("float64")
        vectors = packed[:, :-1].reshape(len(packed), 5, -1).swapaxes(0, 1)
        return Sample._make([*vectors, packed[:, -1]])

    def extent(self, step: Array) -> Array:
        """The largest change that `step` makes to a coordinate, in that coordinate's unit."""
        return np.abs(step / self.units).max(axis=1)

    def overall_extent(self, step: Array) -> Array:
        """The same in the largest unit, whose rounding reaches the other coordinates too."""
        return np.abs(step).max(axis=1) / self.units.max(axis=1)

    def rounding(self, sample: Sample) -> Array:
        """The rounding error of a cost, as far as its value and gradient show."""
        return self.epsilon * (np.abs(sample.cost) + np.abs(sample.end * sample.egrad).sum(axis=1))


def take_step(space: Space, request: Tensor) -> Tensor:
    """The end of the step that `Neighbourhood.sample` asks for."""
    x, units, direction, fraction = _unpack(space, request)
    once = space.proju(x, direction)
    u = space.proju(x, once)
    # A tangent survives a second projection; rounding noise does not.
    moves = (fraction > 0) & (2 * space.norm(x, u) > space.norm(x, once))
    step = ops.where(
        moves, finite_or(fraction * reach(space, x, units, u) * u, 0), ops.zeros_like(u)
    )
    end = space.retr(x, space.damp_step(x, step))
    return ops.where(moves & ops.all(ops.isfinite(end), axis=-1, keepdims=True), end, x)


def pack_sample(space: Space, request: Tensor, end: Tensor, cost: Tensor, egrad: Tensor) -> Tensor:
    """The fields of a `Sample` in one array, as each result adds to the time of a compiled call."""
    x = _unpack(space, request)[0]
    step, gradient = space.proju(x, end - x), space.proju(x, space.egrad2rgrad(end, egrad))
    return ops.concatenate([end, step, space.lower(x, step), gradient, egrad, cost[..., None]], -1)


def dot(u: Array, v: Array) -> Array:
    return np.einsum("...i,...i->...", u, v)


def _unpack(space: Space, request: Tensor) -> list[Tensor]:
    return [request[..., i * space.size : (i + 1) * space.size] for i in range(4)]
