"""Keep a tagged weight on its manifold when Keras creates, assigns, adapts or quantizes it.

Each private function wraps one of Keras's, which it takes as its first argument, and leaves
untagged weights to it.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import keras

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.keras_internals import kernels, marks_of, wrap
from riemkit.variable._initializer import ManifoldInitializer, Projected
from riemkit.variable._large_tables import is_large
from riemkit.variable._projection import (
    can_project,
    checks,
    is_float,
    on_manifold_of,
    project_all,
    project_unchecked,
    unchecked_assignments,
)
from riemkit.variable._registry import require_assignable
from riemkit.variable._tags import (
    OnManifold,
    confining_manifold,
    described,
    is_unchecked,
    mark_constructed,
    mark_lora,
    mark_unchecked,
    set_tag,
    tagged_manifold,
)

Original = Callable[..., Any]

_RELEASE = "To give up the manifold, call assign_to_manifold(variable, Euclidean()) first."


def extend_keras() -> None:
    """Install the wrappers."""
    wrap("set_constraint", _set_constraint)
    wrap("add_weight", _add_weight)
    wrap("initialize_deferred", _initialize_deferred)
    wrap("assign", _assign)
    wrap("set_weights", _set_weights)
    wrap("load_model", _load_model)
    wrap("load_state_dict", _load_state_dict)
    wrap("write_back_state", _write_back_state)
    wrap("enable_lora", _enable_lora)
    wrap("load_with_lora", _load_with_lora)
    wrap("check_quantizable", _check_quantizable)


def guard_tf_variable(var: Variable) -> None:
    """Make `assign`, `assign_add` and `assign_sub` of one `tf.Variable` keep to its manifold."""
    reference = weakref.ref(var)  # So that the variable is freed as soon as it is dropped.

    def guarded(name: str, keyword: str, result: Callable[[Variable, Any], Any]) -> Original:
        def method(*args: Any, **kwargs: Any) -> Any:
            own: Any = reference()
            if checks.get() != "now" or not confining_manifold(own):
                return getattr(type(own), name)(own, *args, **kwargs)
            value, args = (args[0], args[1:]) if args else (kwargs.pop(keyword), args)
            return type(own).assign(own, on_manifold_of(own, result(own, value)), *args, **kwargs)

        return native.no_autograph(method)

    var.assign = guarded("assign", "value", lambda _, value: value)
    var.assign_add = guarded("assign_add", "delta", operator.add)
    var.assign_sub = guarded("assign_sub", "delta", operator.sub)


def _set_constraint(original: Original, var: Variable, constraint: Any) -> None:
    if isinstance(constraint, OnManifold):
        require_assignable(var, constraint.manifold)
        set_tag(var, constraint, skip_projection=not is_float(var))
        return
    if manifold := confining_manifold(var):
        raise ValueError(
            f"{described(var)} has the constraint OnManifold({manifold!r}), and would leave that "
            f"manifold with {constraint!r} in its place. {_RELEASE}"
        )
    was_tagged = tagged_manifold(var) is not None
    original(var, constraint)
    if was_tagged:
        native.set_constraint(var, constraint)


def _add_weight(original: Original, /, *args: Any, **kwargs: Any) -> Variable:
    weight = original(*args, **kwargs)
    mark_constructed(weight)
    # The points of a `ManifoldInitializer` are taken as they are, until training checks them.
    initializer = kwargs.get("initializer")
    if is_unchecked(weight) and not isinstance(initializer, ManifoldInitializer):
        manifold, shape = weight.constraint.manifold, tuple(weight.shape)
        if isinstance(initializer, Projected) and is_large(manifold, shape):
            return weight  # Likewise, as a second pass would take longer than making it.
        if manifold.check_shape(shape) and can_project(weight):
            project_all([(weight, manifold)])
    return weight


def _initialize_deferred(original: Original, var: Variable) -> None:
    original(var)
    if isinstance(var.constraint, OnManifold):  # For the backend's variable that it has now.
        native.set_constraint(var, var.constraint)
        for alias in native.aliases(var)[1:]:
            alias.__dict__.update(marks_of(var))


def _assign(original: Original, var: Variable, value: Any) -> Tensor:
    if confining_manifold(var) and is_float(var):
        if checks.get() == "now":
            value = on_manifold_of(var, value)
        elif checks.get() == "before training":
            mark_unchecked(var)
    return original(var, value)


def _set_weights(original: Original, layer: keras.Layer, weights: Any) -> None:
    """Check every value before any is assigned."""
    variables = layer.weights
    if len(variables) != len(weights) or not any(map(confining_manifold, variables)):
        return original(layer, weights)
    weights = list(map(on_manifold_of, variables, weights))
    with unchecked_assignments():
        return original(layer, weights)


def _load_model(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A loaded model gives the outputs that it gave, even with a weight that was not projected."""
    with unchecked_assignments("before training"):
        return original(*args, **kwargs)


def _load_state_dict(original: Original, layer: keras.Layer, /, *args: Any) -> None:
    """PyTorch's loading, too, stores values as they are."""
    for weight in filter(confining_manifold, layer.weights):
        mark_unchecked(weight, is_float(weight))
    original(layer, *args)


def _write_back_state(original: Original, model: keras.Model) -> None:
    """On JAX, Keras assigns every weight after each epoch or single batch, even to predict."""
    with unchecked_assignments():
        original(model)


def _enable_lora(original: Original, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
    for kernel in kernels(layer):
        if manifold := confining_manifold(kernel):
            raise ValueError(
                f"LoRA would take {described(kernel)} off {manifold!r}, where its OnManifold "
                f"constraint keeps it. Train that weight itself. {_RELEASE}"
            )
    original(layer, *args, **kwargs)
    for kernel in kernels(layer):
        mark_lora(kernel)


def _load_with_lora(original: Original, layer: keras.Layer, store: Any) -> None:
    """Keras loads the merged kernel, and zero factors. Projected, those would add to it."""
    if not (layer.lora_enabled and checks.get() == "now"):
        return original(layer, store)
    with unchecked_assignments("before training"):
        original(layer, store)
    return project_unchecked(w for w in layer.weights if not w.name.startswith("lora_"))


def _check_quantizable(
    original: Original, layer: keras.Layer, config: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """With NotImplementedError, `model.quantize` skips the layer and reports that."""
    for kernel in kernels(layer) if config.mode != "float8" else []:  # That mode keeps the kernel.
        if manifold := confining_manifold(kernel):
            raise NotImplementedError(
                f"Quantization would take {described(kernel)} off {manifold!r}, where its "
                f"OnManifold constraint keeps it. {_RELEASE}"
            )
    return original(layer, config, *args, **kwargs)
