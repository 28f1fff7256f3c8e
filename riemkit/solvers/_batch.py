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
    return branch(mask, lambda: chosen, lambda: other)


def branch(mask: Tensor, chosen: Callable[[], T], other: Callable[[], T]) -> T:
    """`select`. Uncompiled, it skips a side that no problem takes."""
    if native.is_concrete(mask):
        if not ops.any(mask):
            return other()
        if ops.all(mask):
            return chosen()
    return _merged(mask, chosen(), other())


def seldom(mask: Tensor, chosen: Callable[[], T], other: T) -> T:
    """`select`, which calls `chosen` only if a problem takes it, compiled or not."""
    return native.when(ops.any(mask), lambda old: select(mask, chosen(), old), other)


def _merged(mask: Tensor, chosen: Any, other: Any) -> Any:
    if chosen is other:
        return chosen
    if not isinstance(chosen, tuple):
        return ops.where(mask, chosen, other)
    parts = [_merged(mask, *pair) for pair in zip(chosen, other, strict=True)]
    return type(chosen)(*parts) if hasattr(chosen, "_fields") else tuple(parts)
