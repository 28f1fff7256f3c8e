"""Second derivatives of every layer, in its input and weights: right, or refused for a mean."""

import contextlib

import numpy as np
import pytest

from riemkit import layers
from riemkit.manifolds import Poincare
from tests.budget import all_slow, beyond_jax_share, share
from tests.derivatives import assert_hessian_is_right, curved_loss, float64_throughout
from tests.layers.table import FOR_THIS_BACKEND
from tests.support import tensor

WITH_A_MEAN = [c for c in FOR_THIS_BACKEND if "BatchNorm" in repr(c) or "Pooling" in repr(c)]
# The backends that compile take the layers with derivative rules; the others are plain formulas.
OTHERS = [
    c
    for c in FOR_THIS_BACKEND
    if c not in WITH_A_MEAN and share(True, repr(c).startswith(("ReEig", "LogEig")))
]


@pytest.fixture(autouse=True)
def _float64():
    with float64_throughout():
        yield


def check(layer, x, rng):
    options = {"training": True} if isinstance(layer, layers.ManifoldBatchNorm) else {}
    state = [tensor(variable.numpy()) for variable in layer.non_trainable_variables]

    def loss(x, *weights):
        return curved_loss(layer.stateless_call(list(weights), state, x, **options)[0])

    arguments = [x, *(weight.numpy() for weight in layer.trainable_weights)]
    directions = [rng.standard_normal(np.shape(a)) / 10 for a in arguments]
    assert_hessian_is_right(loss, arguments, directions, 1e-6)


@pytest.mark.parametrize("case", all_slow(OTHERS), ids=repr)
def test_hessians_equal_differences_of_gradients(case):
    rng = np.random.default_rng(0)
    check(case.built(rng, "float64"), case.inputs(rng), rng)


@pytest.mark.parametrize("case", all_slow(share(WITH_A_MEAN, WITH_A_MEAN[1:2])), ids=repr)
@beyond_jax_share
def test_layers_that_take_a_mean_are_right_or_raise(case):
    rng = np.random.default_rng(0)
    with contextlib.suppress(NotImplementedError):
        check(case.built(rng, "float64"), case.inputs(rng), rng)


def test_an_embedding_with_repeated_ids():
    layer, rng = (
        layers.ManifoldEmbedding(4, 3, Poincare(), dtype="float64"),
        np.random.default_rng(0),
    )
    layer.build((None,))

    def loss(table):
        return curved_loss(layer.stateless_call([table], [], tensor([0, 2, 2, -1], "int32"))[0])

    table, direction = rng.uniform(-0.4, 0.4, (2, 4, 3))
    assert_hessian_is_right(loss, [table], [direction], 1e-6)
