"""A hyperbolic graph network that scores pairs of nodes. docs/links.md explains the recipe."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from graphs.graph import Floats, Graph, Pairs, roc_auc
from riemkit import layers
from riemkit.manifolds import Manifold
from riemkit.optimizers import RiemannianAdam

COMPONENTS, UNITS, DROPOUT, RATE = 128, 32, 0.3, 0.01
HELD_OUT, IN_LOSS = 0.05, 0.3  # Shares of the edges: to choose when to stop, and in each step.
STEPS, PATIENCE = 20, 10  # Steps in an epoch, and the epochs to wait for a better one.

Space = Manifold | layers.LearnedCurvature


class PairDistances(keras.layers.Layer):
    """The distance between the points of each pair of nodes, `[1, pairs, 1]`."""

    def __init__(self, space: Space, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.space = space  # As an attribute, a learned curvature is one of this layer's weights.

    def call(self, points: Any, pairs: Any) -> Any:
        first, second = (ops.take(points[0], pairs[..., end], axis=0) for end in (0, 1))
        return getattr(self.space, "manifold", self.space).dist(first, second, keepdims=True)

    def compute_output_shape(self, points_shape: Any, pairs_shape: Any) -> Any:
        return (*pairs_shape[:-1], 1)


def build(nodes: int, width: int, space: Space) -> keras.Model:
    """From a batch of one graph, and pairs of its nodes, to the log odds that each is linked."""
    features, degrees = keras.Input((nodes, width)), keras.Input((nodes, 1))
    edges, pairs = (keras.Input((None, 2), dtype="int32") for _ in range(2))
    x = ops.concatenate([keras.layers.Dropout(DROPOUT)(features), ops.log1p(degrees) / 2], -1)
    depths = [layers.ExpMap0(space)(keras.layers.Dense(UNITS)(x) / 2)]
    for _ in range(2):
        depths.append(layers.HyperbolicGraphConv(UNITS, space, "relu")([depths[-1], edges]))
    joined = ops.concatenate([layers.LogMap0(space)(points) for points in depths], -1)
    points = layers.ExpMap0(space)(keras.layers.Dense(UNITS)(joined))
    # The Fermi–Dirac decoder of Krioukov et al. (2010): log odds that fall with the distance.
    constant = keras.initializers.Constant
    decoder = keras.layers.Dense(1, kernel_initializer=constant(-3), bias_initializer=constant(6))
    odds = decoder(PairDistances(space)(points, pairs))
    return keras.Model((features, degrees, edges, pairs), odds)


def reduced(features: Floats) -> Floats:
    """The features in units of their ranges, as at most `COMPONENTS` columns of mean length 1."""
    ranges = np.ptp(features, axis=0)
    x = (features - features.min(axis=0)) / np.where(ranges, ranges, 1)
    x -= x.mean(axis=0)
    if x.shape[1] > COMPONENTS:
        left, sizes, _ = np.linalg.svd(x, full_matrices=False)
        x = left[:, :COMPONENTS] * sizes[:COMPONENTS]
    return (x / (np.linalg.norm(x) / np.sqrt(len(x)) or 1)).astype(np.float32)


def inputs(graph: Graph, pairs: Pairs) -> tuple[Any, ...]:
    degrees = np.bincount(graph.edges.ravel(), minlength=len(graph.features))[:, None]
    ids = graph.edges.astype(np.int32), pairs.astype(np.int32)
    return tuple(each[None] for each in (graph.features, degrees.astype(np.float32), *ids))


def scores_of(model: keras.Model, graph: Graph, pairs: Pairs) -> Floats:
    return model.predict_on_batch(inputs(graph, pairs))[0, :, 0]


def batch(graph: Graph, rng: np.random.Generator) -> tuple[Any, Floats]:
    """Edges to find among twice as many other pairs, in the graph without those edges."""
    rest, edges = graph.hide(IN_LOSS, rng)
    pairs = np.vstack([edges, graph.absent_pairs(2 * len(edges), rng)])
    return inputs(rest, pairs), (np.arange(len(pairs)) < len(edges))[None, :, None].astype(
        "float32"
    )


def predict(graph: Graph, pairs: Pairs, space: Space, *, epochs: int, seed: int) -> Floats:
    """Train on `graph`, and give the log odds of a link for each of `pairs`."""
    keras.utils.set_random_seed(seed)
    rng, graph = np.random.default_rng(seed), Graph(reduced(graph.features), graph.edges)
    known, held_out = graph.hide(HELD_OUT, rng)
    checked = np.vstack([held_out, graph.absent_pairs(10 * len(held_out), rng)])
    model = build(len(graph.features), graph.features.shape[1], space)

    def validate(epoch: int, logs: dict[str, float]) -> None:
        logs["auc"] = roc_auc(*np.split(scores_of(model, known, checked), [len(held_out)]))
        if epoch % 5 == 4:
            print(f"  epoch {epoch + 1:3}   loss {logs['loss']:.4f}   held out {logs['auc']:.4f}")

    stop = keras.callbacks.EarlyStopping("auc", 0, PATIENCE, mode="max", restore_best_weights=True)
    model.compile(
        RiemannianAdam(RATE),
        keras.losses.BinaryCrossentropy(from_logits=True),
        jit_compile=keras.backend.backend() != "torch",
    )
    model.fit(
        (batch(known, rng) for _ in itertools.count()),
        epochs=epochs,
        steps_per_epoch=STEPS,
        shuffle=False,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=validate), stop],
    )
    print(
        f"  kept epoch {stop.best_epoch + 1}, with a ROC AUC of {stop.best:.4f} on held-out edges"
    )
    return scores_of(model, graph, pairs)
