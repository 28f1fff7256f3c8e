"""The functions of `keras.ops` that formulas use, on NumPy arrays. Nothing has a derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from riemkit.backend._types import Tensor

Axes = int | Sequence[int] | None

# The same in both libraries

abs, sign, round, reciprocal = np.abs, np.sign, np.round, np.reciprocal
square, sqrt, power, maximum, minimum = np.square, np.sqrt, np.power, np.maximum, np.minimum
exp, expm1, log, log1p = np.exp, np.expm1, np.log, np.log1p
sin, cos, arctan, arctan2 = np.sin, np.cos, np.arctan, np.arctan2
sinh, tanh, arcsinh = np.sinh, np.tanh, np.arcsinh
isinf, isnan, isfinite = np.isinf, np.isnan, np.isfinite
equal, not_equal, bitwise_and = np.equal, np.not_equal, np.bitwise_and
where, clip, copy, zeros_like, ones_like = np.where, np.clip, np.copy, np.zeros_like, np.ones_like
broadcast_to, moveaxis, expand_dims, roll = np.broadcast_to, np.moveaxis, np.expand_dims, np.roll
stack, concatenate, take, take_along_axis = np.stack, np.concatenate, np.take, np.take_along_axis
mean, argmax, argsort, cumsum, shape = np.mean, np.argmax, np.argsort, np.cumsum, np.shape
norm, det, eigh = np.linalg.norm, np.linalg.det, np.linalg.eigh
inv, solve, qr = np.linalg.inv, np.linalg.solve, np.linalg.qr
stop_gradient = convert_to_numpy = np.asarray


def is_tensor(x: Any) -> bool:
    return isinstance(x, (np.ndarray, np.generic))


def convert_to_tensor(x: Any, dtype: str | None = None, sparse: bool | None = None) -> Tensor:
    return np.asarray(x, dtype)


cast = convert_to_tensor


def view(x: Tensor, dtype: str) -> Tensor:
    return x.view(dtype)


def rsqrt(x: Tensor) -> Tensor:
    return 1 / np.sqrt(x)


def relu(x: Tensor) -> Tensor:
    return np.maximum(x, 0)


def one_hot(indices: Tensor, count: int, dtype: str) -> Tensor:
    return cast(indices[..., None] == np.arange(count), dtype)


def unstack(x: Tensor) -> list[Tensor]:
    return list(x)


# NumPy's functions of these names take several times as long as the methods that they call.


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    return x.swapaxes(first, second)


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return np.add.reduce(x, axis, keepdims=keepdims)


def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return np.logical_and.reduce(x, axis, keepdims=keepdims)


def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return np.logical_or.reduce(x, axis, keepdims=keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return np.maximum.reduce(x, axis, keepdims=keepdims, initial=initial)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return np.minimum.reduce(x, axis, keepdims=keepdims)


# Control flow


def cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if condition else if_false()


def while_loop(condition: Callable[..., Tensor], body: Callable[..., Any], state: Any) -> Any:
    while condition(*state):
        state = body(*state)
    return state


def fori_loop(start: int, stop: int, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(start, stop):
        state = body(index, state)
    return state
