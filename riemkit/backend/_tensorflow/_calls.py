"""`Calls` on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from riemkit.backend._calls import NO_HIGHER_DERIVATIVE, Calls, Pullback
from riemkit.backend._interface import Backend
from riemkit.backend._tensorflow._internals import (
    call_flat,
    is_recording,
    is_watched,
    record_gradients,
    resume_recording,
    stop_recording,
)
from riemkit.backend._tensorflow._tracing import require_compilable
from riemkit.backend._types import F, Tensor
from riemkit.backend._xla import fusing

_NOT_VECTORIZED = "A Solver has no derivative through `vectorized_map`. Use `batched=True`."


class TensorFlowCalls(Calls):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def in_python(self, function: F) -> F:
        return self._backend.no_autograph(function)

    def compile(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        function = resume_recording()(fusing()(function))
        compiled = tf.function(function, jit_compile=True, autograph=False)
        traces: dict[Any, Any] = {}

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            if shapes not in traces:
                traces[shapes] = compiled.get_concrete_function(*map(_spec, tensors))
            with stop_recording():
                if tf.executing_eagerly():
                    return list(call_flat(traces[shapes], list(tensors)))
                # Stopped at both ends, or a graph would build the gradient and then drop it.
                return list(map(tf.stop_gradient, traces[shapes](*map(tf.stop_gradient, tensors))))

        return call

    def gradients(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        with fusing(False):
            xs = list(map(tf.identity, tensors))
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(xs)
                value = function(*xs)
            found = tape.gradient(value, xs, unconnected_gradients="zero")
        return [
            tf.ensure_shape(tf.convert_to_tensor(g), x.shape)
            for g, x in zip(found, xs, strict=True)
        ]

    def with_pullback(self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
        wanted = tuple(
            i
            for i, x in enumerate(inputs)
            if x.dtype.is_floating and self.is_tracked(x) and not _is_constant(x)
        )
        if not wanted:
            return value
        if not tf.executing_eagerly():  # A gradient may read only the tensors of its own graph.
            inputs = list(map(tf.identity, inputs))
        sources = [inputs[i] for i in wanted]

        def gradient(change: Tensor) -> list[Tensor]:
            change = tf.ensure_shape(tf.convert_to_tensor(change), value.shape)
            found = pullback(wanted, change, *inputs)
            # Each gradient depends on the cotangent and on every source.
            ends = [tf.cast(tf.reduce_sum(x), value.dtype) for x in (change, *sources)]
            one = tf.ones((), value.dtype)
            one = self._backend.refuse_derivative(one, tf.add_n(ends), NO_HIGHER_DERIVATIVE)
            return [g * tf.cast(one, g.dtype) for g in found]

        # As in `_with_gradient`, a graph and the tapes are told separately.
        with stop_recording():
            in_graph = tf.custom_gradient(lambda *xs: (_without_gradient(value, xs), gradient))
            y = tf.identity(value) if tf.executing_eagerly() else in_graph(*sources)
        record_gradients(y, sources, gradient)
        return y

    def is_tracked(self, tensor: Tensor) -> bool:
        if isinstance(tensor, tf.Variable):
            return bool(tensor.trainable) and (is_recording() or not tf.executing_eagerly())
        return tf.is_symbolic_tensor(tensor) or is_watched(tensor)

    def captures(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        traced = tf.function(lambda *xs: function(*xs), jit_compile=True, autograph=False)
        concrete = traced.get_concrete_function(*map(_spec, tensors))
        require_compilable(concrete.graph.as_graph_def())
        read = [tensor for tensor in concrete.captured_inputs if tensor.dtype != tf.resource]
        return [*read, *concrete.variables]


def _without_gradient(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`value`, whose gradient in `sources` raises.

    `tf.vectorized_map` drops a custom gradient, and that of a constant would silently be 0.
    """
    total = tf.add_n([tf.cast(tf.reduce_sum(x), value.dtype) for x in sources])
    zero = tf.where(False, total, tf.zeros((), value.dtype))
    return value + tf.raw_ops.PreventGradient(input=zero, message=_NOT_VECTORIZED)


def _spec(tensor: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _is_constant(tensor: Tensor) -> bool:
    """Whether a graph has `tensor` as a result that `compile` has stopped."""
    return tf.is_symbolic_tensor(tensor) and tensor.op.type == "StopGradient"
