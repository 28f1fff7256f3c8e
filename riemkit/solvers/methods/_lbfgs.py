"""Limited-memory BFGS."""

import dataclasses

from riemkit.backend import Tensor
from riemkit.solvers._control import fori_loop, select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.methods._line_search_method import LineSearchMethod, Memory, Secant
from riemkit.solvers.methods._method import require_count


@dataclasses.dataclass(frozen=True)
class LBFGS(LineSearchMethod):
    """Quasi-Newton steps by Nocedal's two-loop recursion (1980). It is the default method.

    The last steps `s` and changes `y` of the gradient are transported to each new point. A pair
    keeps the `ρ = 1 / ⟨s, y⟩` that it was made with, so the inverse Hessian stays positive
    definite whatever the transport has done to it.

    Args:
        memory: How many pairs to keep. More take fewer iterations on an ill-conditioned problem,
            and each iteration takes longer.
        curvature: The fraction of its first slope that a line search may leave, Wolfe's c₂.
        sufficient_decrease: The share of the predicted decrease that a step must achieve, c₁.

    Examples:
        >>> LBFGS(memory=20) == LBFGS(20)
        True
    """

    memory: int = 6
    curvature: float = dataclasses.field(default=0.875, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "memory")

    @property
    def transported_count(self) -> int:
        return 2 * self.memory  # s and y in turn, the newest first.

    @property
    def number_count(self) -> int:
        return self.memory  # ρ.

    def next_step(
        self, objective: Objective, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        space, xp = objective.space, objective.space.xp
        newest = select(secant.sy > 0, 1 / secant.sy, space.full(0))
        pairs = xp.concatenate([secant.s[None], secant.y[None], memory.tangents[:-2]])
        rho = xp.concatenate([newest[None], memory.numbers[:-1]])

        def first_loop(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            q, alphas = state
            alpha = rho[i] * space.inner(point.x, pairs[2 * i], q)
            return q - alpha * pairs[2 * i + 1], xp.concatenate([alpha[None], alphas[:-1]])

        def second_loop(k: Tensor, r: Tensor) -> Tensor:
            i = self.memory - 1 - k
            return (
                r + (alphas[k] - rho[i] * space.inner(point.x, pairs[2 * i + 1], r)) * pairs[2 * i]
            )

        q, alphas = fori_loop(self.memory, first_loop, (-point.gradient, xp.zeros_like(rho)), rho)
        r = objective.precondition(point, q) * (secant.sy / secant.yy)
        return fori_loop(self.memory, second_loop, r, rho), Memory(pairs, rho)
