"""Nonlinear conjugate gradients."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point


class ConjugateGradient(Descent):
    """`d = −g + β s`, with Hestenes and Stiefel's `β = max(0, ⟨g, y⟩) / ⟨s, y⟩`.

    The first trial assumes that `d` has the curvature that `s` had.
    """

    flatness = 0.125

    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        g, gg = point.gradient, point.norm * point.norm
        gy, gs = self.space.inners(point.x, (g, secant.y), (g, secant.s))
        beta = ops.relu(gy) / secant.sy
        fall, length2 = gg - beta * gs, gg - 2 * beta * gs + beta * (beta * secant.ss)
        return (beta * secant.s - g) * (fall / length2) * (secant.ss / secant.sy), memory
