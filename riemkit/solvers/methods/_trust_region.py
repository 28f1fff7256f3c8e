"""The Riemannian trust-region method of Absil, Baker and Gallivan (2007)."""

import functools
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._scalar import clamp
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._method import Decision, Method, Point, Scale, Trial, first_step_length
from riemkit.solvers._space import Space
from riemkit.solvers._tree import cond, select

_MAX_INNER_ITERATIONS = 1000


class Subproblem(NamedTuple):
    """The minimisation of `⟨g, z⟩ + ⟨z, H z⟩ / 2` within the radius, by truncated CG."""

    radius: Tensor
    cg: CGState
    iterations: Tensor
    is_solved: Tensor


class TrustRegion(Method[Subproblem]):
    """Each evaluation is a Hessian product, as a difference of gradients, or the test of a step."""

    def init(self, space: Space, point: Point, scale: Scale) -> Subproblem:
        radius = ops.maximum(scale.size / 4, first_step_length(space, point, scale))
        return _subproblem(space, point, radius)

    def propose(self, space: Space, state: Subproblem, scale: Scale) -> tuple[Tensor, Tensor]:
        difference = _difference_step(space, state, scale) * state.cg.direction
        return select(state.is_solved, state.cg.z, difference), state.cg.z[None][:0]

    def update(
        self, space: Space, state: Subproblem, point: Point, scale: Scale, trial: Trial
    ) -> tuple[Subproblem, Decision]:
        no = ops.zeros_like(state.is_solved)
        return cond(
            state.is_solved,
            lambda: _outer_iteration(space, state, point, trial),
            lambda: (_inner_iteration(space, state, point, scale, trial), Decision(no, no, no)),
        )


def _subproblem(space: Space, point: Point, radius: Tensor) -> Subproblem:
    cg = cg_start(-point.gradient, point.grad_norm)
    return Subproblem(radius, cg, space.full(0), space.full(False, "bool"))


def _outer_iteration(
    space: Space, state: Subproblem, point: Point, trial: Trial
) -> tuple[Subproblem, Decision]:
    """Accept or reject the step, and set the radius, by the ratio ρ of actual to model decrease."""
    change, length = trial.change(), state.cg.z_norm
    rho = change.cost / state.cg.model
    accepts = (rho > 0.1) & (state.cg.model < 0)
    radius = select(rho > 0.75, ops.maximum(state.radius, 2 * length), state.radius)
    # A model that is far too curved comes from differences over too long a distance.
    radius = select(rho > 1.5, ops.maximum(state.radius / 16, 2 * length), radius)
    radius = select(accepts & (rho > 0.25), radius, length / 4)
    decision = Decision(accepts, state.is_solved, ~accepts & change.is_tiny)
    return _subproblem(space, select(accepts, trial.point, point), radius), decision


def _inner_iteration(
    space: Space, state: Subproblem, point: Point, scale: Scale, trial: Trial
) -> Subproblem:
    product = trial.gradient_change / _difference_step(space, state, scale)
    cg, goes_on = cg_step(
        state.cg,
        select(trial.point.is_finite(), product, ops.zeros_like(product)),
        functools.partial(space.inners, point.x),
        radius=state.radius,
        project=functools.partial(space.proju, point.x),
    )
    is_accurate = ops.sqrt(cg.residual2) <= _residual_tolerance(space, point, scale)
    is_last = state.iterations >= min(2 * space.size, _MAX_INNER_ITERATIONS)
    return Subproblem(state.radius, cg, state.iterations + 1, is_accurate | is_last | ~goes_on)


def _difference_step(space: Space, state: Subproblem, scale: Scale) -> Tensor:
    """The geometric mean of the rounding of x and the length over which the model holds."""
    rounding = space.epsilon * ops.maximum(scale.size, state.radius)
    reach = ops.maximum(state.radius, ops.minimum(scale.size, space.full(1)))
    widest = ops.maximum(state.radius / 16, 64 * rounding)
    return ops.minimum(ops.sqrt(rounding) * ops.sqrt(reach), widest)


def _residual_tolerance(space: Space, point: Point, scale: Scale) -> Tensor:
    """The residual that gives quadratic convergence, as far as the products can resolve it."""
    norm, typical = point.grad_norm, scale.curvature * scale.size
    forcing = clamp(norm / typical, space.full(4 * space.epsilon**0.5), space.full(0.1))
    return ops.maximum(forcing * norm, ops.maximum(scale.tol / 2, space.epsilon * typical))
