"""Checks of the numbers that an optimizer is given."""

import numbers
from typing import Any

from riemkit.backend import Tensor, native


def require_in(interval: str, name: str, value: Any) -> float:
    """`value` as a float in an interval that is written like `"[0, 1)"` or `"(0, inf)"`."""
    low, high = map(float, interval[1:-1].split(","))
    is_inside = isinstance(value, numbers.Real) and (
        low < float(value) < high
        or (value == low and interval.startswith("["))
        or (value == high and interval.endswith("]"))
    )
    if not is_inside:
        raise ValueError(f"`{name}` must be a number in {interval}; got {value!r}.")
    return float(value)


def require_period(name: str, value: Any) -> int | None:
    """`value` as a number of steps, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer or None; got {value!r}.")
    return int(value)


def require_rate(rate: float | Tensor) -> None:
    """Check a learning rate, unless it has no value because a step is being traced."""
    if isinstance(rate, numbers.Real) or native.is_concrete(rate):
        require_in("[0, inf)", "learning_rate", float(rate))
