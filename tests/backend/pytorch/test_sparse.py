"""A table's sparse gradient gives what its dense one gives."""

import keras
import numpy as np
import pytest
import torch

from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Euclidean, Grassmannian, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianNovoGrad
from tests.support import assert_close, assert_same

IDS = np.array([[0, 0, -1], [2, 5, 2], [5, -1, 1], [0, 3, 3]], "int32")


class Pairs(keras.Model):
    def __init__(self, manifold=None, size=3, is_tied=False, dtype=None, **options):
        super().__init__(dtype=dtype)
        self.table, self.is_tied = (
            ManifoldEmbedding(8, size, manifold or Sphere(), **options),
            is_tied,
        )

    def call(self, ids):
        first, rest = self.table(ids[:, :1]), self.table(ids[:, 1:])
        score = (first * rest + rest).flatten(1).sum(1)
        return score + self.table.embeddings.value[:, 0].sum() if self.is_tied else score


class OwnStep(Pairs):
    def train_step(self, data):
        return super().train_step(data)


def adam(**options):
    return lambda: RiemannianAdam(0.1, **options)


CASES = {
    "sphere": (adam(), {}),
    "ball": (adam(global_clipnorm=0.1), {"manifold": Poincare()}),
    "frames": (adam(clipnorm=0.1), {"manifold": Stiefel(), "size": (3, 2)}),
    "one point": (adam(), {"manifold": Grassmannian()}),
    "flat": (lambda: RiemannianNovoGrad(0.1, weight_decay=0.1), {"manifold": Euclidean()}),
    "accumulation": (adam(gradient_accumulation_steps=2), {}),
    "average": (adam(use_ema=True, ema_momentum=0.5), {}),
    "scaled": (lambda: keras.optimizers.LossScaleOptimizer(adam()()), {}),
    "tied": (adam(), {"is_tied": True}),
    "regularised": (adam(), {"embeddings_regularizer": "l1"}),
}


def fitted(kind, optimizer, **options):
    keras.utils.set_random_seed(0)
    model = kind(**options)
    model.compile(optimizer(), "mse")
    model.fit(IDS, np.ones(4), batch_size=2, epochs=2, shuffle=False, verbose=0)
    return model.table.embeddings.value


@pytest.mark.parametrize("case", CASES)
def test_fit_gives_a_sparse_gradient_and_the_same_result(case):
    optimizer, options = CASES[case]
    sparse, dense = (fitted(kind, optimizer, **options) for kind in (Pairs, OwnStep))
    assert (sparse.grad.is_sparse, dense.grad.is_sparse) == (
        case not in ("tied", "regularised"),
        False,
    )
    assert_close(sparse, dense, 1e-5)


def test_the_optimizers_of_keras_take_either_gradient():
    tables = [fitted(Pairs, keras.optimizers.Adam, sparse=sparse) for sparse in (False, True)]
    assert [table.grad.is_sparse for table in tables] == [False, True]
    assert_close(*tables, 1e-6)


def test_a_layer_of_its_own_can_have_a_sparse_gradient():
    layer = ManifoldEmbedding.from_config(ManifoldEmbedding(8, 2, sparse=True).get_config())
    (layer(IDS).sum() + layer(torch.tensor(1)).sum()).backward()
    gradient = layer.embeddings.value.grad.coalesce()
    assert gradient.indices().tolist() == [[0, 1, 2, 3, 5]]
    assert gradient.values()[:, 0].tolist() == [3, 2, 2, 2, 2]


def test_a_sparse_lookup_has_second_derivatives():
    layer = ManifoldEmbedding(8, 2, sparse=True, weights=np.ones((8, 2), "float32"))
    table = layer.embeddings.value
    (first,) = torch.autograd.grad(layer(IDS).pow(3).sum(), table, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), table)
    assert_same(second.to_dense()[:, 0], np.float32([18, 6, 12, 12, 0, 12, 0, 0]))
