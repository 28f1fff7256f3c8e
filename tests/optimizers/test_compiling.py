"""The ways to run a step give the same numbers, and compile once."""

import signal

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.manifolds import Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests.optimizers.table import each_class
from tests.support import (
    array,
    assert_close,
    assert_same,
    compiled,
    only_on,
    run_python,
    sparse,
    tensor,
    variable,
)


def problem():
    rng = np.random.default_rng(0)
    shapes = {Poincare(): (100, 3), Stiefel(): (5, 2), None: (4,)}
    variables = [variable(rng.standard_normal(s) / 8, m, "float32") for m, s in shapes.items()]

    def grads(batch):
        values = [rng.standard_normal(s).astype("float32") for s in [(batch, 3), (5, 2), (4,)]]
        return [sparse(rng.integers(100, size=batch), values[0]), *map(tensor, values[1:])]

    return variables, [grads(batch) for batch in (7, 7, 130)]


def eager_result(case):
    (variables, history), optimizer = problem(), case.make(stabilize=2)
    for grads in history:
        optimizer.apply(grads, variables)
    return [v.numpy() for v in variables + optimizer.variables]


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, 1e-6)


@each_class
@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_stateless_apply(case, run):
    (variables, history), optimizer = problem(), case.make(stabilize=2)
    optimizer.build(variables)
    before = [v.numpy() for v in variables + optimizer.variables]
    values, state = ([v.value for v in group] for group in (variables, optimizer.variables))
    step = run(optimizer.stateless_apply)
    for grads in history:
        values, state = step(state, grads, values)
    assert_all_close(values + state, eager_result(case))
    for v, value in zip(variables + optimizer.variables, before, strict=True):
        assert_same(v.numpy(), value)


@only_on("tensorflow")
@each_class
@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_a_tf_function_with_an_unknown_number_of_rows(case, jit_compile):
    import tensorflow as tf

    (variables, history), optimizer = problem(), case.make(stabilize=2)
    rows = riemkit.SparseRows(tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 3]))
    signature = [rows, tf.TensorSpec([None, 2]), tf.TensorSpec([4])]
    step = tf.function(lambda *g: optimizer.apply(g, variables), signature, jit_compile=jit_compile)
    for grads in history:
        step(*grads)
    assert_all_close([v.numpy() for v in variables + optimizer.variables], eager_result(case))


@only_on("tensorflow")
@each_class
def test_with_compiling_turned_off(case):
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    try:
        uncompiled = eager_result(case)
    finally:
        tf.config.run_functions_eagerly(False)
    assert_all_close(uncompiled, eager_result(case))


@only_on("tensorflow", "jax")
def test_new_ids_do_not_retrace():
    traces = []

    class Counting(Sphere):
        def egrad2rgrad(self, x, g):
            traces.append(x.shape)
            return super().egrad2rgrad(x, g)

    rng, optimizer = np.random.default_rng(0), RiemannianAdam()
    w = variable(rng.standard_normal((1000, 3)), Counting(), "float32")
    for batch in range(1, 60, 5):
        ids = rng.integers(rng.integers(1, 1000), size=batch)
        optimizer.apply([sparse(ids, np.ones((batch, 3), "float32"))], [w])
    assert len(traces) == 1


def test_apply_in_a_stateless_scope_changes_no_variable():
    w, optimizer = variable(np.zeros((100, 1)), dtype="float32"), RiemannianSGD(1.0)
    optimizer.build([w])
    with keras.StatelessScope() as scope:
        optimizer.apply([sparse([1], np.ones((1, 1), "float32"))])
    assert_close(scope.get_current_value(w), -np.eye(100, 1, -1))
    assert_close(w.value, 0)


@only_on("jax", "torch")
def test_ctrl_c_waits_for_the_end_of_a_step(monkeypatch):
    w, optimizer = variable([0.0], dtype="float32"), RiemannianSGD(1.0, momentum=0.5)
    optimizer.apply([np.ones(1)], [w])
    assign = keras.Variable.assign

    def interrupted(self, value):
        signal.raise_signal(signal.SIGINT)
        return assign(self, value)

    monkeypatch.setattr(keras.Variable, "assign", interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimizer.apply([np.ones(1)], [w])
    assert_close(w.value, [-2.5])
    assert int(optimizer.iterations) == 2


def test_a_step_spares_tensors_that_the_user_holds():
    first = tensor(np.full((100, 3), 0.1), "float32")
    w = variable(np.zeros((100, 3)), Poincare(), "float32")
    w.assign(first)
    optimizer, held = RiemannianAdam(0.1), [first]
    for _ in range(3):
        optimizer.apply([sparse([1], np.ones((1, 3), "float32"))], [w])
        held.append(ops.convert_to_tensor(w))
    assert_close(first, np.float32(0.1))
    assert all(np.isfinite(array(value)).all() for value in held)


@only_on("jax")
def test_a_sparse_step_on_jax_reuses_the_table():
    w, optimizer, addresses = (
        variable(np.zeros((1000, 3)), Poincare(), "float32"),
        RiemannianAdam(),
        [],
    )
    for _ in range(4):
        optimizer.apply([sparse([1], np.ones((1, 3), "float32"))], [w])
        addresses.append(w.value.unsafe_buffer_pointer())
    assert len(set(addresses)) == 1


@only_on("tensorflow")
def test_several_replicas_are_refused():
    script = """
import keras, riemkit, tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    riemkit.optimizers.RiemannianAdam().build([keras.Variable([1.0])])
"""
    assert "does not sum gradients over the replicas" in run_python("-c", script).stderr
