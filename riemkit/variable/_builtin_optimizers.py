"""Keep tagged weights on their manifolds under Keras's own optimizers, `fit` and `SwapEMAWeights`.

Those optimizers call a weight's constraint after each step. The wrappers here cover what that
leaves out. Each takes Keras's function as its first argument, and leaves untagged weights to it.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from riemkit.backend import Variable, native
from riemkit.backend.keras_internals import stored_dtype, trained_variables, wrap
from riemkit.manifolds import Manifold
from riemkit.variable._averages import Optimizer, replace_averages, swap_averages, write_averages
from riemkit.variable._guards import Original
from riemkit.variable._projection import project_unchecked, unchecked_assignments
from riemkit.variable._tags import (
    assigned_manifold,
    confining_manifold,
    described,
    is_table,
    tagged_manifold,
)

# For a model, the assigned manifolds by the ids of its weights, when its training step was made.
_traced: weakref.WeakKeyDictionary[keras.Model, dict[int, Manifold]] = weakref.WeakKeyDictionary()


def extend_keras() -> None:
    """Install the wrappers."""
    wrap("make_train_function", _make_train_function)
    wrap("apply_gradients", _apply)
    wrap("finalize_averages", _finalize)
    wrap("swap_averages", functools.partial(_in_callback, swap_averages))
    wrap("keep_averages", functools.partial(_in_callback, replace_averages))


def _make_train_function(original: Original, model: keras.Model, force: bool = False) -> Any:
    """Make the step anew if a manifold has changed, as a compiled step holds the constraints."""
    weights = model.weights
    project_unchecked(weights)
    manifolds = {id(weight): m for weight in weights if (m := assigned_manifold(weight))}
    if manifolds != _traced.get(model, {}):
        _traced[model], force = manifolds, True
    return original(model, force)


def _apply(
    original: Original,
    optimizer: Optimizer,
    grads: Sequence[Any],
    trainable_variables: Iterable[Variable] | None = None,
) -> Any:
    given = None if trainable_variables is None else list(trainable_variables)
    variables = trained_variables(optimizer) if given is None else given
    if any(map(is_table, variables)):
        grads = list(map(native.for_keras_optimizer, grads))
    confined = [v for v in variables if _is_confined(v)]
    for variable in confined:
        if (dtype := stored_dtype(variable)) in ("float16", "bfloat16"):
            raise ValueError(
                f"{type(optimizer).__name__} would lose every short step of {described(variable)} "
                f"on {confining_manifold(variable)!r} by rounding it to {dtype}. Use a Riemannian "
                "optimizer, or float32 weights, which a mixed-precision policy has."
            )
    if not (confined or optimizer.ema_overwrite_frequency):
        return original(optimizer, grads, given)
    with unchecked_assignments():
        result = original(optimizer, grads, given)
        if optimizer.use_ema and optimizer.ema_overwrite_frequency:
            # Keras overwrites every weight, but constrains only those that had a gradient.
            moved = {id(v) for v, grad in zip(variables, grads, strict=False) if grad is not None}
            for variable in trained_variables(optimizer):
                if id(variable) not in moved and (manifold := confining_manifold(variable)):
                    variable.assign(manifold.ensure_on_manifold(native.read(variable)))
    return result


def _is_confined(variable: Any) -> bool:
    return hasattr(variable, "constraint") and confining_manifold(variable) is not None


def _finalize(original: Original, optimizer: Optimizer, var_list: Sequence[Variable]) -> None:
    if any(map(_is_confined, trained_variables(optimizer))):
        write_averages(optimizer, var_list)
    else:
        original(optimizer, var_list)


def _in_callback(
    action: Callable[[Optimizer], None], original: Original, callback: Any, optimizer: Optimizer
) -> None:
    if any(map(tagged_manifold, trained_variables(optimizer))):
        action(optimizer)
    else:
        original(callback, optimizer)
