"""The optimizers inside JAX's transformations and Optax's wrappers, and their checkpoints."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import riemkit.optax
from riemkit.manifolds import Poincare, Sphere, Stiefel
from tests.optax.loops import MANIFOLDS, advance, assert_trees_close, is_on, noise, run, start
from tests.support import assert_close

ADAM = riemkit.optax.adam(0.1, manifolds=MANIFOLDS)


def nth(grads, index):
    return jax.tree.map(lambda g: g[index], grads)


@functools.cache
def reference():
    """Four gradients, and the parameters and state after them."""
    grads = noise(start(), 4)
    return grads, *run(ADAM, start(), grads)


def eagerly(grads):
    params, state = start(), ADAM.init(start())
    for i in range(len(grads["w"])):
        params, state = advance(ADAM, params, state, nth(grads, i))
    return params, state


def test_adam_on_the_sphere_is_the_textbook_one():
    grads, params, _ = reference()
    x, m, v = np.array(start()["w"], float), 0, 0

    def tangent(x, u):
        return u - np.sum(x * u, -1, keepdims=True) * x

    for t, g in enumerate(np.array(grads["w"]), 1):
        g = tangent(x, g)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * np.sum(g * g, -1, keepdims=True)
        x = x - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        x /= np.linalg.norm(x, axis=-1, keepdims=True)
        m = tangent(x, m)
    assert_close(params["w"], x, 1e-5)


def test_eager_and_donating_steps_agree():
    grads, *expected = reference()
    assert_trees_close(list(eagerly(grads)), expected, 1e-6)
    step = jax.jit(functools.partial(advance, ADAM), donate_argnums=(0, 1))
    params, state = start(), jax.jit(ADAM.init)(start())
    for i in range(4):
        params, state = step(params, state, nth(grads, i))
    assert_trees_close([params, state], expected, 1e-6)


def test_vmap_and_grad_over_the_rate():
    grads, expected, _ = reference()

    def trained(rate):
        return run(riemkit.optax.adam(rate, manifolds=MANIFOLDS), start(), grads)[0]["w"]

    results = jax.jit(jax.vmap(trained))(jnp.array([0.099, 0.1, 0.101]))
    assert_close(results[1], expected["w"], 1e-6)
    slope = jax.jit(jax.grad(lambda rate: trained(rate).sum()))(0.1)
    assert_close(slope, (results[2] - results[0]).sum() / 0.002, 1e-2)


def test_clipping_before_it_in_a_chain():
    grads = reference()[0]
    clipped = jax.tree.map(lambda g: jnp.clip(g, -0.5, 0.5), grads)
    chained = run(optax.chain(optax.clip(0.5), ADAM), start(), grads)[0]
    assert_trees_close(chained, eagerly(clipped)[0], 1e-6)


def test_scaling_after_it_leaves_an_error_that_does_not_grow():
    params = run(optax.chain(ADAM, optax.scale(0.5)), start(), noise(start(), 1000))[0]
    assert_close(jnp.linalg.norm(params["w"], axis=-1), 1, 0.1**2)


def test_partition_and_masked():
    grads, expected, _ = reference()
    only_w = riemkit.optax.adam(0.1, manifolds={"w": Sphere()})
    parts = optax.partition({"a": only_w, "b": ADAM}, {"w": "a", "b": "b"})
    assert_trees_close(run(parts, start(), grads)[0], expected, 1e-6)
    masked = optax.masked(riemkit.optax.adam(0.1, manifolds=Sphere()), {"w": True, "b": False})
    assert_close(run(masked, start(), grads)[0]["w"], expected["w"], 1e-6)


def test_multi_steps_inside_apply_if_finite():
    grads, expected, _ = reference()
    split = jax.tree.map(lambda g: jnp.stack([g + 1, g * np.nan, g - 1], 1), grads)
    split = jax.tree.map(lambda g: g.reshape(-1, *g.shape[2:]), split)
    tx = optax.apply_if_finite(optax.MultiSteps(ADAM, 2), 5)
    assert_trees_close(run(tx, start(), split)[0], expected, 1e-5)


def test_injected_options_are_traced_and_may_change():
    grads = reference()[0]
    options = {"manifolds": MANIFOLDS, "stabilize": 2, "max_step_norm": 0.3}
    tx = optax.inject_hyperparams(riemkit.optax.rmsprop)(0.5, momentum=0.0, **options)
    state = tx.init(start())
    assert {"stabilize", "max_step_norm", "initial_scale"} <= state.hyperparams.keys()
    train = jax.jit(functools.partial(run, tx, start(), grads))

    def trained(**changed):
        arrays = {name: jnp.float32(value) for name, value in changed.items()}
        return train(state._replace(hyperparams=state.hyperparams | arrays))[0]

    expected = run(riemkit.optax.rmsprop(0.1, momentum=0.5, **options), start(), grads)[0]
    assert_trees_close(trained(learning_rate=0.1, momentum=0.5), expected, 1e-5)
    for name in ["learning_rate", "momentum", "eps", "max_step_norm"]:
        assert np.isnan(trained(**{name: -0.5})["w"]).all()


def test_a_function_of_the_path_is_a_static_argument():
    grads, expected, _ = reference()
    tx = optax.inject_hyperparams(riemkit.optax.adam, static_args="manifolds")(
        optax.constant_schedule(0.1), manifolds=lambda path: MANIFOLDS[path[-1].key]
    )
    assert_trees_close(run(tx, start(), grads)[0], expected, 1e-5)


def through_orbax(state, fresh, folder):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", fresh)


@pytest.mark.parametrize(
    "restore",
    [
        lambda state, *_: pickle.loads(pickle.dumps(state)),
        lambda state, fresh, _: serialization.from_bytes(fresh, serialization.to_bytes(state)),
        through_orbax,
    ],
    ids=["pickle", "flax", "orbax"],
)
def test_a_checkpoint_resumes_exactly(restore, tmp_path):
    grads, params, state = reference()
    restored = restore(state, ADAM.init(start()), tmp_path)
    assert_trees_close(*(advance(ADAM, params, s, nth(grads, 0)) for s in (restored, state)))


def test_tree_map_params_finds_the_slots_that_are_like_the_parameters():
    state = optax.tree_map_params(ADAM, lambda _: "found", ADAM.init(start()))
    assert state.slots["momentum"]["w"] == state.plain[0].mu["b"] == "found"


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_leaves_keep_their_layout(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    manifolds = {"table": Poincare(), "frame": Stiefel()}
    params = {"table": np.full((8192, 16), 0.1, "float32"), "frame": np.eye(8, 4, dtype="float32")}
    axes = {"table": PartitionSpec("x", None), "frame": PartitionSpec(None, "x")}
    layout = {name: NamedSharding(mesh, axes[name]) for name in axes}
    tx = optax.inject_hyperparams(riemkit.optax.adam)(0.1, manifolds=manifolds)
    grads = nth(noise(params, 1), 0)
    sharded, sharded_grads = jax.device_put((params, grads), (layout, layout))
    state = tx.init(sharded)
    step = jax.jit(functools.partial(advance, tx)).lower(sharded, state, sharded_grads).compile()
    assert not [line for line in step.as_text().splitlines() if "[8192,16]" in line and "%" in line]
    new, state = step(sharded, state, sharded_grads)
    for name in params:
        for array in (new[name], state.inner_state.slots["momentum"][name]):
            assert array.sharding.is_equivalent_to(layout[name], 2)
        assert is_on(manifolds[name], np.array(new[name]))
    assert_trees_close(new, advance(tx, params, tx.init(params), grads)[0], 1e-6)
