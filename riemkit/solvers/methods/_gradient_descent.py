"""Gradient descent."""

import math

from riemkit.backend import Tensor
from riemkit.numerics._barzilai_borwein import HISTORY_SIZE, inverse_adaptive_step
from riemkit.solvers._line_search import LineSearchMethod, Memory, Secant
from riemkit.solvers._method import Point
from riemkit.solvers._space import Space


class GradientDescent(LineSearchMethod):
    """Steps of Barzilai and Borwein's sizes, which avoid the zigzag of exact line searches."""

    wolfe_curvature = math.inf  # Sufficient decrease is enough.
    memory_numbers = HISTORY_SIZE

    def next_step(
        self, space: Space, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        inverse, history = inverse_adaptive_step(secant.ss, secant.sy, secant.yy, memory.numbers)
        return -point.gradient / inverse, memory._replace(numbers=history)
