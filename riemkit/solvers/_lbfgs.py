"""Limited-memory BFGS."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._batch import select
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point

_PAIRS = 6


class LBFGS(Descent):
    """Nocedal's two loops (1980), over the last secants as they have been carried to the point.

    Each keeps the weight `1 / ⟨s, y⟩` that it was made with, so the inverse Hessian stays positive
    definite whatever the transport has done to it.
    """

    flatness = 0.875
    remembers = 2 * _PAIRS, _PAIRS  # s and y by turns, and the weights; the newest first.

    def turn(self, point: Point, secant: Secant, memory: Memory) -> tuple[Tensor, Memory]:
        weight = select(secant.sy > 0, 1 / secant.sy, ops.zeros_like(secant.sy))
        tangents = ops.concatenate([secant.s[None], secant.y[None], memory.tangents[:-2]])
        weights = ops.concatenate([weight[None], memory.numbers[:-1]])

        def remove(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            q, shares = state
            share = weights[i] * self.space.inner(point.x, tangents[2 * i], q)
            return q - share * tangents[2 * i + 1], ops.concatenate([share[None], shares[:-1]])

        def restore(turn: Tensor, r: Tensor) -> Tensor:
            i = _PAIRS - 1 - turn
            share = weights[i] * self.space.inner(point.x, tangents[2 * i + 1], r)
            return r + (shares[turn] - share) * tangents[2 * i]

        q, shares = ops.fori_loop(0, _PAIRS, remove, (-point.gradient, ops.zeros_like(weights)))
        step = ops.fori_loop(0, _PAIRS, restore, q * (secant.sy / secant.yy))
        return step, Memory(tangents, weights)
