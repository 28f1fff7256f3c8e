"""Make riemkit's layers, and Keras layers that hold them, behave as PyTorch's own modules do.

A Keras layer is a `torch.nn.Module`, but it ignores `train()`, `to()` and `double()`, and a copy of
it has other parameters than the copy of its optimizer. Each wrapper here takes Keras's function as
its first argument, and leaves other layers to it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import torch
from torch.nn.modules.module import register_module_module_registration_hook

from riemkit.backend._torch._weights import (
    UNBUILT,
    adopt,
    follow_parameters,
    parameters_of,
    rename_paths,
    track,
    wait,
    weights_of,
)
from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import (
    TORCH_PARAMETERS,
    all_layers,
    backing,
    in_layer_call,
    is_inferring_shapes,
    set_backing,
    takes_training,
    wrap,
)

Original: TypeAlias = Callable[..., Any]
Predicate: TypeAlias = Callable[[keras.Layer], bool]

_IN_MODULE = "_riemkit_in_module"  # Set on the layers that a plain PyTorch module holds.


def extend_layers(is_ours: Predicate, prepare: Predicate) -> None:
    """Install the wrappers. The arguments are those of `Backend.extend_layers`."""

    def for_ours(wrapper: Original) -> Original:
        def choose(original: Original, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
            if _IN_MODULE in vars(layer) or is_ours(layer):
                return wrapper(original, layer, *args, **kwargs)
            return original(layer, *args, **kwargs)

        return choose

    def register(parent: torch.nn.Module, name: str, child: Any) -> None:
        if isinstance(child, keras.Layer) and _is_owner(parent, name, child) and is_ours(child):
            _join_module(child, prepare(child))

    register_module_module_registration_hook(register)
    wrap("list_parameters", for_ours(lambda _, layer: track(layer)))
    wrap("change_parameters", for_ours(_change_parameters))
    wrap("load_state_dict", for_ours(_load))
    wrap("convert_module", for_ours(_convert))
    wrap("set_mode", for_ours(_train))
    wrap("reduce_layer", for_ours(_reduce))
    call = for_ours(_call)

    def call_if_needed(original: Original, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if _IN_MODULE in vars(layer) or _is_narrowed(layer):  # Quicker to tell than `is_ours`.
            return call(original, layer, *args, **kwargs)
        return original(layer, *args, **kwargs)

    wrap("call_layer", call_if_needed)


def _is_owner(parent: torch.nn.Module, name: str, child: keras.Layer) -> bool:
    """Whether `parent` is a user's module: not Keras's, nor the wrapper that `fit` may add."""
    is_wrapper = name in ("module", "_orig_mod") and type(parent).__module__.startswith("torch.")
    return not (isinstance(parent, keras.Layer) or (is_wrapper and isinstance(child, keras.Model)))


def _join_module(layer: keras.Layer, has_unbuilt_weights: bool) -> None:
    for each in all_layers(layer):
        vars(each)[_IN_MODULE] = True
        if each.built:
            track(each)
    weights = weights_of(layer)
    if has_unbuilt_weights and not (weights is not None and weights.is_waiting):
        wait(layer)
    elif weights is None and layer.variables:  # It has none to build, but holds a curvature.
        track(layer)


def _change_parameters(_: Original, layer: keras.Layer, _variable: keras.Variable) -> None:
    if hasattr(layer, TORCH_PARAMETERS):
        track(layer)


def _load(
    original: Original, layer: keras.Layer, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """An unbuilt layer keeps what it is given, for the weights that its first call builds."""
    own = f"{prefix}{TORCH_PARAMETERS}."
    rename_paths(layer, state, own)
    given = {key.removeprefix(own): value for key, value in state.items() if key.startswith(own)}
    if given and UNBUILT not in given and not layer.built:
        device = _device_of(layer, None)
        device = None if device is None or device.type == "meta" else device
        parameters = {
            key: torch.nn.Parameter(torch.empty_like(x, device=device), x.is_floating_point())
            for key, x in given.items()
        }
        # A weight that exists already, as a curvature does, may be shared with another layer.
        existing = parameters_of(layer).items()
        parameters |= {k: p for k, p in existing if k in given and p.shape == given[k].shape}
        wait(layer, parameters)
    original(layer, state, prefix, *rest)


def _convert(
    original: Original, layer: keras.Layer, function: Any, *args: Any, **kwargs: Any
) -> Any:
    """Follow `to`, `double` and their like, which apply `function` to each parameter."""
    for each in all_layers(layer):
        if keras.backend.is_float_dtype(old := each.variable_dtype):
            new = dtype_of(function(torch.empty(0, dtype=getattr(torch, old))))
            if new != old:
                with _keeping_float64():
                    each.dtype_policy = new
    if layer.built and weights_of(layer) is None:
        track(layer)
    result = original(layer, function, *args, **kwargs)
    follow_parameters(layer)
    return result


def _train(original: Original, layer: keras.Layer, mode: bool = True) -> keras.Layer:
    if not isinstance(layer, keras.Model):  # Which Keras's exports switch back and forth.
        vars(layer)[_IN_MODULE] = True
    for each in all_layers(layer):  # Those in a list are no submodules.
        each.training = mode
    return original(layer, mode)


def _call(original: Original, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    first = next(iter(keras.tree.flatten((args, kwargs.get("inputs")))))
    in_module = _IN_MODULE in vars(layer)
    if in_layer_call() or is_inferring_shapes() or isinstance(first, keras.KerasTensor):
        in_module = False  # Keras is in charge.
    # `predict` passes no `training` to a model whose `call` lacks it.
    can_tell = takes_training(layer) or not isinstance(layer, keras.Model)
    if in_module and can_tell and kwargs.get("training") is None:
        kwargs["training"] = layer.training
    scopes = [_keeping_float64] if _is_narrowed(layer) else []
    if in_module:
        scopes += _module_scopes(layer, first)
    if scopes:
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope())
            outputs = original(layer, *args, **kwargs)
    else:  # `torch.compile` can then keep one graph.
        outputs = original(layer, *args, **kwargs)
    if in_module and (weights := weights_of(layer)) is not None and weights.is_waiting:
        track(layer)  # Keras does not, for a layer that it could build only by running it.
    return outputs


def _module_scopes(layer: keras.Layer, first_input: Any) -> list[Callable[[], Any]]:
    """What it takes to run on the device of the parameters, and with those that PyTorch holds."""
    scopes: list[Callable[[], Any]] = []
    if (weights := weights_of(layer)) is not None:
        swapped = [(v, weights[k]) for k, v in weights.variables.items()]
        if swapped := [(v, tensor) for v, tensor in swapped if tensor is not backing(v)]:
            scopes.append(functools.partial(_holding, swapped))
    device = _device_of(layer, first_input)
    if device is not None and device != keras.ops.zeros(()).device:
        scopes.append(functools.partial(keras.device, str(device)))
    return scopes


def swapped_weight(layer: keras.Layer, weight: keras.Variable) -> torch.Tensor | None:
    """What `torch.func.functional_call` was given for `weight`, unless `_call` has seen to it."""
    if in_layer_call() or (weights := weights_of(layer)) is None:
        return None
    return None if weights[weight.name] is backing(weight) else weights[weight.name]


def _device_of(layer: keras.Layer, first_input: Any) -> torch.device | None:
    weights: Any = weights_of(layer) or {}
    tensors = [*(weights[key] for key in weights if key != UNBUILT), first_input]
    return next((tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)), None)


@contextlib.contextmanager
def _holding(pairs: list[tuple[keras.Variable, torch.Tensor]]) -> Iterator[None]:
    """A scope in which variables hold the tensors that `torch.func.functional_call` was given."""
    before = [(variable, backing(variable)) for variable, _ in pairs]
    try:
        for pair in pairs:
            set_backing(*pair)
        yield
    finally:
        for pair in before:
            set_backing(*pair)


def _is_narrowed(layer: keras.Layer) -> bool:
    """Whether `layer` is in float64, which Keras would turn into float32."""
    return keras.config.x64_mode() == "off" and layer.compute_dtype == "float64"


@contextlib.contextmanager
def _keeping_float64() -> Iterator[None]:
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        keras.config.set_x64_mode(before)


def _reduce(original: Original, layer: keras.Layer) -> tuple[Any, ...]:
    """Copy and pickle the parameters as such, so that they stay those of a copied optimizer."""
    if not (_IN_MODULE in vars(layer) or _is_narrowed(layer)):
        return original(layer)
    parts = [part for each in all_layers(layer) for part in (each, getattr(each, "manifold", each))]
    classes = {type(part).__name__: type(part) for part in parts}  # As in PyTorch, unregistered.
    if isinstance(layer, keras.Model):  # It may have an optimizer too.
        make = original(layer)
    else:
        config = keras.saving.serialize_keras_object(layer)
        make = keras.saving.deserialize_keras_object, (config, None, False)
    weights = weights_of(layer)
    parameters = None if weights is None else dict(weights)
    is_waiting = weights is not None and weights.is_waiting
    in_module = _IN_MODULE in vars(layer)
    return rebuild, (*make, classes, parameters, is_waiting, in_module, layer.training)


def rebuild(
    make: Callable[..., keras.Layer],
    args: tuple[Any, ...],
    classes: dict[str, type],
    parameters: dict[str, torch.nn.Parameter] | None,
    is_waiting: bool,
    in_module: bool,
    training: bool,
) -> keras.Layer:
    """The layer `make(*args)`, with the given parameters and mode. Pickles name this function."""
    with _keeping_float64(), keras.saving.custom_object_scope(classes):
        layer = make(*args)
    if in_module:
        _join_module(layer, has_unbuilt_weights=False)
        layer.train(training)
    if parameters is not None:
        adopt(layer, parameters)
    if is_waiting:
        wait(layer, parameters)
    return layer
