"""Gradient descent to the Fréchet mean of a manifold that has no formula for it."""

import functools
import math
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import total
from riemkit.numerics._scalar import nan_where, nonzero

_MOST_ROUNDS = 200
# A search ends with this many strikes in a row. A step that overshoots is one, and a step that
# changes nothing but rounding is more.
_STRIKES, _IDLE_STRIKES = 8, 4


class _Search(NamedTuple):
    """The best point so far. Its numbers keep the axes of a point."""

    mean: Tensor
    pull: Tensor  # Σ w log(mean, x): the way downhill.
    pull2: Tensor  # Its squared length.
    cost: Tensor  # The least Σ w dist² so far.
    rate: Tensor
    strikes: Tensor


def karcher_descent(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """Descent at the rates of Barzilai and Borwein. Each mean of the batch stops on its own.

    The usual rate of 1 diverges on widely spread points where the curvature is negative.
    """
    start, eps = manifold._mean_guess(points, weights), epsilon(dtype_of(points))

    def is_moving(state: _Search) -> Tensor:
        enough = constant((8 * eps) ** 2, start) * state.cost
        return (state.strikes < _STRIKES) & (state.pull2 > enough)

    def is_unfinished(rounds: Tensor, *state: Tensor) -> Tensor:
        return (rounds < 1) | ((rounds < _MOST_ROUNDS) & ops.any(is_moving(_Search(*state))))

    def advance(rounds: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        old = _Search(*state)
        new, secant = _trial(manifold, old, points, weights)
        # Near the minimum the cost is flat to rounding, and only the pull tells two points apart.
        overshot = ~(new.cost <= old.cost * constant(1 + math.sqrt(eps), start))
        is_cheaper = new.cost < old.cost * constant(1 - 16 * eps, start)
        is_better = (rounds < 1) | is_cheaper | (~overshot & (new.pull2 < old.pull2))
        success = new._replace(
            cost=ops.minimum(new.cost, old.cost), rate=ops.minimum(secant, 4 * old.rate)
        )
        failure = old._replace(
            rate=ops.minimum(secant, old.rate / 2),
            strikes=ops.where(overshot, old.strikes + 1, old.strikes + _IDLE_STRIKES),
        )
        moves = (rounds < 1) | is_moving(old)
        choices = zip(success, failure, old, strict=True)
        return rounds + 1, *(ops.where(moves, ops.where(is_better, a, b), c) for a, b, c in choices)

    # The first round takes no step, and so measures `start`.
    zero = total(ops.zeros_like(start), manifold.ndims)
    first = _Search(start, ops.zeros_like(start), zero, zero + math.inf, zero + 0.25, zero)
    last = _Search(*ops.while_loop(is_unfinished, advance, (ops.zeros((), "int32"), *first))[1:])
    return nan_where(~ops.isfinite(last.pull2), last.mean)


@memoizing(True)
def _trial(
    manifold: Manifold, old: _Search, points: Tensor, weights: Tensor
) -> tuple[_Search, Tensor]:
    """The state after one step, and the rate that would have left the shortest pull."""
    mean, carried = manifold.retr_transp(old.mean, old.rate * old.pull, old.pull)
    inner = functools.partial(manifold.inner, mean, keepdims=True)
    logs = manifold.log(mean, points)
    pull, cost = weighted_sum(weights, logs), weighted_sum(weights, inner(logs, logs))
    change = carried - pull
    bend = inner(change, carried)
    is_convex = bend > 0
    secant = old.rate * bend / nonzero(inner(change, change), ~is_convex)
    new = _Search(mean, pull, inner(pull, pull), cost, old.rate, ops.zeros_like(cost))
    return new, ops.where(is_convex, secant, constant(math.inf, secant))
