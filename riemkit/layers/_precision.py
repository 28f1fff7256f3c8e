"""Inputs under a 16-bit dtype policy, which rounds them before a layer sees them."""

from typing import Any

import keras
from keras import ops

from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import attach, attached, autocast_dtype, copy_mask

_ORIGINAL = "_riemkit_unrounded"


def is_16_bit(dtype: str | None) -> bool:
    """Whether `dtype` is one of the two short float types."""
    return dtype in ("float16", "bfloat16")


def rounded_reversibly(model: keras.Model, x: Any) -> Any:
    """`x` as `model` would cast it, in a tensor from which `unrounded` gets it back."""
    if not (model.autocast and any(name in str(x.dtype) for name in ("float32", "float64"))):
        return x
    rounded = model.dtype_policy.convert_input(x, True, model.input_dtype)
    copy_mask(x, rounded)
    attach(rounded, _ORIGINAL, x)
    return rounded


def unrounded(x: Any) -> Any:
    """What `x` was before a model rounded it, if that is known, and otherwise `x`."""
    original = attached(x, _ORIGINAL) if ops.is_tensor(x) else None
    return x if original is None else original


def is_rounded_by_policy(x: Any) -> bool:
    """Whether `x` is a tensor of the type in which the layers of a mixed policy compute."""
    if not (ops.is_tensor(x) and is_16_bit(dtype_of(x))):
        return False
    policy = keras.config.dtype_policy()
    is_mixed = policy.compute_dtype != policy.variable_dtype
    return dtype_of(x) in (autocast_dtype(), policy.compute_dtype if is_mixed else None)
