"""Look up rows of a table so that its gradient is sparse."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from riemkit.backend._types import Tensor

_is_wanted = contextvars.ContextVar("sparse_lookups", default=False)


@contextlib.contextmanager
def sparse_lookups() -> Iterator[None]:
    """As `Backend.sparse_lookups`."""
    token = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def wants_sparse(table: Tensor) -> bool:
    """Whether a lookup in `table` is to have a sparse gradient.

    `DistributedDataParallel` takes one only from an `nn.Embedding`, and NCCL cannot sum any.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _is_wanted.get() and isinstance(table, torch.nn.Parameter) and not is_distributed


class SparseLookup(torch.autograd.Function):
    """`table[ids]`. Unlike `nn.Embedding`'s, it takes rows of any shape and all derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].clone() if ids.ndim == 0 else table[ids]  # One id gives a view.

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Tensor, Tensor], _: Tensor) -> None:
        ctx.shape = args[0].shape
        ctx.save_for_backward(args[1])

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor, None]:
        ids = ctx.saved_tensors[0].flatten()
        rows = change.reshape(len(ids), *ctx.shape[1:])
        if torch.is_grad_enabled():  # Under `create_graph`. Few operations take a sparse tensor.
            return rows.new_zeros(ctx.shape).index_add(0, ids, rows), None
        used = rows.flatten(1).ne(0).any(1)  # Padding reads a row too, and must not train it.
        ids, rows = ids[used], rows[used]
        return torch.sparse_coo_tensor(ids[None], rows, ctx.shape, check_invariants=False), None
