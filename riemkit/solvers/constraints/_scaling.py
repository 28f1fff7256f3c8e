"""Measure the cost and the constraints near a point, so that no default depends on their units.

Slopes and curvatures come from values on both sides of the point along a few fixed tangents. That
needs no derivative, and costs the same for any number of constraints.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import native
from riemkit.solvers._objective import Oracle
from riemkit.solvers._space import Space

_DIRECTIONS = 12
_STEP = 2.0**-5  # In each coordinate, as a fraction of the unit.
_LEAST_SLOPE = 2.0**-12  # A share of its change over a step, for a zero with no gradient.
_MIXED = 8  # Coordinates count as small if they are so many times less than the unit.
# Other multiples of it are tried for a function that is not finite there, or changes too little.
_SHORTER, _LONGER = (2.0**-5, 2.0**-10, 2.0**-20), (2.0**5, 2.0**10, 2.0**20, 2.0**30)


class Scales(NamedTuple):
    """The scales near a point, in float64. Lengths are in the metric of the manifold.

    Attributes:
        x: The point.
        unit: The typical size of one of its coordinates.
        stretch: The length of a step that changes the coordinates by 1 in the Euclidean norm.
        size: The length within which the functions can be expected to change their course.
        slopes: For each value of a constraint, its change over a unit of length near its zero.
        shares: For each, how much less than `unit` the coordinates are that it depends on, or 1.
        cost_slope, cost_curvature: Those of the cost.
    """

    x: Any
    unit: Any
    stretch: Any
    size: Any
    slopes: Any
    shares: Any
    cost_slope: Any
    cost_curvature: Any


class Sampler:
    """The cost and the constraints around a point of each problem.

    Args:
        oracle: That of the cost alone, for NumPy arrays.
        space: The space on tensors.
        constraints: From a point to the values of all constraints.
        x0: The start.
    """

    def __init__(
        self, oracle: Oracle, space: Space, constraints: Callable[[Any], Any], x0: Any
    ) -> None:
        self._oracle, self._space, self._constraints = oracle, space, constraints
        self._is_curved = not (space.has_ambient_metric or space.has_units)
        self._dim = max(space.manifold.dim((space.size,)), 1)
        # Without a least unit, a minimum at 0 would look ever steeper.
        self._least_unit = np.where(rms(x0) > 0, np.minimum(rms(x0), 1), 1)

    def measure(self, x: Any) -> Scales:
        unit, stretch, length, steps = self._steps(x)
        centre = self._sample(x, math.nan * x)[1]
        slopes, curvatures = np.zeros((2, *centre.shape))
        is_measured, is_finite = np.zeros((2, *centre.shape), bool)
        for multiple in (1, *_SHORTER, *_LONGER):
            is_due = ~is_measured & np.isfinite(centre) & (is_finite == (multiple > 1))
            if not is_due.any() or (multiple > 1 and self._is_curved):
                continue
            first, second = self._differences(x, centre, steps * (_STEP * multiple))
            # Each step has a component of about this length along each of the dimensions.
            width = length * (_STEP * multiple)
            noise = 16 * self._space.epsilon * (abs(centre) + first / _STEP)
            bend = np.where(second > noise, second, 0)
            is_new = is_due & (first + bend > noise)
            slope = np.hypot(first, bend * _LEAST_SLOPE) / width
            slopes = np.where(is_new, slope, slopes)
            curvatures = np.where(is_new, bend / (self._dim * width * width), curvatures)
            is_measured, is_finite = is_measured | is_new, is_finite | np.isfinite(first + second)
        size = length * math.sqrt(self._dim)
        # The slope of a quadratic at its zero, which is of use where its gradient vanishes too.
        at_zero = np.hypot(slopes, np.sqrt(2 * curvatures) * np.sqrt(abs(centre)))
        at_zero = np.where(is_measured, at_zero, np.where(abs(centre) > 0, abs(centre) / size, 1))
        cost = slopes[..., :1], curvatures[..., :1]
        shares = np.ones_like(centre)
        if (is_mixed := unit > _MIXED * self._least_unit).any():
            own = steps * (_STEP * np.maximum(abs(x), self._least_unit) / unit)
            first, second = self._differences(x, centre, own)
            ratio = _MIXED * (first + second) / (at_zero * length * _STEP)
            shares = np.where(is_mixed & (ratio > 0) & (ratio < 1), ratio, 1)
        return Scales(x, unit, stretch, size, at_zero[..., 1:], shares[..., 1:], *cost)

    def distant(self, x: Any) -> Iterator[tuple[Any, Any]]:
        """Points at up to several times the size of `x` from it, with their constraints."""
        steps = self._steps(x)[-1]
        for multiple in (1 / 8, -1 / 4, 1 / 2, -1, 1, -2, 4):
            for step in steps:
                end, values = self._sample(x, multiple * step)
                yield end, values[..., 1:]

    def _steps(self, x: Any) -> tuple[Any, Any, Any, Any]:
        """The `unit`, the `stretch`, a length, and tangents whose components have that length."""
        space, rng = self._space, np.random.default_rng(0)
        count = space.size if space.has_ambient_metric else self._dim
        noise = rng.uniform(-1, 1, (_DIRECTIONS, *[1] * len(space.batch), count))
        noise = (noise + np.sign(noise) / 2 + np.zeros((*space.batch, 1))).astype(x.dtype)
        unit = np.maximum(rms(x), self._least_unit)
        if space.has_ambient_metric:  # A step is projected when it is taken.
            return unit, np.ones_like(unit), unit, noise * unit
        point = native.from_numpy(np.broadcast_to(x, (_DIRECTIONS, *x.shape)).copy(), space.like)
        manifold = space.manifold.unchecked()
        steps = native.to_numpy(
            manifold.from_coordinates(point, native.from_numpy(noise, space.like))
        )
        stretch = math.sqrt(self._dim / space.size) / np.mean(rms(steps), axis=0)
        length = np.minimum(unit * stretch, 1) if self._is_curved else unit * stretch
        return unit, stretch, length, steps * length

    def _sample(self, x: Any, step: Any) -> tuple[Any, Any]:
        """The end of a step, and there the cost followed by the values of the constraints."""
        end = self._oracle.evaluate(x, np.stack([step, 0 * x], dtype=x.dtype)).point
        cost = np.reshape(end.cost, (*self._space.batch, 1))
        return end.x, np.concatenate([cost, self._constraints(end.x)], axis=-1)

    def _differences(self, x: Any, centre: Any, steps: Any) -> tuple[Any, Any]:
        """The typical first and second differences of each function along `steps`."""
        first, second = np.zeros((2, *centre.shape))
        for step in steps:
            ahead, behind = (self._sample(x, side)[1] - centre for side in (step, -step))
            first, second = np.hypot(first, (ahead - behind) / 2), np.hypot(second, ahead + behind)
        return first / math.sqrt(len(steps)), second / math.sqrt(len(steps))


def rms(x: Any) -> Any:
    """The root mean square of each vector, in float64."""
    return np.sqrt(np.mean(np.square(x, dtype="float64"), axis=-1, keepdims=True))
