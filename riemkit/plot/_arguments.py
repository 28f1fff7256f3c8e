"""Convert the arguments of the plotting functions to NumPy arrays, and check them."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from keras import ops
from numpy.typing import NDArray

from riemkit.backend import native
from riemkit.backend.dtypes import is_integer

Floats: TypeAlias = NDArray[np.float64]
Labels: TypeAlias = Iterable[Any] | Mapping[int, Any] | None


def as_floats(value: Any, name: str) -> Floats:
    array = _as_array(value, name)
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise TypeError(f"`{name}` must hold real numbers; got the dtype {array.dtype}.")
    return array.astype(np.float64)


def as_pairs(value: Any, count: int) -> NDArray[np.intp]:
    """Rows of two indices, each below `count`."""
    pairs = _as_array(value, "pairs")
    if not pairs.size:
        return np.zeros((0, 2), np.intp)
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"`pairs` must hold integers; got the dtype {pairs.dtype}.")
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(f"`pairs` must have the shape [edges, 2]; got {pairs.shape}.")
    outside = np.flatnonzero(((pairs < 0) | (pairs >= count)).any(axis=1))
    if outside.size:
        raise ValueError(
            f"`pairs` must hold indices of the {count} points, from 0; "
            f"row {outside[0]} is {pairs[outside[0]].tolist()}."
        )
    return pairs.astype(np.intp)


def as_texts(labels: Labels, count: int, things: str) -> dict[int, str]:
    """The text of each of `count` things that has one."""
    if labels is None:
        return {}
    if isinstance(labels, set | frozenset):
        raise TypeError(f"A set of `labels` has no order. Give a list, in that of the {things}.")
    if not isinstance(labels, Mapping):
        listed = _to_numpy(labels)
        labels = dict(enumerate([listed] if isinstance(listed, str | bytes) else listed))
        if len(labels) != count:
            raise ValueError(f"`labels` has {len(labels)} entries, for {count} {things}.")
    for index in labels:
        if not is_integer(index, 0) or index >= count:
            raise ValueError(
                f"The keys of `labels` must be indices of the {count} {things}; got {index!r}."
            )
    texts = {index: _as_text(label) for index, label in labels.items() if label is not None}
    return {index: text for index, text in texts.items() if text}


def _as_text(label: Any) -> str:
    """The strings of TensorFlow and HDF5 come as bytes, whose `str` would read `b'dog'`."""
    return label.decode() if isinstance(label, bytes) else str(label)


def _as_array(value: Any, name: str) -> NDArray[Any]:
    parts = _to_numpy(value)
    try:
        return np.asarray(parts)
    except ValueError as error:
        raise ValueError(f"The rows of `{name}` must all have one shape.") from error


def _to_numpy(value: Any) -> Any:
    """Arrays go through no backend, which might round them to float32."""
    if isinstance(value, list | tuple):
        return [_to_numpy(part) for part in value]
    if ops.is_tensor(value) or native.is_variable(value):
        return ops.convert_to_numpy(value)
    return value
