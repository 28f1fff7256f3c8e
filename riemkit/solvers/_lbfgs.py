"""Limited-memory BFGS."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._batch import select
from riemkit.solvers._descent import Descent, Memory, Secant
from riemkit.solvers._method import Point

_PAIRS = 10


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
        pairs = tangents[0::2], tangents[1::2], weights

        def remove(q: Tensor, pair: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            s, y, weight = pair
            share = weight * self.space.inner(point.x, s, q)
            return q - share * y, share

        def restore(r: Tensor, pair: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            s, y, weight, share = pair
            return r + (share - weight * self.space.inner(point.x, y, r)) * s, share

        q, shares = ops.scan(remove, -point.gradient, pairs)
        step, _ = ops.scan(restore, q * (secant.sy / secant.yy), (*pairs, shares), reverse=True)
        return step, Memory(tangents, weights)
