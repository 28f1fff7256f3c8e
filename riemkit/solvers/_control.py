"""Branches and loops on a solver's state, which is a pytree of NumPy arrays or of tensors.

A number is a scalar for one problem. In a batch it has the shape `[count, 1]`, so that it
broadcasts against a vector, and each problem takes its own branches.
"""

from collections.abc import Callable
from typing import TypeVar

import keras
import numpy as np

from riemkit.backend import Tensor, namespace, native, ops

T = TypeVar("T")


def select(mask: Tensor, chosen: T, other: T) -> T:
    """`chosen` for the problems where `mask` holds, and `other` for the rest.

    The two are arrays, or tuples or dicts of them with one structure. A method that branches with
    this in place of `if` also works in a batch and in a `Solver`.

    Examples:
        >>> select(np.array([[True], [False]]), np.ones((2, 2)), np.zeros((2, 2))).tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """
    if _is_one_value(mask):
        return chosen if mask else other
    where = namespace(mask).where
    return keras.tree.map_structure(lambda a, b: a if a is b else where(mask, a, b), chosen, other)


def cond(mask: Tensor, chosen: Callable[[], T], other: Callable[[], T]) -> T:
    """Like `select`, but a single problem computes only the side that it takes."""
    if _is_one_value(mask):
        return chosen() if mask else other()
    return select(mask, chosen(), other()) if len(mask.shape) else ops.cond(mask, chosen, other)


def cond_any(mask: Tensor, chosen: Callable[[], T], other: T) -> T:
    """Like `cond`, but a batch too computes `chosen` only if one of its problems takes it."""
    if not len(mask.shape):
        return cond(mask, chosen, lambda: other)
    return cond(namespace(mask).any(mask), lambda: select(mask, chosen(), other), lambda: other)


def while_loop(goes_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T:
    """Repeat `state = body(state)` for each problem, as long as `goes_on(state)` holds for it."""
    xp = namespace(first := goes_on(state))
    if not len(first.shape):
        return repeat(goes_on, body, state)
    return repeat(lambda s: xp.any(goes_on(s)), lambda s: select(goes_on(s), body(s), s), state)


def repeat(goes_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T:
    """`while_loop` with one condition for the whole batch."""
    if not _is_one_value(is_due := goes_on(state)):
        return ops.while_loop(goes_on, lambda s: (body(s),), (state,))[0]
    while is_due:
        is_due = goes_on(state := body(state))
    return state


def fori_loop(count: int, body: Callable[[Tensor, T], T], state: T, like: Tensor) -> T:
    """Repeat `state = body(i, state)`: in Python if `like` is a NumPy array."""
    if namespace(like) is ops:
        return ops.fori_loop(0, count, body, state)
    for i in range(count):
        state = body(i, state)
    return state


def finite_or(value: Tensor, default: Tensor) -> Tensor:
    """The number `value` where it is finite, and else `default`."""
    return select(namespace(value).isfinite(value), value, default)


def _is_one_value(mask: Tensor) -> bool:
    """Whether Python can branch on `mask`."""
    if isinstance(mask, (np.bool_, bool)):
        return True
    if len(mask.shape):
        return False
    # Within a trace of JAX, a constant is concrete though the rest of the state is not.
    return isinstance(mask, np.ndarray) or not native.compiles
