"""Cholesky factors of a batch of small matrices, and their inverses, a row at a time.

TensorFlow's XLA does both by its batched products, which on a CPU are several times slower than
the written-out `matmul` that is passed in. Nothing here has a derivative.
"""

from collections.abc import Callable

from keras import ops

from riemkit.backend._types import Tensor
from riemkit.backend.dtypes import constant

Product = Callable[[Tensor, Tensor], Tensor]


def cholesky(a: Tensor, matmul: Product) -> Tensor:
    def next_row(k: Tensor, upper: Tensor) -> Tensor:
        row = _line(a, k, -2) - matmul(ops.swapaxes(_line(upper, k, -1), -1, -2), upper)
        return row / ops.sqrt(_line(row, k, -1))

    lower = ops.tril(ops.swapaxes(_by_rows(next_row, a), -1, -2))
    return ops.where(lower[..., -1:, -1:] > 0, lower, constant(float("nan"), a))


def invert_lower(lower: Tensor, matmul: Product) -> Tensor:
    def next_row(k: Tensor, inverse: Tensor) -> Tensor:
        row, unit = _line(lower, k, -2), ops.one_hot(k, lower.shape[-1], dtype=lower.dtype)
        return (unit - matmul(row, inverse)) / _line(row, k, -1)

    return _by_rows(next_row, lower)


def _by_rows(next_row: Callable[[Tensor, Tensor], Tensor], like: Tensor) -> Tensor:
    """The matrices whose row `k` is `next_row(k, the rows above it and then zeros)`."""

    def advance(k: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        starts = [0] * (len(like.shape) - 2) + [k, 0]
        return k + 1, ops.slice_update(rows, starts, next_row(k, rows))

    start = ops.zeros((), "int32"), ops.zeros_like(like)
    return ops.while_loop(lambda k, _: k < like.shape[-1], advance, start)[1]


def _line(a: Tensor, k: Tensor, axis: int) -> Tensor:
    starts, sizes = [0] * len(a.shape), list(a.shape)
    starts[axis], sizes[axis] = k, 1
    return ops.slice(a, starts, sizes)
