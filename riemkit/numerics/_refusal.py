"""Refuse values that have no right answer: by an error, or by NaN where code cannot raise."""

from collections.abc import Callable

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._batches import expand_like

Index = tuple[int, ...]


def raise_if_any(invalid: Tensor, message: Callable[[Index], str]) -> bool:
    """Raise `ValueError(message(index))` for the first true entry of `invalid`.

    Returns:
        Whether `invalid` could be read, as it cannot while a function is being traced.
    """
    if not native.is_concrete(invalid):
        return False
    if ops.any(invalid):
        first = int(ops.argmax(ops.cast(ops.reshape(invalid, (-1,)), "int32")))
        raise ValueError(message(tuple(map(int, np.unravel_index(first, tuple(invalid.shape))))))
    return True


def refuse_where(invalid: Tensor, value: Tensor, message: Callable[[Index], str]) -> Tensor:
    """`value`, after `raise_if_any`. In traced code it is `poison(invalid, value)` instead."""
    return value if raise_if_any(invalid, message) else poison(invalid, value)


def poison(invalid: Tensor, value: Tensor) -> Tensor:
    """`value` with NaN where `invalid`, a mask of its leading axes, is true.

    The NaN is a factor, so that it reaches the gradient too.
    """
    nan, one = constant(np.nan, value), constant(1, value)
    return value * ops.where(expand_like(invalid, value), nan, one)
