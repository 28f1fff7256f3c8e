"""After `apply_updates` the points are on their manifolds, or were refused."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import riemkit.optax
from riemkit import manifolds
from riemkit.manifolds import Hyperboloid, Poincare, Positive, Simplex, SPDLogEuclidean, Sphere
from tests.optax.loops import MANIFOLDS, advance, assert_trees_close, is_on, noise, run, start
from tests.oracles import BY_NAME
from tests.support import assert_close, assert_same

ADAM = riemkit.optax.adam(0.1, manifolds=MANIFOLDS)


def one_step(tx, params, grads):
    return jax.jit(lambda x, g: advance(tx, x, tx.init(x), g))(params, grads)


@pytest.mark.parametrize(
    "name",
    [
        "Sphere",
        "Stiefelcanonical-cayley",
        "Poincare-5.0",
        "Hyperboloid-5.0",
        pytest.param("SPDAffineInvariant", marks=pytest.mark.slow),
        pytest.param("Simplex", marks=pytest.mark.slow),
        pytest.param("Product", marks=pytest.mark.slow),
    ],
)
def test_every_step_of_a_long_run_to_the_edge_is_on_the_manifold(name):
    manifold, rng = BY_NAME[name].manifold, np.random.default_rng(0)
    x = jnp.asarray(BY_NAME[name].points(rng, 4), "float32")
    pull = jnp.asarray(rng.standard_normal(x.shape), "float32")
    tx = riemkit.optax.adam(lambda count: jnp.where(count < 2500, 0.02, 1.0), manifolds=manifold)

    def step(carry, shake):
        carry = advance(tx, *carry, pull + shake)
        return carry, carry[0]

    visited = jax.lax.scan(step, (x, tx.init(x)), noise(x, 5000))[1]
    assert is_on(manifold, visited)
    assert np.sum(pull * visited[2499]) < np.sum(pull * x)


def test_a_long_step_in_from_far_out_on_the_hyperboloid_stops_short():
    manifold, depths = Hyperboloid(), np.array([[12.0], [1.0]])
    x = np.concatenate([np.cosh(depths), np.sinh(depths) * [1, 0]], -1).astype("float32")
    grads = np.concatenate([depths / np.sinh(depths), np.zeros((2, 2))], -1).astype("float32")
    y, state = one_step(riemkit.optax.sgd(0.95, 0.9, manifolds=manifold), x, grads)
    assert is_on(manifold, y)
    assert manifold.check_vector_on_tangent(y, state.slots["momentum"])
    assert_close(np.arccosh(y[:, 0]), [12 - np.log(16), 0.05], 1e-3)


@pytest.mark.slow
def test_a_matrix_that_shrinks_by_more_than_the_precision_stays_definite():
    tx = riemkit.optax.sgd(1.0, manifolds=SPDLogEuclidean())
    x = jnp.stack([jnp.eye(2), jnp.eye(2), -jnp.eye(2)])
    y = one_step(tx, x, jnp.array([25.0, 1, 1])[:, None, None] * jnp.eye(2))[0]
    assert_close(y[:2], [np.eye(2) / 16, np.eye(2) / np.e], 1e-6)
    assert np.isnan(y[2]).all()


def test_a_positive_number_falls_through_seventeen_orders_of_magnitude():
    tx, x = riemkit.optax.sgd(1e30, manifolds=Positive()), jnp.ones(1)
    assert_close(run(tx, x, jnp.ones((20, 1)))[0], np.exp([-40.0]), rtol=1e-4)


def test_a_large_table_agrees_with_its_rows_alone():
    tx, rng = riemkit.optax.adam(0.1, manifolds=Sphere()), np.random.default_rng(0)
    table = jnp.asarray(rng.standard_normal((8200, 16)), "float32")  # Not yet on the sphere.
    grads = noise(table, 3)
    assert_close(run(tx, table, grads)[0][-4:], run(tx, table[-4:], grads[:, -4:])[0], 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_short_steps_of_a_16_bit_leaf_add_up(dtype):
    tx, x = riemkit.optax.sgd(1e-4, manifolds=Sphere()), np.array([0.6, 0.8])
    grads = np.tile([1.0, -1.0], (2000, 1))
    short, full = (run(tx, jnp.asarray(x, d), jnp.asarray(grads, d))[0] for d in (dtype, "float32"))
    assert short.dtype == dtype
    assert_close(short.astype("float32"), full, 2**-7)


def test_float64_needs_only_the_flag_of_jax(monkeypatch):
    monkeypatch.setattr(keras.src.backend.config, "_X64_MODE", "off")
    with jax.enable_x64():
        params = {"double": start("float64"), "single": start()}
        tx = riemkit.optax.adam(0.1, manifolds=dict.fromkeys(params, MANIFOLDS), stabilize=3)
        params = run(tx, params, noise(params, 4))[0]
        draw = riemkit.optax.initializer(Sphere())
        assert draw(jax.random.key(0), (3,), jnp.float64).dtype == "float64"
    assert_close(np.linalg.norm(params["double"]["w"], axis=-1), 1, 1e-15)
    assert keras.config.x64_mode() == "off"


def test_points_with_a_bad_gradient_are_skipped_and_counted():
    params, grads = start(), jax.tree.map(lambda g: g[0], noise(start(), 1))
    bad = grads | {"w": grads["w"].at[:3, 0].set(jnp.array([np.nan, np.inf, 1e30]))}
    (new, state), (expected, _) = (
        advance(ADAM, params, ADAM.init(params), g) for g in (bad, grads)
    )
    assert optax.tree.get(state, "skipped_points") == 3
    assert_same(new["w"], params["w"].at[3].set(expected["w"][3]))
    assert not state.slots["momentum"]["w"][:3].any()


def test_the_first_step_starts_from_the_projection():
    params, grads = start(), jax.tree.map(lambda g: g[0], noise(start(), 1))
    off = params | {"w": params["w"] * jnp.array([[3], [0.01], [1], [1.001]])}
    assert_trees_close(riemkit.optax.project(off, MANIFOLDS), params, 1e-6)
    steps = [advance(ADAM, x, ADAM.init(x), grads) for x in (off, params)]
    assert_trees_close(*steps, 1e-6)


def test_points_that_are_put_off_the_simplex_return_at_any_step():
    tx = riemkit.optax.sgd(0.1, 0.9, manifolds=Simplex())
    x = jnp.array([[-0.5, 0.7, 0.8], [1, 0, 0], [2, 3, 4]])
    for count in (0, 5):
        state = tx.init(x)._replace(count=jnp.int32(count))
        assert is_on(Simplex(), advance(tx, x, state, x)[0])


def test_a_start_outside_an_open_set_is_refused():
    tx, x = riemkit.optax.sgd(0.1, manifolds=Poincare()), {"t": jnp.array([[0.5, 0], [1.5, 0]])}
    for refusing in (tx.init, lambda x: riemkit.optax.project(x, Poincare())):
        with pytest.raises(ValueError, match=r"params\['t'\]\[1\].*initializer"):
            refusing(x)
    assert np.isnan(one_step(tx, x, x)[0]["t"]).tolist() == [[False, False], [True, True]]


def test_manifolds_of_ones_own_are_not_mistaken_for_each_other():
    class Plane(manifolds.Manifold):
        ndims = 1

        def __init__(self, axis):
            self.free = 1 - np.eye(2, dtype="float32")[axis]

        def projx(self, x):
            return x * self.free

        def proju(self, x, u):
            return u * self.free

    for axis in range(2):
        tx, x = riemkit.optax.sgd(1, manifolds=Plane(axis)), jnp.zeros(2)
        assert_close(advance(tx, x, tx.init(x), -jnp.ones(2))[0], Plane(axis).free)
