"""Update a large table a block of rows at a time, so that intermediates stay in the CPU's cache.

Each sum over a point ends a fused kernel, and a Riemannian step has about eight. Over a whole
table, each is a trip to main memory and a temporary of the table's size.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.optimizers._rule import State

# (state, gradient, which rows to update) -> (new state, points skipped)
Update: TypeAlias = Callable[[State, Tensor, Tensor], tuple[State, Tensor]]

_MATRICES = 512


def at_once(update: Update, state: State, grad: Tensor) -> tuple[State, Tensor]:
    return update(state, grad, ops.ones((), "bool"))


def in_blocks(update: Update, state: State, grad: Tensor) -> tuple[State, Tensor]:
    """The same result as `at_once`, for an update whose rows are independent."""
    count, *row_shape = grad.shape
    block_size = native.chunk_size()
    size = max(1, (block_size or 0) // max(1, math.prod(row_shape)))
    if len(row_shape) > 1:  # Products and factorisations have a cost for each call to spread.
        size = max(size, min(8 * size, _MATRICES))
    if block_size is None or count is None or count < 4 * size:
        return at_once(update, state, grad)
    offsets = ops.reshape(ops.arange(size, dtype="int32"), [size] + [1] * len(row_shape))

    def advance(done: Tensor, state: State, skipped: Tensor) -> tuple[Tensor, State, Tensor]:
        start = ops.minimum(done, count - size)  # The last block overlaps the one before it.

        def block(table: Tensor) -> Tensor:
            return ops.slice(table, [start] + [0] * len(row_shape), [size, *table.shape[1:]])

        old = {name: block(table) for name, table in state.items()}
        new, more = update(old, block(grad), start + offsets >= done)
        state = {name: native.put_chunk(table, start, new[name]) for name, table in state.items()}
        return done + size, state, skipped + more

    zero = ops.zeros((), "int32")
    _, state, skipped = ops.while_loop(lambda done, *_: done < count, advance, (zero, state, zero))
    return state, skipped
