"""Nonlinear conjugate gradients."""

import dataclasses

from riemkit.backend import Tensor
from riemkit.solvers._control import select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.methods._line_search_method import LineSearchMethod, Memory, Secant

_RULES = "hestenes-stiefel", "polak-ribiere", "fletcher-reeves", "liu-storey", "hager-zhang"


@dataclasses.dataclass(frozen=True)
class ConjugateGradient(LineSearchMethod):
    """Line searches along `d = −g + β s`, for the gradient `g` and the last step `s`.

    The rules for β are those of Hager and Zhang, "A survey of nonlinear conjugate gradient methods"
    (2006), each cut off at 0. That of Fletcher and Reeves restarts, by Powell's test, where two
    gradients in a row are far from orthogonal.

    Args:
        beta: `"hestenes-stiefel"`, `"polak-ribiere"`, `"fletcher-reeves"`, `"liu-storey"` or
            `"hager-zhang"`.
        curvature: The fraction of its first slope that a line search may leave, Wolfe's c₂.
        sufficient_decrease: The share of the predicted decrease that a step must achieve, c₁.

    Examples:
        >>> ConjugateGradient("polak-ribiere").beta
        'polak-ribiere'
    """

    beta: str = "hestenes-stiefel"
    curvature: float = dataclasses.field(default=0.125, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta not in _RULES:
            raise ValueError(
                f"ConjugateGradient: `beta` must be one of {list(_RULES)}; got {self.beta!r}."
            )

    @property
    def number_count(self) -> int:
        return 1  # ⟨g, −d⟩ / ⟨g, g⟩ − 1 at the last point, which relates `s` to its `d`.

    def next_step(
        self, objective: Objective, point: Point, secant: Secant, memory: Memory
    ) -> tuple[Tensor, Memory]:
        space, g = objective.space, point.gradient
        s, y, ss, sy, yy = secant
        scaled = objective.precondition(point, g)
        gg, gy, gs = space.inners(point.x, (scaled, g), (scaled, y), (g, s))
        match self.beta:
            case "hestenes-stiefel":
                beta = gy / sy
            case "hager-zhang":
                beta = (gy - 2 * gs * (yy / sy)) / sy
            case "liu-storey":
                beta = gy / (sy - gs)
            case rule:
                top = gy if rule == "polak-ribiere" else gg
                beta = top / (sy - gs) * (1 + memory.numbers[0])
        beta = space.xp.maximum(beta, space.full(0))
        if self.beta == "fletcher-reeves":  # It would go on with tiny steps in a poor direction.
            beta = select(5 * abs(gg - gy) < gg, beta, space.full(0))
        if objective.is_preconditioned:
            rate = sy / yy
        else:  # As if the cost had the same curvature along `d` as along `s`.
            rate = (gg - beta * gs) / (gg - 2 * beta * gs + beta * (beta * ss)) * (ss / sy)
        return (beta * s - scaled) * rate, memory._replace(numbers=(-beta * gs / gg)[None])
