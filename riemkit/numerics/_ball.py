"""Squared lengths inside a ball, where the plain sums cancel.

Near the rim of the unit ball, `1 − |x|²` is 2e-5 with a float32 error of 1e-7, and `|x − y|²`
from a matrix product is noise. Both are recovered by splitting each coordinate into a head on a
grid so coarse that products of heads, and their sums, are exact, and a small tail.
"""

import math
from fractions import Fraction

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import pairwise_dot, pairwise_noise
from riemkit.numerics._norms import dot, total
from riemkit.numerics._scalar import safe_sqrt


def rim_gap(x: Tensor, radius2: Fraction) -> Tensor:
    """1 − |x|² / radius2, with about 11 more correct bits than the plain sum in float32."""
    grid = _grid(x, radius2, level=1)
    head, tail = _split(x, grid)
    radius2_head = round(radius2 / grid**2) * Fraction(grid**2)
    exact = constant(float(radius2_head), x) - dot(head, head)
    rest = dot(tail, x + head) - constant(float(radius2 - radius2_head), x)
    return (exact - rest) * constant(float(1 / radius2), x)


def pairwise_length(xs: Tensor, ys: Tensor, radius2: Fraction) -> Tensor:
    """The table of |x − y| from matrix products, with about 22 more bits in float32."""
    heads, tails = zip(*(_split(z, _grid(z, radius2, level=1)) for z in (xs, ys)), strict=True)
    mids, rests = zip(*(_split(z, _grid(z, radius2, level=2)) for z in tails), strict=True)
    exact = pairwise_dot(heads, heads) + 2 * pairwise_dot(heads, mids)
    rest = 2 * pairwise_dot(heads, rests) + pairwise_dot(tails, tails)
    parts = zip(heads, rests, tails, strict=True)
    sizes = [total(2 * ops.abs(head * rest) + tail * tail) for head, rest, tail in parts]
    return safe_sqrt(exact + rest, pairwise_noise(*sizes))


def _grid(x: Tensor, radius2: Fraction, level: int) -> float:
    bits = (np.finfo(dtype_of(x)).nmant - 1) // 2
    return 2.0 ** (math.ceil(math.log2(radius2) / 2) - level * bits)


def _split(x: Tensor, grid: float) -> tuple[Tensor, Tensor]:
    head = ops.round(ops.stop_gradient(x) * constant(1 / grid, x)) * constant(grid, x)
    return head, x - head
