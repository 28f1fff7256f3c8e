"""In a model, options stay with their layers through saving, and a change of one takes effect."""

import copy
import pickle

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import Sphere
from riemkit.optimizers import RiemannianSGD, _models
from tests.budget import slow_to_compile
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(Skipping variable loading|not yet been built)")
X = np.ones((1, 1), "float32")


@keras.saving.register_keras_serializable(package="tests")
class TwoLayers(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = (
            keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)
        )

    def build(self, shape):
        self.first.build(shape)
        self.second.build(shape)

    def call(self, x):
        return self.first(x) + self.second(x)


def made(is_built=True):
    """A model whose layers are `dense` and `dense_1`."""
    keras.backend.clear_session(free_memory=False)
    model = TwoLayers()
    if is_built:
        model(X)
    return model


def shift_the_numbers():
    """Make `dense_1` the name of the next model's first layer."""
    keras.backend.clear_session(free_memory=False)
    keras.layers.Dense(1)


def reloaded(model, path):
    model.save(path / "model.keras")
    shift_the_numbers()
    return keras.saving.load_model(path / "model.keras")


def unpickled(model, _):
    data = pickle.dumps(model)
    shift_the_numbers()
    return pickle.loads(data)


def after_a_step(model, gradient=1.0):
    model(X)
    weights = model.trainable_weights
    model.optimizer.apply([gradient * X] * len(weights), weights)
    return [weight.numpy().item() for weight in model.weights]


@pytest.mark.parametrize("again", [reloaded, unpickled])
@pytest.mark.parametrize("stage", ["new", "built", "optimizer built", "one frozen"])
def test_multipliers_stay_with_their_layer(again, stage, tmp_path):
    model = made(stage != "new")
    model.first.trainable = stage != "one frozen"
    model.compile(RiemannianSGD(0.5, lr_multipliers={"dense_1/": 0}), "mse")
    if stage in ("optimizer built", "one frozen"):
        model.optimizer.build(model.trainable_weights)
    assert after_a_step(again(again(model, tmp_path), tmp_path)) == [0.5, 1]


@pytest.mark.parametrize("by", ["variable", "pattern"])
def test_exclusions_from_weight_decay_are_saved_before_training(by, tmp_path):
    model, optimizer = made(), RiemannianSGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(
        *([model.second.weights] if by == "variable" else [None, ["kern"]])
    )
    model.compile(optimizer, "mse")
    for twin in (reloaded(model, tmp_path), copy.deepcopy(model), model):
        assert after_a_step(twin, 0) == [0.5 if by == "variable" else 1, 1]


def test_an_exclusion_is_not_dropped_when_its_variable_has_another_number():
    model, optimizer = made(), RiemannianSGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(model.second.weights)
    other = TwoLayers()
    other.compile(copy.deepcopy(optimizer), "mse")
    with pytest.raises(ValueError, match=r"dense_1/kernel' of the optimizer's config may now be"):
        after_a_step(other)
    with pytest.raises(ValueError, match="must be a list"):
        optimizer.exclude_from_weight_decay(var_names="bias")


def test_a_pattern_that_names_a_layer_and_so_excludes_nothing_is_refused():
    model, optimizer = made(), RiemannianSGD(0.5, weight_decay=1.0)
    model.compile(optimizer, "mse")
    optimizer.exclude_from_weight_decay(var_names=["dense_1"])
    with pytest.raises(ValueError, match="as `var_list`"):
        after_a_step(model, 0)
    optimizer.exclude_from_weight_decay(model.second.weights, ["bias"])
    assert after_a_step(model, 0) == [0.5, 1]


@pytest.fixture
def _as_release_0_1(monkeypatch):
    monkeypatch.setattr(RiemannianSGD, "_goes_by_names", lambda _: False)


@pytest.mark.usefixtures("_as_release_0_1")
def test_a_numbered_key_whose_names_were_not_saved_is_refused(tmp_path):
    model = made()
    model.compile(RiemannianSGD(0.5, lr_multipliers={"dense_1/": 0}), "mse")
    twin = reloaded(model, tmp_path)
    with pytest.raises(ValueError, match="goes by the automatic number"):
        after_a_step(twin)
    twin.optimizer.lr_multipliers = {"dense_2/": 0}
    assert after_a_step(twin) == [0.5, 1]
    model.optimizer.lr_multipliers = {"dense.*kernel": 0.5}
    assert after_a_step(reloaded(model, tmp_path)) == [0.75, 0.75]
    plain = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    assert not _models._depends_on_numbering(plain.layers[0].name + "/", plain)


@pytest.mark.parametrize("again", [reloaded, unpickled])
def test_a_stored_option_out_of_range_opens_but_does_not_train(again, tmp_path):
    model = made()
    model.compile(RiemannianSGD(0.5), "mse")
    vars(model.optimizer)["clipnorm"] = -1.0
    twin = again(model, tmp_path)
    assert copy.deepcopy(twin.optimizer).clipnorm == -1
    with pytest.raises(ValueError, match="`clipnorm` must be"):
        after_a_step(twin)
    twin.optimizer.clipnorm = None
    assert after_a_step(twin) == [0.5, 0.5]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_frozen_weight_gets_the_manifold_that_a_config_of_release_0_1_gives_it():
    frozen = keras.layers.Dense(2, name="frozen", trainable=False)
    model = keras.Sequential([keras.Input((2,)), frozen, keras.layers.Dense(2, name="head")])
    manifold = keras.saving.serialize_keras_object(Sphere())
    tags = [{"index": None, "name": "frozen/kernel", "shape": [2, 2], "manifold": manifold}]
    saved = keras.optimizers.serialize(RiemannianSGD())
    saved["config"]["manifolds"] = {"names": ["head/kernel", "head/bias"], "tags": tags}
    model.compile_from_config({"optimizer": saved, "loss": "mse"})
    assert riemkit.get_manifold(frozen.kernel) == Sphere()


@slow_to_compile
def test_fit_follows_an_option_that_changes_after_it_was_compiled():
    model = made()
    model.compile(RiemannianSGD(0.125), lambda _, y: y)

    def fit(*callbacks):
        model.fit(X, X, epochs=2, callbacks=list(callbacks), verbose=0)
        return [weight.numpy().item() for weight in model.weights]

    assert fit() == [0.75, 0.75]
    model.optimizer.lr_multipliers = {"dense_1/": 0}
    assert fit() == [0.5, 0.75]
    clip = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model.optimizer, "clipvalue", 0.5)
    )
    assert fit(clip) == [0.3125, 0.75]


def test_fit_tells_of_the_points_that_it_skipped():
    model = made()
    riemkit.assign_to_manifold(model.first.kernel, riemkit.manifolds.Positive())
    model.second.trainable = False
    model.compile(RiemannianSGD(), lambda _, y: keras.ops.sqrt(y - 2))
    with pytest.warns(UserWarning, match="skipped a point 3 times"):
        assert_close(model.fit(X, X, epochs=3, verbose=0).history["loss"], 0)
