"""The exponentials, logarithms and adjoints of rotations and rigid motions, in coordinates.

`w` holds the coordinates of the skew matrix `K = hat(w)`. Up to three dimensions the formulas are
closed forms in the entries, as products of small matrices are slow in a large batch. See Solà,
Deray and Atchuthan, "A micro Lie theory for state estimation in robotics" (2018).
"""

import math
from fractions import Fraction

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import expm, identity, matmul, polynomial, transpose
from riemkit.numerics._norms import clip_angle, dot, length
from riemkit.numerics._scalar import cos_sqrt, nonzero, sinc_sqrt, versinc_sqrt
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._rotations import (
    generator,
    hat,
    nearest_quaternion,
    quaternion_matrix,
    rotation,
    rotation_vector,
    skew_entries,
    vee,
)


def rotation_exp(w: Tensor) -> Tensor:
    """`expm(K)`."""
    if w.shape[-1] == 1:
        cos, sin = ops.cos(w), ops.sin(w)
        return ops.reshape(ops.concatenate([cos, -sin, sin, cos], -1), (*ops.shape(w)[:-1], 2, 2))
    w = clip_angle(w, 1)
    if w.shape[-1] == 3:
        half2 = dot(w, w) / 4
        return quaternion_matrix(sinc_sqrt(half2) / 2 * w, cos_sqrt(half2))
    return rotation(hat(w))


def rotation_log(r: Tensor) -> Tensor:
    """A shortest `w` with `expm(K) = r`."""
    if r.shape[-1] == 2:
        return ops.arctan2(r[..., 1, :1] - r[..., 0, 1:], r[..., 0, :1] + r[..., 1, 1:])
    if r.shape[-1] == 3:
        return rotation_vector(nearest_quaternion(r))
    return vee(generator(identity(r), r))


def rotation_adjoint(r: Tensor) -> Tensor:
    """The matrix that takes `w` to the coordinates of `r K rᵀ`: the 2 x 2 minors of `r`."""
    if r.shape[-1] == 2:
        return 1 + 0 * r[..., :1, :1]
    if r.shape[-1] == 3:
        return r
    i, j, signs = skew_entries(r.shape[-1])
    (ii, ij), (ji, jj) = (
        [ops.take(ops.take(r, rows, axis=-2), columns, axis=-1) for columns in (i, j)]
        for rows in (i, j)
    )
    return (ii * jj - ij * ji) * constant(signs[:, None] * signs, r)


def motion_exp(w: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The rotation and the translation `V v` of `expm([[K, v], [0, 0]])`; `V = Σ Kᵏ / (k + 1)!`."""
    w = clip_angle(w, 1)
    if v.shape[-1] > 3:
        scale = 1 + length(ops.stop_gradient(v))  # A long `v` would only add squarings.
        rows = ops.concatenate([hat(w), (v / scale)[..., None]], axis=-1)
        flow = expm(ops.concatenate([rows, ops.zeros_like(rows[..., :1, :])], axis=-2))
        return polar_factor(flow[..., :-1, :-1]), scale * flow[..., :-1, -1]
    angle2 = dot(w, w)
    shift = v + cross(versinc_sqrt(angle2) * w, v) + cross(w, cross(_stumpff3(angle2) * w, v))
    return rotation_exp(w), shift


def motion_log(r: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `motion_exp`, by `V⁻¹ = (K / 2) coth(K / 2) − K / 2`."""
    w = rotation_log(r)
    across = cross(w, t)
    if t.shape[-1] > 3:
        # No angle exceeds π, so each term is at most a quarter of the one before it.
        series, turn = _COTH[: 16 if dtype_of(t) == "float32" else None], hat(w)
        return w, matvec(polynomial(series, matmul(turn, turn)), t) - across / 2
    half2 = dot(w, w) / 4  # Then `bend` is (1 − h cot h) / 4h², without its cancellation.
    bend = (versinc_sqrt(half2) - _stumpff3(half2)) / (4 * sinc_sqrt(half2))
    return w, t - across / 2 + cross(bend * w, across)


def motion_adjoint(r: Tensor, t: Tensor) -> Tensor:
    """`[[A, 0], [B, r]]`, where `A` is the rotation's adjoint, and `B w = −hat(A w) t`."""
    a = rotation_adjoint(r)
    b = transpose(cross(transpose(a), -t[..., None, :]))
    upper = ops.concatenate([a, ops.zeros_like(transpose(b))], axis=-1)
    return ops.concatenate([upper, ops.concatenate([b, r], axis=-1)], axis=-2)


def cross(w: Tensor, v: Tensor) -> Tensor:
    """`K v`, which in three dimensions is the cross product."""
    if v.shape[-1] == 2:
        return w * ops.stack([-v[..., 1], v[..., 0]], axis=-1)
    if v.shape[-1] == 3:
        (a, b, c), (x, y, z) = ([u[..., i] for i in range(3)] for u in (w, v))
        return ops.stack([b * z - c * y, c * x - a * z, a * y - b * x], axis=-1)
    return matvec(hat(w), v)


def matvec(m: Tensor, v: Tensor) -> Tensor:
    """`m v`, for a batch of square matrices and one of vectors."""
    if m.shape[-1] > 3:
        return matmul(v[..., None, :], transpose(m))[..., 0, :]
    first, *others = (m[..., i] * v[..., i : i + 1] for i in range(m.shape[-1]))
    return sum(others, first)


def _stumpff3(t: Tensor) -> Tensor:
    """(√t − sin √t) / √t³. Below 1, where that cancels, it is summed as a series."""
    is_small = t < 1
    small, large = ops.where(is_small, t, ops.zeros_like(t)), nonzero(t, is_small)
    series = ops.ones_like(t)
    for k in range(9 if dtype_of(t) == "float64" else 5, 0, -1):
        series = 1 - small * series / ((2 * k + 2) * (2 * k + 3))
    return ops.where(is_small, series / 6, (1 - sinc_sqrt(large)) / large)


def _coth_series(terms: int) -> list[float]:
    """The coefficients of `(z / 2) coth(z / 2)` in `z²`: the even ones of `z / (eᶻ − 1)`."""
    series = [Fraction(1)]
    for n in range(1, 2 * terms):
        earlier = sum(b / math.factorial(n - k + 1) for k, b in enumerate(series))
        series.append(-Fraction(earlier))
    return [float(b) for b in series[::2]]


_COTH = _coth_series(31)
