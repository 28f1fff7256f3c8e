"""Tables of all pairs from two stacks, by matrix products, with no `[n, m, d]` intermediate."""

import math
from collections.abc import Sequence

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of, epsilon
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import safe_sqrt


def pairwise_dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """The table of `(a[0][i] − a[1][j]) · (b[0][i] − b[1][j])`, for pairs of stacks of vectors."""
    a_b = matmul(a[0], transpose(b[1]))
    b_a = a_b if a is b else matmul(b[0], transpose(a[1]))
    return (dot(a[0], b[0]) - a_b) + (transpose(dot(a[1], b[1])) - b_a)


def pairwise_noise(x_sizes: Tensor, y_sizes: Tensor) -> Tensor:
    """The rounding error of a `pairwise_dot` whose products have these sizes for each vector."""
    return 2 * epsilon(dtype_of(x_sizes)) * ops.stop_gradient(x_sizes + transpose(y_sizes))


def pairwise_flat(xs: Tensor, ys: Tensor, ndims: int) -> Tensor:
    """The table of Euclidean distances between two stacks of arrays with `ndims >= 1` axes."""
    xs, ys = (
        ops.reshape(z, (*ops.shape(z)[:-ndims], math.prod(ops.shape(z)[-ndims:]))) for z in (xs, ys)
    )
    # Centred, so that the error follows the spread of the points and not their offset.
    finite = ops.where(ops.isfinite(xs), xs, ops.zeros_like(xs))
    count = ops.cast(ops.maximum(ops.shape(xs)[-2], 1), dtype_of(xs))
    centre = ops.stop_gradient(ops.sum(finite, axis=-2, keepdims=True) / count)
    pair = (xs - centre, ys - centre)
    return safe_sqrt(pairwise_dot(pair, pair), pairwise_noise(*(dot(z, z) for z in pair)))
