"""A run that is stopped and taken up again ends where one that never stopped does."""

import copy
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import Euclidean, Grassmannian, Poincare, Sphere
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests.optimizers.resumable import MANIFOLDS, build, fit
from tests.optimizers.table import every_optimizer
from tests.support import assert_close, assert_same, only_on, run_python, variable

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def unbroken():
    return fit(build(), epochs=2).get_weights()


@pytest.fixture(scope="module")
def halfway():
    return fit(build())


def assert_weights(actual, expected, atol=0.0):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, atol)


def assert_has_its_manifolds(model):
    expected = [manifold or Euclidean() for manifold in MANIFOLDS]
    assert [riemkit.get_manifold(weight) for weight in model.weights] == expected


def test_in_a_new_process(halfway, unbroken, tmp_path):
    halfway.save(tmp_path / "model.keras")
    paths = tmp_path / "model.keras", tmp_path / "end.npz"
    result = run_python("-m", "tests.optimizers.resumable", *paths)
    assert result.returncode == 0, result.stderr
    assert_weights(np.load(paths[1]).values(), unbroken)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"]
)
def test_copies(halfway, unbroken, clone):
    twin = clone(halfway)
    assert_has_its_manifolds(twin)
    for a, b in zip(
        twin.variables + twin.optimizer.variables,
        halfway.variables + halfway.optimizer.variables,
        strict=True,
    ):
        assert_same(a.numpy(), b.numpy())
    assert_weights(fit(twin).get_weights(), unbroken)


def test_backup_and_restore(unbroken, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    crash = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(InterruptedError):
        fit(build(), epochs=2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), crash])
    model = fit(build(), epochs=2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert model.history.epoch == [1]
    assert_weights(model.get_weights(), unbroken)


def test_a_model_stored_by_version_0_1_opens_and_trains_on():
    """The files were written on TensorFlow. They are a promise: never regenerate them."""
    model = keras.saving.load_model(STORED / "adam-0.1.keras")
    assert_has_its_manifolds(model)
    assert int(model.optimizer.iterations) == 2
    assert_weights(
        fit(model).get_weights(), np.load(STORED / "adam-0.1-next-epoch.npz").values(), 1e-5
    )


def test_hand_tags_survive_a_frozen_layer_and_the_loss_scale_wrapper(tmp_path):
    model = build(keras.optimizers.LossScaleOptimizer(RiemannianSGD()))
    model.optimizer.build(model.trainable_variables)
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    assert_has_its_manifolds(keras.saving.load_model(tmp_path / "model.keras"))


def twin_layers():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    riemkit.assign_to_manifold(model.layers[0].kernel, Sphere())
    model.compile(RiemannianAdam(), "mse")
    return model


def reloaded_manifolds(model):
    twin = keras.Sequential.from_config(model.get_config())
    RiemannianAdam.from_config(model.optimizer.get_config()).build(twin.trainable_variables)
    return [riemkit.get_manifold(layer.kernel) for layer in twin.layers]


def test_a_tag_never_lands_on_another_weight_of_the_same_shape():
    model = twin_layers()
    model.optimizer.build(model.layers[1].weights + model.layers[0].weights)
    assert reloaded_manifolds(model) == [Sphere(), Euclidean()]
    model = twin_layers()
    model.optimizer.build(model.layers[0].weights)
    model.layers[0].trainable = False
    with pytest.warns(UserWarning, match="If it is frozen"):
        assert reloaded_manifolds(model)[1] == Euclidean()


def test_tags_are_found_by_position_when_layer_names_have_shifted():
    saved = twin_layers()
    saved.optimizer.build(saved.weights)
    fresh = [keras.Variable(np.ones(w.shape, "float32")) for w in saved.weights]
    RiemannianAdam(**saved.optimizer.get_config()).build(fresh)
    assert list(map(riemkit.get_manifold, fresh)) == [Sphere()] + [Euclidean()] * 3
    assert Sphere().check_point_on_manifold(fresh[0])


def test_loading_changes_no_value_even_off_the_manifold(tmp_path):
    model = build()
    model.optimizer.build(model.trainable_variables)
    model.set_weights([weight + 5 for weight in model.get_weights()])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_weights(loaded.get_weights(), model.get_weights())


def test_a_tag_that_cannot_be_restored_is_reported():
    optimizer = RiemannianAdam()
    optimizer.build([variable(np.eye(3, 2), Grassmannian(), "float32")])
    other = variable(np.ones(4), dtype="float32")
    with pytest.warns(UserWarning, match=r"shape \(3, 2\) on Grassmannian"):
        RiemannianAdam.from_config(optimizer.get_config()).build([other])
    assert riemkit.get_manifold(other) == Euclidean()


@every_optimizer
def test_configs_round_trip_through_json(case):
    optimizer = case.make(stabilize=7, clipnorm=2.0)
    optimizer.build([variable(np.zeros(3), Poincare(-2.0), "float32")])
    text = json.dumps(keras.optimizers.serialize(optimizer))
    assert keras.optimizers.deserialize(json.loads(text)).get_config() == optimizer.get_config()


@only_on("tensorflow")
def test_checkpoint_of_raw_tf_variables(tmp_path):
    import tensorflow as tf

    def make():
        w, optimizer = tf.Variable([3.0, 4.0]), RiemannianAdam(0.1)
        riemkit.assign_to_manifold(w, Sphere())
        optimizer.build([w])
        return tf.train.Checkpoint(w=w, optimizer=optimizer)

    first, second = make(), make()
    first.optimizer.apply([np.array([1.0, 0.0])])
    second.restore(first.save(tmp_path / "run")).assert_consumed()
    for run in (first, second):
        run.optimizer.apply([np.array([0.0, 1.0])])
    assert_same(second.w, first.w)
