"""A line search for the strong Wolfe conditions, and the base class of the methods that use it.

The search brackets a minimum and then zooms in, one trial at a time, as in Nocedal and Wright,
Numerical Optimization, section 3.5.
"""

import abc
import math
from typing import ClassVar, NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.numerics._scalar import clamp
from riemkit.solvers._method import Change, Decision, Method, Point, Scale, Trial, first_step_length
from riemkit.solvers._space import Space, finite_or
from riemkit.solvers._tree import cond, select

_ARMIJO = 2.0**-10  # c₁, the constant of sufficient decrease.
# Slopes along a retraction are inexact, so after this many trials sufficient decrease is enough.
_WOLFE_TRIALS = 4
_MAX_TRIALS = 50


class Secant(NamedTuple):
    """The last step `s`, the change `y` of the gradient over it, and their inner products."""

    s: Tensor
    y: Tensor
    ss: Tensor
    sy: Tensor
    yy: Tensor


class Memory(NamedTuple):
    """What a method keeps from earlier iterations: two stacks, which start as zeros."""

    tangents: Tensor  # They are transported to each new point.
    numbers: Tensor


class Sample(NamedTuple):
    """The change of the cost, and its slope, at a length along the search direction."""

    length: Tensor
    change: Tensor
    slope: Tensor


class Search(NamedTuple):
    """The state of one line search."""

    length: Tensor  # The one to try next.
    first_slope: Tensor
    low: Sample  # The end of the bracket at which the cost still falls.
    high: Sample  # The other end. Its length is infinite until a minimum is bracketed.
    trials: Tensor


class LineState(NamedTuple):
    direction: Tensor  # Of norm 1.
    search: Search
    memory: Memory


class LineSearchMethod(Method[LineState]):
    """A method that searches along lines. A subclass chooses each line, in `next_step`."""

    wolfe_curvature: ClassVar[float]  # c₂, the fraction of the first slope that may remain.
    memory_tangents: ClassVar[int] = 0
    memory_numbers: ClassVar[int] = 0

    @abc.abstractmethod
    def next_step(
        self, space: Space, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        """The first step to try from a new point, and the new memory.

        If the step is not finite, or does not lead downhill, the negative gradient is used.
        """

    @property
    def transported_count(self) -> int:
        return self.memory_tangents

    def init(self, space: Space, point: Point, scale: Scale) -> LineState:
        memory = Memory(
            ops.zeros((self.memory_tangents, *point.x.shape), space.dtype),
            ops.zeros((self.memory_numbers, *point.cost.shape), space.dtype),
        )
        return _steepest_descent(point, first_step_length(space, point, scale), memory)

    def propose(self, space: Space, state: LineState, scale: Scale) -> tuple[Tensor, Tensor]:
        return state.search.length * state.direction, state.memory.tangents

    def update(
        self, space: Space, state: LineState, point: Point, scale: Scale, trial: Trial
    ) -> tuple[LineState, Decision]:
        change = trial.change()
        accepts = _is_acceptable(state.search, change, self.wolfe_curvature)

        def same_line() -> tuple[LineState, Tensor]:
            search, has_failed = _continue_search(state.search, change)
            return state._replace(search=search), has_failed

        def next_line() -> tuple[LineState, Tensor]:
            growth = select(change.is_nonlinear, space.full(1), space.full(16))
            usual = 2 * ops.maximum(scale.size, space.full(1))
            longest = ops.maximum(growth * state.search.length, usual)
            return self._next_line(space, state, trial, longest), ops.zeros_like(accepts)

        line, has_failed = cond(accepts, next_line, same_line)
        return line, Decision(accepts, accepts, has_failed)

    def _next_line(
        self, space: Space, state: LineState, trial: Trial, longest: Tensor
    ) -> LineState:
        """The line from the end of `trial`, whose first trial is no longer than `longest`."""
        point, s, y = trial.point, trial.step, trial.gradient_change
        secant = Secant(s, y, *space.inners(point.x, (s, s), (s, y), (y, y)))
        memory = state.memory._replace(tangents=trial.transported)
        step, memory = self.next_step(space, point, secant, memory)
        step = space.proju(point.x, step)
        length2, slope = space.inners(point.x, (step, step), (step, point.gradient))
        length = ops.sqrt(length2)
        first = ops.minimum(length, longest)
        # Where the curvature is negative, a secant says only that the step should be longer.
        is_usable = (secant.sy > 0) & (slope < 0) & (length > 0) & ops.isfinite(length)
        return cond(
            is_usable,
            lambda: LineState(step / length, _start_search(first, slope / length), memory),
            lambda: _steepest_descent(point, ops.minimum(4 * state.search.length, longest), memory),
        )


def _steepest_descent(point: Point, length: Tensor, memory: Memory) -> LineState:
    norm = point.grad_norm
    return LineState(-point.gradient / norm, _start_search(length, -norm), memory)


def _start_search(length: Tensor, slope: Tensor) -> Search:
    zero = ops.zeros_like(slope)
    low, high = Sample(zero, zero, slope), Sample(zero + math.inf, zero, zero)
    return Search(length, slope, low, high, trials=zero)


def _is_acceptable(search: Search, change: Change, wolfe_curvature: float) -> Tensor:
    """Whether a trial has sufficient decrease, and meets the curvature condition or need not."""
    predicted = search.length * search.first_slope
    meets_curvature = ops.abs(change.slope) <= -wolfe_curvature * predicted
    is_waived = (search.trials >= _WOLFE_TRIALS) | ops.isinf(search.high.change)
    is_far_enough = change.is_nonlinear & (change.slope < 0)
    return (change.cost <= _ARMIJO * predicted) & (meets_curvature | is_waived | is_far_enough)


def _continue_search(search: Search, change: Change) -> tuple[Search, Tensor]:
    """The search after a trial that was not acceptable, and whether it has failed."""
    here = Sample(search.length, change.cost, change.slope / search.length)
    enough = ops.minimum(_ARMIJO * here.length * search.first_slope, search.low.change)
    falls = (here.change <= enough) & (here.slope < 0)
    low, high = select(falls, (here, search.high), (search.low, here))
    length = cond(
        ops.isinf(high.length), lambda: _extrapolate(search.low, here), lambda: _zoom(low, high)
    )
    has_failed = (change.is_tiny & ~falls) | (search.trials >= _MAX_TRIALS)
    return Search(length, search.first_slope, low, high, search.trials + 1), has_failed


def _extrapolate(before: Sample, here: Sample) -> Tensor:
    """The length at which the slope would reach 0, but at most ten times the present one."""
    ahead = (here.length - before.length) * here.slope / (before.slope - here.slope)
    return here.length + select(ahead > 0, ops.minimum(ahead, 9 * here.length), 9 * here.length)


def _zoom(low: Sample, high: Sample) -> Tensor:
    """The minimum of a quadratic interpolant, kept away from both ends of the bracket."""
    width = high.length - low.length
    by_slopes = low.slope / (low.slope - high.slope)
    by_values = low.slope / (low.slope - (high.change - low.change) / width) / 2
    slopes_bracket = (high.change <= low.change) & (high.slope > 0)
    fraction = finite_or(select(slopes_bracket, by_slopes, by_values), 0.5)
    return low.length + width * clamp(fraction, constant(0.1, width), constant(0.9, width))
