"""What a Riemannian optimizer needs from the model that is compiled with it.

`lr_multipliers` and exclusions from weight decay go by names, and Keras gives the layers of a
subclassed model new automatic names whenever it rebuilds one. So such a model is saved with the
names that it had. And `fit` must trace its step again when an option has changed. On
PyTorch it gives tables sparse gradients, which only a Riemannian optimizer takes.
"""

import re
import weakref
from collections.abc import Callable
from typing import Any

import keras

from riemkit.backend import native
from riemkit.backend.keras_internals import all_layers, extend_layer_configs, set_path, wrap
from riemkit.optimizers._arguments import opening_stored
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._saved import loading_into

# The key of the record in a serialized model, beside "config" and "compile_config".
KEY = "riemkit_names"

_has_saved_names: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def extend_keras() -> None:
    """Make Keras models do what this module describes."""
    extend_layer_configs(KEY, _record_names, _restore_names)
    wrap("compile_from_config", _compile_from_config)
    wrap("make_train_function", _make_train_function if native.compiles else _with_sparse_lookups)


def _riemannian(optimizer: Any) -> list[RiemannianOptimizer]:
    """`optimizer` if it is Riemannian, or those that are within a wrapper."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _riemannian(optimizer.inner_optimizer)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return [found for inner in optimizer.optimizers for found in _riemannian(inner)]
    return [optimizer] if isinstance(optimizer, RiemannianOptimizer) else []


def _record_names(model: keras.Layer) -> dict[str, Any] | None:
    if not any(each._goes_by_names() for each in _riemannian(getattr(model, "optimizer", None))):
        return None
    return {
        "layers": [[type(layer).__name__, layer.name] for layer in all_layers(model)],
        "weights": [[list(weight.shape), weight.path] for weight in model.weights],
    }


def _restore_names(model: keras.Layer, record: dict[str, Any]) -> None:
    """Name the layers and weights as they were saved, if the model has the same ones."""
    layers, weights = all_layers(model), model.weights
    has_layers = [type(layer).__name__ for layer in layers] == [c for c, _ in record["layers"]]
    has_weights = [list(weight.shape) for weight in weights] == [s for s, _ in record["weights"]]
    if has_layers:
        for layer, (_, name) in zip(layers, record["layers"], strict=True):
            layer.name = name
    if has_weights:
        for weight, (_, path) in zip(weights, record["weights"], strict=True):
            set_path(weight, path)
    if has_weights if weights else has_layers:
        _has_saved_names.add(model)


def _compile_from_config(
    original: Callable[..., None], model: keras.Model, config: dict[str, Any]
) -> None:
    with opening_stored(), loading_into(model):
        original(model, config)
    if model in _has_saved_names:
        return
    for optimizer in _riemannian(getattr(model, "optimizer", None)):
        for key in optimizer._unrecorded_keys():
            if _depends_on_numbering(key, model):
                optimizer._refuse_steps(
                    "lr_multipliers",
                    f"The key {key!r} of `lr_multipliers` goes by the automatic number of a layer, "
                    "which was not saved with this model. Set `optimizer.lr_multipliers` again, "
                    f"for the weights {[weight.path for weight in model.trainable_weights]}.",
                )


def _depends_on_numbering(key: str, model: keras.Model) -> bool:
    """Whether `key` would match other weights if Keras had numbered the layers otherwise."""
    automatic = {
        layer.name
        for owner in all_layers(model)
        if not hasattr(owner, "operations") and not isinstance(owner, keras.Sequential)
        for layer in all_layers(owner)[1:]
        if re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower().replace("_", "")
    }

    def matches(path: str) -> bool:
        return re.search(key, path) is not None

    def renumbered(path: str) -> str:
        return "/".join(
            re.sub(r"(_\d+)?$", "_#", p, count=1) if p in automatic else p for p in path.split("/")
        )

    paths = [weight.path for weight in model.weights] + [name + "/" for name in automatic]
    return any(matches(path) != matches(renumbered(path)) for path in paths)


def _make_train_function(
    original: Callable[..., Any], model: keras.Model, force: bool = False
) -> Any:
    """Have the step made anew as soon as an option differs from what it was traced with."""
    previous = model.train_function
    result, step = original(model, force), model.train_function
    optimizers = _riemannian(getattr(model, "optimizer", None))
    if step is previous or not optimizers:
        return result

    def settings() -> list[Any]:
        return [(each._settings(), each._schedule()) for each in optimizers]

    def train_function(*args: Any, **kwargs: Any) -> Any:
        nonlocal step
        if settings() != traced:
            step = None  # JAX would find the old trace again for as long as it is held.
            model.make_train_function(force=True)
        return (step or model.train_function)(*args, **kwargs)

    traced, model.train_function = settings(), train_function
    return result


def _with_sparse_lookups(
    original: Callable[..., Any], model: keras.Model, force: bool = False
) -> Any:
    """Have tables get sparse gradients, unless a user's own code may expect dense ones."""
    previous = model.train_function
    result, step = original(model, force), model.train_function
    optimizers = _riemannian(getattr(model, "optimizer", None))
    is_standard = getattr(model.train_step, "__func__", None) is keras.Model.train_step and all(
        type(each).apply is RiemannianOptimizer.apply for each in optimizers
    )
    if step is previous or not (optimizers and is_standard):
        return result

    def train_function(*args: Any, **kwargs: Any) -> Any:
        with native.sparse_lookups():
            return step(*args, **kwargs)

    model.train_function = train_function
    return result
