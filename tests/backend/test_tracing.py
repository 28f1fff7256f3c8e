"""A graph that is run on the arrays of another trace with its key gives that trace's results."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from riemkit.backend import native
from tests.support import BACKEND, assert_close, only_on, tensor, variable

pytestmark = only_on("tensorflow", "jax")
X = np.array([0.3, -0.2, 0.5, 0.1])


def jit(function):
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    return tf.function(function, autograph=False)


def with_gradient_times(factor):
    @ops.custom_gradient
    def identity(x):
        return x, lambda *args, upstream=None: factor * (args[0] if upstream is None else upstream)

    return identity


def _numpy(k):
    a = np.arange(4.0) + k
    return lambda x: ops.sum(x * x * a)


def _tensor(k, rows=1):
    a = tensor(np.arange(4.0 * rows).reshape(rows, 4) + k)
    return lambda x: ops.sum(ops.sin(x * a))


def _variable(k):
    a = variable(np.arange(4.0) + k)
    return lambda x: ops.sum(x * x * a) + ops.sum(x * ops.take(a, [3, 0, 1, 1]))


def _model(k):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "relu")])
    model.set_weights([np.full((4, 3), k), np.arange(3)])
    return lambda x: ops.cast(ops.sum(model(x[None])), "float64")


def _indices(k):
    ids, mask = (np.arange(6, dtype="int32") * k) % 4, np.arange(4) == k
    return lambda x: ops.sum(ops.take(x * x, ids)) + ops.sum(ops.where(mask, x, x * x))


def _riemkit_rule(k):
    goal = tensor([[2.0 * k, 1], [1, 3]])

    def cost(x):
        a = ops.reshape(x, (2, 2))
        return manifolds.SPDAffineInvariant().dist2(a @ ops.transpose(a), goal)

    return cost


def _loop(k):
    a = np.arange(4.0) + k
    return lambda x: ops.sum(
        ops.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * a), (0, x), 2)[1]
        if BACKEND == "tensorflow"
        else ops.fori_loop(0, 2, lambda i, y: y * a, x)
    )


def _branch(k):
    a = np.arange(4.0) + k
    return lambda x: ops.cond(x[0] > 0, lambda: ops.sum(x * x * a), lambda: ops.sum(x))


def _nested(k):
    a, b = np.arange(4.0) + k, tensor(np.ones((50, 4)) / k)
    return jit(lambda x: ops.sum(x * x * a) + ops.sum(x * b))


def _nested_argument(k):
    a = tensor(np.arange(4.0) + k)
    return lambda x: jit(lambda x, a: ops.sum(x * x * a))(x, a)


def _rule(k):
    a = np.arange(4.0) + k
    return lambda x: ops.sum(with_gradient_times(a)(x) * x)


# Each makes a function from a number. In these the number is data, and so not in the key.
DATA = {
    "NumPy": _numpy,
    "small tensor": _tensor,
    "large tensor": lambda k: _tensor(k, rows=100),
    "large NumPy": lambda k: lambda x: ops.sum(x * x * np.full((100, 4), k / 2)),
    "scalars": lambda k: lambda x: float(k) * ops.sum(x**2) + ops.sum(x) / (k + 0.5),
    "variable": _variable,
    "model": _model,
    "indices and a mask": _indices,
    "shapes beside data": lambda k: (
        lambda x: ops.sum(ops.max(ops.transpose(ops.reshape(_numpy(k)(x) * x, (2, 2))), axis=0))
    ),
    "custom gradient": _rule,
    "argument of a nested function": _nested_argument,
    "riemkit's derivative rule": pytest.param(_riemkit_rule, marks=pytest.mark.slow),
}
# In these it may be part of the graph.
STRUCTURE = {
    "axis": lambda k: lambda x: ops.sum(ops.max(ops.reshape(x, (2, 2)), axis=k - 1)),
    "index": lambda k: lambda x: x[k],
    "exponent": lambda k: lambda x: ops.sum((1 + x) ** (k + 0.5)),
    "operation": lambda k: lambda x: ops.sum([ops.sin, ops.cos][k - 1](x)),
    "order of operands": lambda k: lambda x: ops.sum(ops.subtract(*[x, x * x][:: 3 - 2 * k])),
    "stopped gradient": lambda k: lambda x: ops.sum(x * (x if k == 1 else ops.stop_gradient(x))),
    "shape of a variable": lambda k: (lambda a: lambda x: ops.sum(x * a))(
        variable(np.ones((k, 4)))
    ),
    "loop": _loop,
    "branch": _branch,
    "nested function": _nested,
    "custom gradient in a nested function": lambda k: jit(_rule(k)),
}


def traced(function):
    function(tensor(X))
    return native.trace_derivatives(function, tensor(X), False)


def assert_replays(trace, arrays, function):
    bind = trace.detach()
    found = native.compile_constant(lambda arrays, x: bind(arrays)[0](x))(arrays, tensor(X))
    for actual, expected in zip(found, native.value_and_gradient(function, tensor(X)), strict=True):
        assert_close(actual, expected, 1e-12, 1e-6)


@pytest.mark.parametrize("make", DATA.values(), ids=DATA)
def test_other_data_has_the_same_key_and_gives_its_own_results(make):
    first, second = traced(make(1)), traced(make(2))
    assert first.key is not None
    assert {first.key} == {second.key}
    assert_replays(first, second.arrays, make(2))


@pytest.mark.parametrize("make", STRUCTURE.values(), ids=STRUCTURE)
def test_other_graphs_never_share_code_and_equal_ones_do(make):
    first, second, again = traced(make(1)), traced(make(2)), traced(make(2))
    assert second.key is not None
    assert second.key == again.key
    assert_replays(first if first.key == second.key else second, again.arrays, make(2))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_detached_graph_outlives_its_function_and_holds_none_of_its_data(is_nested):
    def make(a, b):
        if is_nested:
            return jit(lambda x: ops.sum(x * a * b))
        return lambda x: ops.sum(with_gradient_times(a)(x) * b)

    a, b = np.arange(4.0), tensor(np.ones((100, 4)))
    references = [weakref.ref(a), weakref.ref(b)]
    trace = traced(make(a, b))
    bind, key = trace.detach(), trace.key
    del a, b, trace
    gc.collect()
    assert all(reference() is None for reference in references)
    other = traced(make(np.arange(4.0), tensor(np.full((100, 4), 1.0))))
    assert other.key == key
    _, gradient = native.compile_constant(lambda a, x: bind(a)[0](x))(other.arrays, tensor(X))
    assert_close(gradient, 100 * np.arange(4.0), 1e-12)


@only_on("jax")
def test_a_callback_has_no_key():
    import jax

    def cost(x):
        return ops.sum(x * jax.pure_callback(lambda: np.float32(2), ops.ones(())))

    assert traced(cost).key is None


def test_an_assignment_in_a_trace_leaves_the_variable_alone():
    count = variable(1.0)

    def cost(x):
        count.assign(count + x[0])
        return ops.sum(x) * count

    native.trace_derivatives(cost, tensor(X), False)
    assert_close(count.value, 1)


def test_a_trace_reads_the_values_of_a_stateless_scope_around_it():
    weight = variable(1.0)

    def cost(x):
        return ops.sum(x * weight.value)

    with keras.StatelessScope([(weight, tensor(3.0))]):
        trace = traced(cost)
    assert_replays(trace, trace.arrays, lambda x: 3 * ops.sum(x))
