"""Flax's own training helpers."""

import flax_classifier
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import riemkit.optax
from riemkit.manifolds import Stiefel
from tests.optax.loops import is_on

INPUTS = jnp.arange(12.0).reshape(3, 4) / 12


def test_a_train_state_with_boxed_parameters():
    draw = linen.with_partitioning(riemkit.optax.initializer(Stiefel()), (None, "model"))
    model = linen.Dense(2, kernel_init=draw)
    params = jax.jit(model.init)(jax.random.key(0), INPUTS)["params"]
    assert is_on(Stiefel(), params["kernel"].value)
    tx = riemkit.optax.adam(0.1, manifolds={"kernel": Stiefel(), "bias": None})
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    assert linen.get_partition_spec(state).opt_state.slots["momentum"]["kernel"][1] == "model"

    def loss(params):
        return jnp.sum(model.apply({"params": params}, INPUTS) ** 2)

    def step(_, state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    trained = jax.lax.fori_loop(0, 50, step, state).params
    assert loss(trained) < loss(params) / 10
    assert is_on(Stiefel(), trained["kernel"].value)


@pytest.mark.parametrize(
    "manifolds",
    [
        {"layers": [{"kernel": Stiefel(), "bias": None}, None]},
        lambda path: Stiefel() if [k.key for k in path] == ["layers", 0, "kernel"] else None,
    ],
    ids=["tree", "function"],
)
def test_an_nnx_optimizer_from_the_default_initializers(manifolds):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, riemkit.optax.adam(0.05, manifolds=manifolds), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.sum((model(INPUTS) - 3) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    assert is_on(Stiefel(), model.layers[0].kernel[...])
    assert optimizer.opt_state.count[...] == 60


@pytest.mark.slow
def test_the_example_learns():
    assert flax_classifier.main() > 0.95
