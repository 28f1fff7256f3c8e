"""Complex numbers as real pairs: a last axis of 2 holds the real and the imaginary part.

No formula computes in a complex dtype. Under TensorFlow's XLA a complex `eigh` returns wrong
eigenvalues without an error, and other factorisations have no kernel.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops, require_torch_for
from riemkit.backend.dtypes import (
    as_tensor,
    dtype_of,
    first_tensor,
    leaves,
    require_float,
    working_dtype,
)

PART_DTYPES = {"complex64": "float32", "complex128": "float64"}


@native.no_autograph
def as_complex(x: Tensor) -> Tensor:
    """The complex tensor whose real and imaginary parts are `x[..., 0]` and `x[..., 1]`.

    It is complex128 for float64, and otherwise complex64. Gradients flow through it, so a loss can
    use complex arithmetic on a real variable. A complex `x` is returned as a tensor.

    Examples:
        >>> complex(as_complex([3.0, 4.0]))
        (3+4j)
    """
    if isinstance(x, keras.KerasTensor):
        return ComplexConversion("as_complex")(x)
    x = as_real(x) if is_complex(x) else _as_float(x, "as_complex")
    if tuple(x.shape)[-1:] not in [(2,), (None,)]:
        raise ValueError(
            f"as_complex: `x` has shape {tuple(x.shape)}, but needs a last axis of 2, for the real "
            "and the imaginary part."
        )
    return native.complex(x[..., 0], x[..., 1])


@native.no_autograph
def as_real(z: Tensor) -> Tensor:
    """The real and imaginary parts of `z`, along a new last axis of 2: undoes `as_complex`.

    A real `z` is taken as complex numbers whose imaginary parts are 0.

    Examples:
        >>> [float(part) for part in as_real(3 + 4j)]
        [3.0, 4.0]
    """
    if isinstance(z, keras.KerasTensor):
        return ComplexConversion("as_real")(z)
    return _as_float(pairs_of(z), "as_real")


def is_complex(value: Any) -> bool:
    """Whether a tensor, variable, array, number or nested list has a complex type."""
    return any(
        isinstance(leaf, complex) or "complex" in str(getattr(leaf, "dtype", ""))
        for leaf in leaves(value)
    )


def pairs_of(z: Any) -> Any:
    """`z` with a last axis for its two parts, as a tensor, array or list, whichever it was.

    Unlike `as_real`, it leaves the choice of a float type to the caller.
    """
    if isinstance(z, (list, tuple)) and first_tensor(z) is not None:
        return [pairs_of(part) for part in z]
    require_torch_for(z)
    if native.is_variable(z) or ops.is_tensor(z):
        z = native.read(z)
        return ops.stack(native.complex_parts(z) if is_complex(z) else [z, ops.zeros_like(z)], -1)
    array = np.asarray(z)
    pairs = np.stack([array.real, array.imag], -1)
    return pairs if any(hasattr(leaf, "dtype") for leaf in leaves(z)) else pairs.tolist()


def real_form(z: Tensor) -> Tensor:
    """`[[A, −B], [B, A]]` for the matrix `A + iB`, of the shape `[..., n, p, 2]`.

    It takes products to products, and the conjugate transpose to the transpose. Symplectic geometry
    needs these blocks, in which `J` stands for `−i`. All else uses the form of `linalg/_fields.py`.
    """
    a, b = z[..., 0], z[..., 1]
    return ops.concatenate([ops.concatenate([a, -b], -1), ops.concatenate([b, a], -1)], -2)


def from_real_form(m: Tensor) -> Tensor:
    """The complex matrix, as pairs, whose `real_form` is nearest to `m`."""
    n, p = m.shape[-2] // 2, m.shape[-1] // 2
    a, b = m[..., :n, :p] + m[..., n:, p:], m[..., n:, :p] - m[..., :n, p:]
    return ops.stack([a, b], -1) / 2


def _as_float(x: Any, name: str) -> Tensor:
    """`x` as a tensor of its own float type, or of `floatx`, but of at least 32 bits."""
    if x is None:
        raise TypeError(f"{name} needs a tensor, array or list; got None.")
    require_torch_for(x)
    floats = [
        d for leaf in leaves(x) if hasattr(leaf, "dtype") and "float" in (d := dtype_of(leaf))
    ]
    dtype = max(map(working_dtype, floats or [keras.config.floatx()]))
    return native.read(as_tensor(x, require_float(dtype, f"{name}: each part of its argument")))


@keras.saving.register_keras_serializable(package="riemkit")
class ComplexConversion(keras.Operation):
    """What `as_complex` and `as_real` record when they are given a symbolic tensor."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        known: dict[str, Callable[[Tensor], Tensor]] = {
            "as_complex": as_complex,
            "as_real": as_real,
        }
        self.function = known[function]

    def call(self, x: Tensor) -> Tensor:
        return self.function(x)

    def get_config(self) -> dict[str, str]:
        return {"function": self.function.__name__, "name": self.name}
