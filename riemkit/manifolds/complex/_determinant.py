"""The determinant of a unitary matrix, and logarithms of trace 0, in real arithmetic."""

import math

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, tmatmul, transpose
from riemkit.numerics._norms import dot, normalize, total
from riemkit.numerics.linalg._eigen import eigh
from riemkit.numerics.linalg._fields import COMPLEX, times_i


def det_angle(q: Tensor) -> Tensor:
    """The angle of the determinant of a unitary `[..., n, 2n]` matrix, as `[..., 1, 1]`."""
    return _differentiable_angle(_angle_value(q), q)


@native.nondifferentiable
def _angle_value(q: Tensor) -> Tensor:
    """By Householder's QR. The real form is of no use, as its determinant is `|det q|²`.

    If `s` is the phase of `q₁₁`, then `det q` is `s` times the determinant of
    `q₂₂ − q₂₁ q₁₂ / (q₁₁ + s)`, which is unitary again. No divisor is smaller than 1.
    """
    one = ops.zeros_like(q[..., :1, :2]) + constant([1.0, 0.0], q)

    def eliminate(k: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        rest, det = state
        row = ops.take(rest, k + native.arange(1, q), axis=-2)
        column, pivot = (ops.take(a, 2 * k + native.arange(2, q), axis=-1) for a in (rest, row))
        phase = normalize(pivot, default=one)
        scaled_row = COMPLEX.tmatmul(phase, row) / (1 + dot(phase, pivot))
        return COMPLEX.subtract_product(rest, column, scaled_row), COMPLEX.matmul(det, phase)

    det = ops.fori_loop(0, q.shape[-2], eliminate, (q, one))[1]
    return ops.arctan2(det[..., 1:], det[..., :1])


# The derivative is `Im tr(qᴴ dq)`.
_differentiable_angle = native.with_derivative(
    lambda angle, _q: angle,
    None,
    (lambda dq, _y, _angle, q: dot(times_i(q), dq, 2), lambda g, _y, _angle, q: g * times_i(q)),
)


@native.nondifferentiable
def unwind(principal: Tensor) -> Tensor:
    """The shortest logarithm of trace 0, plus the multiple of `iI` that centres its angles on 0.

    The argument is the principal logarithm, and both are real forms. Its angles sum to `k` whole
    turns, so each of the `k` largest loses a turn. They go one at a time, because among equal
    angles one real eigenvector is a complex one, but several need not span a complex subspace.
    """
    unit = COMPLEX.real_form(times_i(COMPLEX.identity(principal)))
    turn = constant(2 * math.pi, principal)

    def unwind_one(hermitian: Tensor, _centre: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sign = ops.sign(ops.round(total(diagonal(hermitian)) / (2 * turn)))
        angles, basis = eigh(hermitian)
        extreme = ops.where(sign > 0, basis[..., -1:], basis[..., :1])
        projector = 2 * COMPLEX.nearest_form(extreme * transpose(extreme))
        centre = (angles[..., :1] + angles[..., -1:]) / 2
        return hermitian - sign * turn * projector, centre, ops.any(ops.abs(sign) > 0)

    start = sym(tmatmul(unit, principal)), 0 * principal[..., :1, :1]
    hermitian, centre, _ = ops.while_loop(
        lambda _hermitian, _centre, has_changed: has_changed,
        unwind_one,
        (*start, native.full((), True, principal, "bool")),
    )
    return matmul(unit, hermitian - centre * identity(hermitian))
