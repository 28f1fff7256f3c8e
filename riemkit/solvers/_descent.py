"""Methods that search along a line. They differ only in how they choose the next one."""

import abc
from typing import Any, ClassVar, NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers import _line_search
from riemkit.solvers._batch import branch, select
from riemkit.solvers._line_search import Search
from riemkit.solvers._method import Method, Point, Scale, Trial, Verdict
from riemkit.solvers._scale import first_length


class Secant(NamedTuple):
    """The last step `s` and the change `y` of the gradient over it, at its end, with products."""

    s: Tensor
    y: Tensor
    ss: Tensor
    sy: Tensor
    yy: Tensor


class Memory(NamedTuple):
    """What a method keeps from earlier lines: two stacks, which start as zeros."""

    tangents: Tensor
    numbers: Tensor


class Line(NamedTuple):
    direction: Tensor  # Of length 1.
    search: Search
    memory: Memory


class Descent(Method[Line]):
    flatness: ClassVar[float]  # The fraction of its first slope that may be left of a line's.
    remembers: ClassVar[tuple[int, int]] = 0, 0  # How many tangents and numbers.

    @abc.abstractmethod
    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        """The first step to try from a new point. It need not be finite, or lead downhill."""

    def start(self, point: Point, scale: Scale) -> Line:
        stacks: Any = zip(self.remembers, (point.x, point.cost), strict=True)
        memory = Memory(*(ops.zeros((n, *like.shape), self.space.dtype) for n, like in stacks))
        return _steepest(point, first_length(self.space, point, scale), memory)

    def ask(self, state: Line, point: Point, scale: Scale) -> tuple[Tensor, Tensor]:
        return state.search.length * state.direction, state.memory.tangents

    def tell(self, state: Line, point: Point, scale: Scale, trial: Trial) -> tuple[Line, Verdict]:
        outcome = trial.outcome()
        moves = _line_search.accepts(state.search, outcome, self.flatness)

        def same_line() -> tuple[Line, Tensor]:
            search, has_failed = _line_search.continued(state.search, outcome)
            return state._replace(search=search), has_failed

        def next_line() -> tuple[Line, Tensor]:
            growth = select(outcome.is_bent, self.space.full(1), self.space.full(16))
            usual = 2 * ops.maximum(scale.size, self.space.full(1))
            longest = ops.maximum(growth * state.search.length, usual)
            return self._turned(state, trial, longest), ops.zeros_like(moves)

        line, is_stuck = branch(moves, next_line, same_line)
        return line, Verdict(moves, moves, is_stuck)

    def _turned(self, state: Line, trial: Trial, longest: Tensor) -> Line:
        """The line from the end of `trial`, whose first trial is no longer than `longest`."""
        point, s, y = trial.point, trial.step, trial.swing
        secant = Secant(s, y, *self.space.inners(point.x, (s, s), (s, y), (y, y)))
        step, memory = self.turn(point, secant, state.memory._replace(tangents=trial.carried))
        step = self.space.manifold.proju(point.x, step)
        length2, slope = self.space.inners(point.x, (step, step), (step, point.gradient))
        length = ops.sqrt(length2)
        first = ops.minimum(length, longest)
        # Where the cost curves down, a secant says nothing but to go further.
        is_sound = (secant.sy > 0) & (slope < 0) & (length > 0) & ops.isfinite(length)
        return branch(
            is_sound,
            lambda: Line(step / length, _line_search.begun(first, slope / length), memory),
            lambda: _steepest(point, ops.minimum(4 * state.search.length, longest), memory),
        )


def _steepest(point: Point, length: Tensor, memory: Memory) -> Line:
    return Line(-point.gradient / point.norm, _line_search.begun(length, -point.norm), memory)
