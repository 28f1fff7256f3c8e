"""Training loops and data for the tests of `riemkit.optax`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from riemkit.manifolds import Sphere
from tests.support import assert_close

MANIFOLDS = {"w": Sphere(), "b": None}


def start(dtype="float32"):
    w = np.random.default_rng(0).standard_normal((4, 3))
    w /= np.linalg.norm(w, axis=-1, keepdims=True)
    return {"w": jnp.asarray(w, dtype), "b": jnp.asarray([0.5, -1.0], dtype)}


def noise(params, steps, seed=1):
    """A gradient for each step, along the first axis."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jnp.asarray(rng.standard_normal((steps, *x.shape)), x.dtype), params
    )


def advance(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def run(tx, params, grads, state=None):
    """The last parameters and state. `scan` also insists that their types do not change."""
    first = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda carry, g: (advance(tx, *carry, g), None), first, grads)[0]


def assert_trees_close(actual, expected, atol=0.0):
    jax.tree.map(lambda a, b: assert_close(a, b, atol), actual, expected)


def is_on(manifold, x):
    return bool(jax.jit(manifold.check_point_on_manifold)(x))
