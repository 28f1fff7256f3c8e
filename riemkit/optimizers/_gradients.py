"""From the gradients that a user hands over to those that a rule sees."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import SparseRows, Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, working_dtype
from riemkit.numerics._norms import clip_length, every, length
from riemkit.optimizers._plan import Options, Weight
from riemkit.variable import _name


def checked(grads: Sequence[Any], variables: list[Variable]) -> list[Tensor | SparseRows | None]:
    """A user's gradients as tensors of the working type, with sparse rows padded."""
    if len(grads) != len(variables):
        raise ValueError(
            f"`grads` must hold one gradient for each of the {len(variables)} variables; "
            f"got {len(grads)}."
        )
    keys = [id(native.aliases(variable)[-1]) for variable in variables]
    if len(set(keys)) != len(keys):
        twice = next(v for v, key in zip(variables, keys, strict=True) if keys.count(key) > 1)
        raise ValueError(f"Variable {_name(twice)!r} is given twice. Sum its gradients instead.")
    pairs = list(zip(grads, variables, strict=True))
    missing = [_name(variable) for grad, variable in pairs if grad is None]
    if len(missing) == len(pairs):
        raise ValueError("No gradients provided for any variable.")
    gradients = [None if grad is None else _converted(grad, variable) for grad, variable in pairs]
    if missing:
        warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=3)
    return gradients


def as_rows(gradient: Any) -> SparseRows | None:
    """A sparse gradient of any kind as rows, or None for a dense one."""
    return gradient if isinstance(gradient, SparseRows) else native.as_rows(gradient)


def shapes_agree(shape: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Whether two shapes are equal as far as they are known."""
    sizes = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(None in (a, b) or a == b for a, b in sizes)


def _converted(gradient: Any, variable: Variable) -> Tensor | SparseRows:
    shape, dtype = tuple(variable.shape), working_dtype(dtype_of(variable))
    if native.is_dense(gradient, shape, dtype):
        return gradient
    rows = as_rows(gradient)
    if rows is None:
        gradient = native.read(as_tensor(gradient, dtype))
        _require_shape(variable, "The gradient", tuple(gradient.shape), shape)
        return ops.reshape(gradient, shape) if None in tuple(gradient.shape) else gradient
    if not shape:
        raise ValueError(f"Variable {_name(variable)!r} is a scalar, so its gradient has no rows.")
    if len(getattr(gradient, "shape", ()) or ()):  # A backend's sparse type may know its table.
        _require_shape(variable, "The gradient", tuple(gradient.shape), shape)
    count, row_shape = shape[0], shape[1:]
    ids, values = _integer_ids(rows.indices, variable), native.read(as_tensor(rows.values, dtype))
    _require_shape(variable, "The sparse rows", tuple(values.shape), (*ids.shape, *row_shape))
    if len(ids.shape) != 1 or tuple(values.shape[1:]) != row_shape:
        ids, values = ops.reshape(ids, (-1,)), ops.reshape(values, (-1, *row_shape))
    given = ids.shape[0]
    if given is not None and native.padded_length(given) == given:
        return SparseRows(ids, values)
    return _padded(ids, values, count)


def _integer_ids(ids: Any, variable: Variable) -> Tensor:
    is_tensor = ops.is_tensor(ids)
    ids = ids if is_tensor else np.asarray(ids, None if np.size(ids) else "int32")
    if "int" not in dtype_of(ids):
        raise ValueError(
            f"The row indices for variable {_name(variable)!r} must be integers; "
            f"got {dtype_of(ids)}."
        )
    if is_tensor:
        return ids
    # Clipped first, or an id beyond int32 would wrap round into the table.
    return ops.convert_to_tensor(np.clip(ids.astype("int64"), -1, variable.shape[0]), "int32")


def _require_shape(
    variable: Variable, subject: str, shape: tuple[Any, ...], expected: tuple[Any, ...]
) -> None:
    if not shapes_agree(shape, expected):
        raise ValueError(
            f"{subject} for variable {_name(variable)!r} of shape {tuple(variable.shape)} must "
            f"have shape {expected}; got {shape}."
        )


@native.staged
def _padded(ids: Tensor, values: Tensor, count: int) -> SparseRows:
    given = ops.shape(ids)[0]
    spare = native.padded_length(given) - given
    ids = ops.concatenate([native.row_ids(ids, count), ops.full((spare,), count, "int32")])
    zeros = ops.zeros((spare, *values.shape[1:]), dtype_of(values))
    return SparseRows(ids, ops.concatenate([values, zeros]))


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The Euclidean gradient of a variable, or of its distinct rows `ids`.

    Attributes:
        is_lazy: Whether a row whose gradient is all zero counts as untouched.
    """

    values: Tensor
    ids: Tensor | None
    is_lazy: bool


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
    dtype = max(map(dtype_of, values.values()))
    lengths = [ops.cast(length(ops.reshape(g, (-1,))), dtype) for g in values.values()]
    total = length(ops.concatenate(lengths))[0]
    excess = ops.maximum(total / constant(limit, total), constant(1, total))
    return {i: g / ops.cast(excess, dtype_of(g)) for i, g in values.items()}
