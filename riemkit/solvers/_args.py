"""Convert the user's `args` for a function of tensors, or for one of NumPy arrays."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.numerics._complex import as_complex, pairs_of


def arrays_as_tensors(args: tuple[Any, ...], dtype: str, like: Tensor) -> tuple[Any, ...]:
    """`args`, with each NumPy array of numbers as a tensor. Floats take `dtype`."""

    def convert(array: Any) -> Tensor:
        if np.ma.is_masked(array):
            raise TypeError(
                "`args` holds a masked array, and a tensor has no mask. Pass its `filled` values "
                "and its `mask` as two arrays."
            )
        if array.dtype.kind == "c":
            return as_complex(as_tensor(pairs_of(array), dtype, like))
        if array.dtype.kind == "f":
            return as_tensor(array, dtype, like)
        return _exact_tensor(array, like)

    return _converted(
        args, lambda a: isinstance(a, np.ndarray) and a.dtype.kind in "fciub", convert
    )


def tensors_as_arrays(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`args`, with each dense tensor as a NumPy array."""
    return _converted(args, lambda a: ops.is_tensor(a) and not _is_sparse(a), native.to_numpy)


def _converted(
    args: tuple[Any, ...], applies: Callable[[Any], bool], convert: Callable[[Any], Any]
) -> tuple[Any, ...]:
    """An argument with nothing to convert stays the same object, which a function may add to."""
    return tuple(
        keras.tree.map_structure(lambda leaf: convert(leaf) if applies(leaf) else leaf, argument)
        if any(map(applies, keras.tree.flatten(argument)))
        else argument
        for argument in args
    )


def _exact_tensor(array: Any, like: Tensor) -> Tensor:
    """Integers or booleans as a tensor. Unless JAX is told otherwise, it keeps 32 bits of each."""
    if keras.backend.backend() != "jax" or keras.config.x64_mode() != "off":
        return as_tensor(array, array.dtype.name, like)
    tensor = ops.convert_to_tensor(np.asarray(array, array.dtype.name))
    if dtype_of(tensor) != array.dtype.name and (native.to_numpy(tensor) != array).any():
        raise ValueError(
            f"`args` holds integers that do not fit in {dtype_of(tensor)}. Call "
            "keras.config.set_x64_mode('explicit_x64') first."
        )
    return tensor


def _is_sparse(tensor: Tensor) -> bool:
    """Each backend marks its sparse tensors in a way of its own."""
    is_torch_sparse = getattr(tensor, "is_sparse", False) or getattr(tensor, "is_sparse_csr", False)
    return bool(is_torch_sparse) or hasattr(tensor, "dense_shape") or hasattr(tensor, "todense")
