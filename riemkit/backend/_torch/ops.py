"""The functions of `keras.ops` that formulas use, as direct calls to PyTorch.

Keras's own move each tensor to Keras's device, replace a meta tensor by an empty one, narrow
float64, and take several times as long as a small operation does. These take tensors, and a number
only where a signature says so. Sums and indices of integers are int64.
"""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from riemkit.backend._torch import _autocast, _control_flow
from riemkit.backend._types import Tensor

Axes = int | Sequence[int] | None

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = {name: getattr(torch, name) for name in _NAMES.split()}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# The same in both libraries

abs, sign, round, reciprocal = torch.abs, torch.sign, torch.round, torch.reciprocal
square, sqrt, rsqrt, power, relu = torch.square, torch.sqrt, torch.rsqrt, torch.pow, torch.relu
exp, expm1, log, log1p = torch.exp, torch.expm1, torch.log, torch.log1p
sin, cos, arctan, arctan2 = torch.sin, torch.cos, torch.arctan, torch.arctan2
sinh, tanh, arcsinh = torch.sinh, torch.tanh, torch.asinh
erfc = torch.erfc
isinf, isnan = torch.isinf, torch.isnan
equal, not_equal, bitwise_and = torch.eq, torch.ne, torch.bitwise_and
where, clip, copy, stop_gradient = torch.where, torch.clamp, torch.clone, torch.detach
zeros_like, ones_like, is_tensor = torch.zeros_like, torch.ones_like, torch.is_tensor
reshape, broadcast_to = torch.reshape, torch.broadcast_to
moveaxis, swapaxes, expand_dims = torch.movedim, torch.transpose, torch.unsqueeze
stack, concatenate = torch.stack, torch.cat
det, eigh = torch.linalg.det, torch.linalg.eigh  # These are never differentiated.
inv, solve, qr = map(_autocast.unnarrowed, (torch.linalg.inv, torch.linalg.solve, torch.linalg.qr))

# New tensors, which are on Keras's device


def default_device() -> torch.device:
    return keras.ops.empty((0,)).device


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return torch.zeros(shape, dtype=DTYPES[dtype], device=default_device())


def eye(rows: int, columns: int | None = None, dtype: str = "float32") -> Tensor:
    size = rows, rows if columns is None else columns
    return torch.eye(*size, dtype=DTYPES[dtype], device=default_device())


def convert_to_tensor(x: Any, dtype: str | None = None, sparse: bool | None = None) -> Tensor:
    if isinstance(x, np.ndarray) and x.dtype == np.float64:
        x = torch.tensor(np.ascontiguousarray(x).reshape(x.shape), device=default_device())
    if not isinstance(x, torch.Tensor):
        return keras.ops.convert_to_tensor(x, dtype)
    return x if dtype is None else cast(x, dtype)


convert_to_numpy = keras.ops.convert_to_numpy


def moved(x: Tensor | np.ndarray | float, dtype: str, like: Tensor) -> Tensor:
    """A tensor, array or number in `dtype`, on the device of `like`."""
    if isinstance(x, torch.Tensor):
        return x.to(like.device, DTYPES[dtype])
    if not isinstance(x, np.ndarray):
        return torch.full((), x, dtype=DTYPES[dtype], device=like.device)
    return torch.as_tensor(x.copy(), device=like.device)  # It may be read-only, or reversed.


def constant(value: Any, like: Tensor) -> Tensor:
    """A number or array in the dtype of `like`, and on its device."""
    if isinstance(value, (np.ndarray, list, tuple)):
        make = torch.as_tensor if torch.compiler.is_compiling() else torch.tensor
        return make(value, dtype=like.dtype, device=like.device)
    return torch.full((), value, dtype=like.dtype, device=like.device)  # No copy from the host.


def cast(x: Tensor | float, dtype: str) -> Tensor:
    if not isinstance(x, torch.Tensor):
        return torch.full((), x, dtype=DTYPES[dtype])  # Such a scalar serves every device.
    return x if x.dtype is DTYPES[dtype] else x.to(DTYPES[dtype])


def view(x: Tensor, dtype: str) -> Tensor:
    if _VMAP_LACKS_VIEW and not torch.compiler.is_compiling() and _control_flow.is_vmapped(x):
        return _View.apply(x, dtype)
    return x.view(DTYPES[dtype])


_VMAP_LACKS_VIEW = torch.__version__ < "2.13"


class _View(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, dtype: str) -> Tensor:
        return x.view(DTYPES[dtype]).clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_info: Any, axes: tuple[int, None], x: Tensor, dtype: str) -> tuple[Tensor, int]:
        return view(x, dtype), axes[0]


def shape(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape)


def isfinite(x: Tensor) -> Tensor:
    return x.abs() < math.inf  # Half the passes of `torch.isfinite`.


def maximum(a: Tensor, b: Tensor | float) -> Tensor:
    if not isinstance(a, torch.Tensor):
        return builtins.max(a, b)
    return torch.maximum(a, b) if isinstance(b, torch.Tensor) else a.clamp_min(b)


def minimum(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.minimum(a, b) if isinstance(b, torch.Tensor) else a.clamp_max(b)


# Reductions


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.sum(axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.mean(axis, keepdims)


def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.all() if axis is None else x.all(axis, keepdims)


def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.any() if axis is None else x.any(axis, keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    if initial is None:
        return x.amax(() if axis is None else axis, keepdims)
    if x.numel() == 0:
        return torch.full_like(x.sum(axis, keepdims), initial)
    return max(x, axis, keepdims).clamp_min(initial)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.amin(() if axis is None else axis, keepdims)


def norm(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, 2, axis, keepdims)


def argmax(x: Tensor, axis: int | None = None) -> Tensor:
    return x.argmax(axis)


def argsort(x: Tensor, axis: int) -> Tensor:
    return x.argsort(dim=axis, stable=True)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return x.cumsum(axis)


# Indexing


def take(x: Tensor, indices: Tensor | np.ndarray, axis: int) -> Tensor:
    indices, axis = torch.as_tensor(indices, device=x.device), axis % x.ndim
    taken = x.index_select(axis, indices.reshape(-1))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return torch.take_along_dim(x, indices.long(), axis)


def one_hot(indices: Tensor, count: int, dtype: str) -> Tensor:
    return cast(indices[..., None] == torch.arange(count, device=indices.device), dtype)


def slice(x: Tensor, starts: Sequence[Any], sizes: Sequence[int]) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        x = x if size == x.shape[axis] else x.narrow(axis, start, size)
    return x


def split(x: Tensor, places: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    return list(x.tensor_split(places, axis))


def unstack(x: Tensor) -> list[Tensor]:
    return list(x.unbind())


def roll(x: Tensor, shift: int, axis: int) -> Tensor:
    return x.roll(shift, axis)


def solve_triangular(a: Tensor, b: Tensor, lower: bool) -> Tensor:
    return _autocast.unnarrowed(torch.linalg.solve_triangular)(a, b, upper=not lower)


# Control flow

cond, while_loop = _control_flow.cond, _control_flow.while_loop


def fori_loop(start: int, stop: int, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(start, stop):
        state = body(index, state)
    return state
