"""The loop's own test that a point with a small gradient is an isolated, well-conditioned minimum.

Conjugate gradients solve `H z = b` for a pseudorandom tangent `b`, with differences of gradients
for products. Their residual cannot fall below its component along an eigenvector whose curvature is
not positive, so a small residual shows that there is none (Royer, O'Neill and Wright, 2020). A last
and longer step along `z` checks that the cost is close to that quadratic, and that its values agree
with its gradient. A point that fails is not rejected, but reviewed at more cost in `_review.py`.
"""

import functools
import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._control import cond, select
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers._space import Space


class Precision(NamedTuple):
    """What a dtype can resolve. Lengths are fractions of the `reach`."""

    difference: float  # The length of a difference of gradients.
    flat: float  # The share of the largest curvature that such differences cannot tell from 0.
    accuracy: float  # The longest Newton step that may remain at a minimum.


PRECISIONS = {
    "float32": Precision(2.0**-10, 2.0**-13, 2.0**-10),
    "float64": Precision(2.0**-24, 2.0**-24, 2.0**-20),
}
MAX_PRODUCTS = 300
# With more unknowns than this, a point that fails is tested by `escape`, which is no dearer than
# going on here. So it gets fewer products, and none where `escape` has exact ones.
LARGE, _LARGE_PRODUCTS = 2**12, 64
TINY_UNIT = 2.0**-40  # A point at 0 shows no unit, so it is tested in this one and in 1.
UNIT_RATIO = 1024  # Two possible units that differ by more than this are both tried.
_LAST_STEP = 2.0**-6


class _State(NamedTuple):
    """The state of the test. Curvatures are in units of the first, so that none overflows."""

    cg: CGState
    products: Tensor
    first_curvature: Tensor
    largest_curvature: Tensor
    inverse_sum: Tensor  # Σ 1 / θ over the Ritz values θ, which bounds the inverse of the least.
    weight: Tensor  # The polynomial of the direction at 0, by which that sum is updated.
    is_solved: Tensor  # Whether only the last step remains.
    has_ended: Tensor
    has_passed: Tensor


def residual_target(size: int) -> float:
    """An eighth of the component that a generic unit vector has along any one direction."""
    return 1 / (8 * math.sqrt(size))


def has_fallen(objective: Objective, x: Tensor, cg: CGState, b: Tensor, target: Tensor) -> Tensor:
    """Whether the residual is at most `target` times `b`, which has the norm 1 in `cg`.

    It must be so in the metric too: a preconditioner's norm hardly sees the stiff directions.
    """
    is_small = cg.residual2 <= target * target
    if not objective.is_preconditioned:
        return is_small
    return is_small & (objective.space.norm(x, cg.residual) <= target * objective.space.norm(x, b))


def reach(space: Space, size: Tensor, units: Tensor, u: Tensor, norm: Tensor) -> Tensor:
    """The longest multiple of `u` within the `size` of x, and within each coordinate's unit."""
    return space.xp.minimum(size / norm, 1 / space.largest(abs(u) / units))


def certify(objective: Objective, point: Point, least_unit: Tensor, has_tol: Tensor) -> Tensor:
    """Whether each problem passes. With a preconditioner, the Hessian is measured through it.

    Args:
        objective: The problems to test.
        point: Where their descent has ended.
        least_unit: The unit of a small coordinate, or 0 if the point shows none.
        has_tol: Whether a given tolerance has said how close to the minimum is close enough.
    """
    space, xp, x = objective.space, objective.space.xp, point.x
    precision, zero, one = PRECISIONS[space.dtype], space.full(0), space.full(1)
    no, inners = space.full(False, "bool"), functools.partial(space.inners, x)
    precondition = functools.partial(objective.precondition, point)
    most = _LARGE_PRODUCTS if space.size > LARGE else MAX_PRODUCTS
    if space.size > LARGE and objective.oracle.hessian is not None:
        return no

    def measured(unit_of_zero: float, fraction: float) -> tuple[Tensor, Tensor, Tensor]:
        units = space.units(x, select(least_unit > 0, least_unit, space.full(unit_of_zero)))
        return units, space.size_of(x, units), space.full(fraction)

    short, long = measured(TINY_UNIT, precision.difference), measured(1, _LAST_STEP)

    def sample(state: _State) -> _State:
        u = select(state.is_solved, state.cg.z, state.cg.direction)
        (units, size, fraction), norm = select(state.is_solved, long, short), space.norm(x, u)
        longest = reach(space, size, units, u, norm)
        trial = objective.trial(point, u * (fraction * longest))
        end, image = trial.point, trial.gradient_change / (fraction * longest)
        curvature = space.inner(x, u, image)

        # A gradient that lacks a part of the cost fails the trapezoidal rule.
        change = end.cost - point.cost
        excess = change - space.dot(point.egrad + end.egrad, end.x - x) / 2
        terms = abs(point.cost) + point.sensitivity + abs(curvature) * longest * longest
        is_sound = end.is_finite() & (abs(excess) <= abs(change) / 32 + 4 * space.epsilon * terms)

        def last_step() -> _State:
            ratio = curvature / state.first_curvature / (-2 * state.cg.model)
            # The bound on the Newton step holds for the worst gradient, and so has some room.
            distance = scaled_norm / state.first_curvature * state.inverse_sum
            is_near = has_tol | (distance <= 4 * precision.accuracy * longest * norm)
            passes = is_sound & (ratio > 0.5) & (ratio < 2) & is_near
            return state._replace(has_ended=~no, has_passed=passes)

        def product() -> _State:
            old, first = state.cg, select(state.products > 0, state.first_curvature, curvature)
            project = functools.partial(space.proju, x)
            cg, _ = cg_step(old, image / first, inners, project=project, precondition=precondition)
            rate = old.residual2 / (old.direction_norm * old.direction_norm) * (first / curvature)
            largest = xp.maximum(state.largest_curvature, curvature / first)
            inverse_sum, count = state.inverse_sum + rate * state.weight, state.products + 1
            weight = 1 + state.weight * cg.residual2 / old.residual2
            is_solved = has_fallen(objective, x, cg, b / b_norm, residual_target(space.size))
            is_resolved = inverse_sum * largest * precision.flat < 1
            holds = is_sound & (curvature > 0) & is_resolved & (count <= most)
            return _State(cg, count, first, largest, inverse_sum, weight, is_solved, ~holds, no)

        return cond(state.is_solved, last_step, product)

    b, scaled_norm = space.generic_tangent(x), point.grad_norm
    scaled = precondition(b)
    b_norm = xp.sqrt(space.inner(x, b, scaled))
    if objective.is_preconditioned:
        scaled_norm = space.norm(x, precondition(point.gradient))
    cg = cg_start(b / b_norm, one, scaled / b_norm)
    first = _State(cg, zero, one, zero, zero, one, no, no, no)
    return objective.while_loop(lambda state: ~state.has_ended, sample, first).has_passed
