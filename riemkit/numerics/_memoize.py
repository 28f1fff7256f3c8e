"""Memoize factorisations, so that several methods of a manifold factorise a point once.

XLA merges repeated arithmetic but not repeated loops, and PyTorch merges nothing.
"""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from riemkit.backend import native

F = TypeVar("F", bound=Callable[..., Any])

_results: contextvars.ContextVar[Mapping[Any, Any] | None] = contextvars.ContextVar(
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


@contextlib.contextmanager
def reusing(prepare: Callable[[], object]) -> Iterator[None]:
    """`memoizing` for a block that may branch on tensors.

    A result must not escape from a traced branch. So where code is traced, the block only reuses
    what `prepare()`, or an enclosing block, has computed before it.
    """
    results = dict(_results.get() or {})
    token = _results.set(results)
    try:
        if native.compiles:
            prepare()
            _results.set(types.MappingProxyType(results))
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
            if not isinstance(results, dict):
                return function(*args)
            results[key] = function(*args), args  # Held, so that their ids are not used again.
        return results[key][0]

    return cast(F, once)
