"""Tables of distances from matrix products, with no `[n, m, d]` intermediate.

A product cancels for close pairs, which `refined_sqrt` then recomputes from the points themselves.
"""

import math

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._batches import flatten_last
from riemkit.numerics._close_pairs import PairFunction, refined_sqrt
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot

# A square is recomputed if it is below this fraction of the terms that cancelled to give it. Other
# pairs lose at most 8 bits, and few pairs are this close among points that are spread out.
CANCELLED = 2.0**-8
# Likewise below this fraction of the squared coordinates, if those had to be rounded.
ROUNDED = 2.0**-18
_FEW = 2**15  # Up to this many coordinates in all pairs together, products save no time.


def all_pairs(xs: Tensor, ys: Tensor, ndims: int) -> tuple[Tensor, Tensor]:
    """Two stacks of points with `ndims` axes, as batches that broadcast to `[..., n, m]`."""
    return ops.expand_dims(xs, -ndims - 1), ops.expand_dims(ys, -ndims - 2)


def wants_products(xs: Tensor, ys: Tensor, ndims: int) -> bool:
    """Whether a table is better made from matrix products than pair by pair."""
    if not (native.compiles or (native.is_concrete(xs) and native.is_concrete(ys))):
        return False  # PyTorch has no loop over values that Python cannot read.
    if not all(isinstance(size, int) for size in (*xs.shape, *ys.shape)):
        return ndims > 0
    *x_batch, n = tuple(xs.shape)[: len(xs.shape) - ndims]
    batch = np.broadcast_shapes(tuple(x_batch), tuple(ys.shape)[: -ndims - 1])
    return ndims > 0 and math.prod((*batch, n, *tuple(ys.shape)[-ndims - 1 :])) > _FEW


def pairwise_flat(
    a: Tensor, b: Tensor, xs: Tensor, ys: Tensor, ndims: int, dist: PairFunction
) -> Tensor:
    """The table of distances between points that have Euclidean coordinates.

    Args:
        a: The coordinates of `xs`: either `xs` itself, or rounded ones, such as logarithms.
        b: Those of `ys`.
        xs: Points, `[..., n, *point]`.
        ys: Points, `[..., m, *point]`.
        ndims: The number of axes of a point.
        dist: The same distance, from the points themselves.
    """
    is_rounded, limits = a is not xs, np.finfo(dtype_of(a))
    a, b = (flatten_last(z, tuple(z.shape)[-ndims:]) for z in (a, b))
    floor = ROUNDED * (1 + dot(a, a)) if is_rounded else constant(limits.tiny / limits.eps, a)
    centre = _centre(ops.stop_gradient(a))
    a, b = a - centre, b - centre
    a2, b2 = _squared_lengths(a), _squared_lengths(b)
    left = ops.concatenate([a, a2, ops.ones_like(a2)], axis=-1)
    right = ops.concatenate([-2 * b, ops.ones_like(b2), b2], axis=-1)
    return refined_sqrt(matmul(left, transpose(right)), CANCELLED * a2 + floor, dist, xs, ys, ndims)


def pairwise_sine(cos: Tensor, angle: PairFunction, xs: Tensor, ys: Tensor, ndims: int) -> Tensor:
    """The sines for a table of cosines. Near 0 and π they come from `angle(x, y)`."""

    def sine(x: Tensor, y: Tensor) -> Tensor:
        return ops.abs(ops.sin(angle(x, y)))

    return refined_sqrt((1 - cos) * (1 + cos), constant(CANCELLED, cos), sine, xs, ys, ndims)


def _squared_lengths(a: Tensor) -> Tensor:
    """NaN for a row whose products may overflow, so that its pairs are recomputed."""
    squares, limit = dot(a, a), constant(np.finfo(dtype_of(a)).max / 8, a)
    return squares + ops.where(squares < limit, constant(0, a), constant(math.nan, a))


def _centre(a: Tensor) -> Tensor:
    """The mean of the rows, so that errors follow their spread and not their offset.

    It is 0 in a column where subtracting it would enlarge an entry, as it does beside an outlier.
    """
    count = ops.cast(ops.maximum(ops.shape(a)[-2], 1), dtype_of(a))
    mean = ops.sum(a, axis=-2, keepdims=True) / count
    fits = ops.all(ops.abs(a - mean) <= ops.abs(a), axis=-2, keepdims=True)
    return ops.where(fits, mean, ops.zeros_like(mean))
