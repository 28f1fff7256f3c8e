"""Check that an option of an optimizer is in its range."""

import numbers
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import native

ROUNDED_ZERO = -1e-7  # Where a schedule that decays to zero may end.


def require_in(interval: str, name: str, value: Any) -> float:
    """`value` as a float in an interval that is written like `"[0, 1)"` or `"(0, inf)"`."""
    low, high = map(float, interval[1:-1].split(","))
    if (isinstance(value, np.ndarray) or ops.is_tensor(value)) and not native.is_variable(value):
        is_scalar = tuple(value.shape) == () and native.is_concrete(value)
        value = ops.convert_to_numpy(value).item() if is_scalar else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_inside = is_number and (
        low < float(value) < high
        or (value == low and interval.startswith("["))
        or (value == high and interval.endswith("]"))
    )
    if not is_inside:
        raise ValueError(f"`{name}` must be a number in {interval}; got {value!r}.")
    return float(value)
