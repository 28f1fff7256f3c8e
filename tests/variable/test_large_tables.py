"""Tables that are made in chunks. The sizes that count as large are lowered here."""

import keras
import numpy as np
import pytest

from riemkit import ManifoldInitializer, assign_to_manifold
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Sphere
from riemkit.variable import _large_tables
from tests.budget import share
from tests.oracles import BY_NAME, GEOMETRIES
from tests.support import array, assert_close, assert_same, tensor

ROWS = 203  # No multiple of a chunk.


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(_large_tables, "_LARGE", ROWS)
    monkeypatch.setattr(_large_tables, "_CHUNK", 256)


def table(manifold, shape=(4,), **options):
    layer = ManifoldEmbedding(ROWS, shape, manifold, **options)
    layer.build()
    return array(layer.embeddings)


def distinct(*tables):
    return len(np.unique(np.concatenate(tables), axis=0))


@pytest.mark.parametrize("geometry", share(GEOMETRIES, [BY_NAME["Poincare-5.0"]]), ids=repr)
def test_every_row_is_a_point_of_its_own(geometry):
    points = table(geometry.manifold, geometry.shape or (4,))
    assert geometry.manifold.check_point_on_manifold(points)
    assert distinct(points) == ROWS


def test_a_seed_decides_the_table():
    first, second = (array(ManifoldInitializer(Sphere(), seed=n)((ROWS, 4))) for n in (1, 2))
    assert_same(
        table(Sphere(), embeddings_initializer=ManifoldInitializer(Sphere(), seed=1)), first
    )
    assert distinct(first, second) == 2 * ROWS


def test_an_initializer_of_keras_keeps_its_distribution():
    points = table(None, embeddings_initializer=keras.initializers.RandomUniform(2, 3, seed=0))
    assert distinct(points) == ROWS
    assert_close(np.quantile(points, [0, 0.5, 1]), [2, 2.5, 3], 0.06)


def test_given_values_are_projected():
    given = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
    expected = given / np.linalg.norm(given, axis=-1, keepdims=True)
    assert_close(table(Sphere(), weights=given), expected, 1e-6)
    w = keras.Variable(tensor(np.concatenate([expected[:-1], given[-1:]])))
    assign_to_manifold(w, Sphere())
    assert_close(w, expected, 1e-6)


def test_zeros_are_projected():
    expected = np.tile(array(Sphere().projx(np.zeros(4, "float32"))), (ROWS, 1))
    assert_same(table(Sphere(), embeddings_initializer="zeros"), expected)
    assert_same(table(Sphere(), weights=np.zeros((ROWS, 4), "float32")), expected)
