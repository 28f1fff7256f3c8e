"""What the Taylor tests share: their steps, the cost along those, and the order of an error."""

import math
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor, constant
from riemkit.solvers._problem import Problem
from riemkit.solvers._termination import least_size
from riemkit.solvers._unknowns import Unknowns

SIGNAL_TO_NOISE = 30  # An error counts from this many times the rounding.
ROUNDING_STEPS = 6  # This many of the shortest steps show nothing but rounding.
_DIRECTIONS = 3  # In one alone, terms of the error could cancel.
_FITTED_STEPS = 4  # The order is fitted to this many steps, each twice the last.


class Expansion:
    """A cost around a point, to be compared with its Taylor series.

    Attributes:
        x: The point, as a vector.
        steps: Tangents there, as `trial_steps` gives them.
        ends: Their retractions.
        egrad: The Euclidean gradient at `x`.
        changes: The cost at each end less that at `x`, with the axes `[length, sign, direction]`.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        self.space = space = problem.unknowns.space
        self.x, self.steps, self.ends = trial_steps(problem.unknowns, seed)
        if problem.is_in_numpy:
            start, egrad = problem.numpy_value_and_gradient(native.to_numpy(self.x))
            self.egrad = native.from_numpy(egrad, self.x)
        else:
            problem.check_derivative(self.x)
            start, self.egrad = problem.value_and_gradient(self.x)
        start, ends = as_float64(start), native.to_numpy(self.ends)
        if not np.isfinite([start, *as_float64(self.egrad)]).all():
            raise ValueError("The cost or its gradient is not finite at `x`.")
        with np.errstate(all="ignore"):  # A long step may leave the domain of the cost.
            self.changes = np.apply_along_axis(problem.numpy_value, -1, ends) - start
        self._sensitivity = np.abs(as_float64(self.x * self.egrad)).sum()
        # A cost that comes from a cancellation moves in jumps that are larger than its rounding.
        jumps = np.abs(self.changes[np.isfinite(self.changes) & (self.changes != 0)])
        rounding = space.epsilon * (abs(start) + self._sensitivity)
        self._rounding = max(rounding, jumps.min() if jumps.size else 0)

    def order(self, terms: list[Any], least: float) -> float:
        """The order of the error of a series, or NaN if its last term is lost in rounding.

        Args:
            terms: The first or the first two terms of the series, in the shape of `changes`.
            least: The least order that passes.
        """
        errors = self.changes - sum(terms)
        sizes = sizes_of(errors)
        noise = np.max([self._rounding, *sizes[:ROUNDING_STEPS]])

        # A derivative that has half of the dtype's digits counts as right. Were a gradient allowed
        # that in float32, it would hide the error of a second-order series at all short steps.
        share = 4 * math.sqrt(self.space.epsilon)
        slack = share * abs(terms[-1]) + min(share, 1e-4) * sum(map(abs, terms[:-1]))
        count = _FITTED_STEPS + 1 - len(terms)  # A higher order leaves the noise at longer steps.
        order = order_of(sizes, np.maximum(noise, sizes_of(slack) / SIGNAL_TO_NOISE), count)
        # The next term could hide a small fault in the last, but is not as even or odd in the step.
        sign = (-1) ** len(terms)
        part, *parts = (sizes_of(a[:, 0] + sign * a[:, 1]) for a in (errors, *terms))
        floor = np.maximum(noise, share * sum(parts) / (math.sqrt(2) * SIGNAL_TO_NOISE))
        if (own_order := order_of(part, floor, count)) < least:
            order = min(order, own_order)
        level = SIGNAL_TO_NOISE * self.space.epsilon * self._sensitivity
        felt = [sizes_of(term)[-1] for term in terms if np.abs(term[-1]).max() > level]
        is_lost = bool(felt) and felt[-1] < 4 * SIGNAL_TO_NOISE * noise
        return math.nan if order == math.inf and is_lost else order


def trial_steps(unknowns: Unknowns, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The point as a vector, steps that double from its rounding upwards, and their retractions.

    The last two have the axes `[length, sign, direction, coordinate]`.
    """
    unknowns.require_concrete()
    unknowns.require_on_manifold()
    space, rng = unknowns.space, np.random.default_rng(seed)
    x, _ = space.join(*unknowns.parts)
    # Each coordinate moves in proportion to itself, and a little besides in case it is 0.
    shares = as_tensor(rng.standard_normal((_DIRECTIONS, space.size)), space.dtype)
    units = space.manifold.random_tangent(ops.zeros_like(shares) + x, seed=seed)
    least = float(as_float64(least_size(space, x))) or 1.0
    directions = space.proju(x, shares * x) + constant(least, x) * units
    size = as_float64(space.metric_norm(x, directions)).max() or 1.0
    fractions = 2.0 ** np.arange(math.log2(space.epsilon), math.log2(max(1, 1 / size)))
    steps = as_tensor(np.outer(fractions, [1, -1])[..., None, None], space.dtype) * directions
    ends = space.manifold.retr(x, steps)
    # Where the metric has changed much, a step is too long for a Taylor series.
    before, after = (
        as_float64(space.metric_norm(x, steps)),
        as_float64(space.metric_norm(ends, steps)),
    )
    is_long = (np.abs(after - before) > before / 4).any(axis=(1, 2))
    count = max(int(np.argmax([*is_long, True])), ROUNDING_STEPS + _FITTED_STEPS)
    return x, steps[:count], ends[:count]


def order_of(errors: Any, noise: Any, count: int = _FITTED_STEPS) -> float:
    """The slope of log error against log step, at the `count` shortest steps above the noise."""
    if not np.isfinite(errors[:ROUNDING_STEPS]).all():
        return math.nan
    is_clear = np.isfinite(errors) & (errors > SIGNAL_TO_NOISE * noise)
    for first in range(len(errors) - count + 1):
        if is_clear[first : first + count].all():
            return float(np.polyfit(np.arange(count), np.log2(errors[first : first + count]), 1)[0])
    if not is_clear[-1]:
        return math.inf
    # A few errors at the far end are clear. They show their order where they leave the noise.
    last = np.flatnonzero(~is_clear)[-1]
    with np.errstate(divide="ignore"):
        return float(np.log2(errors[last + 1] / errors[last - 1]) / 2)


def sizes_of(stack: Any) -> Any:
    """The norm of all that belongs to each length of step."""
    return np.linalg.norm(stack.reshape(len(stack), -1), axis=1)


def as_float64(tensor: Tensor) -> Any:
    return np.asarray(ops.convert_to_numpy(tensor), "float64")
