"""Small models, one epoch of their training, and a script that takes saved ones up again."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import riemkit
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Grassmannian, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam
from tests.optimizers.table import BY_NAME
from tests.support import run_python

MANIFOLDS = [Poincare(-2.0), Stiefel("canonical", "qr"), None, Grassmannian(), None]


def build(optimizer=None):
    """A model with every kind of weight."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((), dtype="int32"),
            ManifoldEmbedding(12, 4, MANIFOLDS[0]),
            keras.layers.Dense(3, kernel_constraint=riemkit.OnManifold(MANIFOLDS[1])),
            keras.layers.Dense(2),
        ]
    )
    riemkit.assign_to_manifold(model.layers[2].kernel, MANIFOLDS[3])
    model.compile(optimizer or RiemannianAdam(0.05, amsgrad=True, stabilize=3), "mse")
    return model


def build_for(name):
    """A model that compiles sooner, for a case of the table, with every option that is saved."""
    keras.utils.set_random_seed(0)
    layers = [ManifoldEmbedding(12, 4, Poincare(-2.0)), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    riemkit.assign_to_manifold(layers[1].kernel, Sphere())
    optimizer = BY_NAME[name].make(
        keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5),
        stabilize=3,
        max_step_norm=0.1,
        lr_multipliers={layers[1].kernel.path: 0.5},
        weight_decay=0.5,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse")
    return model


def fit(model, **options):
    rng = np.random.default_rng(0)
    ids, targets = rng.integers(12, size=16), rng.standard_normal((16, 2))
    model.fit(ids, targets, batch_size=8, shuffle=False, verbose=0, **options)
    return model


def resume(path):
    if path.suffix == ".keras":
        return fit(keras.saving.load_model(path))
    if path.suffix == ".pickle":
        return fit(pickle.loads(path.read_bytes()))
    model = build_for(path.name.split(".")[0])
    if path.suffix == ".backup":
        return fit(model, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(path)])
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return fit(model)


def in_new_process(paths, **environment):
    """The weights that each saved run ends with, one epoch later, in a new process."""
    result = run_python("-m", "tests.optimizers.resumable", *paths, **environment)
    assert result.returncode == 0, result.stderr
    return [list(np.load(f"{path}.npz").values()) for path in paths]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        np.savez(name + ".npz", *resume(Path(name)).get_weights())
