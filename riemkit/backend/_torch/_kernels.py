"""Sparse rows, large tables and batches of small matrices, in few passes of eager code."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from riemkit.backend._interface import Backend
from riemkit.backend._torch._control_flow import is_vmapped
from riemkit.backend._types import SparseRows, Tensor

_CHUNK = 2**19  # Larger than XLA's, as each chunk costs up to a hundred Python calls.
_LONGEST_NORM = 512  # `vector_norm` adds its terms in order, where `sum` adds them in a tree.
# Under 400 multiplications for each matrix, `bmm` on a CPU runs a loop that is not vectorised.
_SMALL_PRODUCT, _LONGEST_SUM, _LEAST_BATCH = 400, 32, 1024


class Kernels(Backend, abc.ABC):
    """The methods of the PyTorch backend that exist for the speed of a step."""

    def is_known(self, condition: Tensor) -> bool:
        return self.can_branch_on(condition) and condition.numel() > 0 and bool(condition.all())

    def is_known_between(self, x: Tensor, low: float, high: float) -> bool:
        if not (self.can_branch_on(x) and x.numel()):
            return False
        least, most = x.detach().aminmax()
        return low <= least.item() and most.item() <= high

    def can_branch_on(self, x: Tensor) -> bool:
        # A read would stall an accelerator, and a trace would record only one branch.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return x.is_cpu and not (is_traced or is_vmapped(x))

    def has_quick_float64(self, x: Tensor) -> bool:
        return x.is_cpu

    def as_rows(self, gradient: Any) -> SparseRows | None:
        if not isinstance(gradient, torch.Tensor) or gradient.layout == torch.strided:
            return None
        if not (gradient.is_sparse and gradient.sparse_dim() == 1):
            gradient = gradient.to_dense().to_sparse(1)
        gradient = gradient.coalesce()
        return SparseRows(gradient.indices()[0], gradient.values())

    def row_ids(self, ids: Tensor, count: int) -> Tensor:
        ids = ids.long()
        return torch.where((ids >= 0) & (ids < count), ids, count).int()

    def distinct_rows(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        distinct, positions = torch.unique(ids, return_inverse=True)
        return distinct[distinct < count], positions  # They are sorted, so no position changes.

    def sum_rows(self, rows: Tensor, positions: Tensor, size: Any) -> Tensor:
        # Keras's segment_sum goes through float32 here, and fails on an empty batch.
        sums = rows.new_zeros((size + 1, *rows.shape[1:]))
        return sums.index_add_(0, positions.long() + 1, rows)[1:]

    def put_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        return table.index_copy_(0, ids.long(), rows)

    def padded_length(self, length: Any) -> Any:
        return length

    def chunk_size(self, like: Tensor) -> int | None:
        return _CHUNK if like.is_cpu else None

    def put_chunk(self, table: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        table[start : start + len(rows)] = rows
        return table

    def map_rows(self, function: Callable[..., Any], *tables: Any, out: Any = None) -> Any:
        flat = keras.tree.flatten(tables)
        given = [table for table in flat if table is not None]
        size = max(1, _CHUNK // max(math.prod(table.shape[1:]) for table in given))

        def chunk(start: int) -> Any:
            rows = [None if table is None else table[start : start + size] for table in flat]
            return function(*keras.tree.pack_sequence_as(tables, rows))

        count = len(given[0])
        if count * 2 <= size:
            return function(*tables)
        for start in range(0, count, size):
            results = chunk(start)
            if out is None:  # Parts that were kept for later would fragment the heap.
                out = keras.tree.map_structure(lambda r: r.new_empty(count, *r.shape[1:]), results)
            for table, rows in zip(*map(keras.tree.flatten, (out, results)), strict=True):
                table[start : start + size] = rows
        return out

    def combine(self, terms: Sequence[tuple[Tensor, Tensor]], start: Tensor = None) -> Tensor:
        (factor, rows), *others = terms
        total = factor * rows if start is None else torch.addcmul(start, factor, rows)
        for factor, rows in others:
            total.addcmul_(factor, rows)
        return total

    def with_first_column(self, rows: Tensor, first: Tensor | None) -> Tensor:
        rows[..., :1] = 0 if first is None else first
        return rows

    def row_dot(self, a: Tensor, b: Tensor) -> Tensor:
        if a is b and a.shape[-1] <= _LONGEST_NORM:
            return torch.linalg.vector_norm(a, dim=-1, keepdim=True).square_()
        return (a * b).sum(-1, keepdim=True)

    def squared_norm_gap(self, x: Tensor, bound: float) -> Tensor:
        length = torch.linalg.vector_norm(x.double(), dim=-1, keepdim=True)
        return torch.full_like(length, bound).addcmul_(length, length, value=-1).to(x.dtype)

    def batch_last(self, matrices: Tensor) -> Tensor:
        if not (matrices.is_cpu and matrices.ndim >= 3 and matrices.shape[3:] in ((), (2,))):
            return matrices
        (count, n), p = matrices.shape[:2], math.prod(matrices.shape[2:])
        pays = count >= _LEAST_BATCH and n <= _LONGEST_SUM and 1 < n * p * p < _SMALL_PRODUCT
        return _batch_last(matrices) if pays else matrices

    def pair(self, a: Tensor, b: Tensor, axis: int) -> Tensor:
        if not is_batch_last(a):
            return super().pair(a, b, axis)
        return torch.stack([a.movedim(0, -1), b.movedim(0, -1)], axis - 1).movedim(-1, 0)


def is_batch_last(a: Tensor) -> bool:
    """Whether `a` is many small matrices, laid out as `Kernels.batch_last` leaves them."""
    return (
        a.ndim == 3
        and not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and a.stride(0) == 1
        and len(a) >= _LEAST_BATCH
        and 1 < max(a.shape[1:]) <= _LONGEST_SUM
        and a.is_cpu
    )


def batch_last_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` as a sum of outer products, each one vectorised over the batch."""
    a, b = (_batch_last(z).permute(1, 2, 0) for z in (a, b))
    columns, rows = a[:, :, None].unbind(1), b.unbind(0)
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total = total.addcmul_(column, row)
    return total.permute(2, 0, 1)


def batch_last_cholesky(a: Tensor) -> Tensor:
    """The lower factor, a column at a time for the whole batch; NaN for a matrix that has none."""
    rest = a.permute(1, 2, 0).clone()
    lower = torch.zeros_like(rest)
    for k in range(len(rest)):
        lower[k:, k] = column = rest[k:, k] / rest[k, k].sqrt()
        rest[k + 1 :, k + 1 :] -= column[1:, None] * column[1:]
    return (lower + 0 * lower[-1, -1]).permute(2, 0, 1)  # A failure reaches the last pivot.


def batch_last_invert_lower(lower: Tensor) -> Tensor:
    """The inverse of a lower triangular matrix, a row at a time for the whole batch."""
    lower = lower.permute(1, 2, 0)
    inverse = torch.zeros_like(lower)
    for k in range(len(lower)):
        inverse[k, k] = 1
        inverse[k] /= lower[k, k]
        inverse[k + 1 :] -= lower[k + 1 :, k, None] * inverse[k]
    return inverse.permute(2, 0, 1)


def _batch_last(a: Tensor) -> Tensor:
    if a.stride(0) == 1:
        return a
    return a.flatten(1).T.contiguous().T.unflatten(1, a.shape[1:])  # 2D transposes are blocked.
