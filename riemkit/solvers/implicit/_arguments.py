"""The `args` of a call, split into tensors and the rest, which decides what is compiled."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops, require_torch_for
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.backend.keras_internals import unrounded
from riemkit.numerics._complex import as_complex, pairs_of


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a tensor. A complex one is passed as real pairs."""

    is_complex: bool

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        return as_complex(next(tensors)) if self.is_complex else next(tensors)


@dataclasses.dataclass(frozen=True)
class Static:
    """Anything but an array or a float. It counts by its value if it has a hash, else by its id."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class Container:
    """A tuple, named tuple, list or dict."""

    kind: type
    keys: tuple[Hashable, ...]
    members: tuple["Slot | Static | Container", ...]

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        """The value that was split, with these tensors in it."""
        members = [member.fill(tensors) for member in self.members]
        if self.kind is dict:
            return dict(zip(self.keys, members, strict=True))
        return self.kind(members) if self.kind in (tuple, list) else self.kind(*members)


Form = Slot | Static | Container


def split(value: Any, dtype: str, like: Tensor, tensors: list[Tensor]) -> Form:
    """The form of `value`. Its arrays and floats are added to `tensors`, with floats in `dtype`."""
    if isinstance(value, Mapping):
        members = tuple(split(member, dtype, like, tensors) for member in value.values())
        return Container(dict, tuple(value), members)
    if isinstance(value, tuple | list):
        plain = list if isinstance(value, list) else tuple  # Keras wraps the lists of a layer.
        members = tuple(split(member, dtype, like, tensors) for member in value)
        return Container(type(value) if hasattr(value, "_fields") else plain, (), members)
    if isinstance(value, keras.KerasTensor):
        raise TypeError(
            "`args` must have values; got a symbolic input of a Keras model. Call the solver in "
            "the `call` of a layer."
        )
    require_torch_for(value)
    if native.is_variable(value):
        value = native.read(unrounded(value))
    elif isinstance(value, float | complex | np.generic):
        value = np.asarray(value)
    if not (value.dtype.kind in "fciub" if isinstance(value, np.ndarray) else ops.is_tensor(value)):
        return Static(_key(value), value)
    is_complex = "complex" in str(value.dtype)
    if is_complex or "float" in str(value.dtype):
        value = pairs_of(value) if is_complex else value
    elif isinstance(value, np.ndarray):
        dtype = value.dtype.name
    else:
        tensors.append(value)
        return Slot(False)
    is_ready = native.compiles and ops.is_tensor(value) and dtype_of(value) == dtype
    tensors.append(value if is_ready else as_tensor(value, dtype, like))
    return Slot(is_complex)


def _key(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
