"""These fail when Keras changes a private part that `riemkit.backend.keras_internals` uses."""

import copy
import inspect

import keras
import numpy as np
import pytest
from keras.src.backend import config
from keras.src.models import cloning
from keras.src.saving import saving_lib, serialization_lib

from riemkit.backend.keras_internals import (
    WRAPPABLE,
    LossScaleInternals,
    OptimizerInternals,
    all_layers,
    attach,
    attached,
    autocast_dtype,
    backing,
    consumers,
    copy_mask,
    extend_cloning,
    extend_layer_configs,
    holds_layer,
    in_stateless_scope,
    is_deferred,
    is_inferring_shapes,
    keeping_64_bits,
    map_deferred_value,
    set_embedding_table,
    set_path,
)
from riemkit.optimizers import RiemannianSGD
from tests.support import assert_close, only_on


def test_deferred_variables():
    with keras.StatelessScope():
        w = keras.Variable("ones", shape=(2,))
        assert in_stateless_scope()
        assert is_deferred(w)
        map_deferred_value(w, lambda value: 3 * value)
    assert not in_stateless_scope()
    assert not is_deferred(w)
    assert_close(w.numpy(), 3)
    with keras.StatelessScope([(w, keras.ops.zeros(2))]):
        assert_close(backing(w), 3)


def test_optimizer_state():
    a, b = keras.Variable(np.ones(2, "float32")), keras.Variable(np.ones(3, "float32"))
    optimizer = OptimizerInternals(0.1, use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay([a])
    optimizer.build([a, b])
    assert list(map(id, optimizer._built_variables())) == [id(a), id(b)]
    assert optimizer._positions([b, a]) == [1, 0]
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer._positions([keras.Variable(1.0)])
    assert (optimizer._decays(a), optimizer._decays(b)) == (False, True)
    assert not optimizer._has_schedule()
    assert OptimizerInternals(keras.optimizers.schedules.CosineDecay(0.1, 9))._has_schedule()
    optimizer._call_counter().assign(5)
    assert int(optimizer.iterations) == 2
    averages, accumulators = optimizer._moving_averages(), optimizer._gradient_accumulators()
    assert (tuple(averages[1].shape), tuple(accumulators[1].shape)) == ((3,), (3,))
    averages[1].assign(np.full(3, 7))
    optimizer.finalize_variable_values([a, b])
    assert_close(b.numpy(), 7)
    assert hasattr(b, "_layout")


def test_the_loss_scaler_divides_through_the_hook():
    class Negating(LossScaleInternals):
        def _divided(self, gradient):
            return -gradient

    w, optimizer = keras.Variable([0.0]), Negating(RiemannianSGD(1.0), 8.0)
    optimizer.build([w])
    values = [v.value for v in optimizer.variables]
    assert_close(optimizer.stateless_apply(values, [keras.ops.ones(1)], [w.value])[0][0], [1])
    optimizer._step_with_known(False, [], [])
    assert optimizer.dynamic_scale.numpy() == 4


def test_keras_has_no_optimizer_option_that_the_engine_would_ignore():
    base = next(c for c in keras.optimizers.Optimizer.__mro__ if c.__name__ == "BaseOptimizer")
    assert " ".join(inspect.signature(base.__init__).parameters) == (
        "self learning_rate weight_decay clipnorm clipvalue global_clipnorm use_ema ema_momentum "
        "ema_overwrite_frequency loss_scale_factor gradient_accumulation_steps name kwargs"
    )


def test_an_embedding_serves_the_table_that_it_is_given():
    class Own(keras.layers.Embedding):
        def build(self, shape=None):
            set_embedding_table(self, self.add_weight((2, 3), "ones"))

    layer, store = Own(2, 3), {}
    layer.build()
    layer.save_own_variables(store)
    assert layer.embeddings is layer.weights[0]
    assert_close(store["0"], np.ones((2, 3)))


@pytest.fixture
def hooks(monkeypatch):
    """Undo a test's own hooks. `tests/variable/test_saving.py` tests those that riemkit sets."""
    for owner, name in [
        (serialization_lib, "get_build_and_compile_config"),
        (serialization_lib, "deserialize_keras_object"),
        (saving_lib, "deserialize_keras_object"),
        (keras.saving, "deserialize_keras_object"),
        (keras.utils, "deserialize_keras_object"),
        (cloning, "_clone_sequential_model"),
        (cloning, "_clone_functional_model"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))


def compiled_model():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="dense")], name="model")
    model.compile("sgd", "mse")
    return model


@pytest.mark.usefixtures("hooks")
def test_a_record_is_restored_after_building_and_before_compiling():
    seen = []

    def restore(layer, data):
        seen.append((data["name"], len(layer.weights), getattr(layer, "compiled", False)))

    extend_layer_configs("test", lambda x: {"name": x.name} if x.weights else None, restore)
    assert copy.deepcopy(compiled_model()).optimizer.built
    assert seen == [("dense", 2, False), ("model", 2, False)]


@pytest.mark.usefixtures("hooks")
def test_a_record_is_restored_on_the_clone_of_a_layer():
    seen = []
    extend_cloning(lambda layer: {"name": layer.name}, lambda *pair: seen.append(pair))
    clone = keras.models.clone_model(compiled_model())
    assert seen == [(clone.layers[0], {"name": "dense"})]


def test_what_a_model_holds_and_what_its_input_feeds():
    inner = keras.layers.Dense(1)
    block, start = keras.Sequential([inner]), keras.Input((1,))
    model = keras.Model(start, block(start))
    assert holds_layer(model, keras.layers.Dense)
    assert not holds_layer(model, keras.layers.Embedding)
    assert consumers(model.inputs[0]) == [block]


def test_the_scopes_of_a_call_and_the_attributes_of_a_tensor():
    class Probe(keras.Layer):
        def call(self, x, mask=None):
            seen.append((autocast_dtype(), is_inferring_shapes(), mask is not None))
            return x

    seen, x = [], keras.ops.ones((1, 1), "float32")
    probe = Probe(dtype="mixed_bfloat16")
    probe.supports_masking = True
    copy_mask(keras.layers.Masking()(x + 1), x)
    probe(x)
    assert seen == [("bfloat16", False, True)]
    probe(keras.Input((1,)))
    assert seen[-1][1]
    assert autocast_dtype() is None
    attach(x, "_note", 3)
    assert (attached(x, "_note"), attached(x + 1, "_note")) == (3, None)


def test_the_layers_and_paths_of_a_model():
    inner = keras.Sequential([keras.layers.Dense(1)])
    assert all_layers(keras.Sequential([inner]))[1:] == [inner, *inner.layers]
    w = keras.Variable(1.0)
    set_path(w, "a/b")
    assert w.path == "a/b"


OF_MODULES = {"list_parameters", "change_parameters", "load_state_dict", "convert_module"}
OF_MODULES |= {"set_mode", "reduce_layer", "call_layer"}


def test_each_wrapped_function_is_still_there():
    for action, targets in WRAPPABLE.items():
        is_absent = action == "write_back_state" and not hasattr(keras.Model, "state_sync")
        is_absent |= action in OF_MODULES and not hasattr(keras.Layer, "state_dict")
        assert targets or is_absent
        homes = ("keras.src", "torch.nn") if action in OF_MODULES else "keras.src"
        for owner, name in targets:
            function = getattr(owner, name)
            function = getattr(function, "fset", function)
            assert function.__wrapped__.__module__.startswith(homes), (owner, name)


def test_keras_has_no_other_layer_with_lora():
    wrapped = tuple(owner for owner, _ in WRAPPABLE["enable_lora"])
    for layer in filter(inspect.isclass, vars(keras.layers).values()):
        assert issubclass(layer, wrapped) or not hasattr(layer, "enable_lora"), layer


@only_on("jax")
def test_variables_that_are_pytrees_in_nnx_mode():
    import jax

    @jax.tree_util.register_pytree_node_class
    class Flattening(keras.Variable):
        def tree_flatten(self):
            return (self.value,), None

        @classmethod
        def tree_unflatten(cls, _, values):
            raise AssertionError

    w = Flattening([1.0, 2.0])
    RiemannianSGD(1.0).apply([np.ones(2)], [w])
    assert_close(w.numpy(), [0, 1])


def test_keeping_64_bits(monkeypatch):
    monkeypatch.setattr(config, "_X64_MODE", "off")
    with keeping_64_bits():
        assert keras.config.x64_mode() == "explicit_x64"
    assert keras.config.x64_mode() == "off"
