"""The Riemannian trust-region method of Absil, Baker and Gallivan (2007)."""

import dataclasses
import functools
import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._control import select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.methods._method import (
    Method,
    Step,
    first_step_length,
    require_between,
    require_count,
)

# After so many Hessian products a subproblem gets a looser tolerance. On a max-cut relaxation, that
# takes a half to a quarter of the products in all, and no more iterations.
_FEW_PRODUCTS = 24


class _Subproblem(NamedTuple):
    cg: CGState
    iterations: Tensor
    is_solved: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustRegion(Method):
    """Newton steps within a radius, found by truncated conjugate gradients.

    Hessian products are exact where the cost has second derivatives or `hessp` is given, and else
    differences of gradients. With a preconditioner `P`, a radius bounds the root of `⟨z, P⁻¹ z⟩`.

    Args:
        initial_radius: The first radius. The default follows the size of the point.
        max_radius: The largest radius.
        max_inner_iterations: The most Hessian products in one iteration.
        acceptance: A step is taken if it achieves more than this share of the predicted decrease.

    Examples:
        >>> TrustRegion(max_inner_iterations=50).max_inner_iterations
        50
    """

    initial_radius: float | None = None
    max_radius: float = math.inf
    max_inner_iterations: int = 1000
    acceptance: float = 0.1
    uses_hessian = True

    def __post_init__(self) -> None:
        require_between(self, "max_radius", 0, math.inf)
        if self.initial_radius is not None:
            require_between(self, "initial_radius", 0, min(self.max_radius, 2.0**127))
        require_count(self, "max_inner_iterations")
        require_between(self, "acceptance", 0, 0.25)

    def init(self, objective: Objective, point: Point) -> Tensor:
        """The radius."""
        space = objective.space
        if self.initial_radius is not None:
            return space.full(self.initial_radius)
        radius = space.xp.maximum(objective.scale.size / 4, first_step_length(objective, point))
        if objective.is_preconditioned:
            radius = radius / space.norm(point.x, _first_iterate(objective, point).direction)
        return space.xp.minimum(radius, space.full(self.max_radius))

    def step(self, objective: Objective, point: Point, state: Tensor) -> Step:
        """Accept or reject a step, and set the radius, by the ratio ρ of true to model decrease."""
        space, xp, radius = objective.space, objective.space.xp, state
        cg = self._truncated_cg(objective, point, radius)
        trial = objective.trial(point, cg.z)
        slope, length2 = space.inners(point.x, (point.gradient, cg.z), (cg.z, cg.z))
        change = objective.change(point, cg.z, slope, xp.sqrt(length2), trial)
        rho = change.cost / cg.model
        accepts = (rho > self.acceptance) & (cg.model < 0)
        radius = select(rho > 0.75, xp.maximum(radius, 2 * cg.z_norm), radius)
        # A model that is far too curved comes from differences over too long a distance.
        radius = select(rho > 1.5, xp.maximum(radius / 16, 2 * cg.z_norm), radius)
        radius = select(accepts & (rho > 0.25), radius, cg.z_norm / 4)
        radius = xp.minimum(radius, space.full(self.max_radius))
        has_failed, is_finite = ~accepts & change.is_tiny, trial.point.is_finite()
        return Step(select(accepts, trial.point, point), radius, has_failed, ~is_finite)

    def _truncated_cg(self, objective: Objective, point: Point, radius: Tensor) -> CGState:
        """Minimise `⟨g, z⟩ + ⟨z, H z⟩ / 2` within the radius, as Steihaug and Toint do."""
        space, xp, first = objective.space, objective.space.xp, _first_iterate(objective, point)
        reach = radius * space.norm(point.x, first.direction)
        difference = _difference_length(objective, reach)
        tight, loose = (first.direction_norm * f for f in _forcing_terms(objective, point))
        most = min(2 * space.size + 1, self.max_inner_iterations)

        def iterate(state: _Subproblem) -> _Subproblem:
            product = objective.hessian(point, state.cg.direction, difference)
            is_finite = xp.isfinite(space.dot(product, state.cg.direction))
            cg, goes_on = cg_step(
                state.cg,
                select(is_finite, product, xp.zeros_like(product)),
                functools.partial(space.inners, point.x),
                radius=radius,
                precondition=functools.partial(objective.precondition, point),
            )
            count = state.iterations + 1
            is_accurate = xp.sqrt(cg.residual2) <= select(count < _FEW_PRODUCTS, tight, loose)
            return _Subproblem(cg, count, is_accurate | (count >= most) | ~goes_on)

        start = _Subproblem(first, space.full(0, "int32"), space.full(False, "bool"))
        return objective.while_loop(lambda state: ~state.is_solved, iterate, start).cg


def _first_iterate(objective: Objective, point: Point) -> CGState:
    """The gradient is projected again, as near a minimum its rounding error is not small."""
    space = objective.space
    b = space.proju(point.x, -point.gradient)
    if not objective.is_preconditioned:
        return cg_start(b, space.norm(point.x, b))
    scaled = objective.precondition(point, b)
    return cg_start(b, space.xp.sqrt(space.inner(point.x, b, scaled)), scaled)


def _difference_length(objective: Objective, radius: Tensor) -> Tensor:
    """The geometric mean of the rounding of x and the length over which the model holds."""
    space, xp, size = objective.space, objective.space.xp, objective.scale.size
    rounding = space.epsilon * xp.maximum(size, radius)
    reach = xp.maximum(radius, xp.minimum(size, space.full(1)))
    return xp.minimum(xp.sqrt(rounding) * xp.sqrt(reach), xp.maximum(radius / 16, 64 * rounding))


def _forcing_terms(objective: Objective, point: Point) -> list[Tensor]:
    """By how much the residual must fall for quadratic convergence, and for superlinear.

    Neither asks for more than the tolerance needs, or than the products can resolve.
    """
    space, xp, scale = objective.space, objective.space.xp, objective.scale
    norm, typical = point.grad_norm, scale.curvature * scale.size
    least = xp.maximum(scale.tol / 2, space.epsilon * typical) / norm
    tight = xp.minimum(
        xp.maximum(norm / typical, space.full(4 * space.epsilon**0.5)), space.full(0.1)
    )
    return [xp.maximum(forcing, least) for forcing in (tight, tight ** (1 / 3) / 2)]
