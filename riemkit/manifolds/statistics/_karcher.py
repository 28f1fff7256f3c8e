"""Gradient descent to the Fréchet mean of a manifold that has no formula for it."""

import functools
import math
from typing import NamedTuple

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.numerics._barzilai_borwein import inverse_short_step
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import total
from riemkit.numerics._scalar import nan_where

_MAX_ITERATIONS = 200
# A descent ends after this many rejected steps in a row. A step that changes nothing but rounding
# counts as several.
_MAX_REJECTIONS, _ROUNDING_REJECTIONS = 8, 4


class _State(NamedTuple):
    """The best point so far. Its numbers keep the axes of a point."""

    mean: Tensor
    direction: Tensor  # Σ w log(mean, x), the negative gradient of Σ w dist² / 2.
    norm2: Tensor  # Its squared norm.
    cost: Tensor  # The least Σ w dist² so far.
    step_size: Tensor
    rejections: Tensor


def karcher_descent(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """The mean of `points` over their first axis. Each mean of the batch stops on its own.

    It takes the short step size of Barzilai and Borwein, as Karcher's step size of 1 diverges on
    widely spread points where the curvature is negative. A step that raises the cost is rejected.
    """
    start, eps = manifold._mean_guess(points, weights), epsilon(dtype_of(points))

    def is_active(iteration: Tensor, state: _State) -> Tensor:
        enough = constant((8 * eps) ** 2, start) * state.cost
        return (iteration < 1) | ((state.rejections < _MAX_REJECTIONS) & (state.norm2 > enough))

    def is_unfinished(iteration: Tensor, state: _State) -> Tensor:
        return (iteration < _MAX_ITERATIONS) & ops.any(is_active(iteration, state))

    def iterate(iteration: Tensor, old: _State) -> tuple[Tensor, _State]:
        new = _step(manifold, old, points, weights)
        # Near the minimum the cost is flat to rounding, and only gradients tell two points apart.
        overshot = ~(new.cost <= old.cost * constant(1 + math.sqrt(eps), start))
        is_cheaper = new.cost < old.cost * constant(1 - 16 * eps, start)
        accepts = (iteration < 1) | is_cheaper | (~overshot & (new.norm2 < old.norm2))
        accepted = new._replace(
            cost=ops.minimum(new.cost, old.cost),
            step_size=ops.minimum(new.step_size, 4 * old.step_size),
        )
        rejected = old._replace(
            step_size=ops.minimum(new.step_size, old.step_size / 2),
            rejections=old.rejections + ops.where(overshot, 1, _ROUNDING_REJECTIONS),
        )
        active = is_active(iteration, old)
        return iteration + 1, keras.tree.map_structure(
            lambda a, r, o: ops.where(active, ops.where(accepts, a, r), o), accepted, rejected, old
        )

    # The first iteration takes no step, and so evaluates `start`.
    zero = total(ops.zeros_like(start), manifold.ndims)
    count = ops.cast(zero, "int32")
    first = _State(start, ops.zeros_like(start), zero, zero + math.inf, zero + 0.25, count)
    _, last = ops.while_loop(is_unfinished, iterate, (ops.zeros((), "int32"), first))
    return nan_where(~ops.isfinite(last.norm2), last.mean)


@memoizing(True)
def _step(manifold: Manifold, old: _State, points: Tensor, weights: Tensor) -> _State:
    """The state after one step. Its step size is infinite where the cost was not convex."""
    mean, transported = manifold.retr_transp(old.mean, old.step_size * old.direction, old.direction)
    inner = functools.partial(manifold.inner, mean, keepdims=True)
    logs = manifold.log(mean, points)
    direction, cost = weighted_sum(weights, logs), weighted_sum(weights, inner(logs, logs))
    y = transported - direction
    step_size = old.step_size / inverse_short_step(inner(y, transported), inner(y, y))
    norm2 = inner(direction, direction)
    return _State(mean, direction, norm2, cost, step_size, ops.zeros_like(old.rejections))
