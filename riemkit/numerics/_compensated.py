"""Compensated arithmetic: split numbers into parts whose products are exact.

The split masks bits, since a compiler may undo one that is made by arithmetic or casts.
"""

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of


def split_mantissa(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as a constant head of half its bits, and the rest. A product of two heads is exact."""
    head = _truncated(x, (np.finfo(dtype_of(x)).nmant - 1) // 2)
    return head, x - head


def power_of_two(x: Tensor) -> Tensor:
    """The largest power of two that is at most the positive `x`, as a constant."""
    return _truncated(x, 0)


def rounded(x: Tensor, bits: int) -> Tensor:
    """`x` rounded to `bits` bits of mantissa, as a constant."""
    return _truncated(x, bits, to_nearest=True)


def _truncated(x: Tensor, bits: int, *, to_nearest: bool = False) -> Tensor:
    dtype = dtype_of(x)
    integer, dropped = dtype.replace("float", "int"), np.finfo(dtype).nmant - bits
    pattern = ops.view(ops.stop_gradient(x), integer)
    if to_nearest:
        pattern = pattern + constant(1 << (dropped - 1), pattern)
    return ops.view(native.clear_low_bits(pattern, dropped), dtype)
