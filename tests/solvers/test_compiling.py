"""A solve sees current data, new data compiles nothing, and any cost runs."""

import functools
import gc
import sys
import types
import weakref

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from riemkit.backend import Native
from riemkit.solvers.running import _cache, _run
from tests.budget import slow_to_compile
from tests.support import BACKEND, array, assert_close, only_on, tensor, variable

FLAT = manifolds.Euclidean(1)
GOAL = np.zeros(2)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows each time that anything is traced to be compiled."""
    traces, compile_for_numpy = [], Native.compile_for_numpy

    def counting(backend, function):
        def traced(*args):
            traces.extend([function.__name__] * (BACKEND != "torch"))
            return function(*args)

        return compile_for_numpy(backend, traced)

    monkeypatch.setattr(_cache, "_entries", type(_cache._entries)())
    monkeypatch.setattr(Native, "compile_for_numpy", counting)
    return traces


def distance(x, goal):
    """Most costs here have this one graph, and so share a compiled loop."""
    return ops.sum(ops.square(x - ops.convert_to_tensor(goal, "float64")))


def solve(cost, manifold=FLAT, start=(0.0, 0.0), **options):
    return minimize(cost, np.array(start), manifold, "gradient-descent", **options).x


def test_new_data_of_the_same_shape_compiles_nothing(compiles):
    def closure(goal):
        return lambda x: distance(x, goal)

    assert_close(solve(closure(np.array([1.0, 2.0]))), [1, 2], 1e-8)
    compiles.clear()
    for goal in np.random.default_rng(0).normal(size=(3, 2)):
        options = {"start": goal[::-1], "tol": 1e-9, "max_iterations": 9, "callback": [].append}
        assert_close(solve(closure(goal), **options), goal, 1e-8)
    assert not compiles


@only_on("tensorflow", "jax")
def test_the_loop_is_compiled_once_and_only_after_enough_work(compiles, monkeypatch):
    monkeypatch.setattr(_run, "_EARLIER_WORK", 25)
    counts = []
    for goal in np.random.default_rng(0).normal(size=(12, 2)):
        assert_close(solve(distance, args=(goal,)), goal, 1e-8)
        counts.append(len(compiles))
    assert compiles == ["<lambda>", "_chunk"]  # The cost, and then the loop.
    assert counts[:3] == [1] * 3


@only_on("tensorflow", "jax")
@pytest.mark.slow
def test_a_long_run_goes_on_in_the_compiled_loop(compiles, monkeypatch):
    def run():
        cost = lambda x: ops.sum(tensor(np.geomspace(1, 100, 5)) * ops.cosh(x - 1))  # noqa: E731
        return minimize(cost, np.zeros(5), FLAT, "cg")

    plain = run()
    monkeypatch.setattr(_run, "_OWN_WORK", 20)
    switched = run()
    assert compiles[-1] == "_chunk"
    assert switched.converged
    assert_close(switched.history.cost[:20], plain.history.cost[:20], rtol=1e-12)


@only_on("tensorflow", "jax")
def test_a_geometry_that_cannot_run_in_numpy_is_compiled_sooner(monkeypatch):
    def asks_for_the_loop(curvature):
        asked, ball = [], manifolds.Poincare(curvature)
        monkeypatch.setattr(_run.Oracles, "compiled_loop", lambda *_: asked.append(True))
        result = minimize(distance, np.array([0.5, 0]), ball, args=np.array([0.1, 0.2]))
        assert_close(result.x, [0.1, 0.2], 1e-8)
        return bool(asked)

    monkeypatch.setattr(_run, "_OWN_WORK", 60)
    assert not asks_for_the_loop(-1.0)
    assert asks_for_the_loop(tensor(-1.0))


@only_on("jax")
def test_new_data_reaches_no_compiler():
    import jax

    events = []

    def listen(event, *_, **__):
        events.append(event)

    solve(functools.partial(distance, goal=np.ones(2)))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        solve(functools.partial(distance, goal=np.zeros(2)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events
    assert not [event for event in events if "backend_compile" in event]


def test_a_cost_sees_its_data_wherever_it_keeps_it():
    class Fit:
        goal = np.zeros(2)

        def cost(self, x):
            return distance(x, self.goal)

    own, fit, hidden = np.zeros(2), Fit(), functools.cache(lambda: np.zeros(2))
    store = {"goal": np.zeros(2)}

    def converted_on_first_use(x):
        store["goal"] = ops.convert_to_tensor(store["goal"], "float64")
        return distance(x, store["goal"])

    for cost, change in [
        (lambda x: distance(x, own), own.fill),
        (lambda x: distance(x, GOAL), GOAL.fill),
        (fit.cost, lambda value: setattr(fit, "goal", np.full(2, value))),
        (lambda x: distance(x, hidden()), hidden().fill),
        (converted_on_first_use, lambda value: store.update(goal=np.full(2, value))),
    ]:
        for value in (1.0, -1.0):  # The cost at the start is the same for both.
            change(value)
            assert_close(solve(cost), [value] * 2, 1e-8)


def test_a_cost_sees_the_data_of_a_module_that_it_imports(monkeypatch):
    module = types.ModuleType("data_of_a_cost")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def importing(x):
        import data_of_a_cost

        return distance(x, data_of_a_cost.goal)

    for value in (1.0, -1.0):
        module.goal = np.full(2, value)
        monkeypatch.setattr(np, "goal", np.full(2, value), raising=False)
        for cost in (importing, lambda x: distance(x, np.goal)):
            assert_close(solve(cost), [value] * 2, 1e-8)


def test_variables_and_numbers_are_data_too(compiles):
    goal, layer = variable([1.0, 2.0]), keras.layers.Dense(2, dtype="float64")

    def cost(x):
        return distance(x, shift + goal + layer(ops.zeros((1, 1), "float64"))[0])

    shift = 0.0
    assert_close(solve(cost), [1, 2], 1e-8)  # It builds the layer.
    compiles.clear()
    goal.assign(tensor([3.0, 4.0]))
    layer.bias.assign(tensor([0.0, 10.0]))
    shift = 0.5
    assert_close(solve(cost), [3.5, 14.5], 1e-7)
    assert not compiles


def test_the_cache_is_bounded_and_keeps_no_data_alive(monkeypatch):
    monkeypatch.setattr(_cache, "_entries", _cache._entries.copy())
    goal = np.ones(2)
    cost = functools.partial(distance, goal=goal)
    solve(cost)
    references = weakref.ref(goal), weakref.ref(cost)
    del goal, cost
    gc.collect()
    assert all(reference() is None for reference in references)

    kept = _cache.cached("in use", object)
    for key in range(3 * _cache._SIZE):
        _cache.cached(key, object)
        assert _cache.cached("in use", object) is kept
    assert len(_cache._entries) == _cache._SIZE


@slow_to_compile
def test_a_users_manifold_is_read_anew_by_each_call(compiles, whole_loop):
    class Line(manifolds.Manifold):
        ndims = 1

        def __init__(self):
            self.direction = np.array([1.0, 0.0])  # It is no argument, and so in no config.

        def projx(self, x):
            unit = tensor(self.direction)
            return ops.sum(x * unit, axis=-1, keepdims=True) * unit

        def proju(self, x, u):
            return self.projx(u)

    line, cost = Line(), functools.partial(distance, goal=np.array([5.0, 10.0]))
    assert_close(solve(cost, line), [5, 0], 1e-7)
    compiles.clear()
    line.direction[:] = 0.6, 0.8
    assert_close(solve(cost, line), [6.6, 8.8], 1e-7)
    assert_close(solve(cost, Line()), [5, 0], 1e-7)
    assert not compiles


@pytest.mark.slow
def test_a_tensor_curvature_is_data(compiles, whole_loop):
    goal, curvature = np.array([0.25, 0.5]), variable(-1.0)
    ball = manifolds.Poincare(curvature)

    def first_gradient_norm(manifold):
        cost = functools.partial(distance, goal=goal)
        result = minimize(cost, goal / 2, manifold, "gradient-descent")
        assert_close(result.x, goal, 1e-7)
        return result.history.grad_norm[0]

    def expected(c):
        return np.linalg.norm(goal) * (1 + c * goal @ goal / 4) / 2

    assert first_gradient_norm(ball) == pytest.approx(expected(-1))
    compiles.clear()
    curvature.assign(tensor(-2.0))
    assert first_gradient_norm(ball) == pytest.approx(expected(-2))
    assert first_gradient_norm(manifolds.Poincare(tensor(-0.5))) == pytest.approx(expected(-0.5))
    assert not compiles
    assert first_gradient_norm(manifolds.Poincare(-3.0)) == pytest.approx(expected(-3))


@pytest.mark.slow
def test_data_in_a_branch_or_a_custom_gradient_is_current():
    goal, tilt = np.zeros(2), np.zeros(2)

    @ops.custom_gradient
    def tilted(x):
        def gradient(*args, upstream=None):
            return (args[-1] if upstream is None else upstream) * tensor(tilt)

        return ops.sum(x * tensor(tilt)), gradient

    def cost(x):
        return ops.cond(x[0] < 99, lambda: distance(x, tensor(goal)), lambda: x[0]) + tilted(x)

    for goal[0], tilt[1] in [(1, 2), (3, 2), (3, 4)]:
        assert_close(solve(cost), goal - tilt / 2, 1e-7)


def test_a_cost_with_a_python_branch_still_runs(recwarn):
    def cost(x):
        if x[0] > 0:
            return ops.sum(ops.square(x - 1))
        return ops.sum(ops.square(x - 1)) + x[0] ** 4

    for _ in range(2):
        assert_close(solve(cost, start=(-2.0, 3.0)), [1, 1], 1e-5)
    warned = [w for w in recwarn if "cannot compile" in str(w.message)]
    assert [w.filename for w in warned] == [__file__] * (BACKEND != "torch")


@only_on("tensorflow", "jax")
@pytest.mark.filterwarnings("ignore:minimize cannot compile")
def test_a_callback_into_python_sees_current_data():
    def fetch(goal):
        if BACKEND == "jax":
            import jax

            return jax.pure_callback(lambda: np.float32(goal), ops.ones(2))
        import tensorflow as tf

        return tf.py_function(lambda: np.float32(goal), [], "float32")

    for goal in ([1, 2], [3, 4]):
        found = solve(lambda x, goal=goal: distance(x, ops.cast(fetch(goal), "float64")))
        assert_close(found, goal, 1e-7)


@only_on("tensorflow")
@pytest.mark.slow
def test_an_operation_that_xla_lacks_is_tried_once(compiles):
    import tensorflow as tf

    def cost(x):
        return distance(x, tf.strings.to_number(tf.strings.as_string(x * 0 + 2), "float64"))

    with pytest.warns(UserWarning, match="cannot compile"):
        assert_close(solve(cost), [2, 2], 1e-7)
    compiles.clear()
    assert_close(solve(cost), [2, 2], 1e-7)
    assert not compiles


@only_on("tensorflow")
@slow_to_compile
def test_a_tape_around_the_call_does_not_differentiate_it():
    import tensorflow as tf

    goal = tf.Variable([1.0, 2.0], dtype="float64")
    with tf.GradientTape() as tape:
        x = solve(lambda x: distance(x, goal))
    assert_close(x, array(goal), 1e-8)
    assert tape.gradient(x, goal) is None


@only_on("tensorflow")
@pytest.mark.slow
def test_ever_new_graphs_are_not_all_compiled(monkeypatch):
    """TensorFlow would keep the code of each."""
    monkeypatch.setattr(_cache, "_entries", type(_cache._entries)())
    monkeypatch.setattr("riemkit.solvers.running._oracles.Novelty", lambda: _cache.Novelty(1))

    def solve_for(axis):
        found = solve(lambda x: distance(x, np.ones(2)) + 2 * x[axis], start=np.zeros(2))
        assert_close(found, np.arange(2) != axis % 2, 1e-7)

    solve_for(0)
    for axis in (1, -1):
        with pytest.warns(UserWarning, match="a graph of its own"):
            solve_for(axis)
    assert len(_cache._entries) == 2
    solve_for(1)
    assert len(_cache._entries) == 3
