"""The global Fréchet mean and median of angles."""

import math

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._batches import max_weight_entry, prepend_zero, weighted_sum
from riemkit.numerics._norms import largest, total


def planar_mean(frames: Tensor, weights: Tensor, period: float) -> Tensor:
    """The mean over the first axis of frames in the plane, `[n, ..., 2, p]`, by their first column.

    It is the heaviest frame, turned. Frames that differ by the angle `period` are the same point.
    """
    anchor = max_weight_entry(weights, frames)
    (a, b), (x, y) = ((z[..., 0, 0], z[..., 1, 0]) for z in (anchor, frames))
    period = constant(period, frames)
    turns = ops.arctan2(a * y - b * x, a * x + b * y) / period
    angle = (period * _mean_turn(turns - ops.round(turns), weights))[..., None, None]
    quarter = ops.stack([-anchor[..., 1, :], anchor[..., 0, :]], axis=-2)
    return ops.cos(angle) * anchor + ops.sin(angle) * quarter


def _mean_turn(turns: Tensor, weights: Tensor) -> Tensor:
    """The mean on a circle of length 1, of numbers within ±1/2 and weights that sum to 1.

    Cut open opposite the mean, the circle is a line on which that is the plain average. Cutting it
    after the `k` lowest numbers adds 1 to those, so the mean is the average of least variance.
    """
    weights = weights + ops.zeros_like(turns)
    average = weighted_sum(weights, turns)
    turns, weights = (ops.moveaxis(z, 0, -1) for z in (turns, weights))
    order = ops.argsort(turns, axis=-1)
    turns, weights = (ops.take_along_axis(z, order, axis=-1) for z in (turns, weights))
    moved, moment = (prepend_zero(ops.cumsum(z, axis=-1)) for z in (weights, weights * turns))
    added_variance = 2 * moment + moved * (1 - moved - 2 * average[..., None])
    is_least = added_variance <= -largest(-added_variance)  # JAX's `argmin` raises in float64.
    best = ops.argmax(ops.cast(is_least, "int32"), axis=-1)[..., None]
    shift = ops.take_along_axis(moved, best, axis=-1)[..., 0]
    return average + shift - ops.round(shift)  # Moving them all is a whole turn.


def median_scores(places: Tensor, weights: Tensor, back: Tensor) -> Tensor:
    """For places on a circle or a line, along the first axis, scores that are highest at a median.

    Args:
        places: Signed distances from one of them, which are within half a turn.
        weights: Non-negative numbers.
        back: The distance from the highest place to the lowest. If that is the way they came, the
            places are as good as on a line.
    """
    places, weights = (ops.moveaxis(z, 0, -1) for z in (places, weights + ops.zeros_like(places)))
    weights = weights / largest(weights)  # Equal ones then have exact sums.
    count, back = ops.shape(places)[-1], back[..., None]
    low, high = -largest(-places), largest(places)
    half = (high - low + back) / 2
    # The cost is linear between the places and their antipodes. Its slope changes by ±2w there.
    is_low = places < low + half
    knots = ops.concatenate([places, ops.where(is_low, places + half, places - half)], axis=-1)
    order = ops.argsort(knots, axis=-1)
    knots = ops.take_along_axis(knots, order, axis=-1)
    changes = ops.take_along_axis(ops.concatenate([weights, -weights], axis=-1), order, axis=-1)
    slopes = 2 * ops.cumsum(changes, axis=-1) - total(ops.where(is_low, weights, -weights))
    rises = prepend_zero(slopes[..., :-1] * (knots[..., 1:] - knots[..., :-1]))
    ranks = ops.argsort(order, axis=-1)[..., :count]
    costs = ops.take_along_axis(ops.cumsum(rises, axis=-1), ranks, axis=-1)

    # On a line an outlier would swamp those costs. The median is where half the weight is reached.
    order = ops.argsort(places, axis=-1)
    below = ops.cumsum(ops.take_along_axis(weights, order, axis=-1), axis=-1)
    below = ops.take_along_axis(below, ops.argsort(order, axis=-1), axis=-1)
    eps = constant(epsilon(dtype_of(places)), places)
    is_line = back >= (high - low) * (1 - 64 * eps)
    on_line = ops.where(below >= largest(below) * (0.5 - eps), below, constant(math.inf, below))
    costs = ops.where(is_line, on_line, costs)
    return ops.moveaxis(ops.where(weights > 0, -costs, constant(-math.inf, costs)), -1, 0)
