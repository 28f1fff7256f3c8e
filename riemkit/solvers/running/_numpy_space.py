"""The search space on NumPy arrays, for a loop that runs in Python."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native
from riemkit.solvers._space import OPERATIONS, Space, generic_period

# The lengths whose squares, and those of their larger terms, neither overflow nor underflow.
_ORDINARY = {"float32": (1e-12, 1e15), "float64": (1e-96, 1e120)}

# BLAS gives a longer dot product to several threads, which then spin against those of the backend.
# That can take a hundred times as long.
_BLOCK = 8192


class NumPySpace(Space):
    """Vectors are NumPy arrays. The manifolds' own operations run in the backend.

    Args:
        space: The space on tensors.
        operations: Its `OPERATIONS` as compiled functions of NumPy arrays, or None to call them.
    """

    xp = np

    def __init__(self, space: Space, operations: Mapping[str, Callable[..., Any]] | None) -> None:
        super().__init__(space.factors, space.batch, space.dtype, space.like)
        eager = {name: on_numpy(getattr(space, name), space.like) for name in OPERATIONS}
        vars(self).update(operations or eager)
        self._types = {name: np.dtype(name).type for name in (self.dtype, "int32", "bool")}

    def full(self, value: float, dtype: str | None = None) -> Any:
        kind = self._types[dtype or self.dtype]
        return np.full((*self.batch, 1), value, kind) if self.batch else kind(value)

    def zeros(self, count: int, like: Any) -> Any:
        return np.zeros((count, *like.shape), self.dtype)

    def dot(self, u: Any, v: Any) -> Any:
        product = np.vecdot(u, v) if self.size <= _BLOCK else _dot_by_blocks(u, v)
        return product[..., None] if self.batch else product

    def length(self, u: Any) -> Any:
        plain, (low, high) = np.sqrt(self.dot(u, u)), _ORDINARY[self.dtype]
        if np.all((plain > low) & (plain < high)) if self.batch else low < plain < high:
            return plain
        scale = np.maximum(self.largest(abs(u)), np.finfo(self.dtype).tiny)
        return np.sqrt(self.dot(u / scale, u / scale)) * scale

    def generic_vector(self, like: Any) -> Any:
        return self._generic_vector

    @functools.cached_property
    def _generic_vector(self) -> Any:
        return np.resize(generic_period().astype(self.dtype), self.size)


def _dot_by_blocks(u: Any, v: Any) -> Any:
    count = u.shape[-1] // _BLOCK
    blocks = (w[..., : count * _BLOCK].reshape(*w.shape[:-1], count, _BLOCK) for w in (u, v))
    rest = np.vecdot(u[..., count * _BLOCK :], v[..., count * _BLOCK :])
    return np.vecdot(*blocks).sum(axis=-1) + rest


def on_numpy(function: Callable[..., Any], like: Tensor) -> Callable[..., Any]:
    """An uncompiled function of tensors, as one of NumPy arrays, run on the device of `like`."""

    def call(*arrays: Any) -> Any:
        results = function(*(native.from_numpy(array, like) for array in arrays))
        if not isinstance(results, tuple):
            return native.to_numpy(results)[()]
        return keras.tree.map_structure(lambda tensor: native.to_numpy(tensor)[()], results)

    return call
