"""The Cholesky factor of a fixed matrix `b`, which turns `uᵀ b v` into a plain inner product."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, epsilon
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import length

_ASYMMETRY = 1e-5  # As much as float32 leaves in a product that ought to be symmetric.
_UPPER, _INVERSE, _SCALES = range(3)


class Whitening:
    """The maps of the upper triangular `r` with `b = rᵀr`, on batches of `n x p` matrices.

    Attributes:
        arrays: `r`, its inverse, and the roots of the diagonal of `b` as a column. They are in
            float64, or are the inputs of compiled code.
    """

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        self.arrays = list(arrays)
        self._tensors: dict[tuple[int, str, str], Tensor] = {}

    @classmethod
    def of(cls, b: np.ndarray) -> Self:
        """Factorise a finite square matrix. Raise unless it is symmetric and positive definite."""
        if (least := np.diag(b).min()) <= 0:
            raise _error(f"must be positive definite, but has {least:g} on its diagonal.")
        scales = np.sqrt(np.diag(b))[:, None]
        unit = b / scales / scales.T  # So that neither test depends on the units of a row.
        if (gaps := np.abs(unit - unit.T)).max() > _ASYMMETRY:
            i, j = np.unravel_index(gaps.argmax(), b.shape)
            raise _error(
                f"must be symmetric, but b[{i}, {j}] is {b[i, j]:g} and b[{j}, {i}] is "
                f"{b[j, i]:g}. If that is rounding, pass `(b + b.T) / 2`."
            )
        unit = (unit + unit.T) / 2
        try:
            upper = np.linalg.cholesky(unit, upper=True)
            inverse = np.linalg.inv(upper)
            # Rounding lets some singular matrices through the factorisation.
            is_definite = np.sum(inverse**2) * epsilon("float64") * np.sqrt(len(b)) < 1
        except np.linalg.LinAlgError:
            is_definite = False
        if not is_definite:
            low, high = np.linalg.eigvalsh(b / 2 + b.T / 2)[[0, -1]]
            raise _error(
                f"must be positive definite, but its eigenvalues go from {low:.3g} to {high:.3g}. "
                "If it is singular, add a small multiple of the identity."
            )
        return cls([upper * scales.T, inverse / scales, scales])

    @memoized
    def whiten(self, u: Tensor) -> Tensor:
        """`r u`."""
        return _times(self._tensor(_UPPER, u), u)

    def colour(self, z: Tensor) -> Tensor:
        """`r⁻¹ z`, the inverse of `whiten`."""
        return _times(self._tensor(_INVERSE, z), z)

    def whiten_gradient(self, g: Tensor) -> Tensor:
        """`r⁻ᵀ g`: the gradient in `r x`, from that in `x`."""
        return _times(transpose(self._tensor(_INVERSE, g)), g)

    def term_size(self, u: Tensor) -> Tensor:
        """The size of the terms that `whiten(u)` adds up, to which its rounding is relative."""
        return length(self._tensor(_SCALES, u) * u, 2)

    def _tensor(self, index: int, like: Tensor) -> Tensor:
        """One of the arrays as a tensor. It is kept, as a copy costs more than a product does."""
        array, dtype = self.arrays[index], dtype_of(like)
        if not isinstance(array, np.ndarray):
            return as_tensor(array, dtype)
        if not (native.compiles or native.is_constant(ops.stop_gradient(like))):
            return constant(array, like)  # One that is made in a transform must not outlive it.
        key = index, dtype, str(getattr(like, "device", ""))
        if key not in self._tensors:
            if np.abs(array).max() > np.finfo(dtype).max ** 0.9:
                raise _error(f"is in units that {dtype} cannot hold. Rescale it, or use float64.")
            with native.constant_folding():
                self._tensors[key] = constant(array, like)
        return self._tensors[key]


def as_square_matrix(b: Any) -> np.ndarray:
    """A float64 copy of a list, array, tensor or variable, which nobody can write to."""
    if hasattr(b, "toarray"):
        raise TypeError("GeneralizedStiefel: `b` is sparse, and must be dense. Pass `b.toarray()`.")
    if ops.is_tensor(b := native.read(b)) or native.is_variable(b):
        if not (native.is_variable(b) or native.is_concrete(b)):
            raise _error("is being traced, and must be a constant. Make the manifold beforehand.")
        b = ops.convert_to_numpy(b)
    try:
        matrix = np.asarray(b).astype("float64", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise _error(f"must be a square matrix of real numbers. {error}") from None
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not matrix.size:
        raise _error(f"must be a square matrix; got the shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise _error("must be finite, but holds NaN or infinity.")
    matrix.flags.writeable = False
    return matrix


def _error(fault: str) -> ValueError:
    return ValueError(f"GeneralizedStiefel: `b` {fault}")


def _times(matrix: Tensor, u: Tensor) -> Tensor:
    """`matrix u` as one product. Broadcasting may copy the matrix for each of the batch."""
    if len(u.shape) == 2:
        return matmul(matrix, u)
    rows = transpose(u)
    product = matmul(ops.reshape(rows, (-1, matrix.shape[0])), transpose(matrix))
    return transpose(ops.reshape(product, ops.shape(rows)))
