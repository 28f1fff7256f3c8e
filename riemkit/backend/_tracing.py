"""Split a function into its graph and the arrays that it captured.

Code that is compiled from the graph takes those arrays as arguments. It therefore serves every
function with the same graph, whatever its data. `_jax_tracing.py` and `_tensorflow/_tracing.py` do
the splitting; this module has what they share.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from keras import ops

from riemkit.backend._types import Tensor

# From the arrays of a trace, or of another with the same key, to the function on those arrays.
Binder: TypeAlias = Callable[[Any], Any]

_MAX_PACKED_SIZE = 256


class Trace(NamedTuple):
    """A function, split into a graph and data.

    Attributes:
        key: Equal for two traces only if they compute the same function of their arguments and
            `arrays`. It is None if that cannot be established, as for a callback into Python.
        arrays: The data, as a pytree of tensors.
        detach: Builds the `Binder`, which refers neither to the function nor to its data.
        has_custom_derivative: Whether the function may have a derivative rule that the graph lacks.
        captured: On TensorFlow, for each of `arrays`, the function's own tensor that it is, if any.
    """

    key: Hashable | None
    arrays: Any
    detach: Callable[[], Binder]
    has_custom_derivative: bool = False
    captured: Sequence[Tensor | None] = ()


class Retracer:
    """Calls a function once, and then traces it, unless the call shows its last trace to hold.

    Only TensorFlow, whose tracing is slow, ever spares one.
    """

    def call(self, function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
        """`function(*xs)`, uncompiled."""
        return function(*xs)

    def trace(self, make: Callable[[], Trace]) -> Trace:
        """What `make()` gives, which traces that function for arguments like those."""
        return make()


def digest(data: Any) -> bytes:
    """A fingerprint of bytes or of a contiguous array, to stand for them in a key."""
    return hashlib.sha256(data).digest()


def pack_arrays(
    values: Sequence[Any], to_tensor: Callable[[Any], Tensor]
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], list[Tensor]]]:
    """Tensors that hold `values`, and the function that takes them apart again.

    NumPy arrays are copied, and the small ones of each dtype are joined into one vector: a graph
    may have hundreds of scalars, and each argument adds to the time of a call.
    """
    groups: dict[Any, list[int]] = {}
    for index, value in enumerate(values):
        is_small = isinstance(value, np.ndarray) and value.size <= _MAX_PACKED_SIZE
        groups.setdefault(value.dtype.name if is_small else index, []).append(index)
    shapes = [value.shape for value in values]

    def joined(indices: list[int]) -> Tensor:
        if not isinstance(first := values[indices[0]], np.ndarray):
            return first
        parts = [values[i].ravel() for i in indices]
        return to_tensor(np.concatenate(parts) if len(parts) > 1 else first.copy())

    def unpack(arrays: Sequence[Tensor]) -> list[Tensor]:
        found = {}
        for array, indices in zip(arrays, groups.values(), strict=True):
            if len(indices) == 1:
                found[indices[0]] = array
                continue
            end = 0
            for i in indices:
                start, end = end, end + int(np.prod(shapes[i]))
                found[i] = ops.reshape(array[start:end], shapes[i])
        return [found[i] for i in range(len(shapes))]

    return [joined(indices) for indices in groups.values()], unpack
