"""A weight that was assigned to a manifold keeps it in every copy of its layer or model."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest

from riemkit import OnManifold, assign_to_manifold, get_manifold
from riemkit.manifolds import Euclidean, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam
from tests.budget import slow_to_compile
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = Euclidean()
MANIFOLDS = [PLAIN, Poincare(-2.0), Stiefel("canonical"), PLAIN]


@keras.saving.register_keras_serializable(package="tests")
class TwoDense(keras.Model):
    """Its config holds neither of its layers."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = keras.layers.Dense(3), keras.layers.Dense(3)

    def call(self, x):
        return self.second(self.first(x))


def sequential():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])


def applied(*layers):
    x = inputs = keras.Input((3,))
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def subclassed():
    model = TwoDense()
    model(np.ones((1, 3)))
    return model


def shared():
    inner = sequential()
    return applied(inner, inner)


MODELS = {
    "sequential": sequential,
    "functional": lambda: applied(keras.layers.Dense(3), keras.layers.Dense(3)),
    "subclassed": subclassed,
    "nested": lambda: keras.Sequential([keras.Input((3,)), applied(TwoDense())]),
    "shared": shared,
}
each_model = pytest.mark.parametrize("name", MODELS)


def tagged(model):
    for weight, manifold in zip(model.weights, MANIFOLDS, strict=True):
        if manifold is not PLAIN:
            assign_to_manifold(weight, manifold)
    return model


def with_built_optimizer(model):
    model.compile(RiemannianAdam(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def manifolds_of(model):
    return [get_manifold(weight) for weight in model.weights]


def state_shapes(model):
    return [tuple(v.shape) for v in model.optimizer.variables]


def from_json(model):
    return keras.models.model_from_json(model.to_json())


def from_config(model):
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))


@each_model
@pytest.mark.parametrize("optimizer", [None, "adam", RiemannianAdam])
def test_a_saved_model_needs_no_optimizer_for_its_tags(name, optimizer, tmp_path):
    model = tagged(MODELS[name]())
    if optimizer:
        model.compile(optimizer() if callable(optimizer) else optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    for compiled in (True, False):
        loaded = keras.saving.load_model(tmp_path / "model.keras", compile=compiled)
        assert manifolds_of(loaded) == MANIFOLDS
        assert loaded.compiled == (compiled and model.compiled)
        assert loaded.weights[2].constraint.manifold == MANIFOLDS[2]
        for a, b in zip(loaded.get_weights(), model.get_weights(), strict=True):
            assert_same(a, b)


@each_model
@pytest.mark.parametrize("copied", [copy.deepcopy, from_json, from_config])
def test_a_copy_is_tagged_before_its_optimizer_is_built(name, copied):
    model = with_built_optimizer(tagged(MODELS[name]()))
    assert "manifolds" not in model.optimizer.get_config()
    twin = copied(model)
    assert manifolds_of(twin) == MANIFOLDS
    assert state_shapes(twin) == state_shapes(model)


@pytest.mark.parametrize("name", ["sequential", "functional", "subclassed", "nested"])
def test_a_clone_is_tagged_too(name):
    model = with_built_optimizer(tagged(MODELS[name]()))
    clone = keras.models.clone_model(model)
    assert manifolds_of(clone) == MANIFOLDS
    assert state_shapes(clone) == state_shapes(model)
    assert Stiefel().check_point_on_manifold(clone.weights[2])


def test_a_shared_layer_that_a_config_turns_into_two():
    inner = tagged(sequential())
    assert manifolds_of(from_json(applied(applied(inner), applied(inner)))) == 2 * MANIFOLDS


def test_a_clone_that_shares_layers_and_one_whose_layers_differ():
    model = tagged(sequential())
    assert manifolds_of(keras.models.clone_model(model, clone_function=lambda x: x)) == MANIFOLDS
    with pytest.raises(ValueError, match=r"lose the manifolds of assign_to_manifold.*OnManifold"):
        keras.models.clone_model(model, clone_function=lambda _: keras.layers.Dense(4))
    for weight in model.weights:
        assign_to_manifold(weight, PLAIN)
    wider = keras.models.clone_model(model, clone_function=lambda _: keras.layers.Dense(4))
    assert manifolds_of(wider) == [PLAIN] * 4


@pytest.mark.parametrize("outer", [applied, lambda x: keras.Sequential([keras.Input((3,)), x])])
@pytest.mark.parametrize("name", ["sequential", "functional", "subclassed"])
def test_a_compiled_model_inside_another(name, outer):
    inner = with_built_optimizer(tagged(MODELS[name]()))
    twin = copy.deepcopy(outer(inner)).layers[-1]
    assert manifolds_of(twin) == MANIFOLDS
    assert state_shapes(twin) == state_shapes(inner)


def test_a_frozen_layer_a_layer_alone_and_a_variable_alone():
    model = tagged(sequential())
    layer = model.layers[1]
    layer.trainable = False
    assert manifolds_of(copy.deepcopy(model)) == MANIFOLDS
    assert manifolds_of(pickle.loads(pickle.dumps(layer))) == MANIFOLDS[2:]
    assert get_manifold(pickle.loads(pickle.dumps(layer.kernel))) == MANIFOLDS[2]


def test_an_assignment_overrides_the_layers_constraint_or_joins_it():
    first = keras.layers.Dense(3, kernel_constraint=OnManifold(Stiefel()))
    second = keras.layers.Dense(3, kernel_constraint=keras.constraints.NonNeg())
    model = applied(first, second)
    assign_to_manifold(first.kernel, Sphere())
    assign_to_manifold(second.kernel, Euclidean(2))
    twin = copy.deepcopy(model)
    assert manifolds_of(twin) == [Sphere(), PLAIN, Euclidean(2), PLAIN]
    assert_close(twin.weights[2].constraint(-keras.ops.ones(2)), [0, 0])


def test_custom_objects_reach_the_manifold_and_the_loss(tmp_path):
    class Own(Sphere):
        pass

    def own_loss(wanted, actual):
        return wanted - actual

    model = sequential()
    assign_to_manifold(model.weights[0], Own())
    model.compile(RiemannianAdam(), own_loss)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    objects = {"Own": Own, "own_loss": own_loss}
    loaded = keras.saving.load_model(tmp_path / "model.keras", objects)
    assert (get_manifold(loaded.weights[0]), loaded.loss) == (Own(), own_loss)
    with keras.saving.custom_object_scope(objects):
        assert keras.saving.load_model(tmp_path / "model.keras").loss is own_loss


def test_a_layer_that_tags_its_own_weight_needs_no_registered_manifold(tmp_path):
    class Own(Sphere):
        pass

    class Tagging(keras.layers.Dense):
        def build(self, shape):
            super().build(shape)
            assign_to_manifold(self.kernel, Own())

    applied(Tagging(3)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Tagging": Tagging})
    assert get_manifold(loaded.weights[0]) == Own()


def test_safe_mode_still_holds_when_the_model_is_compiled(tmp_path):
    model = tagged(sequential())
    model.compile("sgd", lambda wanted, actual: wanted - actual)
    model.optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="lambda"):
        model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="safe_mode=False"):
        keras.saving.load_model(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras", safe_mode=False).compiled


def test_only_a_model_with_an_assigned_weight_gets_a_record():
    model = applied(keras.layers.Dense(3, kernel_constraint=OnManifold(Stiefel())))
    before = json.loads(model.to_json())
    assert "riemkit_constraints" not in json.dumps(before)
    assign_to_manifold(model.weights[1], Poincare())
    after = json.loads(model.to_json())
    record = {
        "weight_count": 2,
        "tags": [
            {"index": 1, "shape": [3], "manifold": keras.saving.serialize_keras_object(Poincare())}
        ],
    }
    assert after.pop("riemkit_constraints") == record
    assert after["config"]["layers"][1].pop("riemkit_constraints") == record
    assert after == before


@pytest.mark.parametrize("compile", [False, True])
def test_the_legacy_h5_format_keeps_the_tags(compile, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(2)])
    assign_to_manifold(model.layers[1].kernel, Poincare(-2.0))
    model.compile(RiemannianAdam(), keras.losses.MeanSquaredError())
    model.save(tmp_path / "model.h5")
    loaded = keras.saving.load_model(tmp_path / "model.h5", compile=compile)
    assert list(map(get_manifold, loaded.weights)) == list(map(get_manifold, model.weights))
    assert get_manifold(loaded.layers[1].kernel) == Poincare(-2.0)


@pytest.mark.parametrize("copied", [keras.models.clone_model, from_json])
def test_the_new_weights_of_a_copy_are_on_their_manifolds_without_an_optimizer(copied):
    kernel = copied(tagged(sequential())).weights[2].numpy()
    assert_close(kernel.T @ kernel, np.eye(3), 1e-6)


def test_a_constraint_that_is_set_later_is_saved():
    model = sequential()
    model.weights[2].constraint = OnManifold(Sphere())
    assert manifolds_of(copy.deepcopy(model)) == [PLAIN, PLAIN, Sphere(), PLAIN]


def test_a_file_of_weights_leaves_a_fresh_model_its_tags(tmp_path):
    model, fresh = tagged(sequential()), tagged(sequential())
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert manifolds_of(fresh) == MANIFOLDS
    for a, b in zip(fresh.get_weights(), model.get_weights(), strict=True):
        assert_same(a, b)


@slow_to_compile
def test_a_model_that_is_saved_frozen_and_untrained_then_thawed_and_recompiled(tmp_path):
    model = tagged(sequential())
    model.compile(RiemannianAdam(0.1), "mse")
    model.trainable = False
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.trainable = True
    for optimizer in (RiemannianAdam(0.1), keras.optimizers.Adam(0.1)):
        before = model.weights[2].numpy()
        model.compile(optimizer, "mse")
        model.train_on_batch(*np.random.default_rng(0).standard_normal((2, 8, 3)))
        kernel = model.weights[2].numpy()
        assert_close(kernel.T @ kernel, np.eye(3), 1e-6)
        assert np.abs(kernel - before).max() > 0.01
