"""Steepest descent."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._batch import select
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point


class GradientDescent(Descent):
    """At the two rates of Barzilai and Borwein, which avoid the zigzag of exact line searches.

    The long rate is taken when the two nearly agree, and otherwise the least of the recent short
    ones: the rule ABBmin of Frassoldati, Zanni and Zanghirati (2008). Each short step makes the
    test of agreement easier, or rounding could keep a run to short steps for ever.
    """

    flatness = float("inf")
    remembers = 0, 6  # The logarithm of that test's ease, and the inverses of the short rates.

    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        gentle, sharp = secant.sy / secant.ss, secant.yy / secant.sy
        latest = select(secant.sy > 0, sharp, ops.zeros_like(sharp))
        ease, recent = memory.numbers[0], ops.concatenate([latest[None], memory.numbers[1:-1]])
        is_long = gentle * ops.exp(ease) > 0.75 * sharp
        curvature = select(is_long, gentle, ops.max(recent, axis=0))
        ease = select(is_long, ops.relu(ease - 0.5), ease + 0.125)
        numbers = ops.concatenate([ease[None], recent])
        return -point.gradient / curvature, memory._replace(numbers=numbers)
