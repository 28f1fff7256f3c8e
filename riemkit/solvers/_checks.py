"""Taylor tests: the error of a first-order model must fall as the square of the step."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor, constant
from riemkit.solvers._problem import Function, Problem, require_cost
from riemkit.solvers._termination import least_size
from riemkit.solvers._unknowns import Unknowns

_DIRECTIONS = 3  # In one alone, terms of the error could cancel.
_LEAST_ORDER = 1.8
_SIGNAL_TO_NOISE = 30  # An error counts from this many times the rounding.
_FITTED_STEPS = 4  # The order is fitted to this many steps, each twice the last.
_ROUNDING_STEPS = 6  # This many of the shortest steps show nothing but rounding.


class Check(NamedTuple):
    """The outcome of a Taylor test, which is true if it has passed.

    Attributes:
        order: The power of the step at which the error falls, at the shortest steps that rise above
            rounding: 2 or more if all is well, 1 for a wrong derivative. It is infinite if the
            model is exact, and NaN if the dtype cannot tell.
        passed: Whether the order is at least the expected 2, within 0.2.
    """

    order: float
    passed: bool

    def __bool__(self) -> bool:
        return self.passed


@native.no_autograph
def check_gradient(cost: Function, x: Any, manifold: Any, *, seed: int = 0) -> Check:
    """Measure the order of `cost(retr(x, u)) − cost(x) − inner(x, gradient, u)` in random `u`.

    It fails for a wrong custom gradient, for a kink at `x`, and for a manifold whose `egrad2rgrad`
    does not fit its `inner`. It resolves far smaller faults in float64 than in float32.

    Args:
        cost: A function from a point to a scalar, as for `minimize`.
        x: The point to test at, on the manifold: an array, or a tuple or dict of them.
        manifold: A geometry, or a tuple or dict of them that matches `x`.
        seed: Decides the directions.

    Returns:
        The measured order, and whether it is the expected one.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_gradient(lambda x: x[0] * x[1], [0.6, 0.8, 0.0], Sphere())
        >>> round(check.order), check.passed
        (2, True)
    """
    require_cost(cost)
    problem = Problem(cost, Unknowns(x, manifold, "x", batched=False))
    space, (x, steps, ends) = problem.unknowns.space, _test_steps(problem.unknowns, seed)
    problem.check_derivative(x)
    start, egrad = problem.value_and_gradient(x)
    if not ops.all(ops.isfinite(start)) or not ops.all(ops.isfinite(egrad)):
        raise ValueError("The cost or its gradient is not finite at `x`.")
    slopes = _array(space.metric(x, space.egrad2rgrad(x, egrad), steps))
    points = ops.unstack(ops.reshape(ends, (-1, space.size)))
    values = np.reshape([_array(problem.value(end)) for end in points], slopes.shape)
    changes = values - _array(start)
    sensitivity = np.abs(_array(x * egrad)).sum()
    rounding = space.epsilon * (abs(_array(start)) + sensitivity)
    # A cost that comes from a cancellation moves in jumps that are larger than its own rounding.
    jumps = np.abs(changes[np.isfinite(changes) & (changes != 0)])
    errors = changes - slopes
    sizes = np.linalg.norm(errors, axis=(1, 2))
    noise = np.max([rounding, jumps.min() if jumps.size else 0, *sizes[:_ROUNDING_STEPS]])
    # A gradient that has half of the dtype's digits counts as right.
    linear = np.linalg.norm(slopes, axis=(1, 2))
    floor = np.maximum(noise, 4 * math.sqrt(space.epsilon) * linear / _SIGNAL_TO_NOISE)
    order = _order(sizes, floor)
    # The part that is odd in the step has no square term, which could hide a small wrong slope.
    odd_order = _order(np.linalg.norm(errors[:, 0] - errors[:, 1], axis=1), floor)
    if odd_order < _LEAST_ORDER:
        order = odd_order
    is_level = np.abs(slopes[-1]).max() <= _SIGNAL_TO_NOISE * space.epsilon * sensitivity
    if order == math.inf and not is_level and linear[-1] < 4 * _SIGNAL_TO_NOISE * noise:
        order = math.nan  # The slope is as much lost in rounding as the error.
    return Check(order, order >= _LEAST_ORDER)


@native.no_autograph
def check_retraction(manifold: Any, x: Any, *, seed: int = 0) -> Check:
    """Measure the order of `retr(x, u) − (x + u)` in random tangents `u`.

    It also fails, whatever the order, if a step ends off the manifold.

    Args:
        manifold: A geometry, or a tuple or dict of them that matches `x`.
        x: The point to test at, on the manifold: an array, or a tuple or dict of them.
        seed: Decides the directions.

    Returns:
        The measured order, and whether it is the expected one.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_retraction(Sphere(), [0.6, 0.8, 0.0])
        >>> round(check.order), check.passed
        (2, True)
    """
    unknowns = Unknowns(x, manifold, "x", batched=False)
    space, (x, steps, ends) = unknowns.space, _test_steps(unknowns, seed)
    errors, lengths = (
        np.linalg.norm(part.reshape(len(part), -1), axis=1)
        for part in (_array(ends) - _array(x) - _array(steps), _array(steps))
    )
    rounding = space.epsilon * (np.linalg.norm(_array(x)) + lengths)
    # Beyond this bound it is not rounding, but a retraction that moves x for a step of 0.
    order = _order(errors, np.clip(errors[:_ROUNDING_STEPS].max(), rounding, 100 * rounding))
    return Check(
        order, order >= _LEAST_ORDER and bool(space.manifold.check_point_on_manifold(ends))
    )


def _test_steps(unknowns: Unknowns, seed: int) -> tuple[Tensor, Tensor, Tensor]:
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
    least = float(_array(least_size(space, x))) or 1.0
    directions = space.proju(x, shares * x) + constant(least, x) * units
    size = _array(space.metric_norm(x, directions)).max() or 1.0
    fractions = 2.0 ** np.arange(math.log2(space.epsilon), math.log2(max(1, 1 / size)))
    steps = as_tensor(np.outer(fractions, [1, -1])[..., None, None], space.dtype) * directions
    ends = space.manifold.retr(x, steps)
    # Where the metric has changed much, a step is too long for a Taylor series.
    before, after = _array(space.metric_norm(x, steps)), _array(space.metric_norm(ends, steps))
    is_long = (np.abs(after - before) > before / 4).any(axis=(1, 2))
    count = max(int(np.argmax([*is_long, True])), _ROUNDING_STEPS + _FITTED_STEPS)
    return x, steps[:count], ends[:count]


def _order(errors: Any, noise: Any) -> float:
    """The slope of log error against log step, at the shortest steps whose error exceeds noise."""
    if not np.isfinite(errors[:_ROUNDING_STEPS]).all():
        return math.nan
    is_clear = np.isfinite(errors) & (errors > _SIGNAL_TO_NOISE * noise)
    for first in range(len(errors) - _FITTED_STEPS + 1):
        if is_clear[first : first + _FITTED_STEPS].all():
            logs = np.log2(errors[first : first + _FITTED_STEPS])
            return float(np.polyfit(np.arange(_FITTED_STEPS), logs, 1)[0])
    # A few errors at the far end have no order to show, but the model is not exact either.
    return float(np.log2(errors[-1] / errors[-3]) / 2) if is_clear[-1] else math.inf


def _array(tensor: Tensor) -> Any:
    return np.asarray(ops.convert_to_numpy(tensor), "float64")
