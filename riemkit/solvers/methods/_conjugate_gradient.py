"""Nonlinear conjugate gradients."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._line_search import LineSearchMethod, Memory, Secant
from riemkit.solvers._method import Point
from riemkit.solvers._space import Space


class ConjugateGradient(LineSearchMethod):
    """`d = −g + β s`, with Hestenes and Stiefel's `β = max(0, ⟨g, y⟩) / ⟨s, y⟩`.

    The first trial step assumes that the cost has the same curvature along `d` as along `s`.
    """

    wolfe_curvature = 0.125

    def next_step(
        self, space: Space, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        g, gg = point.gradient, point.grad_norm * point.grad_norm
        gy, gs = space.inners(point.x, (g, secant.y), (g, secant.s))
        beta = ops.relu(gy) / secant.sy
        descent, dd = gg - beta * gs, gg - 2 * beta * gs + beta * (beta * secant.ss)
        return (beta * secant.s - g) * (descent / dd) * (secant.ss / secant.sy), memory
