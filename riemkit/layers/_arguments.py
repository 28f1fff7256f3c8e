"""Checks of the arguments of layers."""

import math
import numbers
from typing import Any

from riemkit.backend.dtypes import is_integer


def checked_size(name: str, value: Any) -> int:
    if not is_integer(value, least=1):
        raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
    return int(value)


def checked_pair(name: str, value: Any) -> tuple[int, int]:
    """A size for the rows and one for the columns, from one integer or two."""
    sizes = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(sizes) != 2 or not all(is_integer(size, least=1) for size in sizes):
        raise ValueError(f"`{name}` must be a positive integer, or two of them; got {value!r}.")
    return int(sizes[0]), int(sizes[1])


def checked_dropout(value: Any) -> float:
    if not (_is_number(value) and 0 <= value < 1):
        raise ValueError(f"`dropout` must be a number from 0 to less than 1; got {value!r}.")
    return float(value)


def checked_positive(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"`{name}` must be a positive and finite number; got {value!r}.")
    return float(value)


def checked_fraction(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"`{name}` must be a number from 0 to 1; got {value!r}.")
    return float(value)


def checked_axis(value: Any) -> int:
    if not (_is_number(value) and isinstance(value, numbers.Integral)):
        raise ValueError(f"`axis` must be an integer; got {value!r}.")
    return int(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
