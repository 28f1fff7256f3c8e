"""Every use of a private part of Keras. `tests/backend/test_keras_internals.py` watches each."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
from keras.src.backend import config
from keras.src.backend.common import (
    autocast_scope,
    global_state,
    masking,
    symbolic_scope,
    tensor_attributes,
)
from keras.src.layers.convolutional.base_conv import BaseConv
from keras.src.legacy.saving import legacy_h5_format, saving_utils
from keras.src.models import cloning
from keras.src.saving import saving_lib, serialization_lib

from riemkit.backend._types import Tensor, Variable
from riemkit.backend.dtypes import constant, dtype_of

# A function that gives JSON data about a layer, or None; and one that applies such data to a layer.
Record: TypeAlias = Callable[[keras.Layer], dict[str, Any] | None]
Restore: TypeAlias = Callable[[keras.Layer, dict[str, Any]], None]


class Computed(keras.initializers.Initializer):
    """A function of shape and dtype as an initializer.

    Keras builds a large sharded variable by compiling the `__call__` method of its initializer,
    which fails for a plain function.
    """

    def __init__(self, function: Callable[[tuple[int, ...], Any], Tensor]) -> None:
        self._function = function

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        return self._function(shape, dtype)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and the layers at any depth inside it, in an order that a rebuilt one has too."""
    return layer._flatten_layers()


def set_path(variable: keras.Variable, path: str) -> None:
    """Set `variable.path`, which is read-only."""
    variable._path = path


def in_stateless_scope() -> bool:
    """Whether assignments to variables are only being recorded, as while Keras infers shapes."""
    with keras.StatelessScope(initialize_variables=False) as probe:
        return probe.original_scope is not None


@contextlib.contextmanager
def discarding_assignments() -> Iterator[None]:
    """A scope in which variables have their present values, and that forgets what is assigned."""
    with keras.StatelessScope() as scope:
        if scope.original_scope is not None:
            scope.state_mapping.update(scope.original_scope.state_mapping)
        yield


class _Watching(keras.StatelessScope):
    def __init__(self, values: Any) -> None:
        super().__init__(values)
        self.read: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.read[id(variable)] = variable
        return super().get_current_value(variable)


@contextlib.contextmanager
def substituting(values: list[tuple[keras.Variable, Tensor]]) -> Iterator[dict[int, Any]]:
    """`discarding_assignments`, with these values, and with no variable cast to 16 bits.

    It yields a dict that collects the variables that are read, by their ids.
    """
    with autocast_scope.AutocastScope(None), _Watching(values) as scope:
        if scope.original_scope is not None:
            scope.state_mapping = scope.original_scope.state_mapping | scope.state_mapping
        yield scope.read


@contextlib.contextmanager
def keeping_64_bits() -> Iterator[None]:
    """A scope in which `keras.ops` leaves float64 as it is, for users of `jax_enable_x64`.

    `keras.config.set_x64_mode` would also change or warn of JAX's own flags.
    """
    if keras.config.x64_mode() != "off":
        yield
        return
    config._X64_MODE = "explicit_x64"
    try:
        yield
    finally:
        config._X64_MODE = "off"


def backing(variable: Variable) -> Any:
    """What holds the value of `variable`, whatever scope is open. None if it is deferred."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def set_backing(variable: keras.Variable, value: Tensor) -> None:
    """Make `value` what holds `variable`, which takes its dtype if that is a float type."""
    variable._value = value
    if keras.backend.is_float_dtype(variable._dtype):
        variable._dtype = dtype_of(value)


def is_deferred(variable: Variable) -> bool:
    """Whether Keras made `variable` while inferring shapes, and has yet to give it a value."""
    return backing(variable) is None


def map_deferred_value(variable: Variable, function: Callable[[Tensor], Tensor]) -> None:
    """Pass the value that a deferred variable will start with through `function`."""
    start = variable._initializer
    variable._initializer = Computed(lambda shape, dtype: function(start(shape, dtype=dtype)))


def stored_dtype(variable: Variable) -> str:
    """The dtype of `variable`, also within a layer that casts it to the dtype of its policy."""
    return variable._dtype if isinstance(variable, keras.Variable) else dtype_of(variable)


def unrounded(value: Any) -> Any:
    """The value of a variable that its layer would cast to 16 bits. Anything else as it is."""
    if not isinstance(value, keras.Variable) or value.dtype == stored_dtype(value):
        return value
    with autocast_scope.AutocastScope(None):
        return value.value


def set_constraint(variable: keras.Variable, constraint: Any) -> None:
    """Set `variable.constraint`, past the wrapper of its setter."""
    variable._constraint = constraint


def marks_of(variable: Variable) -> dict[str, Any]:
    """The attributes that riemkit has set on a variable or a torch parameter."""
    return {name: mark for name, mark in vars(variable).items() if name.startswith("_riemkit_")}


_ASSIGN = keras.Variable.assign


def assign_unchecked(variable: Variable, value: Tensor) -> None:
    """Call `variable.assign`, past the wrapper that compares a value with its manifold."""
    (_ASSIGN if isinstance(variable, keras.Variable) else type(variable).assign)(variable, value)


def kernels(layer: keras.Layer) -> list[Variable]:
    """The weights of `layer` that LoRA adds to, or that quantization replaces."""
    found = (getattr(layer, n, None) for n in ("_kernel", "_embeddings", "reverse_embeddings"))
    return [weight for weight in found if isinstance(weight, keras.Variable)]


def trained_variables(optimizer: keras.optimizers.Optimizer) -> list[Variable]:
    """The variables that any Keras optimizer was built for."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.optimizers.Optimizer) -> list[Variable | None]:
    """The average of each of `trained_variables` under `use_ema`, and otherwise no entries."""
    return list(getattr(optimizer, "_model_variables_moving_average", []))


def call_counter(optimizer: keras.optimizers.Optimizer) -> Variable:
    """Calls of `apply`; unlike `iterations`, a variable under gradient accumulation too."""
    return optimizer._iterations


_DESERIALIZERS = (serialization_lib, saving_lib, keras.saving, keras.utils)
_SWAP = keras.callbacks.SwapEMAWeights
_WITH_LORA = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding, BaseConv)
TORCH_PARAMETERS = "_torch_params"  # On PyTorch, the submodule that holds a layer's weights.


def _on_torch(*names: str) -> list[tuple[Any, str]]:
    return [(keras.Layer, name) for name in names if keras.backend.backend() == "torch"]


# The functions that `wrap` can wrap, by what they do.
WRAPPABLE: dict[str, list[tuple[Any, str]]] = {
    "add_weight": [(keras.Layer, "add_weight")],
    "set_constraint": [(keras.Variable, "constraint")],
    "initialize_deferred": [(keras.Variable, "_deferred_initialize")],
    "assign": [(keras.Variable, "assign")],
    "set_weights": [(keras.Layer, "set_weights")],
    "load_model": [
        (saving_lib, "_load_model_from_fileobj"),
        (saving_lib, "_load_model_from_dir"),
        (legacy_h5_format, "load_model_from_hdf5"),
    ],
    "rebuild_layers": [
        (keras.Model, "from_config"),
        (keras.Sequential, "from_config"),
        (cloning, "_clone_sequential_model"),
        (cloning, "_clone_functional_model"),
        *((module, "deserialize_keras_object") for module in _DESERIALIZERS),
    ],
    "enable_lora": [(layer, "enable_lora") for layer in _WITH_LORA],
    "load_with_lora": [(layer, "load_own_variables") for layer in _WITH_LORA],
    "check_quantizable": [(keras.Layer, "_check_quantizable")],
    "make_train_function": [(keras.Model, "make_train_function")],
    "compile_from_config": [(keras.Model, "compile_from_config")],
    "check_finite": [(keras.optimizers.LossScaleOptimizer, "check_finite")],
    "write_back_state": [(keras.Model, "state_sync")] if keras.backend.backend() == "jax" else [],
    "apply_gradients": [(keras.optimizers.Optimizer, "apply")],
    "finalize_averages": [(keras.optimizers.Optimizer, "finalize_variable_values")],
    "swap_averages": [(_SWAP, "_tf_swap_variables"), (_SWAP, "_backend_swap_variables")],
    "keep_averages": [(_SWAP, "_tf_finalize_ema_values"), (_SWAP, "_backend_finalize_ema_values")],
    "list_parameters": _on_torch("_track_variables"),
    "change_parameters": _on_torch("_post_track_variable", "_post_untrack_variable"),
    "load_state_dict": _on_torch("_load_from_state_dict"),
    "convert_module": _on_torch("_apply"),
    "set_mode": _on_torch("train"),
    "reduce_layer": _on_torch("__reduce__"),
    "call_layer": _on_torch("__call__"),
}


def wrap(action: str, wrapper: Callable[..., Any]) -> None:
    """Have Keras call `wrapper(original, *args, **kwargs)` for each function of `action`.

    Of a property, the setter is wrapped. A class method gets its class as the first argument.
    """

    def wrapped(original: Any) -> Any:
        if isinstance(original, property):
            return original.setter(wrapped(original.fset))
        if inspect.ismethod(original):
            return classmethod(wrapped(original.__func__))
        return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    for owner, name in WRAPPABLE[action]:
        setattr(owner, name, wrapped(getattr(owner, name)))


def set_embedding_table(layer: keras.layers.Embedding, table: Variable) -> None:
    """Make `table` the weight that `layer.embeddings` returns and that the layer saves."""
    layer._embeddings = table


def is_inferring_shapes() -> bool:
    """Whether Keras is running a layer only for its shapes. On PyTorch the data may be all ones."""
    return symbolic_scope.in_symbolic_scope()


def in_layer_call() -> bool:
    """Whether a Keras layer is running, which hands its `training` on to those that it calls."""
    return global_state.get_global_attribute("current_call_ctx") is not None


def takes_training(layer: keras.Layer) -> bool:
    """Whether the `call` of `layer` has the argument `training`."""
    return layer._call_has_training_arg


def holds_layer(layer: keras.Layer, kind: type | tuple[type, ...]) -> bool:
    """Whether `layer`, or one at any depth inside it, is an instance of `kind`."""
    return any(isinstance(each, kind) for each in all_layers(layer))


def consumers(model_input: keras.KerasTensor) -> list[keras.Operation]:
    """The layers and operations that are applied to an `Input`."""
    return [node.operation for node in model_input._keras_history.operation._outbound_nodes]


def autocast_dtype() -> str | None:
    """The type in which the innermost running layer of a mixed policy computes, if any."""
    scope = autocast_scope.get_autocast_scope()
    return None if scope is None else scope.dtype


def copy_mask(source: Tensor, target: Tensor) -> None:
    """Give `target` the Keras mask of `source`, if it has one."""
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(target, mask)


# `attach(tensor, name, value)` and `attached(tensor, name)`, also for tensors without attributes.
attach, attached = tensor_attributes.set_tensor_attr, tensor_attributes.get_tensor_attr


def extend_layer_configs(key: str, record: Record, restore: Restore) -> None:
    """Make Keras serialize `record(layer)` under `key`, and call `restore` when it deserializes.

    `restore` runs after the layer is built and before it is compiled. A layer whose record is
    None is saved and loaded exactly as Keras does it. Keras has no public hook for this.
    """
    add_configs = serialization_lib.get_build_and_compile_config
    deserialize = serialization_lib.deserialize_keras_object

    def add_configs_and_record(obj: Any, config: dict[str, Any]) -> None:
        add_configs(obj, config)
        if isinstance(obj, keras.Layer) and (data := record(obj)):
            config[key] = data

    @functools.wraps(deserialize)
    def deserialize_and_restore(
        config: Any, custom_objects: Any = None, safe_mode: bool = True, **kwargs: Any
    ) -> Any:
        if not (isinstance(config, dict) and key in config):
            return deserialize(config, custom_objects, safe_mode, **kwargs)
        layer = deserialize(config | {"compile_config": None}, custom_objects, safe_mode, **kwargs)

        def restore_and_compile(data: dict[str, Any]) -> None:
            restore(layer, data)
            if config.get("compile_config"):
                layer.compile_from_config(config["compile_config"])

        # As Keras does, let the scopes of an enclosing call take precedence over the arguments.
        outer_objects = global_state.get_global_attribute("custom_objects_scope_dict", {})
        outer_mode = serialization_lib.in_safe_mode()
        with (
            keras.saving.custom_object_scope({**(custom_objects or {}), **outer_objects}),
            serialization_lib.SafeModeScope(safe_mode if outer_mode is None else outer_mode),
            serialization_lib.DeferredBuildScope() as queue,
        ):
            # Keras builds and compiles nested layers in order, once the outermost one exists.
            step = types.SimpleNamespace(compile_from_config=restore_and_compile)
            queue.defer_build(step, None, config[key])
        return layer

    serialization_lib.get_build_and_compile_config = add_configs_and_record
    for module in _DESERIALIZERS:
        module.deserialize_keras_object = deserialize_and_restore


def extend_h5_configs(key: str, record: Record, restore: Restore) -> None:
    """`extend_layer_configs` for the legacy `.h5` format, which has one record for the model."""
    describe, rebuild = saving_utils.model_metadata, saving_utils.model_from_config

    def describe_and_record(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        metadata = describe(model, *args, **kwargs)
        if data := record(model):
            metadata["model_config"][key] = data
        return metadata

    def rebuild_and_restore(config: Any, custom_objects: Any = None) -> Any:
        model = rebuild(config, custom_objects)
        if key in config:
            with keras.saving.custom_object_scope(custom_objects or {}):
                restore(model, config[key])
        return model

    saving_utils.model_metadata = describe_and_record
    saving_utils.model_from_config = rebuild_and_restore


def extend_cloning(record: Record, restore: Restore) -> None:
    """Make `keras.models.clone_model` restore each layer's record on its clone.

    Sequential and functional models are cloned layer by layer, without being serialized.
    """

    def extended(clone_model: Callable[..., keras.Model]) -> Callable[..., keras.Model]:
        @functools.wraps(clone_model)
        def clone_and_restore(model: keras.Model, clone_function: Any, **kwargs: Any) -> Any:
            pending = []

            def clone_layer(layer: Any) -> Any:
                clone = clone_function(layer)
                is_new = clone is not layer and isinstance(clone, keras.Layer)
                if is_new and isinstance(layer, keras.Layer) and (data := record(layer)):
                    pending.append((clone, data))
                return clone

            cloned = clone_model(model, clone_layer, **kwargs)
            for clone, data in pending:
                restore(clone, data)
            if pending and model.compiled:  # Keras built the optimizer before `restore` could run.
                cloned.compile_from_config(model.get_compile_config())
            return cloned

        return clone_and_restore

    cloning._clone_sequential_model = extended(cloning._clone_sequential_model)
    cloning._clone_functional_model = extended(cloning._clone_functional_model)


class OptimizerInternals(keras.optimizers.Optimizer):
    """Access to the state that Keras's base optimizer keeps, for one that has its own `apply`."""

    def _built_variables(self) -> list[Variable]:
        return trained_variables(self)

    def _positions(self, variables: list[Variable]) -> list[int]:
        """The index of each variable among those built; ValueError for a stranger."""
        self._check_variables_are_known(variables)
        return [self._get_variable_index(variable) for variable in variables]

    def _call_counter(self) -> Variable:
        return call_counter(self)

    def _has_schedule(self) -> bool:
        return isinstance(self._learning_rate, keras.optimizers.schedules.LearningRateSchedule)

    def _schedule(self) -> Any:
        """The schedule or function that gives the rate, or None if a variable holds it."""
        return self._learning_rate if callable(self._learning_rate) else None

    def _decays(self, variable: Variable) -> bool:
        return self._use_weight_decay(variable)

    def _moving_averages(self) -> dict[int, Variable]:
        """Under `use_ema`, the average of each variable that has one, by its index."""
        averages = moving_averages(self)
        return {i: average for i, average in enumerate(averages) if average is not None}

    def _gradient_accumulators(self) -> dict[int, Variable]:
        """Under gradient accumulation, the accumulator of each variable, by its index."""
        accumulates = self.gradient_accumulation_steps
        return dict(enumerate(self._accumulated_gradients)) if accumulates else {}

    def _add_state(
        self, variable: Variable, name: str, shape: tuple[int, ...], dtype: str, initial: float
    ) -> Variable:
        """Add state for `variable`, sharded like it on each axis that has the same size."""
        owner = getattr(variable, "path", variable.name).replace("/", "_").replace(":", "_")
        layout = _layout_for(variable, shape)

        @Computed
        def filled(shape: tuple[int, ...], dtype: str) -> Tensor:
            zeros = keras.ops.zeros(shape, dtype)
            return zeros + constant(initial, zeros) if initial else zeros

        return self.add_variable(shape, filled, dtype, name=f"{owner}_{name}", layout=layout)


def _layout_for(variable: Variable, shape: tuple[int, ...]) -> Any:
    layout = getattr(variable, "_layout", None)
    if layout is None or shape == tuple(variable.shape):
        return layout

    def kept(axes: Any) -> list[Any]:  # A layout may leave out its last axes.
        return [a if n == m else None for a, n, m in zip(axes, shape, variable.shape, strict=False)]

    if isinstance(layout, keras.distribution.TensorLayout):
        return keras.distribution.TensorLayout(kept(layout.axes), layout.device_mesh)
    if hasattr(layout, "spec"):  # JAX's NamedSharding.
        return type(layout)(layout.mesh, type(layout.spec)(*kept(layout.spec)))
    return None


class LossScaleInternals(keras.optimizers.LossScaleOptimizer):
    """Keras's loss scaler, with a hook for dividing a gradient by the scale."""

    def _divided(self, gradient: Any) -> Any:
        raise NotImplementedError

    def _unscale_grads(self, grads: list[Any], variables: list[Variable]) -> list[Any]:
        return [
            g if g is None or self._overwrite_variable_with_gradient(v) else self._divided(g)
            for g, v in zip(grads, variables, strict=True)
        ]

    def _step_with_known(self, finite: bool, grads: list[Any], variables: list[Variable]) -> None:
        """Keras's step without its `cond`, whose branches cannot assign variables on JAX."""
        if not finite:
            self._stateful_handle_non_finite_grads()
            return
        self.inner_optimizer.apply(self._unscale_grads(grads, variables), variables)
        self.step_counter.assign((self.step_counter + 1) % self.dynamic_growth_steps)
        if self.step_counter.numpy() == 0:
            self.dynamic_scale.assign(self.dynamic_scale * 2)
