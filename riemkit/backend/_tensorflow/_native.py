"""The TensorFlow backend: steps are compiled by XLA, whatever the caller's `jit_compile`."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from riemkit.backend._tables import PADDED_LENGTHS
from riemkit.backend._tensorflow import _batched_cholesky, _kernels, _tracing
from riemkit.backend._tensorflow._calls import TensorFlowCalls
from riemkit.backend._tensorflow._direct_call import DirectCall
from riemkit.backend._tensorflow._internals import (
    call_flat,
    eager_constant,
    is_recording,
    is_tracing_for_xla,
    record_gradients,
    set_tf_constraint,
    stop_recording,
    variadic_reduce,
)
from riemkit.backend._tensorflow._retracing import TensorFlowRetracer
from riemkit.backend._tensorflow._strategies import Strategies
from riemkit.backend._tracing import Retracer
from riemkit.backend._types import F, Function, Rule, SparseRows, Tensor, Variable
from riemkit.backend._xla import Xla, fusing, is_fusing, is_own_trace, unrolling_from
from riemkit.backend.keras_internals import backing


class Native(Xla):
    replicas = Strategies()
    has_rough_eigh = True  # XLA's Jacobi sweeps stop at 1e-6, even in float64.
    keeps_compiled_code = True  # A device's cache of XLA programs is never emptied.
    _trace = staticmethod(_tracing.trace)

    def __init__(self) -> None:
        self.calls = TensorFlowCalls(self)

    def _library_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        # TF32 can only be turned off for the whole process, and does not touch float64.
        if (
            a.dtype == tf.float32
            and tf.config.experimental.tensor_float_32_execution_enabled()
            and tf.config.get_visible_devices("GPU")
        ):
            return tf.cast(tf.cast(a, tf.float64) @ tf.cast(b, tf.float64), tf.float32)
        return a @ b

    def _with_rules(self, function: Function, rules: dict[int, Rule], linear: bool) -> Function:
        def attached(value: Tensor, args: tuple[Tensor, ...]) -> Tensor:
            def term(value: Tensor, i: int) -> Tensor:
                def gradient(change: Tensor) -> Tensor:
                    # Forward mode asks for the gradient before the result exists.
                    y = result if result is not None else attached(whole, args)
                    return rules[i][1](tf.convert_to_tensor(change), y, *args)

                return _with_gradient(value, args[i], gradient)

            # A term for each argument, as a custom gradient is not told which ones are wanted.
            result, whole, (first, *others) = None, value, rules
            result = sum((term(tf.zeros_like(value), i) for i in others), term(value, first))
            return result

        def differentiable(*args: Tensor) -> Tensor:
            value = tf.stop_gradient(function(*map(tf.stop_gradient, args)))
            return attached(value, tuple(map(_in_this_graph, args)))

        return differentiable

    def refuse_derivative(self, result: Tensor, x: Tensor, message: str) -> Tensor:
        x = _in_this_graph(x)
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

        def gradient(change: Tensor) -> Tensor:
            # A tape's `jacobian` runs in a graph of its own, also for an eager call.
            if graph is None or tf.compat.v1.get_default_graph() is graph:
                raise NotImplementedError(message)
            # TensorFlow builds the gradient of a finished tf.function, cond or loop in all of its
            # inputs, also where none is asked for. So it must not raise, and is NaN where used.
            return tf.fill(tf.shape(x), change * math.nan)

        return result * _with_gradient(tf.ones((), x.dtype), x, gradient)

    def gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        def in_graph(x: Tensor) -> Tensor:
            return tf.gradients(function(x), x, unconnected_gradients="zero")[0]

        x = tf.identity(x)
        if not tf.executing_eagerly():
            return in_graph(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        # While forward mode is working out a derivative, a new tape records nothing.
        found = tape.gradient(value, x)
        return tf.function(in_graph, autograph=False)(x) if found is None else found

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        with fusing(False):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                value = function(x)
            gradient = tape.gradient(value, x)
        return value, None if gradient is None else tf.convert_to_tensor(gradient)

    def vjp(self, function: Function, *xs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def pullback(cotangent: Tensor, *places: int) -> Sequence[Tensor]:
            wanted = [xs[i] for i in places]
            with fusing(False):
                if tf.executing_eagerly():
                    found = tape.gradient(value, wanted, cotangent, "zero")
                else:  # A tape does not see the nodes of an imported graph.
                    found = tf.gradients(value, wanted, cotangent, unconnected_gradients="zero")
            pairs = zip(found, wanted, strict=True)
            return [tf.ensure_shape(tf.convert_to_tensor(g), x.shape) for g, x in pairs]

        xs = tuple(map(tf.identity, xs))
        with fusing(False), tf.GradientTape(True, watch_accessed_variables=False) as tape:
            tape.watch(xs if tf.executing_eagerly() else ())
            value = function(*xs)
        return value, pullback

    def vmap(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return super().vmap(function, stack)
        return tf.vectorized_map(self.no_autograph(function), stack, warn=False)

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        # Unrolled in a graph: the gradient of a loop cannot leave an XLA function.
        return super().repeat(body, value, count if tf.executing_eagerly() else limit, limit)

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return tf.complex(real, imaginary)

    def complex_parts(self, z: Tensor) -> list[Tensor]:
        return [tf.math.real(z), tf.math.imag(z)]

    def asinh(self, x: Tensor) -> Tensor:
        return _kernels.asinh(x) if _may_be_for_litert(x) else super().asinh(x)

    def sinh(self, x: Tensor) -> Tensor:
        return _kernels.sinh(x) if _may_be_for_litert(x) else super().sinh(x)

    def clear_low_bits(self, integers: Tensor, count: int) -> Tensor:
        if _may_be_for_litert(integers):
            return tf.bitwise.right_shift(integers, count) * (1 << count)
        return super().clear_low_bits(integers, count)

    def orthogonal_det(self, q: Tensor) -> Tensor:
        if _kernels.XLA_HAS_DET or tf.executing_eagerly():
            return super().orthogonal_det(q)
        return self.nondifferentiable(_kernels.orthogonal_det)(q)

    def cholesky(self, a: Tensor) -> Tensor:
        if self._are_many_and_small(a):
            return _batched_cholesky.cholesky(a, self._unrolled_matmul)
        return tf.linalg.cholesky(a)

    def invert_lower(self, lower: Tensor) -> Tensor:
        if self._are_many_and_small(lower):
            return _batched_cholesky.invert_lower(lower, self._unrolled_matmul)
        return super().invert_lower(lower)

    def is_positive_definite(self, a: Tensor) -> Tensor:
        if not tf.executing_eagerly():
            return super().is_positive_definite(a)
        # Outside XLA, each Cholesky factorisation that fails prints a warning.
        values = tf.linalg.eigvalsh(a).numpy()
        least, is_definite = values[..., :1], values[..., :1] > 0
        # An eigenvalue is off by roundings of the largest, which can hide the sign of the least.
        error = a.shape[-1] * np.finfo(values.dtype).eps * values[..., -1:]
        for index in map(tuple, np.argwhere(np.abs(least) < error)):
            is_definite[index] = _has_cholesky_factor(a[index[:-1]])
        return tf.constant(is_definite[..., None])

    def nondifferentiable(self, function: F) -> F:
        @functools.cache
        def traced(*signature: tf.TensorSpec) -> Callable[..., Any]:
            # One graph for every caller and device.
            with tf.init_scope(), tf.device(None), fusing(signature[0].shape[0] is not None):
                return tf.function(function, signature, autograph=False).get_concrete_function()

        @functools.wraps(function)
        def constant(*matrices: Tensor) -> Any:
            batch, known = tf.shape(matrices[0])[:-2], matrices[0].shape[:-2]
            count = tf.reduce_prod(batch)

            def unstacked(stack: Tensor | None) -> Tensor | None:
                if stack is None:
                    return None
                # Stopped at this end too, or a graph would build the gradient and then drop it.
                result = tf.reshape(tf.stop_gradient(stack), tf.concat([batch, stack.shape[1:]], 0))
                result.set_shape(known + stack.shape[1:])
                return result

            stacks = [tf.reshape(tf.stop_gradient(a), [count, *a.shape[-2:]]) for a in matrices]
            size = known.num_elements() if self._are_many_and_small(*matrices) else None
            call = traced(*(tf.TensorSpec([size, *a.shape[-2:]], a.dtype) for a in matrices))
            return tf.nest.map_structure(unstacked, call(*stacks))

        return cast(F, constant)

    def no_autograph(self, function: F) -> F:
        return tf.autograph.experimental.do_not_convert(function)

    def outside_trace(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def is_concrete(self, tensor: Tensor) -> bool:
        return not tf.is_symbolic_tensor(tensor)

    def _is_host_data(self, x: Tensor) -> bool:
        is_eager = tf.executing_eagerly() and self.is_concrete(x)
        return is_eager and not is_recording() and "device:CPU" in x.device

    def compile_pure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(step, jit_compile=True, autograph=False, reduce_retracing=True)

    def compile_constant(self, function: F) -> F:
        compiled = tf.function(fusing()(function), jit_compile=True, autograph=False)
        traces: list[Callable[..., Any]] = []

        def call(*args: Any) -> Any:
            if not traces:  # Looking up the trace for each call would add to its overhead.
                traces.append(compiled.get_concrete_function(*args))
            return traces[0](*args)

        return cast(F, call)

    def compile_for_numpy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        traces: dict[Any, Any] = {}

        def trace(data: Any, tensors: list[Tensor], count: int) -> Any:
            form = tf.nest.map_structure(lambda t: t if t is None else 0, data)

            def flat(*xs: Tensor) -> Any:
                rest = iter(xs[:count])
                data = tf.nest.map_structure(lambda t: t if t is None else next(rest), form)
                return function(data, *xs[count:])

            compiled = tf.function(fusing()(flat), jit_compile=True, autograph=False)
            return compiled.get_concrete_function(*tensors)

        def call(data: Any, *arrays: Any) -> Any:
            given = [tensor for tensor in tf.nest.flatten(data) if tensor is not None]
            tensors = [*given, *map(eager_constant, arrays)]
            if (shapes := tuple(array.shape for array in arrays)) not in traces:
                traces[shapes] = trace(data, tensors, len(given))
            results = [np.asarray(result)[()] for result in call_flat(traces[shapes], tensors)]
            return keras.tree.pack_sequence_as(traces[shapes].structured_outputs, results)

        return call

    def retracer(self, memory: dict[str, Any]) -> Retracer:
        return TensorFlowRetracer(memory)

    def from_numpy(self, array: Any, like: Tensor | None = None) -> Tensor:
        return tf.constant(array)

    def is_on_cpu(self, like: Tensor | None) -> bool:
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())

    def compile_filling(self, fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def put_chunk(table: Tensor, start: Tensor, rows: Tensor) -> Tensor:
            return tf.raw_ops.InplaceUpdate(x=table, i=start + tf.range(rows.shape[0]), v=rows)

        # XLA draws four times as slowly as TensorFlow's own kernels, and takes 70 MB to start.
        return tf.function(lambda *args: fill(put_chunk, *args), autograph=False)

    def _traced_value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        x = tf.identity(x)
        value = function(x)
        (gradient,) = tf.gradients(value, x)  # A tape does not see the nodes of an imported graph.
        return value, None if gradient is None else tf.convert_to_tensor(gradient)

    def compile_in_place(self, step: Callable[..., Any], variables: Any) -> Callable[..., None]:
        own = keras.tree.map_structure(
            lambda variable: self.replicas.copies(variable)[self.replicas.replica_index()],
            variables,
        )
        # Passing a variable to XLA takes longer than all the library's products for one matrix.
        step = unrolling_from(len(keras.tree.flatten(own)))(step)
        # Not in `compile_pure`, which a user may differentiate: batched Cholesky has no gradient.
        return DirectCall(self.compile_pure(fusing()(super().compile_in_place(step, own))))

    def cond_in_place(self, condition: Tensor, function: Callable[[Any], Any], state: Any) -> Any:
        if not is_fusing():
            return self.cond(condition, function, state)
        # Unless XLA can run `function` in place, a `cond` copies the tables when it does nothing.
        return tf.while_loop(
            lambda due, _: due, lambda due, old: (~due, function(old)), (condition, state)
        )[1]

    def random_normal(self, like: Tensor, seed: int | Tensor, *stream: int | Tensor) -> Tensor:
        key = tf.stack([tf.cast(seed, tf.int64), tf.zeros((), tf.int64)])
        for word in stream:
            key = tf.random.fold_in(key, tf.cast(word, tf.int64), alg="philox")
        return tf.random.stateless_normal(tf.shape(like), key, dtype=like.dtype, alg="philox")

    def is_variable(self, candidate: object) -> bool:
        return isinstance(candidate, keras.Variable | tf.Variable)

    def aliases(self, variable: Variable) -> list[Variable]:
        inner = backing(variable)
        return [variable] if inner is None or inner is variable else [variable, inner]

    def set_constraint(self, variable: Variable, constraint: Any) -> None:
        if isinstance(variable, keras.Variable):
            super().set_constraint(variable, constraint)
        if (inner := backing(variable)) is not None:
            set_tf_constraint(inner, constraint)

    def has_value(self, variable: Variable) -> bool:
        # One that a tf.function creates gets its value only after the trace has ended.
        with tf.init_scope():
            return backing(variable) is None or bool(backing(variable).is_initialized())

    def read(self, value: Any) -> Tensor:
        return tf.convert_to_tensor(value) if self.is_variable(value) else value

    def is_dense(self, value: Any, shape: tuple[int, ...], dtype: str) -> bool:
        is_tensor = isinstance(value, tf.Tensor)
        return is_tensor and value.dtype.name == dtype and value.shape == shape

    def as_rows(self, gradient: Any) -> SparseRows | None:
        if isinstance(gradient, tf.IndexedSlices):
            return SparseRows(gradient.indices, gradient.values)
        return None

    def row_ids(self, ids: Tensor, count: int) -> Tensor:
        ids, end = tf.cast(ids, tf.int64), tf.cast(count, tf.int64)  # `count` may be traced.
        return tf.cast(tf.where((ids >= 0) & (ids < end), ids, end), tf.int32)

    def distinct_rows(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        # Not tf.unique, which would recompile the step for each new number of distinct rows.
        length = keras.ops.shape(ids)[0]
        size = min(length, count) if isinstance(length, int) else tf.minimum(length, count)

        def by_sorting() -> tuple[Tensor, Tensor]:
            order = tf.argsort(ids)
            ordered = tf.gather(ids, order)
            is_new = tf.cast(ordered[1:] != ordered[:-1], tf.int32)
            runs = tf.minimum(tf.cumsum(tf.pad(is_new, [[1, 0]])), size - 1)
            distinct = tf.tensor_scatter_nd_update(tf.fill([size], count), runs[:, None], ordered)
            return distinct, tf.scatter_nd(order[:, None], runs, [length])

        return keras.ops.cond(length >= count, lambda: (tf.range(size), ids), by_sorting)

    def lookup(self, table: Variable, ids: Tensor) -> Tensor:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(super().lookup(table, ids.flat_values))
        return super().lookup(table, ids)

    def take_rows(self, table: Tensor | Variable, ids: Tensor) -> Tensor:
        # Gathering from the tf.Variable itself reads those rows only.
        return tf.gather(table.value if isinstance(table, keras.Variable) else table, ids)

    def put_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        if tf.executing_eagerly():  # XLA drops a write outside the table; the eager kernel raises.
            inside = ids < table.shape[0]
            ids, rows = ids[inside], rows[inside]
        return tf.tensor_scatter_nd_update(table, ids[:, None], rows)

    def squared_norm_gap(self, x: Tensor, bound: float) -> Tensor:
        length2 = tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), axis=-1, keepdims=True)
        return tf.cast(tf.constant(bound, tf.float64) - self.fusion_barrier(length2), x.dtype)

    def _parts(self, stack: Tensor, indices: list[Tensor]) -> list[Tensor]:
        axis = tf.constant(0)  # `tf.gather` would trace this again for each index.
        return [tf.raw_ops.GatherV2(params=stack, indices=index, axis=axis) for index in indices]

    def _quotient(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.truncatediv(a, b)

    def _sum_together(self, terms: list[Tensor]) -> Sequence[Tensor]:
        count, dtype = len(terms), terms[0].dtype
        add = tf.function(
            lambda *pairs: [pairs[i] + pairs[count + i] for i in range(count)], autograph=False
        ).get_concrete_function(*[tf.TensorSpec((), dtype)] * (2 * count))
        return variadic_reduce(terms, [tf.zeros((), dtype)] * count, add, len(terms[0].shape) - 1)

    def _as_type(self, a: Tensor, dtype: Any) -> Tensor:
        return tf.cast(a, dtype)

    def _compiles_for_cpu(self) -> bool:
        return self.is_on_cpu(None) and not tf.executing_eagerly()

    def padded_length(self, length: Any) -> Any:
        if isinstance(length, int):
            return super().padded_length(length)
        sizes = tf.constant(PADDED_LENGTHS)
        return tf.reduce_min(tf.where(sizes >= length, sizes, sizes[-1]))


def _has_cholesky_factor(matrix: Tensor) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True


def _may_be_for_litert(x: Tensor) -> bool:
    """Whether `x` has 32 bits, and is in a graph for inference that could be converted.

    TensorFlow does not tell an export from any other trace. Training and XLA keep the quicker,
    single operations.
    """
    if x.dtype.size != 4 or tf.executing_eagerly():
        return False
    return not (is_recording() or is_own_trace() or is_tracing_for_xla())


def _with_gradient(value: Tensor, x: Tensor, gradient: Function) -> Tensor:
    """The constant `value` as a function of `x`, with a custom gradient.

    `tf.custom_gradient` serves the gradient of a whole graph. Tapes are told separately, as within
    a graph forward mode would see only its identity operation, and give the derivative 0.
    """
    with stop_recording():
        in_graph = tf.custom_gradient(lambda _: (value, gradient))
        y = tf.identity(value) if tf.executing_eagerly() else in_graph(x)
    record_gradients(y, [x], lambda change: [gradient(change)])
    return y


def _in_this_graph(x: Tensor) -> Tensor:
    """`x` as a tensor of the current graph, the only one whose tensors its gradient may read."""
    return x if tf.executing_eagerly() else tf.identity(x)
