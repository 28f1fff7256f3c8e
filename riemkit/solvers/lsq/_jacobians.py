"""The residuals of one group and their Jacobians in tangent coordinates, compiled if possible."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from riemkit.backend import Function, Tensor, Trace, native, ops
from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.running._cache import Novelty, cached, is_cached
from riemkit.solvers.running._numpy_space import on_numpy
from riemkit.solvers.running._oracles import first_line

# From a function, its `[n, *point]` arguments and a `[dim, n, *point]` basis for each, to its
# `[n, r]` value and its transposed Jacobians, `[n, Σ dim, r]`.
Mode = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Tensor]]

_MOST_NEW_GRAPHS = 32


def forward_mode(
    function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """One pass for each coordinate serves all rows, as they are independent.

    A pullback is linear, so its own pullback is the forward derivative. Unlike a backend's forward
    mode, that also goes through a custom gradient.
    """
    value, pullback = native.vjp(function, *points)

    def columns(i: int) -> Tensor:
        _, push = native.vjp(lambda cotangent: pullback(cotangent, i), ops.zeros_like(value))
        return native.vmap(lambda tangent: push(tangent, 0), bases[i])

    stacks = [columns(i) for i, basis in enumerate(bases) if basis.shape[0]]
    return value, ops.moveaxis(ops.concatenate(stacks), 0, 1)


def reverse_mode(
    function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """One pass for each column of the residuals: for operations whose gradient has no gradient."""
    value, pullback = native.vjp(function, *points)
    count, width = value.shape

    def row(axis: Tensor) -> Tensor:
        products = [
            ops.reshape(basis * pullback(axis + ops.zeros_like(value), i), (len(basis), count, -1))
            for i, basis in enumerate(bases)
            if len(basis)
        ]
        return ops.concatenate([ops.sum(product, axis=-1) for product in products])

    return value, ops.swapaxes(native.vmap(row, native.eye(width, width, value)), 0, 2)


class Jacobians:
    """Evaluates a group at the points of the blocks that it reads.

    Args:
        function: From a tensor of points for each slot to the `[n, r]` residuals.
        slots: For each, which of the blocks it reads.
        indices: For each, a tensor of the points of that block that the rows take.
        like: A tensor on the device that is to be used.

    Attributes:
        compile_failure: Why the function is not compiled, if that is news to the user.
    """

    def __init__(
        self, function: Function, slots: tuple[int, ...], indices: list[Tensor], like: Tensor
    ) -> None:
        self._function, self._slots, self._indices, self._like = function, slots, indices, like
        self._evaluate: Callable[..., Any] | None = None
        self.compile_failure: str | None = None

    @property
    def is_ready(self) -> bool:
        """Whether a call has succeeded."""
        return self._evaluate is not None

    def __call__(self, points: Sequence[Array], bases: Sequence[Array]) -> tuple[Array, Array]:
        """The residuals and their transposed Jacobians. The first call chooses how to get them."""
        if self._evaluate is not None:
            return self._evaluate(*points, *bases)
        makers = [self._compiled, self._uncompiled] if native.compiles else [self._uncompiled]
        errors = []
        for make in makers:
            for mode in (forward_mode, reverse_mode):
                try:  # Each backend has errors of its own, and XLA compiles on the first call.
                    evaluate = make(mode, points, bases)
                    result = evaluate(*points, *bases)
                except Exception as error:
                    errors.append(error)
                    continue
                self._evaluate = evaluate
                self.compile_failure = first_line(errors[0]) if make != makers[0] else None
                return result
        raise errors[-1]

    def _uncompiled(self, mode: Mode, *_: Any) -> Callable[..., Any]:
        def evaluate(*arrays: Tensor) -> tuple[Tensor, Tensor]:
            return mode(self._function, *_gather(self._slots, self._indices, arrays))

        return on_numpy(evaluate, self._like)

    def _compiled(
        self, mode: Mode, points: Sequence[Array], bases: Sequence[Array]
    ) -> Callable[..., Any]:
        trace = self._trace(mode, points, bases)
        shapes = tuple(basis.shape for basis in bases)
        key: Hashable = trace.key and ("jacobians", mode, self._slots, shapes, trace.key)
        novelty = cached("new jacobians", lambda: Novelty(_MOST_NEW_GRAPHS))
        if native.keeps_compiled_code and not novelty.admits(key, is_cached(key)):
            return self._uncompiled(mode)
        kernel = cached(key, lambda: _compile(trace.detach(), self._slots))
        return functools.partial(kernel, (trace.arrays, self._indices))

    def _trace(self, mode: Mode, points: Sequence[Array], bases: Sequence[Array]) -> Trace:
        """A trace that rebuilds `mode(function, points, bases)`, with the data that is read now."""
        count, function = self._indices[0].shape[0], self._function
        xs = [native.placeholder((count, *points[s].shape[1:]), self._like) for s in self._slots]
        # Derivatives are slower to trace than the value, and usually follow from its graph.
        value = native.trace_differentiable(function, *xs)
        if not value.has_custom_derivative:
            return value._replace(detach=lambda: _differentiating(value.detach(), mode))
        stacks = [
            native.placeholder((bases[s].shape[1], *x.shape), self._like)
            for s, x in zip(self._slots, xs, strict=True)
        ]
        whole = native.trace(lambda *a: mode(function, a[: len(xs)], a[len(xs) :]), *xs, *stacks)
        return whole._replace(detach=lambda: _unpacking(whole.detach()))


def _differentiating(bind: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    return lambda arrays: functools.partial(mode, bind(arrays))


def _unpacking(bind: Callable[..., Any]) -> Callable[..., Any]:
    return lambda arrays: lambda points, bases: bind(arrays)(*points, *bases)


def _compile(bind: Callable[..., Any], slots: tuple[int, ...]) -> Callable[..., Any]:
    def evaluate(data: Any, *arrays: Tensor) -> tuple[Tensor, Tensor]:
        return bind(data[0])(*_gather(slots, data[1], arrays))

    return native.compile_for_numpy(evaluate)


def _gather(
    slots: Sequence[int], indices: Sequence[Tensor], arrays: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The points and bases of each slot, from those of the blocks, which `arrays` lists in turn."""
    points, bases = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    pairs = list(zip(slots, indices, strict=True))
    return (
        [ops.take(points[slot], index, axis=0) for slot, index in pairs],
        [ops.take(ops.moveaxis(bases[slot], 1, 0), index, axis=1) for slot, index in pairs],
    )
