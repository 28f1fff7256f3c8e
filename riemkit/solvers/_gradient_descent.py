"""Steepest descent."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._batch import select
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point


class GradientDescent(Descent):
    """At the two rates of Barzilai and Borwein, which avoid the zigzag of exact line searches.

    The long rate is taken when the two nearly agree, and otherwise the least of the recent short
    ones: the rule ABBmin of Frassoldati, Zanni and Zanghirati (2008).
    """

    flatness = float("inf")
    remembers = 0, 5  # The inverses of the short rates.

    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        gentle, sharp = secant.sy / secant.ss, secant.yy / secant.sy
        latest = select(secant.sy > 0, sharp, ops.zeros_like(sharp))
        recent = ops.concatenate([latest[None], memory.numbers[:-1]])
        curvature = select(gentle > 0.75 * sharp, gentle, ops.max(recent, axis=0))
        return -point.gradient / curvature, memory._replace(numbers=recent)
