"""The orthogonal complement of a frame, as an operator that is never formed as a matrix."""

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import finite_or_identity, identity, matmul, tmatmul, transpose
from riemkit.numerics._norms import total


class Complement:
    """An orthonormal `n x (n − p)` basis `q` of what is orthogonal to the `n x p` frame `x`.

    With `w = x + [s; 0]` for a diagonal matrix of signs `s`, the product of the Householder
    reflections of the QR factorisation of `x` is `I − w (I + x₁ᵀs)⁻¹ wᵀ`, where `x₁` is the top
    `p x p` block of `x`. Its last columns are `q`, which is smooth in `x` while the signs stay.
    """

    def __init__(self, x: Tensor) -> None:
        self._p = p = x.shape[-1]
        top, self._bottom = x[..., :p, :], x[..., p:, :]
        signs = _pivot_signs(ops.stop_gradient(top))
        w = ops.concatenate([top + signs * identity(top), self._bottom], axis=-2)
        self._scaled_w = matmul(
            w, native.factorize(ops.inv, finite_or_identity(identity(top) + transpose(top) * signs))
        )

    def coordinates(self, u: Tensor) -> Tensor:
        """`qᵀ u`."""
        return u[..., self._p :, :] - matmul(self._bottom, tmatmul(self._scaled_w, u))

    def combination(self, k: Tensor) -> Tensor:
        """`q k`."""
        overlap = tmatmul(self._bottom, k)
        padded = ops.concatenate([ops.zeros_like(overlap), k], axis=-2)
        return padded - matmul(self._scaled_w, overlap)


def _pivot_signs(a: Tensor) -> Tensor:
    """The row of signs `s` for which Gaussian elimination of `a + diag(s)` meets no small pivot."""
    size = a.shape[-1]

    def eliminate(k: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        rest, signs = state
        axis = ops.cast(ops.equal(native.arange(size, a), k), dtype_of(a))[None]
        column = total(rest * axis)
        row = ops.sum(rest * transpose(axis), axis=-2, keepdims=True)
        entry = total(row * axis)
        # Not at 0, where rounding would decide the sign for many simple frames.
        sign = ops.where(entry < -0.1, constant(-1, a), constant(1, a))
        return rest - column * row / (entry + sign), signs + sign * axis

    return ops.fori_loop(0, size, eliminate, (a, ops.zeros_like(a[..., :1, :])))[1]
