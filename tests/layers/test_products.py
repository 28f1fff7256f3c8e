"""`ExpMap0` and `LogMap0` on products."""

import keras
import numpy as np
import pytest

from riemkit.layers import ExpMap0, LogMap0
from riemkit.manifolds import (
    DoublyStochastic,
    Euclidean,
    Hyperboloid,
    Poincare,
    Product,
    Reshaped,
    Sphere,
)
from tests.budget import beyond_share
from tests.oracles import GEOMETRIES
from tests.support import array, assert_close, assert_refused, gradient, tensor

INNER = Product((Sphere(), 3), (Euclidean(), (2,)), weights=[4, 9])
COLUMNS = Reshaped(Hyperboloid(), (3, 2), transpose=True)
MIXED = Product((Poincare(-4.0), 2), (COLUMNS, (3, 2)), (INNER, (1, 5)), weights=[2, 1, 3])


def points_of(features):
    ball, first, second, sphere, flat = np.split(features, 5, axis=-1)

    def curve(u, cos, sin):
        r = np.linalg.norm(u, axis=-1, keepdims=True)
        return np.concatenate([cos(r), sin(r) * u / r], axis=-1)

    columns = np.stack([curve(u, np.cosh, np.sinh) for u in (first, second)], axis=-1)
    parts = [curve(2 * ball, np.cosh, np.tanh)[:, 1:] / 2, columns.reshape(-1, 6)]
    return np.concatenate([*parts, curve(sphere, np.cos, np.sin), flat], axis=-1)


def test_each_factor_is_mapped_by_itself_in_a_model_that_saves(tmp_path):
    inputs = keras.Input((10,))
    points = ExpMap0(MIXED)(inputs)
    model = keras.Model(inputs, [points, LogMap0(MIXED)(points)])
    assert [z.shape for z in model.outputs] == [(None, 13), (None, 10)]
    model.save(tmp_path / "model.keras")
    features = np.random.default_rng(0).uniform(-1, 1, (5, 10))
    x, back = keras.saving.load_model(tmp_path / "model.keras").predict(features, verbose=0)
    assert_close(x, points_of(features), 1e-6)
    assert_close(back, features, 1e-5)


@beyond_share
@pytest.mark.parametrize(
    "geometry", [g for g in GEOMETRIES if g.has("exp") and g.has("log")], ids=repr
)
def test_the_maps_undo_each_other_on_any_factor(geometry):
    space = Product((geometry.manifold, (2, *geometry.shape)), (Sphere(), 2))
    exp, log = ExpMap0(space, dtype="float64"), LogMap0(space, dtype="float64")
    dim = 2 * geometry.manifold.dim(geometry.shape) + 1
    features = np.random.default_rng(0).uniform(-0.1, 0.1, (2, dim)) * [[0], [1]]
    assert space.check_point_on_manifold(exp(features))
    assert_close(log(exp(features)), features, 1e-10)
    assert_close(gradient(lambda f: log(exp(f)), features)[0], 1, 1e-8)


@beyond_share
def test_reshaped_points_have_one_axis_of_features_and_keep_their_mask():
    model = keras.Sequential(
        [keras.Input((None, 4)), ExpMap0(COLUMNS), keras.layers.Masking(), LogMap0(COLUMNS)]
    )
    assert [layer.output.shape[2:] for layer in model.layers] == [(3, 2), (3, 2), (4,)]
    features = np.random.default_rng(0).standard_normal((2, 5, 4), "float32")
    result = model(features)
    assert_close(result, features, 1e-6)
    assert array(result._keras_mask).shape == (2, 5)
    assert tuple(model(features[:0]).shape) == (0, 5, 4)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"\(batch, \.\.\., 10\).*got \(1, 13\)"):
        ExpMap0(MIXED)(np.zeros((1, 13)))
    with pytest.raises(ValueError, match="last axis of 13"):
        LogMap0(MIXED)(np.zeros((1, 10)))
    assert_refused(LogMap0(MIXED), tensor(np.ones((1, 13)), "float32"), match="lies outside")
    for layer in (ExpMap0, LogMap0):
        with pytest.raises(
            NotImplementedError, match=r"and DoublyStochastic\(\) has no.*exp or log"
        ):
            layer(Product((Sphere(), 2), (Reshaped(DoublyStochastic(), (2, 2)), (2, 2))))
