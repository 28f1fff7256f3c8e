"""Sparse gradients: sum their repeated rows, and drop those outside the table."""

from keras import ops

from riemkit.backend import SparseRows, Tensor, native
from riemkit.numerics._norms import total


def coalesce(gradient: SparseRows, count: int) -> SparseRows:
    """The gradient of a table of `count` rows, with distinct ids. The id `count` is padding."""
    given = native.row_ids(gradient.indices, count)
    ids, positions = native.distinct_rows(given, count)
    positions = ops.where(given < count, positions, -1)
    return SparseRows(ids, native.sum_rows(gradient.values, positions, ops.shape(ids)[0]))


def to_dense(gradient: SparseRows, count: int) -> Tensor:
    """The gradient of a table of `count` rows, as a whole table."""
    ids = native.row_ids(gradient.indices, count)
    return native.sum_rows(gradient.values, ops.where(ids < count, ids, -1), count)


def is_touched(rows: Tensor) -> Tensor:
    """For each row of a gradient, whether it is not all zero."""
    return ops.not_equal(total(ops.abs(rows), len(rows.shape) - 1), 0)
