"""Every use of a private part of TensorFlow. Each function says what the public API lacks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_variadic_reduce_v2
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.constant_op import convert_to_eager_tensor
from tensorflow.python.framework.ops import gradient_registry
from tensorflow.python.ops.control_flow_ops import get_enclosing_xla_context

from riemkit.backend._types import Tensor


def stop_recording() -> contextlib.AbstractContextManager[None]:
    """Pause all tapes and forward accumulators. The public method pauses only one tape."""
    return record.stop_recording()


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Undo `stop_recording`, as in `tf.recompute_grad`, where not even a new tape records."""
    is_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if is_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def is_recording() -> bool:
    """Whether any tape is active. The public API can only ask a tape that one holds."""
    return record.could_possibly_record()


def is_watched(x: Tensor) -> bool:
    """Whether a tape or a forward accumulator may follow `x`, which no public call tells."""
    has_accumulator = forwardprop_util.pack_tangents([x])[1] if is_recording() else ()
    return bool(record.should_record_backprop([x]) or has_accumulator)


def record_gradients(y: Tensor, xs: list[Tensor], gradients: Callable[[Tensor], Any]) -> None:
    """Tell tapes and forward accumulators that `y` is a function of `xs` with these gradients."""
    record.record_operation("with_derivative", [y], xs, gradients)


def unregister_gradient(name: str) -> None:
    """Remove an entry of `tf.custom_gradient` from a registry that is otherwise never emptied."""
    gradient_registry._registry.pop(name, None)


def is_tracing_for_xla() -> bool:
    """Whether this is within a `tf.function` with `jit_compile`, which no public call tells."""
    return get_enclosing_xla_context() is not None


def variadic_reduce(
    terms: list[Tensor], initial: list[Tensor], reducer: Any, axis: int
) -> list[Tensor]:
    """XLA's reduction of several tensors in one loop. Public reductions take one tensor."""
    return xla_variadic_reduce_v2(terms, initial, [axis], reducer)


def call_flat(concrete: Any, tensors: list[Tensor]) -> Any:
    """Call a concrete function eagerly, without the 100 µs that binding its arguments takes."""
    return concrete.inference_fn.call_flat(*tensors, *concrete.captured_inputs)


def eager_constant(array: Any) -> Tensor:
    """`tf.constant` of a NumPy array, in a fifth of its time."""
    return convert_to_eager_tensor(array, context.context())


@contextlib.contextmanager
def watching_operations(note: Callable[..., None]) -> Iterator[None]:
    """Call `note(kind, inputs, attributes, outputs)` after each eager operation of this thread."""

    def callback(
        kind: Any,
        inputs: Any,
        attributes: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> None:
        if graph is None:
            note(kind, inputs, attributes, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def add_function(definition: Any) -> None:
    """Register a `FunctionDef` with the runtime, so that an imported graph can call it."""
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    """Undo `add_function`."""
    context.remove_function(name)


def set_tf_constraint(variable: Any, constraint: Any) -> None:
    """Set the `constraint` of a `tf.Variable`, which is read-only, and of each of its copies."""
    inner = getattr(variable, "_v", variable)  # That of a variable on a parameter server.
    for copy in getattr(inner, "values", [inner]):
        copy._constraint = constraint
