"""Keep Keras's models from changing an input before one of riemkit's layers sees it.

A model rounds floats to its policy's type, and narrows 64-bit integers without a check. No layer
can tell afterwards, so importing riemkit wraps the methods of `keras.Model` that take data. They
act as before on a model that has none of riemkit's layers.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import consumers, holds_layer
from riemkit.layers._base import GeometricLayer
from riemkit.layers._embedding import ManifoldEmbedding
from riemkit.layers._precision import is_16_bit, rounded_reversibly, unrounded
from riemkit.layers.hyperbolic._graph import HyperbolicGraphConv

_TAKE_IDS = (ManifoldEmbedding, HyperbolicGraphConv)
_TAKE_DATA = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def extend_models() -> None:
    """Wrap `__call__`, and the methods that train, evaluate and predict."""
    keras.Model.__call__ = _guarding_call(keras.Model.__call__)
    for name in _TAKE_DATA:
        setattr(keras.Model, name, _checking_data(getattr(keras.Model, name)))


def _guarding_call(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def guarded(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if args and holds_layer(model, _TAKE_IDS):
            args = (_checked_ids(model, args[0], is_call=True), *args[1:])
        if is_16_bit(model.compute_dtype) and holds_layer(
            model, (GeometricLayer, ManifoldEmbedding)
        ):
            protect = functools.partial(_protected, model)
            args, kwargs = keras.tree.map_structure(protect, (args, kwargs))
        return call(model, *args, **kwargs)

    return guarded


def _checking_data(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(model: keras.Model, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if holds_layer(model, _TAKE_IDS):
            if inspect.isgenerator(x):
                x = (_checked_batch(model, batch) for batch in x)
            else:
                _checked_ids(model, x)
        return method(model, x, *args, **kwargs)

    return checked


def _protected(model: keras.Model, x: Any) -> Any:
    """An argument of a 16-bit model, in a form from which riemkit's layers get all its bits."""
    if not (ops.is_tensor(x) or isinstance(x, np.ndarray)):
        return x
    if isinstance(model, keras.Sequential):
        model.autocast = False  # As in a functional model, each layer then casts its own input.
        if isinstance(model.layers[0], GeometricLayer):
            return model.layers[0]._full_precision_input(x)
    if isinstance(model, keras.Sequential | keras.Function):
        return unrounded(x)
    return rounded_reversibly(model, x)


def _checked_batch(model: keras.Model, batch: Any) -> Any:
    _checked_ids(model, batch[0] if isinstance(batch, tuple | list) else batch)
    return batch


def _checked_ids(model: keras.Model, x: Any, *, is_call: bool = False) -> Any:
    """The input `x` of a model that takes ids, unless converting it would change a number.

    In a direct call, unlike in `fit`, a tensor is converted only to the type of its `Input`.
    """
    if isinstance(x, list | tuple) and not all(hasattr(part, "shape") for part in x):
        return x
    parts, declared = keras.tree.flatten(x), list(getattr(model, "inputs", None) or [])
    if isinstance(x, dict) and (named := {each.name: each for each in declared}).keys() >= x.keys():
        declared = keras.tree.flatten({key: named[key] for key in x})
    if len(declared) != len(parts):
        declared = [None] * len(parts)
    checked = list(map(functools.partial(_checked_part, model, is_call), parts, declared))
    is_same = all(new is old for new, old in zip(checked, parts, strict=True))
    return x if is_same else keras.tree.pack_sequence_as(x, checked)


def _checked_part(
    model: keras.Model, is_call: bool, x: Any, declared: keras.KerasTensor | None
) -> Any:
    if not hasattr(x, "__array__") or isinstance(x, keras.KerasTensor):
        return x
    target = declared.dtype if declared is not None and "int" in declared.dtype else None
    if ops.is_tensor(x):
        if is_call and target in (None, dtype_of(x)):
            return x
        if not native.is_concrete(x):
            return x if target in (None, dtype_of(x)) else _marked(x, declared)
    values = ops.convert_to_numpy(x) if ops.is_tensor(x) else np.asarray(x)
    if values.dtype.kind in "iu" and target in (None, "int64", "uint64") and _narrows_integers():
        target = "int32" if values.dtype.itemsize == 8 else None
    if target and values.dtype.kind in "iuf":
        _require_exact(values, target, model)
    return x


def _narrows_integers() -> bool:
    with native.constant_folding():
        return dtype_of(ops.convert_to_tensor(np.zeros(0, "int64"))) != "int64"


def _require_exact(values: np.ndarray, dtype: str, model: keras.Model) -> None:
    with np.errstate(invalid="ignore"):
        changes = values.astype(dtype) != values
    if changes.any():
        raise ValueError(
            f"The input of model {model.name!r} holds {values[changes][0]}, which Keras would turn "
            f"into another number as {dtype}, and so into another id of a ManifoldEmbedding "
            "or a graph layer. Number the ids from 0, with whole numbers."
        )


def _marked(x: Tensor, declared: keras.KerasTensor) -> Tensor:
    """Traced ids, with one that no table has in place of each that their `Input` would change."""
    if not any(
        not isinstance(operation, keras.Layer) or holds_layer(operation, _TAKE_IDS)
        for operation in consumers(declared)
    ):
        return x
    narrow = ops.cast(x, declared.dtype)
    is_exact = ops.equal(ops.cast(narrow, dtype_of(x)), x) & ops.equal(narrow < 0, x < 0)
    return ops.where(is_exact, narrow, ops.zeros_like(narrow) + np.iinfo(declared.dtype).max)
