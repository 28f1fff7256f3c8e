"""The global Fréchet mean of angles."""

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._batches import max_weight_entry, prepend_zero, weighted_sum
from riemkit.numerics._norms import largest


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
