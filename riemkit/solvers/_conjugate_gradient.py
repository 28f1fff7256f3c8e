"""Nonlinear conjugate gradients."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point


class ConjugateGradient(Descent):
    """`d = −g + β s`, with the hybrid `β = max(0, min(⟨g, y⟩, ⟨g, g⟩)) / ⟨s, y⟩`.

    That is the lesser of Hestenes and Stiefel's and Dai and Yuan's, which Sakai and Iiduka (2020)
    carry over to manifolds. The first trial assumes that `d` has the curvature that `s` had.
    """

    flatness = 0.125

    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        g, gg = point.gradient, point.norm * point.norm
        gy, gs = self.space.inners(point.x, (g, secant.y), (g, secant.s))
        beta = ops.relu(ops.minimum(gy, gg)) / secant.sy
        fall, length2 = gg - beta * gs, gg - 2 * beta * gs + beta * (beta * secant.ss)
        return (beta * secant.s - g) * (fall / length2) * (secant.ss / secant.sy), memory
