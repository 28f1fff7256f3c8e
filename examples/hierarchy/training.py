"""Embed a hierarchy by pulling each node to its ancestors, against sampled other nodes.

The loss and the burn-in are from Nickel and Kiela, "Poincaré embeddings for learning hierarchical
representations" (2017).
"""

import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from hierarchy.graph import Hierarchy, Ids
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Hyperboloid, Poincare
from riemkit.optimizers import RiemannianAdam

BALL = Poincare()
BATCH = 256
NEGATIVES = 50
RATE = 0.03
FEWEST_STEPS = 16  # In an epoch; a point moves at most about RATE in a step.


def train(
    hierarchy: Hierarchy, *, dim: int, epochs: int, seed: int, space: Poincare | Hyperboloid = BALL
) -> keras.Model:
    """A trained model whose layer `"points"` holds the embedding."""
    keras.utils.set_random_seed(seed)
    steps = max(math.ceil(len(hierarchy.pairs) / BATCH), FEWEST_STEPS)
    burn_in = steps * epochs // 10
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([burn_in], [RATE / 10, RATE])
    model = build_model(len(hierarchy.names), dim, space)
    model.compile(
        RiemannianAdam(rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        # The optimizer compiles its own step regardless; this fuses the distances as well.
        jit_compile=keras.backend.backend() != "torch",
    )
    model.fit(
        batches(hierarchy, burn_in, np.random.default_rng(seed)),
        epochs=epochs,
        steps_per_epoch=steps,
        shuffle=False,
        verbose=0,
        callbacks=[Progress()],
    )
    return model


def build_model(nodes: int, dim: int, space: Poincare | Hyperboloid = BALL) -> keras.Model:
    """From a node and its candidates, and which candidates count, to their negated distances."""
    width = dim + 1 if isinstance(space, Hyperboloid) else dim  # With the time coordinate.
    ids = keras.Input((2 + NEGATIVES,), dtype="int32", name="ids")
    counts = keras.Input((1 + NEGATIVES,), dtype="bool", name="counts")
    start = keras.initializers.RandomUniform(-1e-4, 1e-4)
    points = ManifoldEmbedding(nodes, width, space, embeddings_initializer=start, name="points")(
        ids
    )
    distances = space.dist(points[:, :1], points[:, 1:])
    return keras.Model([ids, counts], ops.where(counts, -distances, -1e4))


def batches(hierarchy: Hierarchy, burn_in: int, rng: np.random.Generator) -> Iterator[Any]:
    """Endless rows of (node, ancestor, sampled nodes), whose right answer is candidate 0.

    During the burn-in, nodes are sampled by the size of their subtree. That spreads the large
    branches apart first; with uniform samples throughout, training stalls.
    """
    nodes = len(hierarchy.names)
    related = hierarchy.pairs[:, 0] * nodes + hierarchy.pairs[:, 1]
    cumulative = np.cumsum(hierarchy.descendant_counts**0.75)
    for step, pairs in enumerate(_shuffled(hierarchy.pairs, rng)):
        if step < burn_in:
            draws = rng.random((BATCH, NEGATIVES)) * cumulative[-1]
            sampled = np.searchsorted(cumulative, draws, side="right")
        else:
            sampled = rng.integers(nodes, size=(BATCH, NEGATIVES))
        keys = pairs[:, :1] * nodes + sampled
        is_ancestor = related.take(np.searchsorted(related, keys), mode="clip") == keys
        counts = np.insert(~is_ancestor & (sampled != pairs[:, :1]), 0, True, axis=1)
        yield (np.hstack([pairs, sampled]).astype(np.int32), counts), np.zeros(BATCH, np.int32)


def _shuffled(pairs: Ids, rng: np.random.Generator) -> Iterator[Ids]:
    """Full batches from one shuffled pass after another, so that their shape never changes."""
    waiting = pairs[:0]
    while True:
        while len(waiting) < BATCH:
            waiting = np.concatenate([waiting, rng.permutation(pairs)])
        yield waiting[:BATCH]
        waiting = waiting[BATCH:]


class Progress(keras.callbacks.Callback):
    """A line for each twentieth of the run, and for any epoch that ends a long silence."""

    def on_train_begin(self, logs: Any = None) -> None:
        self.began = self.spoke = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        done, epochs, now = epoch + 1, self.params["epochs"], time.monotonic()
        if done in (1, epochs) or done % math.ceil(epochs / 20) == 0 or now - self.spoke > 10:
            self.spoke = now
            line = f"epoch {done:4}/{epochs}   loss {logs['loss']:.4f}   {now - self.began:5.1f} s"
            print(line, flush=True)
