"""A search for the strong Wolfe conditions, one trial at a time.

It keeps a bracket round a minimum, as in Nocedal and Wright, Numerical Optimization, section 3.5.
"""

import math
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.numerics._scalar import clamp
from riemkit.solvers._batch import branch, select
from riemkit.solvers._method import Outcome
from riemkit.solvers._space import finite_or

_DECREASE = 2.0**-10  # Armijo's fraction.
# Slopes along a retraction are inexact, so after this many trials any decrease will do.
_PICKY_TRIALS = 4
_MOST_TRIALS = 50


class Sample(NamedTuple):
    length: Tensor
    change: Tensor
    slope: Tensor


class Search(NamedTuple):
    length: Tensor  # The one to try next, along a unit direction.
    first_slope: Tensor
    near: Sample  # The cost still falls here.
    far: Sample  # It has turned by here. The length is infinite until such a place is known.
    trials: Tensor


def begun(length: Tensor, slope: Tensor) -> Search:
    zero = ops.zeros_like(slope)
    return Search(
        length, slope, Sample(zero, zero, slope), Sample(zero + math.inf, zero, zero), zero
    )


def accepts(search: Search, outcome: Outcome, flatness: float) -> Tensor:
    """Whether the cost has fallen enough, and its slope to `flatness` times the first."""
    predicted = search.length * search.first_slope
    is_flat = ops.abs(outcome.slope) <= -flatness * predicted
    gives_in = (search.trials >= _PICKY_TRIALS) | ops.isinf(search.far.change)
    is_far_enough = outcome.is_bent & (outcome.slope < 0)
    return (outcome.change <= _DECREASE * predicted) & (is_flat | gives_in | is_far_enough)


def continued(search: Search, outcome: Outcome) -> tuple[Search, Tensor]:
    """The search after a trial that it did not accept, and whether it has failed."""
    here = Sample(search.length, outcome.change, outcome.slope / search.length)
    enough = ops.minimum(_DECREASE * here.length * search.first_slope, search.near.change)
    falls = (here.change <= enough) & (here.slope < 0)
    near, far = select(falls, (here, search.far), (search.near, here))
    length = branch(
        ops.isinf(far.length), lambda: _beyond(search.near, here), lambda: _between(near, far)
    )
    has_failed = (outcome.is_tiny & ~falls) | (search.trials >= _MOST_TRIALS)
    return Search(length, search.first_slope, near, far, search.trials + 1), has_failed


def _beyond(before: Sample, here: Sample) -> Tensor:
    """Where the slope would reach 0, at most ten times as far."""
    ahead = (here.length - before.length) * here.slope / (before.slope - here.slope)
    return here.length + select(ahead > 0, ops.minimum(ahead, 9 * here.length), 9 * here.length)


def _between(near: Sample, far: Sample) -> Tensor:
    """The bottom of a parabola, kept clear of both ends."""
    width = far.length - near.length
    by_slopes = near.slope / (near.slope - far.slope)
    by_values = near.slope / (near.slope - (far.change - near.change) / width) / 2
    has_turned = (far.change <= near.change) & (far.slope > 0)
    fraction = finite_or(select(has_turned, by_slopes, by_values), 0.5)
    return near.length + width * clamp(fraction, constant(0.1, width), constant(0.9, width))
