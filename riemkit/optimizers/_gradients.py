"""From checked gradients to those that a rule sees: summed by row, and clipped."""

import dataclasses

from keras import ops

from riemkit.backend import SparseRows, Tensor, native
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._norms import clip_length, every, length, total
from riemkit.optimizers._plan import Options, Weight


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The Euclidean gradient of a variable, or of its distinct rows `ids`.

    Attributes:
        is_lazy: Whether a row whose gradient is all zero counts as untouched.
    """

    values: Tensor
    ids: Tensor | None
    is_lazy: bool


def is_touched(rows: Tensor) -> Tensor:
    """For each row of a lazy gradient, whether it is not all zero."""
    return ops.not_equal(total(ops.abs(rows), len(rows.shape) - 1), 0)


def summed(gradient: Tensor | SparseRows, weight: Weight, *, dense: bool) -> Gradient:
    """Add up repeated rows and drop those outside the table; into a whole table if need be."""
    if not isinstance(gradient, SparseRows):
        return Gradient(gradient, None, weight.is_table and weight.has_rows)
    count = weight.shape[0]
    given = native.row_ids(gradient.indices, count)
    if dense or not weight.has_rows:
        ids, positions, size = None, given, count
    else:
        ids, positions = native.distinct_rows(given, count)
        size = ops.shape(ids)[0]
    positions = ops.where(given < count, positions, -1)
    return Gradient(native.sum_rows(gradient.values, positions, size), ids, weight.has_rows)


def clipped(
    values: dict[int, Tensor], weights: list[Weight], options: Options
) -> dict[int, Tensor]:
    """Apply Keras's clipping option, if any.

    Points that the guard will skip stay as they are, and count for nothing in a norm.
    """
    limit = options.clipnorm or options.global_clipnorm or options.clipvalue
    if not limit or limit < 0 or not values:
        return values
    sound = {
        i: every(ops.isfinite(g), weights[i].geometry.ndims)
        for i, g in values.items()
        if weights[i].manifold
    }
    clean = values | {
        i: ops.where(ok, values[i], constant(0, values[i])) for i, ok in sound.items()
    }
    if options.clipnorm:
        clean = {i: clip_length(g, constant(limit, g), len(g.shape)) for i, g in clean.items()}
    elif options.global_clipnorm:
        clean = _clip_together(clean, limit)
    else:
        clean = {i: ops.clip(g, constant(-limit, g), constant(limit, g)) for i, g in clean.items()}
    return clean | {i: ops.where(ok, clean[i], values[i]) for i, ok in sound.items()}


def _clip_together(values: dict[int, Tensor], limit: float) -> dict[int, Tensor]:
    dtype = "float64" if "float64" in map(dtype_of, values.values()) else "float32"
    lengths = [ops.cast(length(ops.reshape(g, (-1,))), dtype) for g in values.values()]
    norm = length(ops.concatenate(lengths))[0]
    excess = ops.maximum(norm / constant(limit, norm), constant(1, norm))
    return {i: g / ops.cast(excess, dtype_of(g)) for i, g in values.items()}
