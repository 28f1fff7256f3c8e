"""The search space on NumPy arrays, for a loop that runs in Python."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from riemkit.backend import Tensor, in_numpy, namespace, native
from riemkit.numerics._memoize import reusing
from riemkit.solvers._space import OPERATIONS, Space, generic_period

# The lengths whose squares, and those of their larger terms, neither overflow nor underflow.
_ORDINARY = {"float32": (1e-12, 1e15), "float64": (1e-96, 1e120)}

# BLAS gives a longer dot product to several threads, which then spin against those of the backend.
# That can take a hundred times as long.
_BLOCK = 8192


class NumPySpace(Space):
    """`space` for vectors that are NumPy arrays.

    On TensorFlow and JAX, the formulas of built-in manifolds run in NumPy. All others run in the
    backend, uncompiled.

    Attributes:
        is_in_numpy: Whether they run in NumPy.
    """

    xp = np

    def __init__(self, space: Space) -> None:
        super().__init__(space.factors, space.batch, space.dtype, space.like)
        has_tensors = any(factor.manifold.has_tensor_parameters for factor in space.factors)
        self._space = space
        self.is_in_numpy = native.compiles and self.is_builtin and not has_tensors
        self._points: list[tuple[Any, Tensor, Mapping[Any, Any]]] = []
        self._types = {name: np.dtype(name).type for name in (self.dtype, "int32", "bool")}
        for name in OPERATIONS:
            setattr(self, name, functools.partial(self._call, getattr(space, name)))
        self._lower = on_numpy(space.lower, self.like)  # It differentiates.

    def join(self, *parts: Any) -> Any:
        if self.is_in_numpy:
            return in_numpy(self._space.join, *parts)
        return on_numpy(self._space.join, self.like)(*parts)

    def factorizing(self, x: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # `_call` keeps the factors of the last points.

    def lower(self, x: Any, u: Any) -> Any:
        return u if self.has_ambient_metric else self._lower(x, u)

    def full(self, value: float, dtype: str | None = None) -> Any:
        kind = self._types[dtype or self.dtype]
        return np.full((*self.batch, 1), value, kind) if self.batch else kind(value)

    def zeros(self, count: int, like: Any) -> Any:
        return np.zeros((count, *like.shape), self.dtype)

    def dot(self, u: Any, v: Any) -> Any:
        product = np.vecdot(u, v) if self.size <= _BLOCK else _dot_by_blocks(u, v)
        return product[..., None] if self.batch else product

    def dots(self, *pairs: tuple[Any, Any]) -> list[Any]:
        return [self.dot(u, v) for u, v in pairs]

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

    def _call(self, operation: Callable[..., Any], x: Any, *arrays: Any) -> Any:
        run = in_numpy if self.is_in_numpy else self._in_backend
        if not self.factorizes:
            return run(operation, x, *arrays)
        if not (known := [entry for entry in self._points if entry[0] is x]):
            point = x if self.is_in_numpy else native.from_numpy(x, self.like)
            factors = self._space.factors_at
            known = [(x, point, in_numpy(factors, x) if self.is_in_numpy else factors(point))]
        # A step needs two points: its start and its end.
        self._points = [*known, *[entry for entry in self._points if entry[0] is not x][:1]]
        with reusing(known[0][2]):
            return run(operation, known[0][1], *arrays)

    def _in_backend(self, operation: Callable[..., Any], *arrays: Any) -> Any:
        return on_numpy(operation, self.like)(*arrays)


def _dot_by_blocks(u: Any, v: Any) -> Any:
    count = u.shape[-1] // _BLOCK
    blocks = (w[..., : count * _BLOCK].reshape(*w.shape[:-1], count, _BLOCK) for w in (u, v))
    rest = np.vecdot(u[..., count * _BLOCK :], v[..., count * _BLOCK :])
    return np.vecdot(*blocks).sum(axis=-1) + rest


def on_numpy(function: Callable[..., Any], like: Tensor) -> Callable[..., Any]:
    """An uncompiled function of tensors, as one of NumPy arrays, run on the device of `like`."""

    def call(*arrays: Any) -> Any:
        results = function(
            *(native.from_numpy(a, like) if namespace(a) is np else a for a in arrays)
        )
        if not isinstance(results, tuple):
            return native.to_numpy(results)[()]
        return tuple(native.to_numpy(tensor)[()] for tensor in results)

    return call
