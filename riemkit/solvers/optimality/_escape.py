"""Leave a point whose gradient is small but that is no minimum, in code that can be compiled.

A `Solver` cannot return to Python for Lanczos's method, and a large problem cannot afford its
basis. Conjugate gradients run twice instead, on the Hessian plus a small multiple of the identity,
which hides the flat directions of a minimum that is not isolated. From a pseudorandom tangent they
meet any negative curvature (Royer, O'Neill and Wright, 2020). From the gradient they give the
Newton step. The cost along either then decides. With a preconditioner `P`, curvatures are those of
`P H`, and the inverse of `P` takes the place of the identity.
"""

import functools
import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._control import cond_any, finite_or, select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers.optimality._certificate import (
    MAX_PRODUCTS,
    PRECISIONS,
    TINY_UNIT,
    has_fallen,
    reach,
    residual_target,
)

_LEAST_SHIFT = 64  # In roundings of the largest curvature.
# The first step of a search and a bound on its last, as fractions of the reach.
_CONCAVE_STEPS, _FLAT_STEPS = (1 / 2, TINY_UNIT), (2.0**-5, 2.0**-6)
_SHRINKING = 4  # Each step of a search is this many times as short as the last.


class Escape(NamedTuple):
    """The outcome for each problem."""

    point: Point
    has_lower: Tensor  # Whether `point` is a lower one, from which the descent must go on.
    is_far: Tensor  # Whether it was found by a Newton step that is too long for a minimum.


class _Tests(NamedTuple):
    outcome: Escape
    curvature: Tensor  # The largest that has been seen.
    count: Tensor


class _Krylov(NamedTuple):
    cg: CGState
    identity: Tensor  # The identity, or the inverse of the preconditioner, times `cg.direction`.
    curvature: Tensor  # The unit of the system's matrix.
    products: Tensor
    is_concave: Tensor
    has_ended: Tensor


def escape(
    objective: Objective,
    point: Point,
    least_unit: Tensor,
    has_tol: Tensor,
    max_products: int = MAX_PRODUCTS,
) -> Escape:
    """Look for a lower point along negative curvature, and under the default `tol` Newton's step.

    The arguments are those of `certify`, but `least_unit` is never 0. Each of the two systems gets
    up to `max_products` Hessian products.
    """
    space, xp, x = objective.space, objective.space.xp, point.x
    no, accuracy = space.full(False, "bool"), PRECISIONS[space.dtype].accuracy
    units = space.units(x, least_unit)
    size, generic = space.size_of(x, units), space.generic_tangent(x)
    generic_target = space.full(residual_target(space.size))
    # Under the shift, this residual hides no step of the accuracy in any one coordinate.
    newton_target = space.full(accuracy / math.sqrt(space.size))
    concave_steps, flat_steps = (tuple(map(space.full, s)) for s in (_CONCAVE_STEPS, _FLAT_STEPS))

    def goes_on(tests: _Tests) -> Tensor:
        is_due = (tests.count < 1) | ((tests.count < 2) & ~has_tol & (point.grad_norm > 0))
        return objective.active & ~tests.outcome.has_lower & is_due

    def test(tests: _Tests) -> _Tests:
        is_newton, active = tests.count > 0, goes_on(tests)
        scale = objective.scale._replace(size=size, curvature=tests.curvature)
        b = select(is_newton, space.proju(x, -point.gradient), generic)
        target = select(is_newton, newton_target, generic_target)
        testing = objective._replace(scale=scale, active=active)
        found = _solve(testing, point, b, target, units, min(2 * space.size + 8, max_products))
        newton = found.cg.z * (_dual_norm(objective, point, b) / found.curvature)
        u = select(is_newton, newton, select(found.is_concave, found.cg.direction, found.cg.z))
        longest = reach(space, size, units, u, space.norm(x, u))
        # The solution is largest in the flattest directions, where the cost may fall as x³ does.
        first, last = select(found.is_concave, concave_steps, flat_steps)
        first = select(is_newton, xp.minimum(longest / 2, space.full(1)), first * longest)
        shortest = select(is_newton, space.full(accuracy), last) * longest / first
        is_due = active & (shortest < 1)
        curvature = found.curvature / _direction_length(objective, x, found.cg) ** 2
        near = objective._replace(scale=scale._replace(curvature=curvature), active=is_due)
        outcome = cond_any(
            is_due,
            lambda: _search(near, point, first * u, shortest, is_newton),
            tests.outcome,
        )
        return _Tests(outcome, found.curvature, tests.count + 1)

    probed = space.full(0) if objective.is_preconditioned else objective.scale.curvature
    start = _Tests(Escape(point, no, no), probed, space.full(0))
    return objective.while_loop(goes_on, test, start).outcome


def _solve(
    objective: Objective, point: Point, b: Tensor, target: Tensor, units: Tensor, most: int
) -> _Krylov:
    """Solve the shifted system for `b / |b|`, or stop at a direction of negative curvature."""
    space, xp, x, size = objective.space, objective.space.xp, point.x, objective.scale.size
    zero, one, no = space.full(0), space.full(1), space.full(False, "bool")
    inners, project = (functools.partial(f, x) for f in (space.inners, space.proju))
    precondition = functools.partial(objective.precondition, point)
    grad_norm = point.grad_norm
    if objective.is_preconditioned:
        grad_norm = space.norm(x, precondition(point.gradient))

    def iterate(old: _Krylov) -> _Krylov:
        d, length = old.cg.direction, _direction_length(objective, x, old.cg)
        longest = reach(space, size, units, d, length) * length
        image = objective.hessian(point, d, PRECISIONS[space.dtype].difference * longest)
        first = xp.maximum(old.curvature, finite_or(_dual_norm(objective, point, image), zero))
        unit = select(old.products > 0, old.curvature, first)
        # Beside a curved valley of minima, the curvature is as negative as the gradient is large.
        shift = xp.maximum(2 * grad_norm / size / unit, one * (_LEAST_SHIFT * space.epsilon))
        image = image / unit + shift * old.identity
        cg, goes_on = cg_step(old.cg, image, inners, project=project, precondition=precondition)
        is_concave = ~(goes_on | (cg.residual2 <= 0)) | ~xp.isfinite(cg.residual2)
        is_solved, count = has_fallen(objective, x, cg, b, target), old.products + 1
        cg = select(is_concave, old.cg, cg)
        identity = cg.direction
        if objective.is_preconditioned:  # The recurrence of the direction, without `P`.
            beta = cg.residual2 / old.cg.residual2 * old.cg.direction_norm
            identity = (cg.residual + beta * old.identity) / cg.direction_norm
        has_ended = is_concave | is_solved | (count >= most)
        return _Krylov(cg, identity, unit, count, is_concave, has_ended)

    b = b / _dual_norm(objective, point, b)
    start = _Krylov(cg_start(b, one, precondition(b)), b, objective.scale.curvature, zero, no, no)
    return objective.while_loop(lambda state: ~state.has_ended, iterate, start)


def _dual_norm(objective: Objective, point: Point, u: Tensor) -> Tensor:
    """The root of `⟨u, P u⟩`."""
    space, norm = objective.space, objective.space.norm(point.x, u)
    if not objective.is_preconditioned:
        return norm
    u = u / norm
    return norm * space.xp.sqrt(space.inner(point.x, u, objective.precondition(point, u)))


def _direction_length(objective: Objective, x: Tensor, cg: CGState) -> Tensor:
    """The norm of the direction in the metric, which is 1 without a preconditioner."""
    space = objective.space
    if not objective.is_preconditioned:
        return space.full(1)
    return select((norm := space.norm(x, cg.direction)) > 0, norm, space.full(1))


def _search(
    objective: Objective, point: Point, step: Tensor, shortest: Tensor, is_newton: Tensor
) -> Escape:
    """Try ever shorter multiples of `step`, down to `shortest`; but for Newton's, both ways."""
    space, scale = objective.space, objective.scale
    norm, slope = space.norm(point.x, step), space.inner(point.x, step, point.gradient)
    terms = scale.curvature * scale.size + point.sensitivity / scale.size
    gradient_error = 8 * space.epsilon * terms

    def goes_on(state: tuple[Escape, Tensor]) -> Tensor:
        return ~state[0].has_lower & (abs(state[1]) >= shortest)

    def try_step(state: tuple[Escape, Tensor]) -> tuple[Escape, Tensor]:
        factor, length = state[1], abs(state[1]) * norm
        trial = objective.trial(point, factor * step)
        fall = -objective.change(point, factor * step, factor * slope, length, trial).cost
        # Along a valley of minima the cost falls by no more than its gradient explains.
        explained = select(is_newton, space.full(0), point.grad_norm * length)
        # A fall that is too small for the slopes counts if the values show it, and agree with them.
        by_values, by_slopes = point.cost - trial.point.cost, -(factor * slope + trial.slope) / 2
        agrees = (by_values > objective.rounding_error(point)) & (fall > explained)
        agrees = agrees & (abs(by_values - by_slopes) < by_slopes / 4)
        has_lower = (fall > explained + gradient_error * length) | agrees
        shorter = abs(factor) / _SHRINKING
        following = select(is_newton | (factor < 0), shorter, -factor)
        return Escape(trial.point, has_lower, has_lower & is_newton), following

    no = space.full(False, "bool")
    return objective.while_loop(goes_on, try_step, (Escape(point, no, no), space.full(1)))[0]
