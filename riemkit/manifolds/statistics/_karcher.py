"""Gradient descent to the Fréchet mean of a manifold that has no formula for it."""

import functools
import math
from typing import NamedTuple

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.numerics._barzilai_borwein import inverse_short_step
from riemkit.numerics._batches import expand_like, masked, max_weight_entry, weighted_sum
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import every, total
from riemkit.numerics._scalar import nan_where, nonzero

_MAX_ITERATIONS = 200
# A descent ends after this many rejected steps in a row. A step that changes nothing but rounding
# counts as several.
_MAX_REJECTIONS, _ROUNDING_REJECTIONS = 8, 4
# As fractions of the points' spread: the length of the step that breaks their symmetry, and the
# largest gradient that is put down to the rounding of `log` when no step makes it smaller.
_PERTURBATION, _NOISE = 1 / 32, 1 / 256


class _State(NamedTuple):
    """The best point so far. Its numbers keep the axes of a point."""

    mean: Tensor
    direction: Tensor  # Σ w log(mean, x), the negative gradient of Σ w dist² / 2.
    norm2: Tensor  # Its squared norm.
    cost: Tensor  # The least Σ w dist² so far.
    step_size: Tensor
    rejections: Tensor
    is_wide: Tensor  # Whether the points lie so far apart that the cost may have saddles.


def karcher_descent(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """The mean of `points` over their first axis, or NaN where the descent has not reached it.

    It takes the short step size of Barzilai and Borwein, as Karcher's step size of 1 diverges on
    widely spread points where the curvature is negative. A step that raises the cost is rejected.
    Each mean of the batch stops on its own.

    Descent ends at a saddle only from a start that shares a symmetry of the points. So where the
    cost may have saddles, the first step also goes a little way in a fixed, generic direction.
    """
    start, eps = manifold._mean_guess(points, weights), epsilon(dtype_of(points))
    radius = manifold._convexity_radius(manifold._point_shape(points))
    # The first iteration takes no step, and so evaluates `start`.
    zero = total(ops.zeros_like(start), manifold.ndims)
    count = ops.cast(zero, "int32")
    first = _State(
        start, ops.zeros_like(start), zero, zero + math.inf, zero + 0.25, count, zero > 0
    )
    aside = _PERTURBATION * generic_direction(manifold, start) if radius < math.inf else None

    converged2, noise2, higher, lower = (
        constant(z, start)
        for z in ((8 * eps) ** 2, (64 * eps) ** 2, 1 + math.sqrt(eps), 1 - 16 * eps)
    )

    def is_unfinished(iteration: Tensor, is_active: Tensor, _: _State) -> Tensor:
        return (iteration < _MAX_ITERATIONS) & ops.any(is_active)

    def iterate(iteration: Tensor, is_active: Tensor, old: _State) -> tuple[Tensor, Tensor, _State]:
        step, is_first = old.step_size * old.direction, iteration < 1
        if aside is not None:
            perturbs = ops.equal(iteration, 1) & old.is_wide
            step = step + ops.where(perturbs, ops.sqrt(old.cost), zero) * aside
        new, slope = _step(manifold, old, step, points, weights, radius)
        # Near the minimum the cost is flat to rounding, and only gradients tell two points apart.
        overshot, is_cheaper = ~(new.cost <= old.cost * higher), new.cost < old.cost * lower
        is_better, restarts = new.norm2 < old.norm2, is_first
        if aside is not None:
            restarts = restarts | (perturbs & (new.cost < math.inf))
            # Near a saddle it is flat too, and the gradient grows on the way down.
            is_better = is_better | (old.is_wide & (slope > 0) & (new.norm2 > noise2 * new.cost))
            new = new._replace(step_size=ops.where(perturbs, old.step_size, new.step_size))
        accepts = is_active & (restarts | is_cheaper | (~overshot & is_better))
        accepted = new._replace(
            cost=ops.where(restarts, new.cost, ops.minimum(new.cost, old.cost)),
            step_size=ops.minimum(new.step_size, 4 * old.step_size),
        )
        rejected = old._replace(
            step_size=ops.minimum(new.step_size, old.step_size / 2),
            rejections=old.rejections + ops.where(overshot, 1, _ROUNDING_REJECTIONS),
        )
        state = keras.tree.map_structure(functools.partial(ops.where, accepts), accepted, rejected)
        goes_on = (state.rejections < _MAX_REJECTIONS) & (state.norm2 > converged2 * state.cost)
        return iteration + 1, is_active & (goes_on | (is_first & state.is_wide)), state

    _, ran_out, last = ops.while_loop(
        is_unfinished, iterate, (native.full((), 0, zero, "int32"), zero < 1, first)
    )
    fraction = ops.where(ran_out, constant(math.sqrt(eps), start), constant(_NOISE, start))
    allowed = fraction * ops.sqrt(last.cost) + manifold._mean_resolution(last.mean)
    has_converged = (ops.sqrt(last.norm2) <= allowed) & ops.isfinite(last.cost)
    # Copies of one point are their own mean, also where the search could not resolve its steps.
    heaviest = max_weight_entry(weights, points)
    is_copy = ops.equal(masked(points, weights > 0, heaviest), heaviest)
    is_copy = ops.all(is_copy & expand_like(weights >= 0, points), axis=0)  # No weight is NaN.
    is_one_point = every(is_copy, manifold.ndims) & manifold.check_each_point(heaviest)
    return ops.where(is_one_point, heaviest, nan_where(~has_converged, last.mean))


@memoizing(True)
def _step(
    manifold: Manifold, old: _State, step: Tensor, points: Tensor, weights: Tensor, radius: float
) -> tuple[_State, Tensor]:
    """The state after `step`, and a number that is positive if the cost still falls there.

    The new step size is infinite where the cost was not convex.
    """
    mean, transported = manifold.retr_transp(old.mean, step, old.direction)
    inner = functools.partial(manifold.inner, mean, keepdims=True)
    logs = manifold.log(mean, points)
    direction, dist2 = weighted_sum(weights, logs), inner(logs, logs)
    y = transported - direction
    sy = inner(y, transported)
    is_wide = old.is_wide
    if radius < math.inf:
        is_far = (dist2 > constant(radius**2, dist2)) & expand_like(weights > 0, dist2)
        is_wide = ops.any(is_far, axis=0)
    new = _State(
        mean,
        direction,
        inner(direction, direction),
        weighted_sum(weights, dist2),
        old.step_size / inverse_short_step(sy, inner(y, y)),
        ops.zeros_like(old.rejections),
        is_wide,
    )
    return new, inner(direction, transported) if radius < math.inf else None


def generic_direction(manifold: Manifold, x: Tensor) -> Tensor:
    """A unit tangent, or 0 if there is none, that does not depend on the rest of the batch."""
    noise = np.random.RandomState(0).standard_normal(manifold._point_shape(x))
    u = manifold.proju(x, constant(noise, x) + ops.zeros_like(x))
    size = manifold.norm(x, u, keepdims=True)
    return u / nonzero(size, ops.equal(size, 0))
