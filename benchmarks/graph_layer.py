"""How a training step of `HyperbolicGraphConv` grows with the edges, beside a Euclidean layer's."""

from typing import Any

import keras
import numpy as np
from keras import ops
from timing import Contestant, heading, race

from riemkit.layers import ExpMap0, HyperbolicGraphConv
from riemkit.manifolds import Hyperboloid, Poincare
from riemkit.optimizers import RiemannianSGD

WIDTH, EDGES_PER_NODE, ROUNDS = 32, 10, 7


class EuclideanGraphConv(keras.layers.Layer):
    """The same mean over each neighbourhood, as it is usually written, with no checks."""

    def __init__(self) -> None:
        super().__init__()
        self.dense = keras.layers.Dense(WIDTH)

    def build(self, shapes: Any) -> None:
        self.dense.build(shapes[0])

    def call(self, inputs: Any) -> Any:
        rows, edges = self.dense(inputs[0][0]), inputs[1][0]
        sources, targets = ops.reshape(edges, (-1,)), ops.reshape(ops.flip(edges, 1), (-1,))
        sums = ops.segment_sum(ops.take(rows, sources, axis=0), targets, rows.shape[0])
        degrees = ops.segment_sum(ops.ones_like(targets, rows.dtype), targets, rows.shape[0])
        return ops.relu((rows + sums) / (1 + degrees[:, None]))[None]

    def compute_output_shape(self, shapes: Any) -> Any:
        return shapes[0]


def contestant(count: int, space: Poincare | Hyperboloid | None) -> Contestant:
    rng, nodes = np.random.default_rng(0), count // EDGES_PER_NODE
    x = rng.normal(0, 0.1, (1, nodes, WIDTH)).astype("float32")
    x = x if space is None else ops.convert_to_numpy(ExpMap0(space)(x))
    edges = rng.integers(nodes, size=(1, count, 2), dtype=np.int32)
    layer = EuclideanGraphConv() if space is None else HyperbolicGraphConv(WIDTH, space, "relu")
    inputs = [keras.Input(x.shape[1:]), keras.Input(edges.shape[1:], dtype="int32")]
    model, losses = keras.Model(inputs, layer(inputs)), []
    model.compile(RiemannianSGD(0.1), "mse", jit_compile=keras.backend.backend() != "torch")
    return Contestant(
        "Euclidean" if space is None else type(space).__name__,
        lambda: lambda: losses.append(model.train_on_batch([x, edges], x)),
        lambda: bool(losses[-1] < losses[0]),
    )


def main() -> None:
    heading()
    seconds = []
    for count in (100_000, 1_000_000):
        contestants = [contestant(count, space) for space in (None, Poincare(), Hyperboloid())]
        seconds.append(race(f"{count:,} edges", ROUNDS, *contestants))
        print(f"  the ball takes {seconds[-1][1] / seconds[-1][0]:.2f} times the Euclidean time")
    growth = ", ".join(f"{large / small:.1f}" for small, large in zip(*seconds, strict=True))
    print(f"\nten times the edges cost {growth} times")


if __name__ == "__main__":
    main()
