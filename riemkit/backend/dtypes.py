"""Float types: their limits, exact constants, and conversion that never loses bits unnoticed."""

import numbers
from typing import Any

import keras
import numpy as np

from riemkit.backend._ops import IS_TORCH, ops
from riemkit.backend._types import Tensor

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_NUMPY_NAMES = {np.dtype(name): name for name in ("float32", "float64")}  # `name` takes 2 µs.


def dtype_of(value: Any) -> str:
    """The name of the dtype of a tensor, variable or array."""
    if IS_TORCH and (name := ops.DTYPE_NAMES.get(value.dtype)):
        return name
    if type(value) is np.ndarray and (name := _NUMPY_NAMES.get(value.dtype)):
        return name
    return keras.backend.standardize_dtype(value.dtype)


def working_dtype(dtype: str) -> str:
    """The type in which values of `dtype` are computed: never less than float32."""
    return "float64" if dtype == "float64" else "float32"


def epsilon(dtype: str) -> float:
    """The distance from 1 to the next larger number of a float type."""
    return 2.0 ** -_MANTISSA_BITS[dtype]


def constant(value: Any, like: Tensor) -> Tensor:
    """A number or array at the full precision of `like`.

    JAX rounds a bare Python float to float32 even beside a float64 tensor, and so do some
    `keras.ops` on the other backends. Formulas use bare numbers only where float32 is exact.
    """
    if IS_TORCH:
        return ops.constant(value, like)
    dtype = dtype_of(like)
    return ops.convert_to_tensor(np.asarray(value, dtype), dtype)


def is_integer(value: Any, least: int) -> bool:
    """Whether an argument is a whole number from `least` up, which a boolean is not."""
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )


def is_usable_float(name: str) -> bool:
    """A quick test for the name of a dtype that `require_float` accepts in any mode."""
    return name in ("float32", "bfloat16", "float16") or (IS_TORCH and name == "float64")


def require_float(dtype: Any, subject: str, *, in_keras: bool = False) -> str:
    """The name of `dtype`, which must be a float type that will not be narrowed.

    On PyTorch only what Keras itself handles, as `in_keras` says, depends on Keras's x64 mode.
    """
    name = keras.backend.standardize_dtype(dtype)
    if name not in ("float16", "bfloat16", "float32", "float64"):
        remedy = (
            " Complex points need a complex manifold, such as Unitary(). Variables and layers hold "
            "them as real pairs, which `riemkit.numerics.as_real` gives."
        ) * ("complex" in name)
        raise ValueError(f"{subject} must be of a real float type; got {name}.{remedy}")
    if name == "float64" and (in_keras or not IS_TORCH) and keras.config.x64_mode() == "off":
        raise ValueError(
            f"{subject} is float64, which Keras turns into float32 on the "
            f"{keras.backend.backend()} backend. Call keras.config.set_x64_mode('explicit_x64') "
            "or set KERAS_X64_MODE=explicit_x64 first, or use float32."
        )
    return name


def as_tensor(value: Any, dtype: str, like: Tensor | None = None) -> Tensor:
    """A tensor, variable, array, list or number as a dense tensor of `dtype`.

    On PyTorch it is put on the device of `like`, if that is given.
    """
    if isinstance(value, keras.Variable):
        value = value.value
    if not ops.is_tensor(value):
        if isinstance(value, (list, tuple)) and (inside := first_tensor(value)) is not None:
            return ops.stack([as_tensor(z, dtype, inside if like is None else like) for z in value])
        if not (IS_TORCH and like is not None and type(value) in (int, float)):
            value = np.asarray(value, dtype)
    if IS_TORCH and like is not None:
        return ops.moved(value, dtype, like)
    return ops.convert_to_tensor(value, dtype, sparse=False)


def leaves(value: Any) -> list[Any]:
    """The entries of nested lists and tuples. Anything else is its own only entry."""
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for part in value for leaf in leaves(part)]


def first_tensor(values: Any) -> Tensor | None:
    """The first tensor, or value of a variable, in nested lists."""
    for leaf in leaves(values):
        if ops.is_tensor(leaf) or isinstance(leaf, keras.Variable):
            return leaf.value if isinstance(leaf, keras.Variable) else leaf
    return None
