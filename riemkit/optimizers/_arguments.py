"""The settings of an optimizer, and their checks."""

import numbers
from typing import Any

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import is_integer


class Hyperparameter:
    """Declares, in the body of an optimizer's class, an argument that it keeps as an attribute.

    The attribute is saved in the config, and changing it compiles the step again.

    Args:
        interval: The numbers that it may be set to, written like `"[0, 1)"` or `"(0, inf)"`.
            Without one it may be anything that JSON holds.
        optional: Whether it may also be None.
    """

    def __init__(self, interval: str | None = None, *, optional: bool = False) -> None:
        self._interval, self._optional = interval, optional

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        if self._name not in vars(optimizer):
            raise AttributeError(f"{type(optimizer).__name__} has not set `{self._name}`.")
        return vars(optimizer)[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        if self._interval and not (self._optional and value is None):
            value = require_in(self._interval, self._name, value)
        vars(optimizer)[self._name] = value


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
    if not is_integer(value, least=1):
        raise ValueError(f"`{name}` must be a positive integer or None; got {value!r}.")
    return int(value)


def require_rate(rate: Tensor) -> None:
    """Check the rate of a step, unless it has no value because the step is being traced."""
    if not native.is_concrete(rate):
        return
    is_rounded_zero = -1e-7 <= float(rate) < 0  # Where a schedule that decays to zero may end.
    if not is_rounded_zero:
        require_in("[0, inf)", "learning_rate", float(rate))
