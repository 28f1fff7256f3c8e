"""Limited-memory BFGS."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._line_search import LineSearchMethod, Memory, Secant
from riemkit.solvers._method import Point
from riemkit.solvers._space import Space
from riemkit.solvers._tree import select

_PAIRS = 6


class LBFGS(LineSearchMethod):
    """Nocedal's two-loop recursion (1980), over the last pairs `(s, y)` transported to the point.

    Each pair keeps the `ρ = 1 / ⟨s, y⟩` that it was made with, so the inverse Hessian stays
    positive definite whatever the transport has done to the pair.
    """

    wolfe_curvature = 0.875
    memory_tangents = 2 * _PAIRS  # s and y in turn, the newest first.
    memory_numbers = _PAIRS  # ρ.

    def next_step(
        self, space: Space, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        newest = select(secant.sy > 0, 1 / secant.sy, ops.zeros_like(secant.sy))
        pairs = ops.concatenate([secant.s[None], secant.y[None], memory.tangents[:-2]])
        rho = ops.concatenate([newest[None], memory.numbers[:-1]])

        def first_loop(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            q, alphas = state
            alpha = rho[i] * space.inner(point.x, pairs[2 * i], q)
            return q - alpha * pairs[2 * i + 1], ops.concatenate([alpha[None], alphas[:-1]])

        def second_loop(k: Tensor, r: Tensor) -> Tensor:
            i = _PAIRS - 1 - k
            beta = rho[i] * space.inner(point.x, pairs[2 * i + 1], r)
            return r + (alphas[k] - beta) * pairs[2 * i]

        q, alphas = ops.fori_loop(0, _PAIRS, first_loop, (-point.gradient, ops.zeros_like(rho)))
        step = ops.fori_loop(0, _PAIRS, second_loop, q * (secant.sy / secant.yy))
        return step, Memory(pairs, rho)
