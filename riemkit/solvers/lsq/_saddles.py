"""Leave a saddle or a maximum, where a symmetric start can end: JᵀJ sees no negative curvature.

Conjugate gradients on a random right-hand side either converge, which shows that the Hessian is
positive definite, or meet a direction of negative curvature (Royer and Wright, 2018). With JᵀJ as
the preconditioner, that takes a few differences of gradients.
"""

import math
from typing import Any

import numpy as np

from riemkit.solvers.lsq.problem._point import Point
from riemkit.solvers.lsq.problem._vectors import Array, dot

_MOST_PRODUCTS = 30
# Each eigenvector's share of the residual starts as a standard normal number, and grows if its
# eigenvalue is negative. So this bound on the square misses one with a chance of 1% or less.
_CERTAIN = 1e-3


def lower_point(at: Point, rounding: float) -> tuple[Point, float] | None:
    """A point of lower cost along negative curvature and its distance, or None if there is none.

    `rounding` is the length of the rounding error of the residuals.
    """
    length = math.sqrt(2 * at.cost)
    if length <= 100 * rounding or not length:
        return None  # No cost is below 0.
    noise = max(rounding / length, at.problem.epsilon)
    units, uncapped = at.typical_steps, np.sqrt(at.mean_square / at.diagonal)
    for _ in range(
        4
    ):  # Where J says nothing of the scale of an unknown, as at 0, several are tried.
        direction = _negative_curvature(at, units, math.sqrt(noise) * length)
        if direction is not None and (
            found := _descend(at, direction / abs(direction / units).max(), noise)
        ):
            return found
        if not np.any((uncapped > 1e3 * units) & (at.problem.is_angle == 0)):
            break
        units = np.where(at.problem.is_angle, units, np.fmin(uncapped, 1e2 * units))
    return None


def _descend(at: Point, step: Array, noise: float) -> tuple[Point, float] | None:
    """The first point along the step, shortened or reversed, whose cost is clearly lower."""
    for _ in range(8):
        for sign in (1, -1):
            end = at.moved(sign * step)
            if end.cost < at.cost * (1 - max(16 * noise, 1e-12)) and end.is_finite:
                return end, math.sqrt(dot(step, step))
        step = step / 4
    return None


def _negative_curvature(at: Point, units: Array, change: float) -> Array | None:
    """A direction in which the Hessian plus a small shift is negative.

    The shift keeps flat directions, such as those of a graph with no fixed point, from counting.
    It is relative to the curvature that changes the residuals by their size within `units`.
    A difference of gradients takes a step that changes the residuals by about `change`.
    """
    scale = at.mean_square / units**2
    shift, equations = at.problem.epsilon**0.25 * scale, at.problem.normal_equations
    equations.assemble(at.jacobians)
    if not equations.factorize(shift):
        return None
    normal = np.random.default_rng(0).standard_normal
    noise: list[Any] = [normal(rows.residuals.shape) for rows in at.rows]
    residual = at.transposed_product(noise) + np.sqrt(shift) * normal(len(shift))
    direction = equations.solve(residual)
    square = dot(residual, direction)
    for _ in range(_MOST_PRODUCTS):
        h = change / math.sqrt(dot(scale * direction, direction))
        near = at.moved(h * direction, keeps_coordinates=True)
        product = (near.gradient - at.gradient) / h + shift * direction
        if not (curvature := dot(direction, product)) > 0:
            return direction if curvature <= 0 else None
        residual = residual - square / curvature * product
        preconditioned, before = equations.solve(residual), square
        if (square := dot(residual, preconditioned)) <= _CERTAIN:
            break
        direction = preconditioned + square / before * direction
    return None
