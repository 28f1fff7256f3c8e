"""Split numbers into parts whose products are exact.

The parts come from the bits, since a compiler may undo a split that is made by arithmetic or casts.
"""

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as a constant head of half its bits, and the rest. A product of two heads is exact."""
    head = _truncated(x, (np.finfo(dtype_of(x)).nmant - 1) // 2)
    return head, x - head


def power_of_two(x: Tensor) -> Tensor:
    """The largest power of two that is at most the positive `x`, as a constant."""
    return _truncated(x, 0)


def _truncated(x: Tensor, bits: int) -> Tensor:
    dtype = dtype_of(x)
    integer = dtype.replace("float", "int")
    mask = ops.convert_to_tensor(np.array(-1 << (np.finfo(dtype).nmant - bits), integer), integer)
    return ops.view(ops.bitwise_and(ops.view(ops.stop_gradient(x), integer), mask), dtype)
