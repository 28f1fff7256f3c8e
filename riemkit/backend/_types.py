"""The types that mean the same on every backend."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

Tensor: TypeAlias = Any
Variable: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

Function: TypeAlias = Callable[..., Tensor]
Rule: TypeAlias = tuple[Function, Function]  # A partial derivative and its adjoint.


class SparseRows(NamedTuple):
    """The gradient of a table that is zero except in a few rows, on any backend.

    `values[i]` is a contribution to row `indices[i]`. Repeated ids are summed, and the id −1 is
    padding. An optimizer refuses any other id outside the table, unless its values are all zero.

    Examples:
        >>> import keras
        >>> grad = SparseRows([1, 4, 1], keras.ops.ones((3, 8)))
    """

    indices: Tensor
    values: Tensor
