"""A tagged 16-bit weight follows the run of a float32 one, to within one rounding."""

import copy

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.backend.dtypes import epsilon
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests.budget import share, slow_except, slow_to_compile
from tests.oracles import BY_NAME, GEOMETRIES
from tests.support import array, assert_close, assert_same, device, only_on, tensor, variable

NARROW = share(["bfloat16", "float16"], ["bfloat16"])


def wide(w):
    return array(ops.cast(w.value, "float32"))


def pair(points, manifold, narrow):
    """A 16-bit variable, and a float32 one that starts at its value."""
    w = keras.Variable(manifold.cast_point(tensor(points, "float32"), narrow), dtype=narrow)
    riemkit.assign_to_manifold(w, manifold)
    return w, variable(wide(w), manifold)


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("geometry", share(GEOMETRIES, [BY_NAME["Poincare-5.0"]]), ids=repr)
def test_steps_below_the_rounding_add_up(geometry, narrow):
    rng = np.random.default_rng(0)
    w, reference = pair(geometry.points(rng, 2), geometry.manifold, narrow)
    start, grad = wide(w), rng.standard_normal(w.shape)
    optimizer = RiemannianAdam(epsilon(narrow) * geometry.unit / 8)
    for _ in range(24):
        optimizer.apply([grad, grad], [w, reference])
    assert geometry.manifold.check_point_on_manifold(w)
    assert_close(wide(w), reference.numpy(), 1e-6 * geometry.unit, 0.51 * epsilon(narrow))
    assert not np.array_equal(wide(w), start)


OPTIONS = {
    "plain": {},
    "stabilize": {"stabilize": 7},
    "average": {"use_ema": True, "ema_momentum": 0.9, "ema_overwrite_frequency": 40},
    "accumulate": {"gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("name", slow_except(OPTIONS, ["plain"]))
def test_sparse_rows_and_an_assignment_between_steps(name):
    w, reference = pair([[0.6, 0.8], [0.8, 0.6], [0.28, 0.96], [0.96, 0.28]], Sphere(), "bfloat16")
    optimizer, start = RiemannianSGD(2e-4, 0.5, **OPTIONS[name]), wide(w)
    grad = riemkit.SparseRows([1, 2, 1], np.float32([[0, 1], [2, 0], [0, 1]]))
    for step in range(100):
        if step == 10:
            for each in (w, reference):
                each.assign(np.where([[0], [0], [1], [0]], [0, -1], wide(each)))
        optimizer.apply([grad, grad], [w, reference])
    optimizer.finalize_variable_values([w, reference])
    assert_close(wide(w), reference.numpy(), 1e-6, epsilon("bfloat16"))
    assert_same(wide(w)[::3], start[::3])
    assert np.abs(wide(w) - start)[1].max() > 0.01


def network(dtype):
    table = ManifoldEmbedding(2, 2, Sphere(), weights=np.float32([[0.6, 0.8], [1, 0]]), dtype=dtype)
    dense = keras.layers.Dense(
        2,
        use_bias=False,
        kernel_initializer="identity",
        dtype=dtype,
        kernel_constraint=riemkit.OnManifold(Stiefel()),
    )
    model = keras.Sequential([keras.Input((), dtype="int32"), table, dense])
    model.compile(RiemannianAdam(5e-4), "mse")
    return model


def fit(model, steps):
    model.fit(np.zeros(steps, "int32"), np.tile([-1.0, 0], (steps, 1)), batch_size=1, verbose=0)
    return np.vstack([wide(w) for w in model.weights])


@slow_to_compile
def test_fit_learns_and_resumes():
    model = network("bfloat16")
    fit(model, 50)
    twin = copy.deepcopy(model)
    ends = fit(model, 50)
    assert_same(fit(twin, 50), ends)
    assert_close(ends, fit(network("float32"), 100), 2.0**-8)
    assert ends[0, 0] < 0.57


def test_state_without_masters_loads_as_from_release_0_1():
    w, _ = pair([0.6, 0.8], Sphere(), "bfloat16")
    optimizer, fresh, store = RiemannianAdam(), RiemannianAdam(), {}
    optimizer.apply([np.float32([1, 0])], [w])
    optimizer.save_own_variables(store)
    store.popitem()
    fresh.build([w])
    fresh.load_own_variables(store)
    for a, b in zip(fresh.variables[:-1], optimizer.variables[:-1], strict=True):
        assert_same(a, b)


@only_on("torch")
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=repr)
def test_a_step_under_autocast_is_the_same(geometry):
    import torch

    rng, ends = np.random.default_rng(0), []
    points, grad = geometry.points(rng, 2), rng.standard_normal((2, *geometry.shape))
    for is_on in (False, True):
        with torch.autocast(device(), torch.bfloat16, enabled=is_on):
            w = variable(points, geometry.manifold, "float32")
            optimizer = RiemannianAdam(0.1, stabilize=2, use_ema=True, clipnorm=1.0)
            for _ in range(2):
                optimizer.apply([grad], [w])
        ends.append(w.numpy())
    assert_same(*ends)


@slow_to_compile
@pytest.mark.parametrize("is_sparse", share([False, True], [True]))
def test_a_table_that_is_large_enough_for_the_fused_kernel(is_sparse):
    rng, geometry = np.random.default_rng(0), BY_NAME["Hyperboloid-5.0"]
    points = geometry.manifold.random((4096, 64), "float32", seed=0)
    w, reference = pair(array(points), geometry.manifold, "bfloat16")
    grad, optimizer = np.float32(rng.standard_normal((4096, 64))), RiemannianAdam(1e-3)
    grad = riemkit.SparseRows(rng.integers(4096, size=4096), grad) if is_sparse else grad
    for _ in range(8):
        optimizer.apply([grad, grad], [w, reference])
    assert_close(wide(w), reference.numpy(), 1e-6, epsilon("bfloat16"))
