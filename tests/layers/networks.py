"""Small networks that hold every geometric layer, in each style of model."""

import keras
import numpy as np

from riemkit import layers
from riemkit.manifolds import Hyperboloid, Poincare, Sphere
from riemkit.optimizers import RiemannianAdam


def spd():
    return (6, 4), [
        keras.layers.Masking(),
        layers.Covariance(0.1),
        layers.BiMap(3),
        layers.SPDBatchNorm(momentum=0.5),
        layers.ReEig(0.5),
        layers.LogEig(),
        keras.layers.Flatten(),
        layers.OrthogonalDense(3),
    ]


def hyperbolic():
    return (4, 2), [
        layers.ExpMap0(Poincare(-0.5)),
        layers.HyperbolicDense(3, Poincare(-0.5), "tanh"),
        layers.FrechetPooling(Poincare(-0.5)),
        layers.LogMap0(Poincare(-0.5)),
        layers.ExpMap0(Hyperboloid()),
        layers.HyperbolicMLR(3, Hyperboloid()),
    ]


def orthogonal():
    return (3, 3, 1), [
        layers.OrthogonalConv2D(5, 2),
        keras.layers.Reshape((4, 5)),
        keras.layers.RNN(layers.OrthogonalRNNCell(4)),
        layers.ManifoldBatchNorm(Sphere(), scale=True),
        layers.ManifoldPrototypes(3, Sphere(), temperature=0.5),
    ]


NETWORKS = {network.__name__: network for network in (spd, hyperbolic, orthogonal)}


def learned(start):
    """From images of any size, and edges between their pixels. Two models share one curvature."""
    space = layers.LearnedCurvature(start)
    images, edges = keras.Input((None, 3, 2)), keras.Input((None, 2), dtype="int32")
    pixels = keras.Sequential(
        [
            layers.ExpMap0(space),
            layers.HyperbolicConv2D(3, (1, 3), space),
            keras.layers.Reshape((-1, 3 + start.time_coordinates), dtype="float32"),
        ]
    )(images)
    nodes = layers.HyperbolicGraphConv(2, space, "tanh", dropout=0.1)([pixels, edges])
    nodes = layers.HyperbolicAttention(2, 2, space, dropout=0.1)(nodes, use_causal_mask=True)
    return keras.Model([images, edges], layers.HyperbolicMLR(3, space)(nodes))


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, network, **kwargs):
        super().__init__(**kwargs)
        self.network, self.stack = network, NETWORKS[network]()[1]

    def call(self, x, training=None):
        for layer in self.stack:
            x = layer(x)
        return x

    def get_config(self):
        return super().get_config() | {"network": self.network}


def build(network, style):
    shape, stack = NETWORKS[network]()
    if style == "functional":
        x = start = keras.Input(shape)
        for layer in stack:
            x = layer(x)
        model = keras.Model(start, x)
    else:
        model = keras.Sequential(stack) if style == "sequential" else Subclassed(network)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(RiemannianAdam(0.03), loss, jit_compile=keras.backend.backend() != "torch")
    return model


def samples(network):
    x = np.random.default_rng(0).standard_normal((8, *NETWORKS[network]()[0])).astype("float32")
    if network == "spd":
        x[::2, 4:] = 0  # Padding.
    return x, np.arange(8) % 3


def fit(model, network):
    """The loss of each of four steps. TensorFlow traces them for an unknown batch size."""
    batches = (samples(network) for _ in range(4))
    return model.fit(batches, epochs=4, steps_per_epoch=1, shuffle=False, verbose=0).history["loss"]
