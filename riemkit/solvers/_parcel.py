"""A nest of tensors as two vectors. TensorFlow spends 50 µs on each argument of a call."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of


class Parcel(NamedTuple):
    floats: Tensor
    integers: Tensor  # And booleans.


def layout_of(nest: Any) -> Any:
    return keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, dtype_of(t)), nest)


def wrapped(nest: Any) -> Parcel:
    flat = [ops.reshape(leaf, (-1,)) for leaf in keras.tree.flatten(nest)]
    floats = [leaf for leaf in flat if _is_float(leaf)]
    integers = [ops.cast(leaf, "int32") for leaf in flat if not _is_float(leaf)]
    return Parcel(ops.concatenate(floats), ops.concatenate(integers))


def unwrapped(parcel: Parcel, layout: Any) -> Any:
    used = {True: 0, False: 0}

    def take(like: keras.KerasTensor) -> Tensor:
        kind = _is_float(like)
        start, used[kind] = used[kind], used[kind] + math.prod(like.shape)
        part = (parcel.floats if kind else parcel.integers)[start : used[kind]]
        return ops.cast(ops.reshape(part, like.shape), like.dtype)

    return keras.tree.map_structure(take, layout)


def _is_float(tensor: Tensor) -> bool:
    return "float" in dtype_of(tensor)
