"""A search space as a key and arrays, from which compiled code rebuilds it with current data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import Binder, Tensor, Trace, native
from riemkit.backend.dtypes import as_tensor
from riemkit.manifolds import Euclidean
from riemkit.numerics._batches import append_zeros
from riemkit.solvers._space import Factor, Space

_FLAGS = "has_ambient_metric", "needs_transport", "damps_steps", "has_units"


def trace_parameters(space: Space) -> Trace:
    """A built-in manifold depends only on its static config and its array parameters."""
    factors, batch, dtype = space.factors, space.batch, space.dtype
    key = tuple((f.manifold.static_config(), f.shape, f.dtype) for f in factors), batch, dtype
    arrays = [[_snapshot(a, dtype) for a in f.manifold.array_parameters()] for f in factors]

    def detach() -> Binder:
        copies = _with_parameters(factors, arrays)
        return lambda arrays: Space(_with_parameters(copies, arrays), batch, dtype)

    return Trace(key, arrays, detach)


def trace_operations(space: Space, x: Tensor, transported_count: int, with_hessian: bool) -> Trace:
    """A user's manifold may read any data, so each operation is traced, as the cost is.

    Args:
        space: The space.
        x: A point.
        transported_count: The most tangents that a method transports.
        with_hessian: Whether exact Hessian products are needed.
    """
    batch, dtype, rows = space.batch, space.dtype, 2 + transported_count
    arguments: dict[str, tuple[Tensor, ...]] = {
        "proju": (x, x),
        "egrad2rgrad": (x, x),
        "retr_transp": (x, space.zeros(rows, x)),
    }
    if with_hessian:
        arguments["ehess2rhess"] = x, x, x, x
    if space.has_units:
        arguments |= {"given_units": (x,), "size_along": (x, x)}
    if not space.has_ambient_metric:
        arguments |= {"metric": (x, x, x), "metric_norm": (x, x)}
    traces = {name: native.trace(getattr(space, name), *xs) for name, xs in arguments.items()}
    factors = [factor._replace(manifold=Euclidean()) for factor in space.factors]
    flags, keys = {name: getattr(space, name) for name in _FLAGS}, [t.key for t in traces.values()]

    def detach() -> Binder:
        binders = {name: trace.detach() for name, trace in traces.items()}

        def bind(arrays: dict[str, Any]) -> Space:
            operations = {name: binder(arrays[name]) for name, binder in binders.items()}
            operations["retr_transp"] = functools.partial(_padded, operations["retr_transp"], rows)
            return _TracedSpace(factors, batch, dtype, flags | operations)

        return bind

    key = None if None in keys else (*keys, *flags.values(), batch)
    return Trace(key, {name: trace.arrays for name, trace in traces.items()}, detach)


class _TracedSpace(Space):
    """A space whose operations are replaced with traced ones, each of fixed shapes."""

    def __init__(
        self,
        factors: Sequence[Factor],
        batch: tuple[int, ...],
        dtype: str,
        members: dict[str, Callable[..., Any]],
    ) -> None:
        super().__init__(factors, batch, dtype)
        vars(self).update(members, is_builtin=False)

    def inners(self, x: Tensor, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [self.inner(x, u, v) for u, v in pairs]


def _padded(retr_transp: Callable[..., Any], rows: int, x: Tensor, stack: Tensor) -> Any:
    """`retr_transp` as it was traced for a stack of `rows`, on one that may be shorter."""
    end, moved = retr_transp(x, append_zeros(stack, rows - stack.shape[0], axis=0))
    return end, moved[: stack.shape[0]]


def _snapshot(array: Any, dtype: str) -> Tensor:
    """The present value of an array or variable, which later changes to it do not reach."""
    return as_tensor(np.array(native.to_numpy(array)), dtype)


def _with_parameters(factors: Sequence[Factor], arrays: list[list[Tensor]]) -> list[Factor]:
    pairs = zip(factors, arrays, strict=True)
    return [f._replace(manifold=f.manifold.with_array_parameters(own)) for f, own in pairs]
