"""Run the derivatives of a group on NumPy arrays, compiled where that is possible.

Compiled code takes the data that the function reads as arguments, and so serves every group with
the same graph and shapes.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import Binder, Function, Tensor, Trace, native, ops
from riemkit.backend.dtypes import dtype_of
from riemkit.solvers.lsq.problem._derivatives import Derivative
from riemkit.solvers.lsq.problem._vectors import Array
from riemkit.solvers.running._cache import Novelty, cached, is_cached
from riemkit.solvers.running._numpy_space import on_numpy
from riemkit.solvers.running._oracles import first_line

_MOST_NEW_GRAPHS = 32  # In a row. Beyond that TensorFlow, which frees no code, runs them eagerly.
# For each function that is alive and each label, what its retracer keeps.
_last_traces: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class Compiler:
    """Makes the kernels of one group.

    A kernel takes the points of each block that the group reads, and then what its derivative
    needs: the bases of those blocks, or the scale of the loss.

    Args:
        label: That of the group.
        origin: The user's function.
        function: From a tensor of points for each variable to the residuals.
        blocks: For each variable, which of a kernel's blocks it is in.
        indices: For each variable, a tensor of the points of that block that the rows take.
        like: A tensor of the points' dtype, on their device.
        group_count: The number of groups in the problem, all of which the cache must hold.

    Attributes:
        failure: Why the function cannot be compiled, if so.
    """

    def __init__(
        self,
        label: str,
        origin: Function,
        function: Function,
        blocks: tuple[int, ...],
        indices: list[Tensor],
        like: Tensor,
        group_count: int,
    ) -> None:
        self._label, self._function, self._like = label, function, like
        self._blocks, self._indices, self._room = blocks, indices, 2 * group_count
        self._compiles, memory = native.compiles, {}
        with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
            memory = _last_traces.setdefault(origin, {}).setdefault(label, {})
        self._retracer = native.retracer(memory)
        self._value: Trace | None = None
        self.failure: str | None = None

    def call(self, points: Sequence[Tensor]) -> Tensor:
        """The function's result, uncompiled. This must come before the first `kernel`."""
        self._points = points
        return self._retracer.call(self._function, *points)

    def kernel(
        self, derivatives: Sequence[Derivative], arrays: Sequence[Array]
    ) -> tuple[Callable[..., Any], Any]:
        """The kernel of the first of these derivatives that works, and its result for `arrays`."""
        errors = []
        for make in [self._compiled] * self._compiles + [self._uncompiled]:
            for derivative in derivatives:
                try:  # Each backend has errors of its own.
                    return make(derivative, arrays)
                except Exception as error:
                    errors.append(error)
            self.failure, self._compiles = self.failure or first_line(errors[0]), False
        raise errors[-1]

    def _uncompiled(self, derivative: Derivative, arrays: Sequence[Array]) -> tuple[Any, Any]:
        def evaluate(*tensors: Tensor) -> Any:
            inputs = _gather(derivative, self._blocks, self._indices, tensors)
            return derivative.compute(self._function, *inputs)

        kernel = on_numpy(evaluate, self._like)
        return kernel, kernel(*arrays)

    def _compiled(self, derivative: Derivative, arrays: Sequence[Array]) -> tuple[Any, Any]:
        if self._value is None:
            self._trace_value(arrays)
        if not self._compiles:
            return self._uncompiled(derivative, arrays)
        if isinstance(earlier := self._entry.get(derivative), str):
            raise NotImplementedError(earlier)
        try:
            trace = self._trace(derivative, arrays)
            key = derivative, trace.key, tuple(array.shape for array in arrays)
            if trace.key is None or key not in self._entry:
                self._entry[key] = _compile(derivative, trace.detach(), self._blocks)
            kernel = functools.partial(self._entry[key], (trace.arrays, self._indices))
            return kernel, kernel(*arrays)  # XLA compiles on the first call.
        except Exception as error:
            self._entry[derivative] = first_line(error)  # Trying again could take seconds.
            raise

    def _trace_value(self, arrays: Sequence[Array]) -> None:
        """Trace the function, and find the cache's entry for its graph and these shapes."""
        shapes = tuple(arrays[block].shape for block in self._blocks)
        make = functools.partial(native.trace_differentiable, self._function, *self._points)
        self._value = self._retracer.trace(make)
        key = self._value.key and ("residuals", self._blocks, shapes, self._value.key)
        if native.keeps_compiled_code:
            novelty = cached(self._label, lambda: Novelty(_MOST_NEW_GRAPHS), self._room)
            self._compiles = novelty.admits(key, is_cached(key))
        self._entry: dict[Hashable, Any] = cached(key if self._compiles else None, dict, self._room)

    def _trace(self, derivative: Derivative, arrays: Sequence[Array]) -> Trace:
        """A trace that rebuilds `derivative` of the function, with the data that is read now."""
        value, points, count = self._value, self._points, len(self._points)
        assert value is not None
        # Derivatives are slower to trace than the value, and usually follow from its graph.
        if not value.has_custom_derivative:
            return value._replace(detach=lambda: _differentiating(value.detach(), derivative))
        others = [self._zeros()]
        if derivative.takes_bases:
            bases, pairs = arrays[len(arrays) // 2 :], zip(self._blocks, points, strict=True)
            others = [self._zeros(len(bases[block]), *x.shape) for block, x in pairs]
        whole = native.trace(
            lambda *xs: derivative.compute(self._function, xs[:count], xs[count:]), *points, *others
        )
        return whole._replace(detach=lambda: _unpacking(whole.detach()))

    def _zeros(self, *shape: int) -> Tensor:
        return native.from_numpy(np.zeros(shape, dtype_of(self._like)))


def _differentiating(bind: Binder, derivative: Derivative) -> Binder:
    return lambda data: functools.partial(derivative.compute, bind(data))


def _unpacking(bind: Binder) -> Binder:
    return lambda data: lambda points, others: bind(data)(*points, *others)


def _compile(derivative: Derivative, bind: Binder, blocks: tuple[int, ...]) -> Callable[..., Any]:
    def evaluate(data: Any, *tensors: Tensor) -> Any:
        return bind(data[0])(*_gather(derivative, blocks, data[1], tensors))

    return native.compile_for_numpy(evaluate)


def _gather(
    derivative: Derivative,
    blocks: Sequence[int],
    indices: Sequence[Tensor],
    tensors: Sequence[Tensor],
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """From the arguments of a kernel, those of its derivative: with a row for each residual."""
    pairs, others = list(zip(blocks, indices, strict=True)), tensors[max(blocks) + 1 :]
    points = [ops.take(tensors[block], index, axis=0) for block, index in pairs]
    if derivative.takes_bases:
        others = [ops.take(others[block], index, axis=1) for block, index in pairs]
    return points, others
