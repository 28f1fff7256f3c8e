"""What lies at the end of a step, with the rounding of the cost allowed for."""

import functools
import math
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._norms import dot
from riemkit.solvers._batch import select
from riemkit.solvers._method import Outcome, Point, Scale, Trial
from riemkit.solvers._space import Space

# A step may end where the metric is this many times as fine. Near the edge of an open set, such as
# the ball, every gradient is small, so a step that jumped there would seem to have converged.
_STRETCH = 30.0


class Move(NamedTuple):
    """A step, its end, and a stack of tangents there: the step, the old gradient, and others."""

    step: Tensor
    end: Tensor
    arrived: Tensor

    def arrived_step(self) -> Tensor:
        return self.arrived[0]

    def swing(self, end: Point) -> Tensor:
        """The change of the gradient over the step, as a tangent at its end."""
        return end.gradient - self.arrived[1]

    def carried(self) -> Tensor:
        """The tangents that the method asked to have carried along."""
        return self.arrived[2:]


def measured(space: Space, x: Tensor, cost: Tensor, egrad: Tensor) -> Point:
    gradient = space.manifold.egrad2rgrad(x, egrad)
    return Point(x, cost, gradient, space.norm(x, gradient), dot(ops.abs(x), ops.abs(egrad)))


def is_finite(point: Point) -> Tensor:
    return ops.isfinite(point.cost) & ops.isfinite(point.norm)


def rounding(space: Space, point: Point) -> Tensor:
    """What rounding can change the cost by, as far as its value and gradient show."""
    return 8 * space.epsilon * (ops.abs(point.cost) + point.leverage)


def cancellation(space: Space, scale: Scale) -> Tensor:
    """What it can add through terms of the cost that cancel."""
    return 2 * space.epsilon * scale.curvature * scale.size * scale.size


def trial_of(
    space: Space, start: Point, scale: Scale, least_cost: Tensor, move: Move, end: Point
) -> Trial:
    outcome = functools.partial(_outcome, space, start, scale, least_cost, move, end)
    return Trial(end, move.arrived_step(), move.swing(end), move.carried(), outcome)


def _outcome(
    space: Space, start: Point, scale: Scale, least_cost: Tensor, move: Move, end: Point
) -> Outcome:
    """A change of the cost that rounding would hide is taken from the slopes.

    Values resolve a minimum only to the root of epsilon, and slopes to epsilon. The idea is that of
    Hager and Zhang's approximate Wolfe conditions (2005).
    """
    step, arrived = move.step, move.arrived_step()
    first_slope, length2 = space.inners(start.x, (start.gradient, step), (step, step))
    slope, stretched2 = space.inners(end.x, (end.gradient, arrived), (step, step))
    by_values, by_slopes = end.cost - start.cost, (first_slope + slope) / 2
    # Over a short step the slopes are so accurate that a worse rounding can be allowed for.
    allowance = select(length2 <= scale.size * scale.size / 1024, space.full(64), space.full(1))
    noise = allowance * rounding(space, start) + cancellation(space, scale)
    is_hidden = (ops.abs(end.cost - least_cost) <= noise) & (ops.abs(by_slopes) <= noise)
    is_allowed = is_finite(end) & (stretched2 <= _STRETCH**2 * length2)
    extent, bend = ops.abs(step), end.x - start.x - step
    # One sum each for |step| <= epsilon |x|, over the coordinates that move, and 2 |bend| > |step|.
    is_tiny = dot(extent, extent - space.epsilon * ops.abs(start.x)) <= 0
    is_bent = dot(2 * bend - step, 2 * bend + step) > 0
    return Outcome(
        slope=slope,
        change=select(is_allowed, select(is_hidden, by_slopes, by_values), space.full(math.inf)),
        is_tiny=is_tiny,
        is_bent=is_bent & ~is_tiny,
    )
