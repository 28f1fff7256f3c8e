"""A line search for the strong Wolfe conditions.

It brackets a minimum and then zooms in, as in Nocedal and Wright, Numerical Optimization, section
3.5.
"""

import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.solvers._control import cond, finite_or, select
from riemkit.solvers._objective import Change, Objective, Point, Trial
from riemkit.solvers._space import Space
from riemkit.solvers.methods._method import first_step_length

SUFFICIENT_DECREASE = 2.0**-10  # The default of c₁.
# Slopes along a retraction are inexact, so after this many trials sufficient decrease is enough.
_WOLFE_TRIALS = 4
_MAX_TRIALS = 50


class Line(NamedTuple):
    """A direction of norm 1 that leads downhill, its slope, and the first length to try."""

    direction: Tensor
    slope: Tensor
    length: Tensor


class Found(NamedTuple):
    """The outcome of a line search.

    Attributes:
        point: The point that it has accepted, or its start if it has failed.
        trial: Its last trial, with the step and the tangents as they are at that point.
        has_failed: Whether no step lowered the cost.
        met_non_finite: Whether the cost was not finite at one of its trials.
        length: The length of the step.
        is_nonlinear: Whether the step ended far from `x + step`.
    """

    point: Point
    trial: Trial
    has_failed: Tensor
    met_non_finite: Tensor
    length: Tensor
    is_nonlinear: Tensor


class _Sample(NamedTuple):
    """The change of the cost, and its slope, at a length along the line."""

    length: Tensor
    change: Tensor
    slope: Tensor


class _Search(NamedTuple):
    length: Tensor  # The one to try next.
    low: _Sample  # The end of the bracket at which the cost still falls.
    high: _Sample  # The other end. Its length is infinite until a minimum is bracketed.
    trials: Tensor
    has_failed: Tensor


class _State(NamedTuple):
    search: _Search
    trial: Trial
    accepts: Tensor
    met_non_finite: Tensor
    is_nonlinear: Tensor


def line_search(
    objective: Objective,
    point: Point,
    step: Tensor,
    tangents: Tensor | None = None,
    *,
    curvature: float = 0.875,
    sufficient_decrease: float = SUFFICIENT_DECREASE,
) -> Found:
    """Find a multiple of `step` that meets the strong Wolfe conditions, for use in a `Method`.

    Args:
        objective: The problem.
        point: Where the line starts.
        step: The first step to try. If it does not lead downhill, the gradient's line is searched.
        tangents: A stack of tangents to transport to the new point.
        curvature: The fraction of the first slope that may remain, c₂. With infinity, any step of
            sufficient decrease is accepted.
        sufficient_decrease: The share of the predicted decrease that a step must achieve, c₁.

    Returns:
        The new `point`, the `trial` that found it, and whether the search `has_failed`.

    Examples:
        >>> from riemkit import minimize
        >>> from riemkit.manifolds import Sphere
        >>> from riemkit.solvers import Method, Step
        >>> class Steepest(Method):
        ...     def step(self, objective, point, state):
        ...         found = line_search(objective, point, -point.gradient, curvature=0.1)
        ...         return Step(found.point, has_failed=found.has_failed)
        >>> minimize(lambda x: 3 * x[0] + 4 * x[1], [1.0, 0.0], Sphere(), Steepest()).converged
        True
    """
    longest, fallback = objective.space.full(math.inf), first_step_length(objective, point)
    line = line_along(objective, point, step, longest, fallback)
    return search_line(objective, point, line, tangents, sufficient_decrease, curvature)


def line_along(
    objective: Objective, point: Point, step: Tensor, longest: Tensor, fallback: Tensor
) -> Line:
    """The line of `step`, whose first trial is no longer than `longest`.

    If `step` is not finite or not downhill, it is that of steepest descent, from `fallback`.
    """
    xp = objective.space.xp
    length2, slope = objective.space.inners(point.x, (step, step), (step, point.gradient))
    length = xp.sqrt(length2)
    return cond(
        (slope < 0) & (length > 0) & xp.isfinite(length),
        lambda: Line(step / length, slope / length, xp.minimum(length, longest)),
        lambda: steepest_descent(objective, point, fallback),
    )


def steepest_descent(objective: Objective, point: Point, length: Tensor) -> Line:
    """The line of the negative gradient, after any preconditioner."""
    direction, slope = -point.gradient / point.grad_norm, -point.grad_norm
    if objective.is_preconditioned:
        direction = objective.precondition(point, direction)
        direction = direction / objective.space.norm(point.x, direction)
        slope = objective.inner(point, direction, point.gradient)
    return Line(direction, slope, length)


def search_line(
    objective: Objective,
    point: Point,
    line: Line,
    tangents: Tensor | None,
    sufficient_decrease: float,
    curvature: float,
) -> Found:
    """`line_search` along a line that is known to lead downhill."""
    space, xp = objective.space, objective.space.xp
    zero, no = space.full(0), space.full(False, "bool")

    # A batch takes several trials in most searches, so its tangents wait for the last.
    carried = None if space.batch else tangents

    def try_length(state: _State) -> _State:
        search = state.search
        step, predicted = search.length * line.direction, search.length * line.slope
        trial = objective.trial(point, step, carried)
        change = objective.change(point, step, predicted, search.length, trial)
        is_level = abs(trial.slope) <= -curvature * predicted
        is_waived = (search.trials >= _WOLFE_TRIALS) | xp.isinf(search.high.change)
        is_far_enough = change.is_nonlinear & (trial.slope < 0)
        enough = sufficient_decrease * predicted
        accepts = (change.cost <= enough) & (is_level | is_waived | is_far_enough)
        search = cond(
            accepts, lambda: search, lambda: _continue(space, search, change, trial.slope, enough)
        )
        met_non_finite = state.met_non_finite | ~trial.point.is_finite()
        return _State(search, trial, accepts, met_non_finite, change.is_nonlinear)

    low, high = _Sample(zero, zero, line.slope), _Sample(zero + math.inf, zero, zero)
    stack = space.zeros(0, point.x) if carried is None else carried
    untried = Trial(point, line.direction, line.direction, stack, zero, zero)
    first = _State(_Search(line.length, low, high, zero, no), untried, no, no, no)
    search, trial, accepts, met_non_finite, is_nonlinear = objective.while_loop(
        lambda state: ~(state.accepts | state.search.has_failed), try_length, first
    )
    if space.batch and tangents is not None and tangents.shape[0]:
        rows = [(search.length * line.direction)[None], point.gradient[None], tangents]
        trial = trial._replace(tangents=space.retr_transp(point.x, xp.concatenate(rows))[1][2:])
    end = select(accepts, trial.point, point)
    return Found(end, trial, ~accepts, met_non_finite, search.length, is_nonlinear)


def _continue(
    space: Space, search: _Search, change: Change, slope: Tensor, enough: Tensor
) -> _Search:
    """The search after a trial that was not acceptable."""
    here = _Sample(search.length, change.cost, slope / search.length)
    falls = (here.change <= space.xp.minimum(enough, search.low.change)) & (here.slope < 0)
    low, high = select(falls, (here, search.high), (search.low, here))
    length = select(
        space.xp.isinf(high.length), _extrapolate(space, search.low, here), _zoom(space, low, high)
    )
    has_failed = (change.is_tiny & ~falls) | (search.trials >= _MAX_TRIALS)
    return _Search(length, low, high, search.trials + 1, has_failed)


def _extrapolate(space: Space, before: _Sample, here: _Sample) -> Tensor:
    """The length at which the slope would reach 0, but at most ten times the present one."""
    ahead = (here.length - before.length) * here.slope / (before.slope - here.slope)
    most = 9 * here.length
    return here.length + select(ahead > 0, space.xp.minimum(ahead, most), most)


def _zoom(space: Space, low: _Sample, high: _Sample) -> Tensor:
    """The minimum of a quadratic interpolant, kept away from both ends of the bracket."""
    xp, width = space.xp, high.length - low.length
    by_slopes = low.slope / (low.slope - high.slope)
    by_values = low.slope / (low.slope - (high.change - low.change) / width) / 2
    slopes_bracket = (high.change <= low.change) & (high.slope > 0)
    fraction = finite_or(select(slopes_bracket, by_slopes, by_values), space.full(0.5))
    return low.length + width * xp.minimum(xp.maximum(fraction, space.full(0.1)), space.full(0.9))
