"""Both distributions inside a Keras model, with a batch of unknown size and a `SeedGenerator`."""

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.manifolds import Hyperboloid, Sphere
from tests.budget import slow_to_compile
from tests.support import BACKEND, array, assert_same, only_on, tensor


def wrapped_normal(features, spread):
    loc = Hyperboloid().exp0(Hyperboloid().from_spatial(features))
    return riemkit.distributions.WrappedNormal(Hyperboloid(), loc, spread)


def von_mises_fisher(features, spread):
    return riemkit.distributions.VonMisesFisher(Sphere().projx(features), spread)


each = pytest.mark.parametrize("make", [wrapped_normal, von_mises_fisher])


class Surprise(keras.layers.Layer):
    """A sample's density less that under a spread of 2: on average, their KL divergence."""

    def __init__(self, make):
        super().__init__()
        self.make, self.seed = make, keras.random.SeedGenerator(0)
        self.log_spread = self.add_weight(shape=(), initializer="zeros")
        self.last = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, features):
        own = self.make(features, ops.exp(self.log_spread) * ops.ones_like(features[:, :1]))
        x = own.sample(2, self.seed)
        self.last.assign(ops.stop_gradient(x[0, 0, 1]))
        return ops.mean(own.log_prob(x) - self.make(features, 2.0).log_prob(x), axis=0)


@slow_to_compile
@each
def test_fit_draws_afresh_at_each_step_and_learns_the_spread(make):
    layer, inputs = Surprise(make), keras.Input((3,))
    model = keras.Model(inputs, layer(inputs))
    rate = keras.optimizers.schedules.CosineDecay(0.15, 30)
    model.compile(keras.optimizers.Adam(rate, 0.5), lambda _, y: y, jit_compile=BACKEND != "torch")
    features, drawn = np.full((256, 3), 0.3, "float32"), []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: drawn.append(array(layer.last)))
    model.fit(features, features[:, 0], 256, 30, verbose=0, callbacks=[record])
    # The spread hardly moves by now, so the same noise would give nearly the same number.
    assert np.std(drawn[-6:]) > 0.1
    assert abs(np.exp(array(layer.log_spread)) - 2) < 0.2


@only_on("tensorflow")
@slow_to_compile
@each
def test_one_trace_serves_every_batch_size(make):
    import tensorflow as tf

    def slope(features, spread):
        with tf.GradientTape() as tape:
            tape.watch(spread)
            x = make(features, spread).sample(2, seed=0)
            loss = ops.sum(make(features[0], 1.0).log_prob(x))
        return tape.gradient(loss, spread)

    signature = [tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))]
    traced = tf.function(slope, input_signature=signature)
    for size in (1, 4):
        arguments = ops.full((size, 3), 0.3), ops.full((size, 1), 0.7)
        np.testing.assert_allclose(traced(*arguments), slope(*arguments), rtol=1e-4, strict=True)


@each
def test_an_integer_repeats_and_a_generator_goes_on(make):
    found, generator = make(tensor([0.3, 0.1, 0.2], "float32"), 1.0), keras.random.SeedGenerator(0)
    assert_same(found.sample(6, seed=3), found.sample(6, seed=3))
    for seed in (generator, None):
        assert (array(found.sample(6, seed)) != array(found.sample(6, seed))).all()
