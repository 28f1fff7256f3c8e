"""A small model with every kind of weight, and one epoch of its training."""

import sys

import keras
import numpy as np

import riemkit
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Grassmannian, Poincare, Stiefel
from riemkit.optimizers import RiemannianAdam

MANIFOLDS = [Poincare(-2.0), Stiefel("canonical", "qr"), None, Grassmannian(), None]


def build(optimizer=None):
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


def fit(model, **options):
    rng = np.random.default_rng(0)
    ids, targets = rng.integers(12, size=16), rng.standard_normal((16, 2))
    model.fit(ids, targets, batch_size=8, shuffle=False, verbose=0, **options)
    return model


if __name__ == "__main__":
    np.savez(sys.argv[2], *fit(keras.saving.load_model(sys.argv[1])).get_weights())
