"""A run that is stopped and taken up again ends where one that never stopped does."""

import copy
import itertools
import json
import pickle

import keras
import numpy as np
import pytest

import riemkit
from riemkit.backend.keras_internals import assign_unchecked
from riemkit.manifolds import Euclidean, Grassmannian, Poincare, Sphere
from riemkit.optimizers import RiemannianAdam, RiemannianRMSprop, RiemannianSGD
from tests import quick_xla
from tests.budget import EVERYTHING
from tests.optimizers.resumable import MANIFOLDS, build, build_for, fit, in_new_process
from tests.optimizers.table import FAMILIES_FOR_THIS_BACKEND, each_family, every_optimizer
from tests.support import BACKEND, assert_close, assert_same, only_on, variable


def assert_weights(actual, expected, atol=0.0):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, atol)


def assert_has_its_manifolds(model):
    expected = [manifold or Euclidean() for manifold in MANIFOLDS]
    assert [riemkit.get_manifold(weight) for weight in model.weights] == expected


@pytest.mark.slow
def test_every_optimizer_goes_on_in_a_new_process_and_on_another_backend(tmp_path):
    ends, others = {}, itertools.cycle([".weights.h5", ".pickle", ".backup"])
    for case, other in zip(FAMILIES_FOR_THIS_BACKEND, others, strict=False):
        paths = [tmp_path / (case.name + suffix) for suffix in (".keras", other)]
        backup = keras.callbacks.BackupAndRestore(paths[1], delete_checkpoint=False)
        model = fit(build_for(case.name), callbacks=[backup] if other == ".backup" else [])
        model.save(paths[0])
        if other == ".pickle":
            paths[1].write_bytes(pickle.dumps(model))
        elif other == ".weights.h5":
            model.save_weights(paths[1])
        ends |= dict.fromkeys(paths, fit(model).get_weights())
    for actual, path in zip(in_new_process(ends, XLA_FLAGS=quick_xla.FLAGS), ends, strict=True):
        assert_weights(actual, ends[path])
    if BACKEND != "tensorflow" and EVERYTHING:  # The stored models go the other way.
        paths = [path for path in ends if path.suffix == ".keras"]
        for actual, path in zip(
            in_new_process(paths, KERAS_BACKEND="tensorflow"), paths, strict=True
        ):
            assert_weights(actual, ends[path], 1e-5)


@pytest.mark.slow
def test_a_copy_of_a_model_trains_like_its_original():
    model = fit(build())
    twin = copy.deepcopy(model)
    for each in (twin, pickle.loads(pickle.dumps(model))):
        assert_has_its_manifolds(each)
        for a, b in zip(
            each.variables + each.optimizer.variables,
            model.variables + model.optimizer.variables,
            strict=True,
        ):
            assert_same(a.numpy(), b.numpy())
    assert_weights(fit(twin).get_weights(), fit(model).get_weights())


@pytest.mark.slow
def test_backup_and_restore_in_the_middle_of_an_accumulation_and_an_average(tmp_path):
    def run(*callbacks):
        optimizer = RiemannianRMSprop(0.05, use_ema=True, gradient_accumulation_steps=3)
        model = build_for("adam")
        model.compile(optimizer, "mse")
        return fit(model, epochs=4, callbacks=list(callbacks))

    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    crash = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(InterruptedError):
        run(keras.callbacks.BackupAndRestore(tmp_path), crash)
    model = run(keras.callbacks.BackupAndRestore(tmp_path))
    assert model.history.epoch == [2, 3]
    assert_weights(model.get_weights(), run().get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES_FOR_THIS_BACKEND, ids=repr)
def test_a_copy_of_an_optimizer_alone_keeps_its_state(case):
    first, second = ([variable([0.6, 0.8], Sphere(), "float32")] for _ in range(2))
    optimizer = case.make(use_ema=True)
    optimizer.apply([np.array([1.0, 0.0])], first)
    second[0].assign(first[0])
    twin = pickle.loads(pickle.dumps(copy.deepcopy(optimizer)))
    assert int(twin.iterations) == 1
    twin.build(second)
    for a, b in zip(twin.variables, optimizer.variables, strict=True):
        assert_same(a.numpy(), b.numpy())
    stranger = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match="start afresh"):
        stranger.build([variable(np.ones(3), dtype="float32")])
    assert not stranger.built


def test_a_copy_of_a_model_or_of_its_optimizer_has_the_same_state():
    model = build()
    model.optimizer.build(model.trainable_variables)
    state = [np.full(v.shape, i + 1) for i, v in enumerate(model.optimizer.variables)]
    model.optimizer.set_weights(state)
    twin, alone = copy.deepcopy(model), copy.deepcopy(model.optimizer)
    alone.build(twin.trainable_variables)
    assert_has_its_manifolds(twin)
    for optimizer in (twin.optimizer, alone):
        assert_weights([v.numpy() for v in optimizer.variables], state)


@pytest.mark.filterwarnings("ignore:.*lambda")
def test_a_copy_of_an_optimizer_whose_rate_is_a_lambda():
    assert pickle.loads(pickle.dumps(RiemannianAdam(lambda: 0.25))).learning_rate == 0.25


def test_hand_tags_survive_a_frozen_layer_and_the_loss_scale_wrapper(tmp_path):
    model = build(keras.optimizers.LossScaleOptimizer(RiemannianSGD()))
    model.optimizer.build(model.trainable_variables)
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    assert_has_its_manifolds(keras.saving.load_model(tmp_path / "model.keras"))


def adam_of_0_1(names, index, name, shape=(3, 3), manifold=None):
    """An optimizer from a config of release 0.1, which listed the hand-tagged variables."""
    saved = keras.saving.serialize_keras_object(manifold or Sphere())
    entry = {"index": index, "name": name, "shape": list(shape), "manifold": saved}
    config = RiemannianAdam().get_config() | {"manifolds": {"names": names, "tags": [entry]}}
    return RiemannianAdam.from_config(config)


def manifolds_after_building(optimizer):
    layers = [keras.layers.Dense(3, name=name) for name in "ab"]
    optimizer.build(keras.Sequential([keras.Input((3,)), *layers]).trainable_variables)
    return [riemkit.get_manifold(layer.kernel) for layer in layers]


def test_an_old_tag_never_lands_on_another_weight_of_the_same_shape():
    reordered = adam_of_0_1(["b/kernel", "b/bias", "a/kernel", "a/bias"], 2, "a/kernel")
    assert manifolds_after_building(reordered) == [Sphere(), Euclidean()]
    with pytest.warns(UserWarning, match="If it is frozen"):
        assert manifolds_after_building(adam_of_0_1([], None, "c/kernel")) == [Euclidean()] * 2


def test_old_tags_are_found_by_position_when_layer_names_have_shifted():
    fresh = [keras.Variable(np.ones(shape, "float32")) for shape in [(3, 3), (3,)] * 2]
    adam_of_0_1(["a/kernel", "a/bias", "b/kernel", "b/bias"], 0, "a/kernel").build(fresh)
    assert list(map(riemkit.get_manifold, fresh)) == [Sphere()] + [Euclidean()] * 3
    assert Sphere().check_point_on_manifold(fresh[0])


def test_loading_changes_no_value_even_off_the_manifold(tmp_path):
    model = build()
    model.optimizer.build(model.trainable_variables)
    for weight in model.weights:
        assign_unchecked(weight, weight.numpy() + 5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_weights(loaded.get_weights(), model.get_weights())


def test_an_old_tag_that_cannot_be_restored_is_reported():
    other = variable(np.ones(4), dtype="float32")
    with pytest.warns(UserWarning, match=r"shape \(3, 2\) on Grassmannian"):
        adam_of_0_1(["w"], 0, "w", (3, 2), Grassmannian()).build([other])
    assert riemkit.get_manifold(other) == Euclidean()


@every_optimizer
def test_configs_round_trip_through_json(case):
    optimizer = case.make(stabilize=7, clipnorm=2.0, max_step_norm=0.5, lr_multipliers={"v": 2})
    optimizer.build([variable(np.zeros(3), Poincare(-2.0), "float32")])
    text = json.dumps(keras.optimizers.serialize(optimizer))
    assert keras.optimizers.deserialize(json.loads(text)).get_config() == optimizer.get_config()


@only_on("tensorflow")
@pytest.mark.slow
@each_family
def test_checkpoint_of_raw_tf_variables(case, tmp_path):
    import tensorflow as tf

    def make():
        w, plain = tf.Variable([3.0, 4.0]), tf.Variable([1.0, 2.0])
        riemkit.assign_to_manifold(w, Sphere())
        return tf.train.Checkpoint(w=w, plain=plain, optimizer=case.make())

    def step(run, grad):
        run.optimizer.apply([np.array(grad)] * 2, [run.w, run.plain])

    first, built, unbuilt = make(), make(), make()
    step(first, [1.0, 0.0])
    path = first.save(tmp_path / "run")
    built.optimizer.build([built.w, built.plain])
    statuses = [run.restore(path) for run in (built, unbuilt)]
    for run in (first, built, unbuilt):
        step(run, [0.0, 1.0])
    for run, status in zip((built, unbuilt), statuses, strict=True):
        status.assert_consumed()
        assert_same([run.w, run.plain], [first.w, first.plain])
