"""Train the embedding of a hierarchy with Keras, by the recipe."""

import math
import time
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops
from keras.optimizers import schedules

from hierarchy import random_start, recipe
from hierarchy.graph import Hierarchy
from hierarchy.layout import rough_layout
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Euclidean, Hyperboloid, Poincare
from riemkit.optimizers import RiemannianAdam

Space = Poincare | Hyperboloid | Euclidean

BALL = Poincare()


def train(
    hierarchy: Hierarchy,
    *,
    dim: int,
    epochs: int,
    seed: int,
    start: Literal["layout", "random"] = "layout",
    space: Space = BALL,
    rate: float = recipe.RATE,
    optimizer: keras.Optimizer | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
) -> keras.Model:
    """A trained model whose layer `"points"` holds the embedding.

    An `optimizer` takes the place of the recipe's, which is Adam at a rate of at most `rate`.
    """
    rng = np.random.default_rng(seed)
    steps, rows = recipe.epoch_shape(hierarchy)
    if start == "layout":
        points, sharpness, draw = rough_layout(hierarchy, dim, rng), recipe.SHARPNESS, None
        adam = RiemannianAdam(schedules.PolynomialDecay(rate, steps * epochs, recipe.LAST_RATE))
    elif start == "random":
        points = random_start.near_origin(len(hierarchy.names), dim, rng)
        sharpness = random_start.sharpness(dim)
        draw = random_start.coarse_to_fine(hierarchy, steps * epochs, rng)
        adam = RiemannianAdam(_up_and_down(rate, steps * epochs), beta_2=random_start.BETA_2)
    else:
        raise ValueError(f"`start` must be 'layout' or 'random'; got {start!r}.")
    model = build_model(_from_ball(points, space), space, sharpness)
    model.compile(
        optimizer or adam,
        keras.losses.BinaryCrossentropy(from_logits=True),
        # The optimizer compiles its own step regardless; this fuses the distances as well.
        jit_compile=keras.backend.backend() != "torch",
    )
    ones = np.ones((rows, recipe.ANCESTORS), np.float32)
    model.fit(
        ((batch, ones) for batch in recipe.batches(hierarchy, rng, draw)),
        epochs=epochs,
        steps_per_epoch=steps,
        shuffle=False,
        verbose=0,
        callbacks=[Progress()] if callbacks is None else list(callbacks),
    )
    return model


def _up_and_down(rate: float, steps: int) -> schedules.LearningRateSchedule:
    """A rise to `rate` in a straight line, and a fall along a cosine, from and to the last rate."""
    rise, least = round(random_start.WARM_UP * steps), recipe.LAST_RATE
    return schedules.CosineDecay(
        least, steps - rise, alpha=least / rate, warmup_target=rate, warmup_steps=rise
    )


def _from_ball(points: Any, space: Space) -> Any:
    """Points of the unit ball in `space`. Flat space keeps their directions and their depths."""
    if isinstance(space, Euclidean):
        return 2 * BALL.log0(points)
    points = points / math.sqrt(-space.curvature)
    is_ball = isinstance(space, Poincare)
    return points if is_ball else Poincare(space.curvature).to_hyperboloid(points)


def build_model(start: Any, space: Space, sharpness: float = recipe.SHARPNESS) -> keras.Model:
    """From a batch to the log odds of each ancestor against the other nodes that count."""
    ids = keras.Input((1 + recipe.ANCESTORS + recipe.OTHERS,), dtype="int32", name="ids")
    counts = keras.Input((recipe.OTHERS,), dtype="bool", name="counts")
    nodes, width = start.shape
    points = ManifoldEmbedding(nodes, width, space, weights=start, name="points")(ids)
    nearness = -sharpness * space.dist(points[:, :1], points[:, 1:])
    others = ops.where(counts, nearness[:, recipe.ANCESTORS :], -1e4)
    odds = nearness[:, : recipe.ANCESTORS] - ops.logsumexp(others, axis=1, keepdims=True)
    return keras.Model([ids, counts], odds)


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
