"""Recompute, pair by pair, the entries of a table of distances that a matrix product has lost."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._batches import append_zeros
from riemkit.numerics._scalar import nonzero

# From two batches of points to a number for each pair, such as a manifold's `dist`.
PairFunction: TypeAlias = Callable[..., Tensor]

_SEGMENT = 32  # A row is searched in segments of this many entries.
_CHUNK = 2**18  # The most coordinates that are gathered at a time.


def refined_sqrt(
    squares: Tensor,
    bound: Tensor,
    exact: PairFunction,
    xs: Tensor,
    ys: Tensor,
    ndims: int,
    *extras: Tensor,
) -> Tensor:
    """The root of a table, with `exact(x, y, *extras)` wherever a square is not above `bound`.

    The derivatives come from `squares`, whose formula must be smooth, and are 0 where the root is.
    Time grows with the number of entries that are recomputed, and memory does not.

    Args:
        squares: A table, `[..., n, m]`, of squared lengths. NaN counts as below the bound.
        bound: A number, or one for each row, as `[..., n, 1]`.
        exact: The length for each of a batch of pairs. It must be 0 for equal points.
        xs: The points of the rows, whose batch axes broadcast to those of the table.
        ys: The points of the columns, likewise.
        ndims: The number of axes of a point, at least 1.
        *extras: More numbers for each row, like `bound`, which `exact` gets as `[pairs, 1]`.
    """
    table, bound, xs, ys = map(ops.stop_gradient, (squares, bound, xs, ys))
    extras = tuple(map(ops.stop_gradient, extras))
    table, bound = ops.sqrt(ops.where(table > 0, table, constant(0, table))), ops.sqrt(bound)
    is_needed = ops.any(~(ops.min(table, axis=-1, keepdims=True) > bound))

    def once(due: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return ~due, _recomputed(table, bound, exact, xs, ys, ndims, extras)

    # A loop of one round at most: TensorFlow's `cond` would copy the table when it does nothing.
    table = _while(lambda due, _: due, once, (is_needed, table))[1]
    return _as_root(squares, ops.stop_gradient(table))


def _root_derivative(change: Tensor, root: Tensor, *_: Tensor) -> Tensor:
    zero = ops.equal(root, 0)
    return ops.where(zero, constant(0, root), change / (2 * nonzero(root, zero)))


_as_root = native.with_derivative(lambda _square, root: root, _root_derivative)


def _recomputed(
    table: Tensor,
    bound: Tensor,
    exact: PairFunction,
    xs: Tensor,
    ys: Tensor,
    ndims: int,
    extras: Sequence[Tensor],
) -> Tensor:
    """Compiled code needs fixed shapes, so the pairs are visited in two loops.

    The outer one takes a chunk of the segments that hold a close pair. Each round of the inner one
    recomputes one pair in each of them. Listing the pairs themselves would cost several times as
    much as the table, also where only its diagonal is close.
    """
    *leading, m = ops.shape(table)
    point = tuple(xs.shape)[-ndims:]
    per_row = (m + _SEGMENT - 1) // _SEGMENT
    padding = native.full((*leading, per_row * _SEGMENT - m), math.inf, table)
    segments = ops.reshape(ops.concatenate([table, padding], axis=-1), (-1, _SEGMENT))

    def for_rows(numbers: Tensor) -> Tensor:
        return ops.reshape(ops.broadcast_to(numbers, (*leading, 1)), (-1, 1))

    def numbered(shape: Any) -> Tensor:
        return ops.reshape(native.arange(math.prod(shape), table), (*shape, 1))

    x_of_row = for_rows(numbered(ops.shape(xs)[:-ndims]))
    first_y_of_row = for_rows(numbered((*ops.shape(ys)[: -ndims - 1], 1)) * m)
    xs, ys, bound = ops.reshape(xs, (-1, *point)), ops.reshape(ys, (-1, *point)), for_rows(bound)
    extras = [for_rows(numbers) for numbers in extras]
    least = ops.reshape(ops.min(segments, axis=-1), (math.prod(leading), per_row))
    ids, count = _true_places(ops.reshape(~(least > bound), (-1,)))
    size = max(1, min(_CHUNK // math.prod(point), _chunk_size(count, math.prod(leading), per_row)))
    columns = native.arange(_SEGMENT, table)

    def chunk(start: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        places = start + native.arange(size, table)
        own = _take(ids, ops.minimum(places, count - 1))
        row, first_column = own // per_row, own % per_row * _SEGMENT
        x = _take(xs, _take(x_of_row, row)[:, 0])
        first_y = _take(first_y_of_row, row)[:, 0]
        others = [_take(numbers, row) for numbers in extras]

        def one_pair(to_do: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            column = ops.max(ops.where(to_do, columns, 0), axis=-1)
            y = _take(ys, first_y + ops.minimum(first_column + column, m - 1))
            zeros = native.full((size,), 0, values)
            lengths = _if(ops.any(ops.not_equal(x, y)), lambda _: exact(x, y, *others), zeros)
            chosen = to_do & ops.equal(columns, column[:, None])
            return to_do & ~chosen, ops.where(chosen, lengths[:, None], values)

        values = _take(segments, own)
        to_do = ~(values > _take(bound, row))
        values = _while(lambda to_do, _: ops.any(to_do), one_pair, (to_do, values))[1]
        return start + size, native.put_rows(
            segments, ops.where(places < count, own, spare), values
        )

    # A spare segment takes the last chunk's surplus: only XLA drops a write outside the table.
    spare = ops.shape(segments)[0]
    state = native.full((), 0, table, "int32"), append_zeros(segments, 1, axis=0)
    segments = _while(lambda start, _: start < count, chunk, state)[1][:-1]
    padded = ops.reshape(segments, (*leading, per_row * _SEGMENT))
    return ops.reshape(padded[..., :m], ops.shape(table))


def _take(table: Tensor, ids: Tensor) -> Tensor:
    """Rows, in the right shape even of an empty table, where TensorFlow's XLA drops an axis."""
    return ops.broadcast_to(native.take_rows(table, ids), (*ids.shape, *table.shape[1:]))


def _true_places(flags: Tensor) -> tuple[Tensor, Tensor]:
    """A vector as long as `flags` that starts with the places of the true ones, and their count."""
    size, counts = ops.shape(flags)[0], ops.cumsum(ops.cast(flags, "int32"), axis=0)
    places = native.sum_rows(native.arange(size, flags), ops.where(flags, counts - 1, -1), size)
    return places, ops.max(counts, initial=0)


def _chunk_size(count: Tensor, rows: Any, per_row: Any) -> int:
    """How many segments to take at a time: all, or in a trace at least those of a diagonal."""
    if native.is_concrete(count):
        return 1 << (int(count) - 1).bit_length()  # Few sizes, as JAX compiles for each.
    return rows * (1 + per_row // 64) if isinstance(rows * per_row, int) else 256


# JAX would compile a branch or a loop in each eager call, so those are left to Python.


def _if(condition: Tensor, function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    if native.is_concrete(condition):
        return function(value) if condition else value
    return native.cond(condition, function, value)


def _while(condition: Callable[..., Tensor], body: Callable[..., Any], state: Any) -> Any:
    while native.is_concrete(goes_on := condition(*state)):
        if not goes_on:
            return state
        state = body(*state)
    return ops.while_loop(condition, body, state)
