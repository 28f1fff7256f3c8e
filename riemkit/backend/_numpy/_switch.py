"""Let `ops` and `native` stand for NumPy within a block of code.

TensorFlow and JAX take up to seconds to compile a geometry's formulas, and 50 µs or more for each
operation if they do not. NumPy takes about one. PyTorch is quick enough by itself, and its compiler
could not follow the switch, so it has none.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from riemkit.backend._types import F, Function, Tensor

_is_on = contextvars.ContextVar("in_numpy", default=False)


def in_numpy(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, with formulas that run on NumPy arrays."""
    token = _is_on.set(True)
    try:
        return function(*arrays)
    finally:
        _is_on.reset(token)


def switch(backend: Any, numpy: Any, **own: Any) -> Any:
    """An object with the attributes of `numpy` within `in_numpy`, and else those of `backend`."""

    class Switch:
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            return own.get(name) or getattr(numpy if _is_on.get() else backend, name)

    return Switch()


def switch_native(backend: Any, numpy: Any) -> Any:
    """The `switch` for `native`. What modules keep when they are imported chooses on each call."""

    def either(plain: Function, wrapped: Function) -> Function:
        @functools.wraps(plain)
        def chosen(*args: Any, **kwargs: Any) -> Any:
            return (plain if _is_on.get() else wrapped)(*args, **kwargs)

        return chosen

    def decorator(name: str) -> Callable[..., Any]:
        def decorate(function: F, *args: Any, **kwargs: Any) -> Function:
            return either(function, getattr(backend, name)(function, *args, **kwargs))

        return decorate

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        return a @ b if _is_on.get() else backend.matmul(a, b)

    def transpose(a: Tensor) -> Tensor:
        return (numpy if _is_on.get() else backend).transpose(a)

    decorators = {name: decorator(name) for name in ("with_derivative", "jit", "nondifferentiable")}
    own = {"matmul": matmul, "transpose": transpose, "no_autograph": backend.no_autograph}
    return switch(backend, numpy, **own, **decorators)
