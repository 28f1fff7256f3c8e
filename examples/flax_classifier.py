"""Train a Flax classifier with an orthonormal kernel and class prototypes in the Poincaré ball.

pip install "riemkit[flax]"
python examples/flax_classifier.py
"""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

from typing import Any

import jax
import numpy as np
import optax
from flax import linen
from flax.training.train_state import TrainState

import riemkit.optax
from riemkit.manifolds import Poincare, Stiefel

BALL, FRAMES = Poincare(), Stiefel()
CLASSES, FEATURES, DIMENSION = 8, 32, 4


class Classifier(linen.Module):
    """Maps its input into the ball, and scores each class by the distance to its prototype."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.Dense(DIMENSION, kernel_init=riemkit.optax.initializer(FRAMES), name="frame")(x)
        prototypes = self.param("prototypes", riemkit.optax.initializer(BALL), (CLASSES, DIMENSION))
        return -4 * BALL.dist(BALL.exp0(x / 4)[:, None], prototypes)


@jax.jit
def train_step(state: TrainState, x: jax.Array, labels: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        logits = state.apply_fn({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def main() -> float:
    """Train on noisy copies of random centres, and return the accuracy on new ones."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32)

    def batch(size: int) -> tuple[Any, Any]:
        labels = rng.integers(CLASSES, size=size, dtype=np.int32)
        return centres[labels] + rng.standard_normal((size, FEATURES), np.float32), labels

    model = Classifier()
    params = jax.jit(model.init)(jax.random.key(0), centres)["params"]
    manifolds = {"frame": {"kernel": FRAMES, "bias": None}, "prototypes": BALL}
    tx = optax.chain(
        optax.clip_by_global_norm(1.0),
        riemkit.optax.adam(optax.cosine_decay_schedule(0.1, 300), manifolds=manifolds),
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for _ in range(300):
        state = train_step(state, *batch(128))

    x, labels = batch(1000)
    accuracy = np.mean(jax.jit(model.apply)({"params": state.params}, x).argmax(-1) == labels)
    kernel = np.asarray(state.params["frame"]["kernel"])
    error = np.abs(kernel.T @ kernel - np.eye(DIMENSION)).max()
    print(f"accuracy {accuracy:.3f}; the kernel is orthonormal to {error:.0e}")
    return float(accuracy)


if __name__ == "__main__":
    main()
