"""The layers in models: fit, save, load, fit again."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest

import riemkit
from riemkit import layers
from riemkit.backend.keras_internals import all_layers
from riemkit.layers._base import GeometricLayer
from riemkit.manifolds import Poincare
from tests.budget import beyond_jax_share, jax_share, share, slow_to_compile
from tests.layers.networks import NETWORKS, build, fit, learned, samples
from tests.layers.table import CASES, FOR_THIS_BACKEND
from tests.support import array, assert_close, assert_same, dtype_of

STORED = Path(__file__).parents[1] / "stored" / "0.1" / "layers"
STYLES = ("functional", "sequential", "subclassed")
POLICIES = ("float32", "mixed_bfloat16", "mixed_float16")
RUNS = share(
    [
        (n, *pair)
        for i, n in enumerate(NETWORKS)
        for pair in zip(STYLES, np.roll(POLICIES, i), strict=True)
    ],
    list(zip(NETWORKS, STYLES, POLICIES, strict=True)),
)


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(str(request.param))
    yield
    keras.config.set_dtype_policy("float32")


def geometric(stack):
    cells = [getattr(layer, "cell", layer) for layer in stack]
    return [layer for layer in cells if isinstance(layer, GeometricLayer)]


def test_the_networks_hold_every_layer():
    stacks = [network()[1] for network in NETWORKS.values()]
    stacks = itertools.chain(*stacks, all_layers(learned(Poincare())))
    names = {type(layer).__name__ for layer in geometric(stacks)}
    assert names == {*layers.__all__} - {"ManifoldEmbedding"}


@slow_to_compile
@pytest.mark.parametrize(("network", "style", "policy"), RUNS, indirect=["policy"])
def test_fit_save_load_and_fit_again(network, style, policy, tmp_path):
    model = build(network, style)
    before = fit(model, network)
    model.save(tmp_path / "model.keras")
    loaded, saved = keras.saving.load_model(tmp_path / "model.keras"), model.get_weights()
    for theirs, ours in zip(loaded.weights, model.weights, strict=True):
        assert_same(theirs.numpy(), ours.numpy())
        assert riemkit.get_manifold(theirs) == riemkit.get_manifold(ours)

    after = fit(loaded, network)
    assert after[-1] < before[0]
    assert_close(after, fit(model, network), 1e-6)
    for weight, old in zip(loaded.weights, saved, strict=True):
        assert weight.dtype == "float32"
        assert not np.array_equal(weight.numpy(), old), weight.path
        assert riemkit.get_manifold(weight).check_point_on_manifold(weight)
    assert {layer.compute_dtype for layer in geometric(loaded.layers)} == {"float32"}


@pytest.mark.parametrize("network", NETWORKS)
@beyond_jax_share
def test_stored_models_open_and_predict_as_they_did(network):
    """The files were written on TensorFlow. They are a promise: never regenerate them."""
    model = keras.saving.load_model(STORED / f"{network}.keras")
    assert int(model.optimizer.iterations) == 4
    assert_close(model(samples(network)[0]), np.load(STORED / "outputs.npz")[network], 2e-5)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_a_config_rebuilds_the_layer(case):
    layer = case.make(name="mine", trainable=False, dtype="float64")
    twin = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert type(twin) is type(layer)
    assert twin.get_config() == layer.get_config()


@slow_to_compile
@pytest.mark.parametrize("case", jax_share(FOR_THIS_BACKEND, FOR_THIS_BACKEND[:4]), ids=repr)
@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
def test_a_16_bit_input_an_empty_batch_and_a_later_policy_give_float32(case, policy):
    layer, x = case.make(), case.inputs(np.random.default_rng(0)).astype("float16")
    if isinstance(layer, GeometricLayer):  # The RNN around a cell is Keras's own.
        layer.dtype_policy = "bfloat16"
        assert dtype_of(layer(x)) == "float32"
        assert_same(layer(x), layer(x.astype("float32")))
    assert array(layer(x[:0])).shape == layer.compute_output_shape(x[:0].shape)


@beyond_jax_share
def test_a_stock_optimizer_keeps_the_weights_on_their_manifolds():
    model = keras.Sequential([keras.Input((2,)), layers.OrthogonalDense(3)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    start = model.get_weights()[0]
    model.train_on_batch(np.eye(2), np.ones((2, 3)))
    kernel = model.get_weights()[0]
    assert np.abs(kernel - start).max() > 0.01
    assert_close(kernel @ kernel.T, np.eye(2), 1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
def test_cells_take_dropout_and_stack_under_mixed_precision(policy):
    cells = [layers.OrthogonalRNNCell(4), keras.layers.GRUCell(3)]
    first = keras.layers.RNN(layers.OrthogonalRNNCell(4, dropout=0.1), return_sequences=True)
    model = keras.Sequential([keras.Input((3, 2)), first, keras.layers.RNN(cells)])
    x = np.random.default_rng(0).standard_normal((5, 3, 2)).astype("float32")
    y = model.predict(x, verbose=0)
    assert y.shape == (5, 3)
    assert 0 < np.abs(array(model(x, training=True)) - y).max() < 1
