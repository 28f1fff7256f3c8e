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

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._norms import dot, largest
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._method import Point, Trial
from riemkit.solvers._space import Space
from riemkit.solvers._tree import cond, cond_any, select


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
TINY_UNIT = 2.0**-40  # A point at 0 shows no unit, so it is tested in this one and in 1.
_LAST_STEP = 2.0**-6


class Certificate(NamedTuple):
    """The state of the test. Curvatures are in units of the first, so that none overflows."""

    cg: CGState
    products: Tensor
    first_curvature: Tensor
    largest_curvature: Tensor
    inverse_sum: Tensor  # Σ 1 / θ over the Ritz values θ, which bounds the inverse of the least.
    weight: Tensor  # The polynomial of the direction at 0, by which that sum is updated.
    is_solved: Tensor


def init(space: Space, x: Tensor) -> Certificate:
    zero, one, no = space.full(0), space.full(1), space.full(False, "bool")
    return Certificate(cg_start(ops.zeros_like(x), zero), zero, one, zero, zero, one, no)


def residual_target(size: int) -> float:
    """An eighth of the component that a generic unit vector has along any one direction."""
    return 1 / (8 * math.sqrt(size))


def reach(space: Space, x: Tensor, units: Tensor, u: Tensor) -> Tensor:
    """The longest multiple of `u` within the size of `x`, and within each coordinate's unit."""
    return ops.minimum(space.size_of(x, units) / space.norm(x, u), 1 / largest(ops.abs(u) / units))


def propose(space: Space, state: Certificate, x: Tensor, least_unit: Tensor) -> Tensor:
    """The step at whose end the test needs the cost next."""
    u = select(state.is_solved, state.cg.z, state.cg.direction)
    u = cond_any(ops.equal(state.products, 0), lambda: space.generic_tangent(x), u)
    unit_of_zero = select(state.is_solved, space.full(1), space.full(TINY_UNIT))
    least_unit = select(least_unit > 0, least_unit, unit_of_zero)
    return u * (_fraction(space, state) * reach(space, x, space.units(x, least_unit), u))


def update(
    space: Space, state: Certificate, point: Point, step: Tensor, trial: Trial, has_tol: Tensor
) -> tuple[Certificate, Tensor, Tensor]:
    """The next state, whether the test has ended, and whether the point has then passed."""
    precision, end = PRECISIONS[space.dtype], trial.point
    length = space.norm(point.x, step)
    direction = step / length
    curvature = space.inner(point.x, direction, trial.gradient_change) / length

    # A gradient that lacks a part of the cost fails the trapezoidal rule.
    change = end.cost - point.cost
    excess = change - dot(point.egrad + end.egrad, end.x - point.x) / 2
    extent = length / _fraction(space, state)
    terms = ops.abs(point.cost) + point.sensitivity + ops.abs(curvature) * extent * extent
    is_sound = end.is_finite() & (
        ops.abs(excess) <= ops.abs(change) / 32 + 4 * space.epsilon * terms
    )

    def last_step() -> tuple[Certificate, Tensor]:
        z2 = space.inner(point.x, state.cg.z, state.cg.z)
        ratio = curvature / state.first_curvature * z2 / (-2 * state.cg.model)
        # The bound on the Newton step holds for the worst gradient, and so has some room.
        distance = point.grad_norm / state.first_curvature * state.inverse_sum
        is_near = has_tol | (distance <= 4 * precision.accuracy * extent)
        return state, (ratio > 0.5) & (ratio < 2) & is_near

    def product() -> tuple[Certificate, Tensor]:
        is_first = ops.equal(state.products, 0)
        old = select(is_first, cg_start(direction, space.full(1)), state.cg)
        first = select(is_first, curvature, state.first_curvature)
        cg, _ = cg_step(
            old,
            trial.gradient_change / length / first,
            functools.partial(space.inners, point.x),
            project=functools.partial(space.proju, point.x),
        )
        rate = old.residual2 / (old.direction_norm * old.direction_norm) * (first / curvature)
        new = Certificate(
            cg,
            state.products + 1,
            first,
            ops.maximum(state.largest_curvature, curvature / first),
            state.inverse_sum + rate * state.weight,
            1 + state.weight * cg.residual2 / old.residual2,
            cg.residual2 <= residual_target(space.size) ** 2,
        )
        is_resolved = new.inverse_sum * new.largest_curvature * precision.flat < 1
        return new, (curvature > 0) & is_resolved & (new.products <= MAX_PRODUCTS)

    new, holds = cond(state.is_solved, last_step, product)
    return new, state.is_solved | ~(holds & is_sound), holds & is_sound


def _fraction(space: Space, state: Certificate) -> Tensor:
    fractions = _LAST_STEP, PRECISIONS[space.dtype].difference
    return select(state.is_solved, *map(space.full, fractions))
