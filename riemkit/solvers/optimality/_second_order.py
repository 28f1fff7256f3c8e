"""Whether a point with a small gradient is a minimum, and a lower point if it is not.

Lanczos's method finds the least curvature from a pseudorandom tangent, and the Newton step from the
gradient. Near the limits of the dtype both may be noise. So they only suggest directions, and the
cost along those decides.
"""

from typing import NamedTuple

import numpy as np

from riemkit.solvers.optimality._certificate import MAX_PRODUCTS, PRECISIONS, residual_target
from riemkit.solvers.optimality._lanczos import Ritz, lanczos
from riemkit.solvers.optimality._sampling import Array, Neighbourhood, dot

_GROWTH = {"float32": 4.0, "float64": 8.0}  # Of the steps along a ray.
_LONG_DIFFERENCE = 1 / 8  # It resolves far less curvature, where the cost is close to a quadratic.
_LONGEST_STEP = 1 / 2


class Findings:
    """What the test has found, with an entry for each problem.

    Attributes:
        x: The lower point, for a problem that `has_lower`.
        is_far: Whether the minimum is further away than the accuracy, with a lower point or not.
    """

    def __init__(self, x: Array) -> None:
        self.x = x.copy()
        self.has_lower, self.is_far = np.zeros((2, len(x)), bool)

    def add(self, found: Array, x: Array) -> None:
        self.x[found] = x[found]
        self.has_lower |= found

    def add_far(self, near: Neighbourhood, found: Array, x: Array) -> None:
        """Add the lower points that are further from `near.x` than the accuracy allows."""
        found = found & (near.extent(x - near.x) > PRECISIONS[near.dtype].accuracy / 2)
        self.add(found, x)
        self.is_far |= found


class _Ray(NamedTuple):
    """The lowest point that was seen along a ray, before the cost rose."""

    x: Array
    fall: Array  # Of the cost, by its slopes.
    length: Array
    by_values: Array  # Whether the values of the cost confirm a fall.
    # Where a large constant hides the values, slopes that are too regular for noise confirm it.
    steepens: Array
    is_steady: Array


def examine(
    near: Neighbourhood,
    findings: Findings,
    active: Array,
    grad_norm: Array,
    bounds_error: Array,
    *,
    trusts_model: bool,
) -> None:
    """Test the `active` problems, and add to `findings`.

    Args:
        near: The cost near the points.
        findings: Those so far.
        active: The problems to test.
        grad_norm: The gradient norm of each.
        bounds_error: Where the distance to the minimum is tested too, not only the curvature.
        trusts_model: Whether a Newton step counts that the values of the cost cannot confirm.
    """
    precision = PRECISIONS[near.dtype]
    target: Array = residual_target(near.x.shape[1])
    options = {"fraction": precision.difference, "flat": precision.flat}
    ritz = lanczos(near, near.generic, active, target=target, **options)
    is_flat = ~_is_resolved(ritz, precision.flat)
    is_definite = ritz.is_solved & ~is_flat[:, 0]
    _leave_saddles(near, findings, active, ritz, grad_norm)
    # The gradient that the least curvature turns into a step of the accuracy.
    lowest = ritz.combine(np.arange(ritz.values.shape[1]) == np.zeros((len(active), 1)))
    harmless = np.where(is_definite, ritz.values[:, 0] * precision.accuracy, 0.0)
    harmless = harmless / np.maximum(near.extent(lowest), np.finfo(float).tiny)
    active = active & bounds_error & ~findings.has_lower & (grad_norm > harmless)
    steps: Array = np.where(is_definite, MAX_PRODUCTS, np.isfinite(ritz.values).sum(axis=1))
    target = np.maximum(harmless / grad_norm / 2, near.epsilon)
    for fraction, flat in (options.values(), (_LONG_DIFFERENCE, 16 * near.epsilon)):
        if not active.any():
            return
        gradient = near.centre.gradient
        ritz = lanczos(
            near, gradient, active, fraction=fraction, flat=flat, target=target, max_steps=steps
        )
        active, is_far = _take_newton_step(near, findings, active, ritz, flat, trusts_model)
        steps = MAX_PRODUCTS
    findings.is_far |= active & is_far


def _is_resolved(ritz: Ritz, flat: float) -> Array:
    """Whether each curvature is positive beyond doubt."""
    return ritz.values > np.maximum(4 * ritz.errors, flat * ritz.largest[:, None])


def _leave_saddles(
    near: Neighbourhood, findings: Findings, active: Array, ritz: Ritz, grad_norm: Array
) -> None:
    """Search both ways along the least eigenvector, and along a mixture of all flat ones."""
    precision = PRECISIONS[near.dtype]
    is_flat = ~_is_resolved(ritz, precision.flat)
    is_least = np.arange(is_flat.shape[1]) == np.zeros((len(active), 1))
    is_concave = ritz.values[:, 0] < -ritz.largest / 64
    mixture = is_flat * ritz.coefficients[:, 0]
    for weights, applies in ((is_least, active), (mixture, active & (is_flat.sum(axis=1) > 1))):
        direction = ritz.combine(weights)
        # Downhill first. The sign of an eigenvector is arbitrary, so a tie goes by the start.
        slope = dot(weights, ritz.components(near.centre.gradient))
        overlap = dot(weights, ritz.coefficients[:, 0])
        direction *= np.where(np.where(slope == 0, -overlap, slope) > 0, -1, 1)[:, None]
        for sign in (1, -1):
            searches = applies & ~findings.has_lower
            ray = _follow(near, sign * direction, precision.difference, searches, ritz.largest)
            # Beside a curved valley of minima there is a little negative curvature, but the fall is
            # no more than the remaining gradient explains.
            is_real = is_concave | (ray.fall > grad_norm * ray.length)
            found = searches & is_real & (ray.by_values | ray.steepens)
            findings.add(found, ray.x)


def _take_newton_step(
    near: Neighbourhood, findings: Findings, active: Array, ritz: Ritz, flat: float, trusts: bool
) -> tuple[Array, Array]:
    """Search along the Newton step where it is too long, and downhill in the flat directions.

    Returns:
        Where the Newton step is too long but leads no lower, and where the cause is then curvature
        that is small, rather than absent.
    """
    accuracy, is_resolved = PRECISIONS[near.dtype].accuracy, _is_resolved(ritz, flat)
    least = near.epsilon**2 * ritz.largest[:, None] + np.finfo(float).tiny
    gradient = ritz.components(near.centre.gradient)
    weights = -gradient / np.maximum(np.abs(ritz.values), least)
    step, resolved_step = ritz.combine(weights), ritz.combine(weights * is_resolved)
    is_long = active & (near.extent(step) > accuracy)
    is_trusted = trusts & is_long & (near.overall_extent(resolved_step) > accuracy)
    remainder = -dot(weights * is_resolved, gradient)
    for direction, is_tried in ((step, is_long), (resolved_step, is_trusted)):
        is_tried = is_tried & ~findings.has_lower
        first = _fraction_of(near, direction, is_tried) / _GROWTH[near.dtype] ** 2
        ray = _follow(near, direction, first, is_tried, ritz.largest)
        is_lower = _falls_further(ray, remainder, trusts) | (is_trusted & ray.by_values)
        if direction is resolved_step:
            is_lower |= ray.fall > remainder / 4
        findings.add_far(near, is_tried & is_lower, ray.x)

    # What is left to gain in the stiff directions would hide the flat ones, so take that first.
    if (is_tried := active & ~findings.has_lower & ~is_resolved.all(axis=1)).any():
        fraction = _fraction_of(near, resolved_step, is_tried & ~is_trusted)
        there = near.around(near.sample(resolved_step, fraction, is_tried & ~is_trusted).end)
        gradient = ritz.components(there.centre.gradient)
        remainder = np.where(is_resolved, gradient * gradient / ritz.values, 0.0).sum(axis=1)
        downhill = ritz.combine(-gradient * ~is_resolved)
        ray = _follow(there, downhill, accuracy / 4, is_tried, ritz.largest)
        findings.add_far(near, is_tried & _falls_further(ray, remainder, trusts), ray.x)

    # A spectrum that reaches down to rounding has no gap, as that of a valley of minima would.
    shares = ritz.values / (near.epsilon * ritz.largest[:, None])
    is_gapless = (is_resolved & (shares > 64) & (shares < 512)).any(axis=1)
    distance = near.overall_extent(np.where(is_gapless[:, None], step, resolved_step))
    return is_long & ~findings.has_lower, trusts & (distance > 4 * accuracy)


def _falls_further(ray: _Ray, remainder: Array, trusts: bool) -> Array:
    """Along a valley of minima the cost falls by no more than the other directions have left."""
    return (ray.by_values | (trusts & ray.is_steady)) & (ray.fall > 2 * remainder)


def _fraction_of(near: Neighbourhood, step: Array, active: Array) -> Array:
    """The fraction of the reach that `step` is, but at most that of the longest step."""
    if not active.any():
        return np.zeros(len(active))
    fraction = 16 * PRECISIONS[near.dtype].difference
    taken = near.sample(step, fraction, active)
    share = np.nan_to_num(np.abs(dot(step, taken.lowered)) / taken.length() ** 2)
    return np.minimum(fraction * share, _LONGEST_STEP)


def _follow(
    near: Neighbourhood, direction: Array, first: Array, active: Array, curvature: Array
) -> _Ray:
    """Take ever longer steps from the fraction `first` on, until the cost rises."""
    growth, centre = _GROWTH[near.dtype], near.centre
    x, (fall, length, change, slope) = near.x.copy(), np.zeros((4, len(active)))
    by_values, steepens, is_steady, agreed = np.zeros((4, len(active)), bool)
    steeper, steady = np.zeros((2, len(active)), int)
    last, fraction = centre, first + np.zeros(len(active))
    while (active := active & (fraction > 0) & (fraction <= _LONGEST_STEP)).any():
        here = near.sample(direction, fraction, active)
        active = active & here.is_finite()
        change = change + dot(here.gradient + last.gradient, here.lowered - last.lowered) / 2
        measured, rounding = here.cost - centre.cost, 8 * near.rounding(centre)
        # The errors from terms that cancel, in the cost and in its slope times the step.
        cancellation = 2 * near.epsilon * curvature * (here.length() / fraction) ** 2
        slope_error = 8 * near.epsilon * np.abs(here.step * here.egrad).sum(axis=1)
        active &= (measured <= rounding + cancellation) & (change <= slope_error + cancellation)

        agrees = (measured < -rounding) & (4 * measured < change) & (4 * change < measured)
        by_values |= active & agrees & (agreed | (measured < -16 * (rounding + cancellation)))
        before, slope = slope, dot(here.gradient, here.lowered)
        is_steeper = slope < np.minimum(2 * growth * before, 0) - slope_error
        steeper = np.where(is_steeper, steeper + 1, 0)
        steepens |= active & (steeper >= 3) & (-slope > cancellation * fraction)
        is_same = (slope < -slope_error) & (np.abs(slope - growth * before) < -slope / 16)
        steady = np.where(is_same, steady + 1, 0)
        is_steady |= active & (steady >= 2)

        is_lowest = active & (-change > fall)
        x[is_lowest] = here.end[is_lowest]
        fall, length = np.where(is_lowest, (-change, here.length()), (fall, length))
        active &= ~((by_values | steepens | is_steady) & (slope > 0))
        last, agreed, fraction = here, agrees, fraction * growth
    return _Ray(x, fall, length, by_values, steepens, is_steady)
