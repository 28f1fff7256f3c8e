"""Make a large table of points a chunk of rows at a time, in little more than its own memory."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.keras_internals import in_stateless_scope
from riemkit.manifolds import Manifold

Shape = tuple[int, ...]

_LARGE = 2**23  # Numbers. Below this, compiling costs more time and memory than it saves.
_CHUNK = 2**18


def is_large(manifold: Manifold, shape: Shape) -> bool:
    """Whether such a table is made in chunks, as a sharded one is not."""
    return (
        manifold.is_builtin
        and len(shape) > manifold.ndims
        and all(isinstance(size, int) for size in shape)
        and math.prod(shape) >= _LARGE
        and shape[0] > 1
        and keras.distribution.distribution() is None
    )


def drawn(draw: Callable[[Shape, Any], Tensor], shape: Shape, dtype: str, seed: int) -> Tensor:
    """A table whose chunks are `draw(chunk_shape, seed_generator)`, each with a seed of its own."""
    if in_stateless_scope() or not native.is_concrete(ops.zeros((), "int32")):
        return draw(shape, seed)  # No generator can be made now, as it has a variable.
    generator = keras.random.SeedGenerator(0)
    # Not a counter: PyTorch adds it to the seed, so the seeds 1 and 2 would share their rows.
    count = math.ceil(shape[0] / _rows_per_chunk(shape))
    states = np.random.default_rng(seed % 2**32).integers(2**30, size=(count, 2), dtype="int32")

    def chunk(states: Tensor, index: Tensor, _start: Tensor, chunk_shape: Shape) -> Tensor:
        state = keras.ops.cast(states[index], generator.state.dtype)
        with keras.StatelessScope([(generator.state, state)], initialize_variables=False):
            return draw(chunk_shape, generator)

    return _assembled(chunk, ops.convert_to_tensor(states), shape, dtype)


def mapped(function: Callable[[Tensor], Tensor], table: Tensor, dtype: str) -> Tensor:
    """`function(table)`, for a function that keeps the shape and treats each row by itself."""

    def chunk(table: Tensor, _index: Tensor, start: Tensor, chunk_shape: Shape) -> Tensor:
        corner = [start] + [ops.zeros_like(start)] * (len(chunk_shape) - 1)
        return function(ops.slice(table, corner, chunk_shape))

    return _assembled(chunk, table, tuple(table.shape), dtype)


def holds_for_all(test: Callable[[Tensor], Tensor], table: Tensor) -> bool:
    """Whether `test(table)` is true throughout, for a test of each row by itself."""
    size = _rows_per_chunk(tuple(table.shape))
    return all(ops.all(test(table[i : i + size])) for i in range(0, table.shape[0], size))


def _rows_per_chunk(shape: Shape) -> int:
    return max(1, _CHUNK // math.prod(shape[1:]))


def _assembled(chunk: Callable[..., Tensor], data: Tensor, shape: Shape, dtype: str) -> Tensor:
    """The table whose chunk number `index` is `chunk(data, index, first_row, chunk_shape)`."""
    count, size = shape[0], _rows_per_chunk(shape)

    def fill(put_chunk: Callable[..., Tensor], data: Tensor) -> Tensor:
        def advance(index: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
            start = ops.minimum(index * size, count - size)  # The last overlaps the one before it.
            rows = chunk(data, index, start, (size, *shape[1:]))
            return index + 1, put_chunk(table, start, rows)

        first = (ops.zeros((), "int32"), ops.zeros(shape, dtype))
        return ops.while_loop(lambda index, _: index * size < count, advance, first)[1]

    return native.compile_filling(fill)(data)
