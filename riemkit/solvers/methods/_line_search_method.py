"""What gradient descent, conjugate gradients and L-BFGS share."""

import abc
import dataclasses
import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.solvers._control import select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.methods._line_search import (
    SUFFICIENT_DECREASE,
    Line,
    line_along,
    search_line,
    steepest_descent,
)
from riemkit.solvers.methods._method import Method, Step, first_step_length, require_between


class Secant(NamedTuple):
    """The last step `s`, the change `y` of the gradient over it, and their inner products."""

    s: Tensor
    y: Tensor
    ss: Tensor
    sy: Tensor
    yy: Tensor  # ⟨y, P y⟩, with the preconditioner P.


class Memory(NamedTuple):
    """What a method keeps from earlier iterations: two stacks, which start as zeros."""

    tangents: Tensor  # They are transported to each new point.
    numbers: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineSearchMethod(Method):
    """A method that searches along lines. A subclass chooses each line, in `next_step`."""

    curvature: float
    sufficient_decrease: float = SUFFICIENT_DECREASE

    def __post_init__(self) -> None:
        require_between(self, "sufficient_decrease", 0, 0.5)
        require_between(self, "curvature", self.sufficient_decrease, math.inf)

    @abc.abstractmethod
    def next_step(
        self, objective: Objective, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        """The first step to try from a new point, and the new memory."""

    @property
    @abc.abstractmethod
    def number_count(self) -> int:
        """How many numbers its memory holds."""

    def init(self, objective: Objective, point: Point) -> tuple[Line, Memory]:
        space = objective.space
        tangents = space.zeros(self.transported_count, point.x)
        line = steepest_descent(objective, point, first_step_length(objective, point))
        return line, Memory(tangents, space.zeros(self.number_count, point.cost))

    def step(self, objective: Objective, point: Point, state: tuple[Line, Memory]) -> Step:
        space, xp, (line, memory) = objective.space, objective.space.xp, state
        options = self.sufficient_decrease, self.curvature
        found = search_line(objective, point, line, memory.tangents, *options)
        point, s, y = found.point, found.trial.step, found.trial.gradient_change
        usual = 2 * xp.maximum(objective.scale.size, space.full(1))
        longest = xp.maximum(select(found.is_nonlinear, found.length, 16 * found.length), usual)
        with space.factorizing(point.x):
            pairs = (s, s), (s, y), (y, objective.precondition(point, y))
            secant = Secant(s, y, *space.inners(point.x, *pairs))
            memory = Memory(found.trial.tangents, memory.numbers)
            step, memory = self.next_step(objective, point, secant, memory)
            if not space.needs_transport:  # Then the memory is no longer tangent.
                step = space.proju(point.x, step)
            # Where the curvature is negative, a secant says only that the step should be longer.
            step = step * select(secant.sy > 0, space.full(1), space.full(math.nan))
            fallback = xp.minimum(4 * found.length, longest)
            line = line_along(objective, point, step, longest, fallback)
        return Step(point, (line, memory), found.has_failed, found.met_non_finite)
