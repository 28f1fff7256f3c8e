"""The exponential and logarithm of rotations, in closed form up to three dimensions.

A generator is a skew matrix, whose exponential is a rotation.
"""

import math

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._arc import Arc
from riemkit.numerics._batches import prepend_zero
from riemkit.numerics._derivatives import with_distance_gradient
from riemkit.numerics._matrix import (
    diagonal,
    expm,
    identity,
    is_reflection,
    matmul,
    padded_to_3,
    skew,
    sym,
    tmatmul,
    transpose,
)
from riemkit.numerics._norms import dot, length, total
from riemkit.numerics._scalar import nan_where, sinc_sqrt, versinc_sqrt
from riemkit.numerics.linalg._log_derivative import log_derivative
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._schur import rotation_log


def rotation(turn: Tensor) -> Tensor:
    """The exponential of a skew matrix."""
    if turn.shape[-1] > 3:
        return polar_factor(expm(turn))
    angle2 = dot(turn, turn, 2) / 2  # Rodrigues' formula.
    versine = versinc_sqrt(angle2)
    return identity(turn) + sinc_sqrt(angle2) * turn + versine * matmul(turn, turn)


def generator(x: Tensor, y: Tensor) -> Tensor:
    """A shortest skew matrix with `y = x rotation(generator)`; NaN if one is a reflection."""
    relative = tmatmul(x, y)
    return nan_where(is_reflection(relative), _generator(relative, tmatmul(x, y - x)))


def rotation_distance(x: Tensor, y: Tensor, *, squared: bool) -> Tensor:
    """The Frobenius norm of `generator(x, y)`, or its square, as `[..., 1, 1]`."""
    relative = tmatmul(x, y)
    turn = _generator(relative, tmatmul(x, y - x))
    return nan_where(is_reflection(relative), generator_length(relative, turn, squared=squared))


def generator_length(relative: Tensor, turn: Tensor, *, squared: bool) -> Tensor:
    """The Frobenius norm of `turn`, a logarithm of the rotation `relative`, or its square."""
    distance = dot(turn, turn, 2) if squared else length(turn, 2)
    if relative.shape[-1] <= 3:
        return distance
    gradient = _polar_vjp(relative, turn)
    return with_distance_gradient(distance, [(relative, gradient)], squared=squared)


def cos_and_sin(relative: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric and the skew part of the rotation nearest to `relative = I + offset`."""
    defect = _defect(relative)
    return sym(relative - matmul(relative, defect)), skew(offset - matmul(offset, defect))


def _generator(relative: Tensor, offset: Tensor) -> Tensor:
    """The logarithm of a rotation, given also `offset = relative − I` without cancellation."""
    n = relative.shape[-1]
    cos, sin = cos_and_sin(relative, offset)
    if n == 1:
        return sin
    if n == 2:
        return hat(ops.arctan2(vee(sin), total(diagonal(cos))[..., 0] / 2))
    if n == 3:
        return hat(rotation_vector(_unit(_largest_row(_quaternion_square(cos, sin)))))
    return differentiable_log(relative, rotation_log(cos, sin))


def _defect(r: Tensor) -> Tensor:
    """The small symmetric `s` with `r = q (I + s)`, for the polar factor `q`."""
    return (tmatmul(r, r) - identity(r)) / 2


def _polar_jvp(r: Tensor, dr: Tensor) -> Tensor:
    """`qᵀ dq` for the polar factor `q` of `r`, to first order in the defect.

    The defect is 0 for a rotation, but its derivative makes second derivatives symmetric.
    """
    along = tmatmul(r, dr)
    return skew(along - matmul(_defect(r), along + skew(along)))


def _polar_vjp(r: Tensor, turn: Tensor) -> Tensor:
    """The transpose of `_polar_jvp`, for a skew `turn`."""
    correction = matmul(_defect(r), turn)
    return matmul(r, turn - correction - skew(correction))


differentiable_log = native.with_derivative(
    lambda _r, turn: turn,
    (
        lambda dr, turn, r, _: log_derivative(turn, _polar_jvp(r, dr)),
        lambda change, turn, r, _: _polar_vjp(r, log_derivative(-turn, skew(change))),
    ),
)


def quaternion(x: Tensor) -> Tensor:
    """A unit quaternion, real part first, of a rotation in at most three dimensions."""
    x = nan_where(is_reflection(x), padded_to_3(x))
    return _unit(_largest_row(_quaternion_square(x, x)))


def nearest_quaternion(x: Tensor) -> Tensor:
    """The unit quaternion of the rotation nearest to a 3 x 3 `x`, to first order in its defect.

    That is the leading eigenvector of `_quaternion_square` (Bar-Itzhack, 2000). The other
    eigenvalues are as small as the defect, so one step of the power method finds it.
    """
    square = _quaternion_square(x, x)
    return _unit(ops.sum(square * _largest_row(square), axis=1))


def rotation_vector(q: Tensor) -> Tensor:
    """The axis times the angle, for a unit quaternion whose first part is real and not negative."""
    return 2 * Arc(q[..., 1:], q[..., :1]).log(default=ops.zeros_like(q[..., 1:]))


def quaternion_matrix(vector: Tensor, real: Tensor) -> Tensor:
    """The rotation of the unit quaternion with the parts `[..., 3]` and `[..., 1]`."""
    x, y, z, w = vector[..., 0], vector[..., 1], vector[..., 2], real[..., 0]
    xx, yy, zz, ww = x * x, y * y, z * z, w * w
    xy, xz, yz, wx, wy, wz = x * y, x * z, y * z, w * x, w * y, w * z
    size = xx + yy + zz + ww  # It is 1 but for a rounding error, which would otherwise be doubled.
    entries = [
        *(ww + xx - yy - zz, 2 * (xy - wz), 2 * (xz + wy)),
        *(2 * (xy + wz), ww - xx + yy - zz, 2 * (yz - wx)),
        *(2 * (xz - wy), 2 * (yz + wx), ww - xx - yy + zz),
    ]
    return ops.reshape(ops.stack(entries, axis=-1) / size[..., None], (*ops.shape(x), 3, 3))


def _quaternion_square(cos: Tensor, sin: Tensor) -> Tensor:
    """`4 q qᵀ` as `[4, 4, ...]`: with the batch last, a large one is quick.

    The rotation of `q` has the symmetric part of `cos`, and the skew part of `sin`.
    """
    entries = ops.reshape(ops.concatenate([cos, sin], axis=-1), (-1, 18))
    square = matmul(constant(_SQUARE, cos), transpose(entries))
    return ops.reshape(
        square + constant(np.eye(4).reshape(16, 1), cos), (4, 4, *ops.shape(cos)[:-2])
    )


def _square_table() -> np.ndarray:
    """The map from `[c s]` to `4 q qᵀ − I = [[tr c, 2 vee(s)ᵀ], [2 vee(s), c + cᵀ − I tr c]]`."""
    eye, table = np.eye(3), np.zeros((4, 4, 3, 6))
    entry = np.einsum("ki,lj->klij", eye, eye)
    table[0, 0, :, :3] = eye
    table[0, 1:, :, 3:] = table[1:, 0, :, 3:] = np.cross(eye, eye[:, None])
    table[1:, 1:, :, :3] = entry + entry.swapaxes(0, 1) - np.multiply.outer(eye, eye)
    return table.reshape(16, 18)


_SQUARE = _square_table()


def _largest_row(square: Tensor) -> Tensor:
    """The multiple of `q` in `4 q qᵀ` that has cancelled least (Shepperd, 1978)."""
    rows, sizes = ops.unstack(square), ops.stop_gradient(square)
    best, size = rows[0], sizes[0, 0]
    for i in (1, 2, 3):
        best, size = ops.where(sizes[i, i] > size, rows[i], best), ops.maximum(sizes[i, i], size)
    return best


def _unit(q: Tensor) -> Tensor:
    """The unit multiple `[..., 4]`, with a real part of at least 0, of a quaternion `[4, ...]`."""
    size = ops.sqrt(ops.sum(q * q, axis=0))
    return ops.moveaxis(q / ops.where(q[0] < 0, -size, size), 0, -1)


def skew_size(coordinates: int) -> int | None:
    """The `n` with `n (n − 1) / 2 == coordinates`, or None if there is none."""
    n = (1 + math.isqrt(1 + 8 * coordinates)) // 2
    return n if n * (n - 1) // 2 == coordinates else None


def hat(w: Tensor) -> Tensor:
    """The skew matrix with the coordinates `w`; in three dimensions, `hat(w) v = w × v`."""
    n = skew_size(w.shape[-1])
    assert n is not None
    rows, columns, signs = skew_entries(n)
    places, factors = np.zeros((n, n), "int32"), np.zeros((n, n))
    places[rows, columns] = places[columns, rows] = 1 + np.arange(len(rows))
    factors[rows, columns], factors[columns, rows] = signs, -signs
    return ops.take(prepend_zero(w), places, axis=-1) * constant(factors, w)


def vee(a: Tensor) -> Tensor:
    """The coordinates of the skew part of `a`: the inverse of `hat`."""
    n = a.shape[-1]
    rows, columns, signs = skew_entries(n)
    flat = ops.reshape(skew(a), (*ops.shape(a)[:-2], n * n))
    return ops.take(flat, rows * n + columns, axis=-1) * constant(signs, a)


def skew_entries(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and sign of each coordinate: the upper triangle, read backwards."""
    rows, columns = (index[::-1].astype("int32") for index in np.triu_indices(n, 1))
    return rows, columns, (-1.0) ** (rows + columns)
