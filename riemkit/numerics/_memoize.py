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


def prepared(prepare: Callable[[], object]) -> Mapping[Any, Any]:
    """What `prepare()`, and an enclosing block of `reusing`, have memoized."""
    results = dict(_results.get() or {})
    with reusing(results):
        prepare()
    return types.MappingProxyType(results)


@contextlib.contextmanager
def reusing(results: Mapping[Any, Any]) -> Iterator[None]:
    """`memoizing` for a block that may branch or loop on tensors, with what was `prepared`.

    It adds nothing to that, as a result must neither escape from a traced branch nor pile up.
    """
    token = _results.set(results)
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
            if not isinstance(results, dict):
                return function(*args)
            results[key] = function(*args), args  # Held, so that their ids are not used again.
        return results[key][0]

    return cast(F, once)
