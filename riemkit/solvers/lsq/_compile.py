"""Run the derivatives of a group on NumPy arrays, compiled where that is possible.

Compiled code takes the data that the function reads as arguments, and so serves every group with
the same graph and shapes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import Binder, Function, Tensor, Trace, native, ops
from riemkit.backend.dtypes import dtype_of
from riemkit.solvers.lsq._derivatives import Derivative
from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.running._cache import Novelty, cached, is_cached
from riemkit.solvers.running._numpy_space import on_numpy
from riemkit.solvers.running._oracles import first_line

_MOST_NEW_GRAPHS = 64  # In a row. Beyond that TensorFlow, which frees no code, runs them eagerly.


class Compiler:
    """Makes the kernels of one group.

    Args:
        function: From a tensor of points for each slot to the residuals.
        slots: For each slot, which of a kernel's blocks it reads.
        indices: For each slot, a tensor of the points of that block that the rows take.
        like: A tensor of the points' dtype, on their device.

    Attributes:
        failure: Why the function cannot be compiled, if so.
    """

    def __init__(
        self, function: Function, slots: tuple[int, ...], indices: list[Tensor], like: Tensor
    ) -> None:
        self._function, self._slots, self._indices, self._like = function, slots, indices, like
        self._count = indices[0].shape[0]
        self._value: Trace | None = None
        self.failure: str | None = None

    def kernel(
        self, derivatives: Sequence[Derivative], arrays: Sequence[Array]
    ) -> tuple[Callable[..., Any], Any]:
        """The first of these derivatives that works, as a function of `*arrays`; and its result.

        The arrays are the points of each block, followed by their bases or by one number.
        """
        can_compile, errors = native.compiles and self.failure is None, []
        for make in [self._compiled] * can_compile + [self._uncompiled]:
            for derivative in derivatives:
                try:  # Each backend has errors of its own, and XLA compiles on the first call.
                    kernel = make(derivative, arrays)
                    return kernel, kernel(*arrays)
                except Exception as error:
                    errors.append(error)
            self.failure = self.failure or first_line(errors[0])
        raise errors[-1]

    def _uncompiled(self, derivative: Derivative, _: Sequence[Array]) -> Callable[..., Any]:
        def evaluate(*arrays: Tensor) -> Any:
            return derivative(self._function, *_gather(self._slots, self._indices, arrays))

        return on_numpy(evaluate, self._like)

    def _compiled(self, derivative: Derivative, arrays: Sequence[Array]) -> Callable[..., Any]:
        trace, shapes = self._trace(derivative, arrays), tuple(array.shape for array in arrays)
        key = trace.key and ("residuals", derivative, self._slots, shapes, trace.key)
        novelty = cached("new residuals", lambda: Novelty(_MOST_NEW_GRAPHS))
        if native.keeps_compiled_code and not novelty.admits(key, is_cached(key)):
            return self._uncompiled(derivative, arrays)
        compiled = cached(key, lambda: _compile(trace.detach(), self._slots))
        return functools.partial(compiled, (trace.arrays, self._indices))

    def _trace(self, derivative: Derivative, arrays: Sequence[Array]) -> Trace:
        """A trace that rebuilds `derivative` of the function, with the data that is read now."""
        if self._value is None:
            self._points = [self._zeros(self._count, *arrays[s].shape[1:]) for s in self._slots]
            self._value = native.trace_differentiable(self._function, *self._points)
        value, points, count = self._value, self._points, len(self._slots)
        # Derivatives are slower to trace than the value, and usually follow from its graph.
        if not value.has_custom_derivative:
            return value._replace(detach=lambda: _differentiating(value.detach(), derivative))
        rest, others = arrays[max(self._slots) + 1 :], [self._zeros()]
        if rest[0].ndim:
            pairs = zip(self._slots, points, strict=True)
            others = [self._zeros(len(rest[slot]), *x.shape) for slot, x in pairs]
        whole = native.trace(
            lambda *xs: derivative(self._function, xs[:count], xs[count:]), *points, *others
        )
        return whole._replace(detach=lambda: _unpacking(whole.detach()))

    def _zeros(self, *shape: int) -> Tensor:
        return native.from_numpy(np.zeros(shape, dtype_of(self._like)))


def _differentiating(bind: Binder, derivative: Derivative) -> Binder:
    return lambda data: functools.partial(derivative, bind(data))


def _unpacking(bind: Binder) -> Binder:
    return lambda data: lambda points, others: bind(data)(*points, *others)


def _compile(bind: Binder, slots: tuple[int, ...]) -> Callable[..., Any]:
    def evaluate(data: Any, *arrays: Tensor) -> Any:
        return bind(data[0])(*_gather(slots, data[1], arrays))

    return native.compile_for_numpy(evaluate)


def _gather(
    slots: Sequence[int], indices: Sequence[Tensor], arrays: Sequence[Tensor]
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The points of each slot, and their bases or the one number."""
    pairs, rest = list(zip(slots, indices, strict=True)), arrays[max(slots) + 1 :]
    points = [ops.take(arrays[slot], index, axis=0) for slot, index in pairs]
    if not len(rest[0].shape):
        return points, rest
    return points, [ops.take(rest[slot], index, axis=1) for slot, index in pairs]
