"""Squared lengths inside a ball, where the plain sums cancel.

Near the rim of the unit ball, `1 − |x|²` is 2e-5 with a float32 error of 1e-7, and `|x − y|²`
from a matrix product is noise. Both are recovered by splitting each coordinate into a head on a
grid so coarse that products of heads, and their sums, are exact, and a small tail.

The ball has the radius `1/√c`, where `c` is a Python number or a tensor that broadcasts.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._compensated import power_of_two, split_mantissa
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot, total
from riemkit.numerics._pairwise import CANCELLED


def rim_gap(x: Tensor, c: float | Tensor) -> Tensor:
    """1 − c|x|², with about 11 more correct bits than the plain sum in float32."""
    if dtype_of(x) == "float32" and native.has_quick_float64(x):
        if isinstance(c, float) and native.is_constant(x):
            gap = native.squared_norm_gap(x, 1 / c)
            return gap if c == 1 else c * gap
        wide = ops.cast(x, "float64")
        one, length2 = constant(1, wide), dot(wide, wide)
        is_unit = isinstance(c, float) and c == 1
        return ops.cast(one - (length2 if is_unit else c * length2), "float32")
    grid = _grid(x, c, level=1)
    head, tail = _split(x, grid)
    exact, rest = dot(head, head), dot(tail, x + head)
    if isinstance(c, float):
        radius2, step = 1 / Fraction(c), Fraction(grid**2)  # Rounding would move the rim.
        near = round(radius2 / step) * step
        exact, rest = constant(float(near), x) - exact, rest - constant(float(radius2 - near), x)
        return (exact - rest) * constant(c, x)
    (c_head, c_tail), (exact_head, exact_tail) = split_mantissa(c), split_mantissa(exact)
    gap = (1 - c_head * exact_head) - (c_head * exact_tail + c_tail * exact + c * rest)
    return straight_through(1 - c * dot(x, x), gap)


def pairwise_squares(xs: Tensor, ys: Tensor, c: float | Tensor) -> tuple[Tensor, Tensor]:
    """The table of |x − y|² from matrix products, with about 22 more bits in float32.

    Returns:
        The table, and for each row the bound below which an entry has cancelled.
    """
    heads, tails = zip(*(_split(z, _grid(z, c, level=1)) for z in (xs, ys)), strict=True)
    mids, rests = zip(*(_split(z, _grid(z, c, level=2)) for z in tails), strict=True)
    exact = _pairwise_dot(heads, heads) + 2 * _pairwise_dot(heads, mids)
    rest = 2 * _pairwise_dot(heads, rests) + _pairwise_dot(tails, tails)
    sizes = total(2 * ops.abs(heads[0] * rests[0]) + tails[0] * tails[0])
    limits = np.finfo(dtype_of(xs))
    return exact + rest, CANCELLED * sizes + constant(limits.tiny / limits.eps, xs)


def _pairwise_dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """The table of `(a[0][i] − a[1][j]) · (b[0][i] − b[1][j])`, for pairs of stacks of vectors."""
    a_b = matmul(a[0], transpose(b[1]))
    b_a = a_b if a[0] is b[0] and a[1] is b[1] else matmul(b[0], transpose(a[1]))
    return (dot(a[0], b[0]) - a_b) + (transpose(dot(a[1], b[1])) - b_a)


def _grid(x: Tensor, c: float | Tensor, level: int) -> float | Tensor:
    fraction = 2.0 ** (-level * ((np.finfo(dtype_of(x)).nmant - 1) // 2))
    if isinstance(c, float):
        return fraction * 2.0 ** math.ceil(-math.log2(c) / 2)
    return fraction / power_of_two(ops.sqrt(c))


def _split(x: Tensor, grid: float | Tensor) -> tuple[Tensor, Tensor]:
    per_unit, grid = (constant(z, x) if isinstance(z, float) else z for z in (1 / grid, grid))
    head = ops.round(ops.stop_gradient(x) * per_unit) * grid
    return head, x - head
