"""Show the weights of a Keras layer to PyTorch, under keys that every instance of the layer has.

Keras keeps them in a `ParameterDict` by their paths, which hold automatic names such as `dense_3`.
It also does not notice when PyTorch replaces a parameter there, or changes its dtype.
"""

import functools
import itertools
import re
from typing import Any

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from riemkit.backend.keras_internals import (
    TORCH_PARAMETERS,
    all_layers,
    backing,
    is_deferred,
    marks_of,
    set_backing,
)

# The key of an empty parameter that stands for the weights of a layer until it is built.
UNBUILT = "unbuilt"


class Weights(torch.nn.ParameterDict):
    """The parameters of a layer and of its sublayers.

    Attributes:
        variables: The Keras variable of each parameter that has one.
        is_waiting: Whether the layer has weights yet to build. The dict then holds either the
            parameter `UNBUILT`, or loaded values that the new weights will take.
    """

    def __init__(self, parameters: dict[str, Any], variables: dict[str, keras.Variable]) -> None:
        super().__init__(parameters)
        self.variables, self.is_waiting = variables, False


def weights_of(layer: keras.Layer) -> Weights | None:
    """The `Weights` of `layer`, or None if it has Keras's own dict or none."""
    weights = layer._modules.get(TORCH_PARAMETERS)
    return weights if isinstance(weights, Weights) else None


def parameters_of(layer: keras.Layer) -> dict[str, torch.nn.Parameter]:
    """What holds each weight that `layer` has so far, by its key."""
    return {key: backing(variable) for key, variable in _by_key(layer).items()}


def track(layer: keras.Layer) -> None:
    """List the weights that `layer` has now. If it was waiting for them, that ends."""
    old = weights_of(layer)
    if any(map(is_deferred, layer.variables)) or (old is not None and _must_wait(layer, old)):
        return
    if old is None or not old.is_waiting:
        _list_variables(layer)
        return
    for inner in reversed(all_layers(layer)[1:]):
        if weights_of(inner) is not None:
            track(inner)
    variables = _by_key(layer)
    if UNBUILT in old:
        for variable in variables.values():
            if not old[UNBUILT].requires_grad:
                backing(variable).requires_grad_(False)
        _replace_placeholder(layer, list(map(backing, variables.values())))
        _list_variables(layer)
    else:
        _require_fitting(layer, old, variables)
        for key, variable in variables.items():
            old[key].data = old[key].data.to(backing(variable))
            old[key].requires_grad &= variable.trainable
        adopt(layer, dict(old))


def wait(layer: keras.Layer, loaded: dict[str, torch.nn.Parameter] | None = None) -> None:
    """Note that `layer` has weights yet to build, and the values that they are to take, if any."""
    _watch_optimizers()
    if loaded is None:
        weights = Weights(parameters_of(layer) | {UNBUILT: torch.empty(0)}, _by_key(layer))
    else:
        _replace_placeholder(layer, list(loaded.values()))
        weights = Weights(loaded, {})
    weights.is_waiting = True
    _install(layer, weights)


def adopt(layer: keras.Layer, parameters: dict[str, torch.nn.Parameter]) -> None:
    """Make `parameters` hold the weights of `layer`, with their tags."""
    for key, variable in _by_key(layer).items():
        vars(parameters[key]).update(marks_of(backing(variable)) | marks_of(parameters[key]))
        set_backing(variable, parameters[key])
    for each in all_layers(layer):
        if each is layer or ((weights := weights_of(each)) is not None and not weights.is_waiting):
            _list_variables(each)


def follow_parameters(layer: keras.Layer, _incompatible_keys: Any = None) -> None:
    """Give the variables of `layer` what PyTorch has put in the place of their parameters."""
    if (weights := weights_of(layer)) is not None and not weights.is_waiting:
        adopt(layer, dict(weights))


def rename_paths(layer: keras.Layer, state: dict[str, Any], prefix: str) -> None:
    """Change the keys under `prefix` that are Keras's paths, as earlier versions saved them."""
    paths = [key.removeprefix(prefix) for key in state if key.startswith(prefix) and "/" in key]
    names = [path.rpartition("/")[2] for path in paths]
    keys = {variable.path: key for key, variable in _by_key(layer).items()}
    for path, name in zip(paths, names, strict=True):
        key = name if names.count(name) == 1 else keys.get(path, path)
        state[prefix + key] = state.pop(prefix + path)


def _must_wait(layer: keras.Layer, weights: Weights) -> bool:
    return weights.is_waiting and not layer.built


def _by_key(layer: keras.Layer) -> dict[str, keras.Variable]:
    """The variables by their names. Those of one name are numbered in the layer's order."""
    found: dict[str, keras.Variable] = {}
    for variable in layer.variables:
        name = re.sub(r"^variable_\d+$", "variable", variable.name).replace(".", "_")
        keys = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        found[next(k for k in keys if k not in found and k not in _TAKEN)] = variable
    return found


_TAKEN = {UNBUILT, *dir(Weights({}, {}))}


def _list_variables(layer: keras.Layer) -> None:
    _install(layer, Weights(parameters_of(layer), _by_key(layer)))


def _install(layer: keras.Layer, weights: Weights) -> None:
    if weights_of(layer) is None:
        layer.register_load_state_dict_post_hook(follow_parameters)  # For `assign=True`.
    setattr(layer, TORCH_PARAMETERS, weights)


def _require_fitting(layer: keras.Layer, loaded: Weights, variables: dict[str, Any]) -> None:
    given, needed = ({k: tuple(d[k].shape) for k in sorted(d)} for d in (loaded, variables))
    if given != needed:
        raise RuntimeError(
            f"{type(layer).__name__} {layer.name!r} has built weights of the shapes {needed}, but "
            f"load_state_dict gave it {given}. Make it with the arguments, and call it on the "
            "input shape, of the layer that was saved."
        )


def _replace_placeholder(layer: keras.Layer, parameters: list[torch.nn.Parameter]) -> None:
    """Note on the parameter `UNBUILT` what an optimizer that has it ought to have."""
    if (weights := weights_of(layer)) is not None and UNBUILT in weights:
        weights[UNBUILT]._riemkit_stood_for = (f"{type(layer).__name__} {layer.name!r}", parameters)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_built_weights)


def _require_built_weights(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for name, parameters in filter(None, (vars(p).get("_riemkit_stood_for") for p in held)):
        if {id(p) for p in parameters if p.requires_grad} - set(map(id, held)):
            raise RuntimeError(
                f"This {type(optimizer).__name__} was made before {name} had built its weights, "
                "so it would not train them. Call the module on a batch, or call "
                "layer.build(input_shape), before you make the optimizer."
            )
