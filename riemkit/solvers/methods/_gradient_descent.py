"""Gradient descent."""

import dataclasses
import math

from riemkit.backend import Tensor
from riemkit.numerics._barzilai_borwein import HISTORY_SIZE, inverse_adaptive_step
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.methods._line_search_method import LineSearchMethod, Memory, Secant


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientDescent(LineSearchMethod):
    """Gradient steps of Barzilai and Borwein's sizes, which avoid the zigzag of exact searches.

    Args:
        curvature: The fraction of its first slope that a line search may leave, Wolfe's c₂. With
            infinity, any step of sufficient decrease is accepted.
        sufficient_decrease: The share of the predicted decrease that a step must achieve, c₁.

    Examples:
        >>> GradientDescent(curvature=0.5).curvature
        0.5
    """

    curvature: float = math.inf

    @property
    def number_count(self) -> int:
        return HISTORY_SIZE

    def next_step(
        self, objective: Objective, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        if objective.is_preconditioned:  # The long step size would need its inverse.
            return -secant.sy / secant.yy * objective.precondition(point, point.gradient), memory
        inverse, history = inverse_adaptive_step(secant.ss, secant.sy, secant.yy, memory.numbers)
        return -point.gradient / inverse, memory._replace(numbers=history)
