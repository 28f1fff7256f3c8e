"""Checks of the arguments of layers."""

import math
import numbers
from typing import Any

from riemkit.backend.dtypes import is_integer


def checked_size(name: str, value: Any) -> int:
    if not is_integer(value, least=1):
        raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
    return int(value)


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
