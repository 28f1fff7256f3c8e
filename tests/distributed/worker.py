"""One of two workers, each with a seed of its own. It saves what it holds to the given file."""

import sys

import keras
import numpy as np

from riemkit.optimizers import RiemannianAdam
from tests.distributed import scenes


def optimizer():
    return RiemannianAdam(0.05, stabilize=3, global_clipnorm=0.1)


def main(path):
    import tensorflow as tf

    manual = scenes.run_manual("Several machines, on TensorFlow")
    strategy = manual["strategy"]
    keras.utils.set_random_seed(strategy.cluster_resolver.task_id)
    with strategy.scope():
        model = scenes.network(optimizer())
    start = model.get_weights()

    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(ids) - targets)) / (16 * 3)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    specs = [tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 3])]
    run = tf.function(lambda *batch: strategy.run(step, batch), specs)
    for first, cut in zip(range(0, 64, 16), [8, 5, 16, 1], strict=True):
        batch = np.arange(first, first + 16)
        own = np.split(batch, [cut])[strategy.cluster_resolver.task_id]
        run(scenes.IDS[own], scenes.TARGETS[own])
    groups = {"start": start, "end": scenes.state_of(model), "manual": manual["model"].weights}
    np.savez(path, **{f"{k}{i}": np.array(v) for k in groups for i, v in enumerate(groups[k])})


if __name__ == "__main__":
    main(sys.argv[1])
