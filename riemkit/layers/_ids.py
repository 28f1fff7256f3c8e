"""Ids of rows or of nodes, which may arrive as integers or as floats."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of, epsilon


class Ids(NamedTuple):
    """The values of ids, and the type of the tensor that held them."""

    values: np.ndarray
    dtype: str


def visible_ids(ids: Any) -> Ids | None:
    """`ids` in NumPy, or None if they are symbolic or traced.

    Call it before Keras converts them, which may cut them to 32 bits.
    """
    if ops.is_tensor(ids):
        return Ids(native.to_numpy(ids), dtype_of(ids)) if native.is_concrete(ids) else None
    if hasattr(ids, "__array__") and not isinstance(ids, keras.KerasTensor):
        return Ids(np.asarray(ids), "float64")
    return None


def require_ids(
    ids: Ids, count: int, is_padding: np.ndarray, layer: keras.Layer, argument: str, remedy: str
) -> None:
    """Raise unless each of `ids` is a whole number in `range(count)`, or is padding."""
    values, name = ids.values, f"{type(layer).__name__} {layer.name!r}"
    is_valid = (values >= 0) & (values < count)
    if values.dtype.kind not in "iu":
        values = values.astype("float64")
        is_valid &= values == np.floor(values)
        if "float" in ids.dtype and np.any(is_valid & (values >= _exact_below(ids.dtype))):
            raise ValueError(
                f"{name} got ids as {ids.dtype}, which may have rounded those from "
                f"{_exact_below(ids.dtype):.0f} on. Pass integers, through "
                "keras.Input(..., dtype='int32') in a model."
            )
    if not (is_valid := is_valid | is_padding).all():
        index = np.argwhere(~is_valid)[0].tolist()
        raise ValueError(
            f"{name}: `{argument}{index}` is {values[tuple(index)]}, but an id must be a whole "
            f"number from 0 to {count - 1}, {remedy}."
        )


def as_integers(ids: Tensor) -> Tensor:
    """`ids` in an integer type. A float that is not exactly a whole number becomes −2."""
    if "int" in dtype_of(ids):
        return ids
    if dtype_of(ids) != "bool":
        is_id = ops.equal(ops.floor(ids), ids) & (ops.abs(ids) < _exact_below(dtype_of(ids)))
        ids = ops.where(is_id, ids, -2 * ops.ones_like(ids))
    return ops.cast(ids, "int32")


def _exact_below(dtype: str) -> float:
    """The least id that a float type cannot tell from the next, or that int32 cannot hold."""
    return min(2 / epsilon(dtype), 2.0**31)
