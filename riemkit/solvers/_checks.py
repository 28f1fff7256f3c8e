"""Taylor tests: the error of a first-order model must fall as the square of the step."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor
from riemkit.solvers import _cost
from riemkit.solvers._arguments import require_on_manifold
from riemkit.solvers._cost import Cost, require_cost
from riemkit.solvers._scale import least_size
from riemkit.solvers._space import Space

_DIRECTIONS = 3  # In one alone, terms of the error could cancel.
_LEAST_ORDER = 1.8
_CLEARANCE = 30  # An error counts from this many times the rounding.
_FITTED = 4  # The order is fitted to this many steps, each twice the last.
_ROUNDING_STEPS = 6  # This many of the shortest steps show nothing but rounding.


class Check(NamedTuple):
    """The outcome of a Taylor test, which is true if it has passed.

    Attributes:
        order: The power of the step at which the error falls, at the shortest steps that rise above
            rounding: 2 or more if all is well, 1 for a wrong derivative. It is infinite if no
            error rises above rounding, and NaN if none is finite.
        passed: Whether the order is at least the expected 2, within 0.2.
    """

    order: float
    passed: bool

    def __bool__(self) -> bool:
        return self.passed


class _Rays(NamedTuple):
    """Steps that double from the rounding of `x` to about its size: [length, direction, ...]."""

    space: Space
    x: Tensor
    steps: Tensor
    ends: Tensor


@native.untransformed
def check_gradient(cost: Cost, x: Any, manifold: Any, *, seed: int = 0) -> Check:
    """Measure the order of `cost(retr(x, u)) − cost(x) − inner(x, gradient, u)` in random `u`.

    It fails for a wrong custom gradient, for a kink at `x`, and for a manifold whose `egrad2rgrad`
    does not fit its `inner`. The arguments are those of `minimize`. It resolves far smaller faults
    in float64 than in float32.

    Example:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_gradient(lambda x: x[0] * x[1], [0.6, 0.8, 0.0], Sphere())
        >>> round(check.order), check.passed
        (2, True)
    """
    require_cost(cost)
    space, x, steps, ends = _rays(x, manifold, seed)
    start, egrad = _cost.value_and_gradient(cost, space, x)
    if not ops.all(ops.isfinite(start)) or not ops.all(ops.isfinite(egrad)):
        raise ValueError("The cost or its gradient is not finite at `x`.")
    slopes = _array(space.inner(x, space.manifold.egrad2rgrad(x, egrad), steps))[..., 0]
    points = ops.unstack(ops.reshape(ends, (-1, space.size)))
    values = np.reshape([_array(_cost.value(cost, space, end)) for end in points], slopes.shape)
    changes = values - _array(start)
    rounding = space.epsilon * (abs(_array(start)[0]) + np.abs(_array(x * egrad)).sum())
    # A cost that comes from a cancellation moves in jumps that are larger than its own rounding.
    jumps = np.abs(changes[np.isfinite(changes) & (changes != 0)])
    errors = np.linalg.norm(changes - slopes, axis=1)
    seen = np.nanmax([rounding, jumps.min() if jumps.size else 0, *errors[:_ROUNDING_STEPS]])
    return _fitted(errors, seen)


@native.untransformed
def check_retraction(manifold: Any, x: Any, *, seed: int = 0) -> Check:
    """Measure the order of `retr(x, u) − (x + u)` in random tangents `u`.

    It also fails, whatever the order, if a step ends off the manifold.

    Example:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_retraction(Sphere(), [0.6, 0.8, 0.0])
        >>> round(check.order), check.passed
        (2, True)
    """
    space, x, steps, ends = _rays(x, manifold, seed)
    errors = np.linalg.norm(_array(ends) - _array(x) - _array(steps), axis=(1, 2))
    lengths = np.linalg.norm(_array(steps), axis=(1, 2))
    rounding = space.epsilon * (np.linalg.norm(_array(x)) + lengths)
    # Beyond this bound it is not rounding, but a retraction that moves x for a step of 0.
    seen = np.clip(errors[:_ROUNDING_STEPS].max(), rounding, 100 * rounding)
    order, passed = _fitted(errors, seen)
    return Check(order, passed and bool(space.manifold.check_point_on_manifold(ends)))


def _rays(point: Any, manifold: Any, seed: int) -> _Rays:
    space, parts = Space.of(point, manifold, "x", batched=False)
    require_on_manifold(space.factors, parts)
    x = space.joined(parts)
    copies = ops.broadcast_to(x, (_DIRECTIONS, space.size))
    directions = space.manifold.random_tangent(copies, seed=seed)
    relative = space.norm(x, space.manifold.proju(x, space.pattern(0) * x))
    size = max(_array(relative)[0], _array(least_size(x))[0]) or 1.0
    doublings = np.arange(math.log2(space.epsilon), math.log2(max(1, 1 / size)))
    steps = as_tensor(size * 2.0 ** doublings[:, None, None], space.dtype) * directions
    return _Rays(space, x, steps, space.manifold.retr(x, steps))


def _fitted(errors: Any, rounding: Any) -> Check:
    if not np.isfinite(errors[:_ROUNDING_STEPS]).all():
        return Check(math.nan, False)
    is_clear = errors > _CLEARANCE * rounding
    for first in range(len(errors) - _FITTED + 1):
        window = slice(first, first + _FITTED)
        if is_clear[window].all() and np.isfinite(errors[window]).all():
            order = float(np.polyfit(np.arange(_FITTED), np.log2(errors[window]), 1)[0])
            return Check(order, order >= _LEAST_ORDER)
    return Check(math.inf, True)


def _array(tensor: Tensor) -> Any:
    return np.asarray(ops.convert_to_numpy(tensor), "float64")
