"""Tagged weights under Keras's own optimizers, and their moving averages under any."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import OnManifold, assign_to_manifold, get_manifold
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Positive, Sphere
from riemkit.optimizers import RiemannianAdam
from tests.budget import share, slow_to_compile
from tests.oracles import BY_NAME, GEOMETRIES
from tests.support import assert_close, assert_same, eps, only_on, tensor, variable

Adam = keras.optimizers.Adam
both = pytest.mark.parametrize("optimizer", [Adam, RiemannianAdam])


def lengths(w):
    return np.linalg.norm(w.numpy(), axis=-1)


def table_model(optimizer, manifold, start):
    layer = ManifoldEmbedding(*np.shape(start), manifold, weights=np.float32(start))
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    model.compile(optimizer, "mse")
    return model


def swapping(optimizer):
    callback, model = keras.callbacks.SwapEMAWeights(), keras.Sequential()
    model.optimizer = optimizer
    callback.set_model(model)
    return callback


OPTIMIZERS = {
    "average": lambda: Adam(0.1, use_ema=True),
    "overwriting": lambda: Adam(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=5),
    "decay": lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(Adam(0.1, use_ema=True)),
}


@pytest.mark.parametrize(
    "name", ["average", *(pytest.param(n, marks=slow_to_compile) for n in list(OPTIMIZERS)[1:])]
)
def test_a_table_on_the_sphere_after_fit(name):
    model = table_model(OPTIMIZERS[name](), Sphere(), [[1, 0], [0, -1]])
    model.fit(np.zeros(100, "int32"), np.tile([0.0, 1.0], (100, 1)), batch_size=1, verbose=0)
    assert_close(lengths(model.weights[0]), 1, 2e-7)
    assert model.weights[0].numpy()[0, 1] > 0.7


def test_an_average_that_overwrites_a_weight_without_a_gradient():
    a, b = variable([1, 0], Sphere(), "float32"), variable([1, 0], None, "float32")
    optimizer = Adam(0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3)
    grad = tensor([0, -1], "float32")
    for _ in range(2):
        optimizer.apply([grad, grad], [a, b])
    optimizer.apply([grad], [b])
    assert_close(lengths(a), 1, 2e-7)


@both
@pytest.mark.parametrize("geometry", share(GEOMETRIES, [BY_NAME["Sphere"]]), ids=repr)
def test_averages_are_swapped_in_on_the_manifold_and_back_exactly(optimizer, geometry):
    rng = np.random.default_rng(0)
    w = variable(geometry.points(rng, 3), geometry.manifold, "float32")
    optimizer = optimizer(0.05, use_ema=True, ema_momentum=0.5)
    optimizer.build([w])
    callback, start = swapping(optimizer), w.numpy()
    callback.on_test_begin()  # There is no average yet.
    assert_same(w, start)
    callback.on_test_end()
    for _ in range(3):
        optimizer.apply([tensor(rng.standard_normal(w.shape), "float32")], [w])
    trained = w.numpy()
    callback.on_test_begin()
    average = w.numpy()
    assert geometry.contains(average, 30 * eps("float32"))
    assert not np.array_equal(average, trained)
    callback.on_test_end()
    assert_same(w, trained)
    optimizer.finalize_variable_values([w])
    assert_same(w, average)


@slow_to_compile
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_a_weight_far_below_its_average_survives_the_swaps_of_fit(swap_on_epoch):
    def run(**options):
        model = table_model(RiemannianAdam(1.0, use_ema=True), Positive(), [[1.0]])
        model.compile(model.optimizer, lambda _, p: (ops.log(p) - np.log(1e-9)) ** 2)
        data = np.zeros(40, "int32"), np.zeros(40)
        return model.fit(*data, 1, 3, verbose=0, validation_data=data, **options).history

    history = run(callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch)])
    assert np.isfinite(history["val_loss"]).all()
    assert history["loss"] == run()["loss"]


@slow_to_compile
def test_a_tag_after_fit_needs_no_new_compile():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(Adam(0.1), "mse")
    model.fit(np.eye(2), 5 * np.eye(2), verbose=0)
    assign_to_manifold(model.weights[0], Sphere())
    model.fit(np.eye(2), 5 * np.eye(2), verbose=0)
    assert_close(lengths(model.weights[0]), 1, 2e-7)
    step = model.train_function
    model.fit(np.eye(2), 5 * np.eye(2), verbose=0)
    assert model.train_function is step


@only_on("tensorflow")
@pytest.mark.parametrize("kind", ["raw", "value", "tagged value", "deepcopy", "pickle"])
def test_sgd_on_a_tf_variable(kind):
    import tensorflow as tf

    if kind == "value":
        layer = keras.layers.Dense(2, bias_constraint=OnManifold(Sphere()))
        layer.build((None, 1))
        layer.bias.assign([0.6, 0.8])
        w = layer.bias.value
    else:
        w = keras.Variable([3.0, 4.0]) if kind == "tagged value" else tf.Variable([3.0, 4.0])
        assign_to_manifold(w.value if kind == "tagged value" else w, Sphere())
    w = {"deepcopy": copy.deepcopy, "pickle": lambda w: pickle.loads(pickle.dumps(w))}.get(
        kind, lambda w: w
    )(w)
    optimizer = keras.optimizers.SGD(1.0)
    tf.function(lambda: optimizer.apply([tf.constant([-0.8, 0.6])], [w]))()
    assert get_manifold(w) == Sphere()
    assert_close(w.numpy(), np.array([1.4, 0.2]) / 2**0.5, 1e-6)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_16_bit_weight_is_refused(narrow):
    w = keras.Variable([0.6, 0.8], dtype=narrow)
    assign_to_manifold(w, Sphere())
    optimizer = Adam()
    with pytest.raises(ValueError, match=f"rounding it to {narrow}. Use a Riemannian optimizer"):
        optimizer.apply([ops.ones(2, narrow)], [w])
    assert not optimizer.built
