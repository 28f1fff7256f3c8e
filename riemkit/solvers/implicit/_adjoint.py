"""The linear system of the implicit function theorem, on tensors or on NumPy arrays.

At a minimum the Riemannian gradient is 0 for all data `a`. So a loss whose gradient in x is `b` has
the gradient `−∂ₐ⟨egrad, z⟩` in `a`, where `z` is the tangent with `H z = b`.

Where the minimum is not isolated, `H` is singular. A loss that is the same at all those minima has
no component along them, except from rounding and from the error of x. Conjugate gradients reduce
the residual to that component before they begin to amplify it, so they are stopped at the first
flat direction, and what is left of the residual tells whether the loss is such a one. See Hanke,
Conjugate Gradient Type Methods for Ill-Posed Problems (1995), for stopping as regularisation.
"""

import enum
import functools
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.numerics.linalg._krylov import CGState, cg_start, cg_step
from riemkit.solvers._control import finite_or, select, while_loop
from riemkit.solvers._objective import Oracle, Point
from riemkit.solvers._space import Space
from riemkit.solvers._termination import first_status
from riemkit.solvers.optimality._certificate import PRECISIONS, reach

_RESIDUAL = {"float32": 2.0**-21, "float64": 2.0**-42}  # That of a solved system, as a share of b.
_NEWTON_RESIDUAL = 2.0**-7  # Enough to move a converged point much nearer to the minimum.
# A curvature is flat below so many roundings of the largest, plus this multiple of the gradient
# over the reach: beside a curved valley of minima, that is the curvature along the valley.
_FLAT_ROUNDINGS, _FLAT_GRADIENT = 16, 8
_GAP = 16  # Beside flat directions, all others must be this many times as curved as they may be.
_MOST_LEFT = 2.0**-6  # The share of b that an inexact x can excuse in flat directions.
_NOISE = 64  # The error of a cotangent, in roundings.


class Refusal(enum.IntEnum):
    """Why a problem has no derivative."""

    NONE = 0
    NOT_CONVERGED = enum.auto()
    FLAT = enum.auto()
    REPRESENTATIVE = enum.auto()
    SECOND_DERIVATIVE = enum.auto()


first_refusal = functools.partial(first_status, default=Refusal.NONE)


class Units(NamedTuple):
    """The scales of a problem at its minimum."""

    coordinates: Tensor
    size: Tensor  # Of x.
    curvature: Tensor  # A typical one, including that of terms that cancel.
    doubling: Tensor  # The length over which that curvature changes the cost by its own size.

    def reach(self, space: Space, u: Tensor, norm: Tensor) -> Tensor:
        return reach(space, self.size, self.coordinates, u, norm)


class Adjoint(NamedTuple):
    """The solution of the system. It is 0 for a problem that is refused, or not active."""

    x: Tensor  # Where it holds: a Newton step nearer to the minimum.
    z: Tensor
    units: Units
    refusal: Tensor


class _Iterate(NamedTuple):
    z: Tensor
    residual: Tensor  # As a share of the first.
    flatness: Tensor  # The most of the flat curvature over the actual one, in any direction so far.
    error: Tensor  # The residual that an error of the Hessian as large as a flat curvature leaves.


class _Krylov(NamedTuple):
    cg: CGState
    best: _Iterate  # That with the least residual.
    flatness: Tensor
    largest: Tensor  # Of the curvatures so far.
    products: Tensor
    goes_on: Tensor


def adjoint(
    oracle: Oracle, x: Tensor, cotangent: Tensor, unit: Tensor, active: Tensor, is_stalled: Tensor
) -> Adjoint:
    """Solve for the Euclidean gradient `cotangent` of a loss.

    Args:
        oracle: The problem, with exact Hessian products.
        x: Where its run has ended.
        cotangent: A vector.
        unit: The unit of a small coordinate.
        active: The problems to solve for.
        is_stalled: Those whose runs have not shown that x is near a minimum.
    """
    space, xp, point = oracle.space, oracle.space.xp, oracle.point(x)
    units, accuracy = _units(oracle, point, unit), PRECISIONS[space.dtype].accuracy

    # After a Newton step, a curvature is flat only if rounding hides it, whatever the tolerance.
    target = select(is_stalled, space.full(accuracy), space.full(_NEWTON_RESIDUAL))
    step = _solve(oracle, point, units, space.proju(x, -point.gradient), target, active).z
    distance = finite_or(1 / units.reach(space, step, space.norm(x, step)), space.full(0))
    nearer = oracle.evaluate(x, xp.stack([step, point.gradient])).point
    point = select(nearer.grad_norm < point.grad_norm, nearer, point)

    b = space.proju(point.x, space.egrad2rgrad(x, cotangent))
    norm, noise = space.norm(point.x, b), space.generic_vector(x) * cotangent
    rounding = space.norm(x, space.egrad2rgrad(x, noise)) + space.norm(x, b)
    rounding = finite_or(space.epsilon * rounding / norm, space.full(1))
    target = xp.maximum(space.full(_RESIDUAL[space.dtype]), rounding)
    found = _solve(oracle, point, units, b, target, active)
    excused = xp.minimum(found.error + 8 * distance, space.full(_MOST_LEFT)) + _NOISE * rounding
    is_invariant = (found.residual <= excused) & (found.flatness * _GAP <= 1)
    is_far = is_stalled & (distance > 4 * accuracy)
    refusal = first_refusal(
        space,
        (active & is_far, Refusal.NOT_CONVERGED),
        (active & ~((found.residual <= target) | is_invariant), Refusal.FLAT),
    )
    return Adjoint(point.x, select(refusal > 0, xp.zeros_like(x), found.z), units, refusal)


def _units(oracle: Oracle, point: Point, unit: Tensor) -> Units:
    assert oracle.hessian is not None
    space, x = oracle.space, point.x
    coordinates, u = space.units(x, unit), space.generic_tangent(x)
    size = space.size_of(x, coordinates)
    typical = space.norm(x, oracle.hessian(x, point.egrad, u)[0]) / space.norm(x, u)
    curvature = typical + point.sensitivity / size / size
    return Units(coordinates, size, curvature, space.xp.sqrt(2 * abs(point.cost) / curvature))


def _solve(
    oracle: Oracle, point: Point, units: Units, b: Tensor, target: Tensor, active: Tensor
) -> _Iterate:
    """Conjugate gradients for `H z = b`, until the residual is `target` or a direction is flat."""
    space, xp, x = oracle.space, oracle.space.xp, point.x
    zero, one, norm = space.full(0), space.full(1), space.norm(x, b)
    inners, project = functools.partial(space.inners, x), functools.partial(space.proju, x)
    slope = _FLAT_GRADIENT * point.grad_norm / units.curvature

    def iterate(old: _Krylov) -> _Krylov:
        assert oracle.hessian is not None
        d = old.cg.direction
        image = oracle.hessian(x, point.egrad, d)[0] / units.curvature
        curvature, length2 = inners((d, image), (image, image))
        largest = xp.maximum(old.largest, xp.sqrt(length2))
        rounding = _FLAT_ROUNDINGS * space.epsilon * largest
        flat = rounding + slope / units.reach(space, d, one)
        cg, _ = cg_step(old.cg, image, inners, least_curvature=flat, project=project)
        # Many steps, none of them flat, may add up to a solution that is.
        z_norm = space.norm(x, cg.z)
        error = rounding * z_norm + slope / units.reach(space, cg.z, z_norm)
        flatness = xp.maximum(flat / curvature, error * z_norm / (-2 * cg.model))
        is_curved = (curvature > flat) & (flatness < 1)
        flatness = xp.maximum(old.flatness, flatness)
        new = _Iterate(cg.z, xp.sqrt(cg.residual2), flatness, error)
        best = select(is_curved & (new.residual < old.best.residual), new, old.best)
        goes_on = is_curved & (new.residual > target) & (old.products < 100 + 50 * space.size)
        return _Krylov(cg, best, flatness, largest, old.products + 1, goes_on)

    is_due, nothing = active & (norm > 0) & (target < 1), xp.zeros_like(x)
    cg = cg_start(select(is_due, b / norm, nothing), one)
    start = _Krylov(
        cg, _Iterate(nothing, one, zero, zero), zero, one, space.full(0, "int32"), is_due
    )
    best = while_loop(lambda state: state.goes_on, iterate, start).best
    return best._replace(z=best.z * finite_or(norm / units.curvature, zero))
