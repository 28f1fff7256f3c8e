"""A curvature that is a tensor or a variable."""

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Hyperboloid, Poincare, Product
from tests import oracles
from tests.budget import beyond_tensorflow_share, dtypes, jax_share, slow_to_compile
from tests.support import (
    array,
    assert_close,
    assert_raises,
    compiled,
    dtype_of,
    eps,
    gradient,
    tensor,
    variable,
)

_dtype = dtypes(tensorflow="float32", jax="float64")
both_models = pytest.mark.parametrize("model", jax_share([Poincare, Hyperboloid], [Poincare]))
CURVATURES = np.array([-0.25, -1.0, -5.0])


def results(space, a, b, c):
    """Every method, on points made from tangents at the origin as a loss would make them."""
    x, y = space.exp0(a), space.exp0(b)
    v = space.ptransp0(x, c)
    m = tensor(np.eye(a.shape[-1] - isinstance(space, Hyperboloid))[::-1], dtype_of(x))
    return [
        *(getattr(space, name)(x, y) for name in ("log", "pairmean", "mobius_add")),
        *(getattr(space, name)(x, v) for name in ("exp", "retr", "proju", "egrad2rgrad")),
        *(getattr(space, name)(x, y, v) for name in ("transp", "ptransp")),
        *(getattr(space, name)(x, y, keepdims=True) for name in ("dist", "dist2")),
        space.norm(x, v, keepdims=True),
        space.log0(space.projx(x)),
        space.mobius_scalar_mul(0.5, x),
        space.mobius_matvec(m, x),
        space.to_poincare(x) if isinstance(space, Hyperboloid) else space.to_hyperboloid(x),
    ]


def tangents(dtype, shape=(3, 4)):
    return [tensor(a, dtype) for a in np.random.default_rng(0).uniform(-0.2, 0.2, (3, *shape))]


@both_models
def test_each_row_has_its_own_curvature_and_gradient(model, dtype):
    def joined(curvature, *args):
        return ops.concatenate(results(model(curvature), *args), axis=-1)

    def by_numbers(shift):
        rows = zip(CURVATURES + shift, *tangents("float64"), strict=True)
        return np.array([array(joined(*row)) for row in rows])

    expected = by_numbers(0)
    assert_close(joined(tensor(CURVATURES, dtype), *tangents(dtype)), expected, 30 * eps(dtype))
    w = np.random.default_rng(1).standard_normal(expected.shape)
    slope = np.sum(w * (by_numbers(1e-5) - by_numbers(-1e-5)), axis=1) / 2e-5
    [grad] = gradient(
        lambda k: joined(k, *tangents(dtype)) * tensor(w, dtype), CURVATURES.astype(dtype)
    )
    assert_close(grad, slope, rtol={"float32": 1e-4, "float64": 1e-7}[dtype])


@both_models
@pytest.mark.parametrize("shape", [(3, 1), (3, 1, 1)], ids=["batch axes", "and the point's"])
def test_it_broadcasts_over_the_batch(model, shape):
    space, (a, b, _) = (
        model(tensor(CURVATURES.reshape(shape), "float32")),
        tangents("float32", (3, 2, 4)),
    )
    x, y = space.exp0(a), space.exp0(b)
    assert space.check_point_on_manifold(x)
    assert space.check_point_on_manifold(space.random((3, 2, 4), seed=0))
    tables = model(tensor(CURVATURES, "float32")).pairwise_dist(x, y)
    for i, curvature in enumerate(CURVATURES):
        assert_close(space.dist(x, y)[i], model(curvature).dist(x[i], y[i]), 1e-6)
        assert_close(tables[i], model(curvature).pairwise_dist(x[i], y[i]), 1e-6)
    assert tuple(model(CURVATURES).exp0(a[0, 0]).shape) == (3, 4)
    with pytest.raises(ValueError, match=r"`curvature` has shape \(3, 1\).*must broadcast"):
        model(CURVATURES).exp0(a[0])


@both_models
def test_the_gradient_holds_where_space_is_nearly_flat(model):
    def distance(curvature, dtype):
        space, (a, b, _) = model(curvature), tangents(dtype)
        return ops.sum(space.dist(space.exp0(5 * a), space.exp0(5 * b)))

    slope = array(distance(-0.5e-6, "float64") - distance(-1.5e-6, "float64")) / 1e-6
    assert_close(gradient(lambda k: distance(k, "float32"), np.float32(-1e-6))[0], slope, rtol=1e-3)


def test_the_rim_is_as_accurate_as_with_a_number():
    curvature, rng = np.float32(-0.7), np.random.default_rng(0)
    x = np.float32([oracles.Sphere().point(rng, 5) * (1 - 3e-5) / 0.7**0.5 for _ in range(200)])
    factor = 2 / (1 + float(curvature) * np.square(x.astype("float64")).sum(axis=1))
    unit = tensor(np.eye(5)[0], "float32")
    norm = compiled(lambda k, x: Poincare(k).norm(x, unit))
    assert_close(norm(tensor(curvature), tensor(x)), factor, rtol=2e-5)


@both_models
@slow_to_compile
@beyond_tensorflow_share
def test_a_layer_learns_its_curvature(model):
    class Distance(keras.layers.Layer):
        def build(self, shape):
            self.curvature = self.add_weight(shape=(), initializer=keras.initializers.Constant(-1))
            self.space = model(self.curvature)

        def call(self, u):
            return self.space.dist(self.space.exp0(u[:, 0]), self.space.exp0(u[:, 1]))

    u, truth = (
        np.random.default_rng(0).uniform(-0.7, 0.7, (64, 2, 3)).astype("float32"),
        model(-2.0),
    )
    network = keras.Sequential([keras.Input((2, 3)), Distance()])
    network.compile(keras.optimizers.Adam(0.1, beta_1=0.5), "mse")
    wanted = array(truth.dist(truth.exp0(u[:, 0]), truth.exp0(u[:, 1])))
    network.fit(u, wanted, batch_size=2, epochs=3, verbose=0)
    assert_close(network.layers[0].curvature.value, -2, 0.05)


@both_models
def test_such_a_manifold_is_no_value(model):
    curvature, w = variable(-1.0, dtype="float32"), variable([0.1, 0.2], dtype="float32")
    space = model(curvature)
    assert len({space, space, model(curvature), model(-1.0)}) == 3
    for holder in (space, Product((space, 2))):
        for refused in (
            lambda m: riemkit.assign_to_manifold(w, m),
            riemkit.OnManifold,
            lambda m: ManifoldEmbedding(3, 2, m),
            keras.saving.serialize_keras_object,
        ):
            with pytest.raises(ValueError, match=model.__name__ + ".*tensor as its curvature"):
                refused(holder)
    assert_close(w.value, np.float32([0.1, 0.2]))
    with pytest.raises(TypeError, match="would not track"):
        space.exp0(keras.Input((2,)))


@both_models
def test_a_curvature_that_is_not_negative(model):
    def moved(curvature):
        return model(curvature).exp0([0.0, 0.1])

    assert_raises(moved, tensor([-1.0, 0.0], "float32"), match="must be negative", is_off=True)
    with pytest.raises(TypeError, match="negative number, tensor or variable"):
        model("-1")
    curvature = variable(-1.0, dtype="float32")
    space = model(curvature)
    curvature.assign(0.5)
    assert np.isnan(array(space.dist([1.0, 0.1], [1.0, 0.2])))
