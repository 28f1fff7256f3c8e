"""Branches for a batch of problems, each of which takes its own.

A state is a nest of named tuples of tensors. A number has the shape `[..., 1]`, with the batch in
front, so that it broadcasts against a vector.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from keras import ops

from riemkit.backend import Tensor, native

T = TypeVar("T")


def select(mask: Tensor, chosen: T, other: T) -> T:
    """The state `chosen` for the problems in `mask`, and `other` for the rest."""
    if is_single(mask) and native.is_concrete(mask):
        return chosen if mask[0] else other
    return _merged(mask, chosen, other)


def branch(mask: Tensor, chosen: Callable[[], T], other: Callable[[], T]) -> T:
    """`select`, where a single problem works out only the side that it takes."""
    if not is_single(mask):
        return _merged(mask, chosen(), other())
    if native.is_concrete(mask):
        return chosen() if mask[0] else other()
    return ops.cond(mask[0], chosen, other)


def when(mask: Tensor, chosen: Callable[[], T], other: T) -> T:
    """`select`, where a batch too works out `chosen` only if a problem takes it."""
    if is_single(mask):
        return branch(mask, chosen, lambda: other)
    return ops.cond(ops.any(mask), lambda: _merged(mask, chosen(), other), lambda: other)


def is_single(mask: Tensor) -> bool:
    return len(mask.shape) == 1


def _merged(mask: Tensor, chosen: Any, other: Any) -> Any:
    if chosen is other:
        return chosen
    if not isinstance(chosen, tuple):
        return ops.where(mask, chosen, other)
    parts = [_merged(mask, *pair) for pair in zip(chosen, other, strict=True)]
    return type(chosen)(*parts) if hasattr(chosen, "_fields") else tuple(parts)
