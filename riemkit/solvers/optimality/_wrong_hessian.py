"""Detect Hessian products that are not those of the cost.

A derivative rule that is written for the first order alone can give wrong ones, with no error. And
a user's `hessp` may be an approximation, such as Gauss and Newton's, that shows no saddle.
"""

import numpy as np

from riemkit.solvers._objective import Oracle, Point
from riemkit.solvers.optimality._certificate import PRECISIONS, reach


def nearby_point(oracle: Oracle, point: Point) -> Point:
    """The end of a step in a pseudorandom direction, of the length of a difference of gradients."""
    space, x = oracle.space, point.x
    largest, u = space.largest(abs(x)), space.generic_tangent(x)
    units = space.units(x, np.minimum(largest, 1) + (largest == 0))
    longest = reach(space, space.size_of(x, units), units, u, space.norm(x, u))
    step = u * (longest * PRECISIONS[space.dtype].difference)
    return oracle.evaluate(x, np.stack([step, point.gradient])).point


def has_right_hessian(oracle: Oracle, point: Point, end: Point, share: float) -> bool:
    """Whether a product is within this share of the difference of two close gradients."""
    assert oracle.hessian is not None
    space, x = oracle.space, point.x
    riemannian, product = oracle.hessian(x, point.egrad, end.x - x)
    change = end.egrad - point.egrad
    allowed = share * space.length(change) + 16 * space.epsilon * space.length(point.egrad)
    agrees = (space.length(product - change) <= allowed) & np.isfinite(space.length(riemannian))
    # In a batch, a few problems may be at a kink, or where the Hessian is 0.
    return bool(2 * np.sum(agrees & point.is_finite()) > np.sum(point.is_finite()))
