"""Memoize factorisations, so that several methods of a manifold factorise a point once.

XLA merges repeated arithmetic but not repeated loops, and PyTorch merges nothing.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from riemkit.backend import native

F = TypeVar("F", bound=Callable[..., Any])

_results: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar(
    "results", default=None
)


@contextlib.contextmanager
def memoizing(is_on: bool) -> Iterator[None]:
    """Turn `memoized` on or off for a block of code.

    The block must not branch on tensors, be differentiated, or change a tensor in place.
    """
    token = _results.set({} if is_on else None)
    try:
        yield
    finally:
        _results.reset(token)


def memoized(function: F) -> F:
    """Within `memoizing`, `function` runs once for the same objects as its arguments."""

    @functools.wraps(function)
    def once(*args: Any) -> Any:
        if native.is_tracing_python() or (results := _results.get()) is None:
            return function(*args)
        key = function, *map(id, args)
        if key not in results:
            results[key] = function(*args), args  # Held, so that their ids are not used again.
        return results[key][0]

    return cast(F, once)
