"""`HyperbolicConv2D` against Keras's convolution, and deep stacks of the hyperbolic layers."""

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import layers
from riemkit.manifolds import Hyperboloid, Poincare, Stereographic
from tests.budget import beyond_share, share
from tests.support import array, assert_close, gradient

OPTIONS = [
    {"strides": (2, 1), "padding": "same"},
    {"strides": 2},
    {"dilation_rate": (1, 2)},
    {"dilation_rate": 2, "padding": "same"},
]
FLAT = [Poincare(-1e-9), Hyperboloid(-1e-9), Stereographic()]


@pytest.mark.parametrize("options", share(OPTIONS, OPTIONS[:1]), ids=str)
@pytest.mark.parametrize("space", share(FLAT, FLAT[:1]), ids=repr)
def test_flat_space_gives_the_convolution_of_keras(space, options):
    x = np.random.default_rng(0).standard_normal((2, 7, 6, 3)).astype("float32")
    twin = keras.layers.Conv2D(4, (2, 3), activation="tanh", bias_initializer="ones", **options)
    layer, expected = layers.HyperbolicConv2D(4, (2, 3), space, "tanh", **options), array(twin(x))
    points = layers.ExpMap0(space)(x)
    layer.build(points.shape)
    kernel, bias = twin.get_weights()
    layer.set_weights([kernel, array(layers.ExpMap0(space)(bias[None]))[0]])
    assert_close(layers.LogMap0(space)(layer(points)), expected, 1e-5)
    assert layer.compute_output_shape(points.shape)[:3] == expected.shape[:3]


@pytest.mark.parametrize(
    ("options", "shape", "cause"),
    [
        ({}, (1, 2, 5, 2), "no smaller than its window"),
        ({}, (5, 5, 2), "batch, rows, columns"),
        ({"padding": "full"}, (), "`padding`"),
        ({"strides": (1, 0)}, (), "`strides`"),
        ({"strides": 2, "dilation_rate": 2}, (), "cannot both"),
    ],
)
def test_a_wrong_argument_names_its_cause(options, shape, cause):
    with pytest.raises(ValueError, match=cause):
        layers.HyperbolicConv2D(2, 3, Poincare(), **options)(np.zeros(shape))


@beyond_share
@pytest.mark.parametrize("start", [Poincare(), Hyperboloid()], ids=repr)
@pytest.mark.parametrize("size", [0, 1, 1e4])
def test_thirty_layers_that_stretch_stay_finite_in_float32(start, size):
    space, stretch = layers.LearnedCurvature(start), keras.initializers.Orthogonal(3, seed=0)
    options = {"manifold": space, "kernel_initializer": stretch}
    edges = np.array([[0, 1], [1, 2]])

    def network(x):
        x = layers.ExpMap0(space)(x)
        for _ in range(10):
            x = layers.HyperbolicConv2D(4, 2, padding="same", **options)(x)
            x = layers.HyperbolicGraphConv(4, **options)(x, edges)
            x = layers.HyperbolicAttention(2, 2, **options)(x)
        features = layers.LogMap0(space)(x)
        assert np.isfinite(array(features)).all()
        return ops.square(features)

    x = size * np.random.default_rng(0).standard_normal((2, 3, 4, 4)).astype("float32")
    assert np.isfinite(gradient(network, x)[0]).all()
