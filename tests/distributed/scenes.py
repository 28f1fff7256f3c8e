"""Models and steps that the tests run on one device and on several."""

import keras
import numpy as np

import riemkit
from riemkit.layers import ManifoldBatchNorm, ManifoldEmbedding
from riemkit.manifolds import Poincare, Sphere, Stiefel
from tests.pages import blocks
from tests.support import ROOT, assert_close

ROWS = 24
_rng = np.random.default_rng(0)
# Ids repeat within a replica's share and across shares, and the last rows are never named.
IDS = _rng.integers(0, ROWS - 4, 64).astype("int32")
TARGETS = _rng.normal(size=(64, 3)).astype("float32")


def network(optimizer):
    """A sparse table, a dense frame that starts off its manifold, and a constrained plain bias."""
    table = ManifoldEmbedding(ROWS, 6, Poincare(), name="table")
    head = keras.layers.Dense(3, bias_constraint="non_neg")
    model = keras.Sequential([keras.Input((), dtype="int32"), table, head])
    riemkit.assign_to_manifold(head.kernel, Stiefel())
    model.compile(optimizer, "mse")
    return model


def normalising_network(optimizer):
    """Id 0 is masked."""
    table = ManifoldEmbedding(ROWS, 3, Sphere(), mask_zero=True, name="table")
    normalise = ManifoldBatchNorm(Sphere(), scale=True, momentum=0.5)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, normalise])
    model.compile(optimizer, "mse")
    return model


def fit(model):
    model.fit(IDS, TARGETS, batch_size=16, shuffle=False, verbose=0)
    return model


def state_of(model):
    return [*model.weights, *model.optimizer.variables]


def assert_all_close(variables, expected, tolerance=2e-6):
    for variable, value in zip(variables, expected, strict=True):
        value = value if isinstance(value, np.ndarray) else value.numpy()
        assert_close(variable.numpy(), value, atol=tolerance, rtol=tolerance)


def run_manual(heading):
    """Run the code under a heading of the manual's page, and return its names."""
    names = {}
    exec(next(blocks(ROOT / "docs" / "distributed.md", heading)), names)
    return names
