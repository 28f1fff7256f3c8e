"""Parallel transport along a Stiefel geodesic, by the action of two exponentials.

In a frame that turns with the geodesic, the transport equation has constant coefficients (Nguyen
and Sommer, "Parallel transport on matrix manifolds and exponential action", 2024). Its solution
stays of the form `[x k m] s`, where `k` and `m` are the parts of the velocity and of the vector
that are orthogonal to `x`. So only the `3p x p` matrix `s` is integrated. The columns of `k` and
`m` are not made orthonormal, which would have no derivative where they lose rank.
"""

import functools
from collections.abc import Callable

import numpy as np

from riemkit.backend import Function, Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._batches import broadcast
from riemkit.numerics._matrix import identity, matmul, skew, tmatmul

# Both operators below have a norm of at most three times the largest angle of `turn`, plus that
# of `k`. A shortest geodesic turns no plane by much more than π.
_RADIUS = 16


def parallel_transport(
    x: Tensor, velocity: tuple[Tensor, Tensor], vector: tuple[Tensor, Tensor], metric: str
) -> Tensor:
    """`vector` at the end of a shortest geodesic that leaves `x` with `velocity`.

    Each tangent is a pair `(a, b)`, for `x a + b` with `a` skew and `b` orthogonal to `x`.
    """
    (turn, k), (a, m) = velocity, vector
    p, flow = x.shape[-1], _flow(1.0 if metric == "euclidean" else 0.5)
    s = flow(*broadcast(a, turn, tmatmul(k, k), tmatmul(k, m)))
    return matmul(x, s[..., :p, :]) + matmul(k, s[..., p:-p, :]) + matmul(m, s[..., -p:, :])


@functools.cache
def _flow(alpha: float) -> Function:
    """From `(a, turn, kᵀk, kᵀm)` to the final `s`, where `x a` has the squared length α |a|²."""

    def flow(a: Tensor, turn: Tensor, kk: Tensor, km: Tensor) -> Tensor:
        p, overlap = a.shape[-1], ops.concatenate([kk, km], axis=-1)
        zero = ops.zeros_like(a)

        def transport(s: Tensor) -> Tensor:
            """The rate of change of a parallel vector, in the turning frame."""
            turned = matmul(s, turn)
            along = skew((4 * alpha - 1) * turned[..., :p, :] + matmul(overlap, s[..., p:, :]))
            across = turned[..., p:, :] - ops.concatenate([s[..., :p, :], zero], axis=-2)
            return ops.concatenate([along, alpha * across], axis=-2)

        def rotation(s: Tensor) -> Tensor:
            """The rate at which that frame turns."""
            along = 2 * alpha * matmul(turn, s[..., :p, :]) - matmul(overlap, s[..., p:, :])
            rate = ops.concatenate([along, s[..., :p, :], zero], axis=-2)
            return rate - matmul(s, turn) if alpha == 1 else rate

        start = ops.concatenate([a, zero, identity(a) + zero], axis=-2)
        return _exponential_action(rotation, _exponential_action(transport, start))

    return native.jit(flow)


def _exponential_action(operator: Callable[[Tensor], Tensor], s: Tensor) -> Tensor:
    """`exp(operator) s`, for a linear map with imaginary eigenvalues of at most `_RADIUS`.

    It is Clenshaw's sum of the Chebyshev series (Tal-Ezer and Kosloff, 1984). Unlike Taylor's, that
    has no large terms, so it needs no loop over short steps, and has derivatives of every order.
    """
    first, *others = (constant(c, s) for c in _BESSEL[: _TERMS[dtype_of(s)]])
    current, previous = others.pop() * s, ops.zeros_like(s)
    for coefficient in reversed(others):
        current, previous = coefficient * s + operator(current) * (2 / _RADIUS) + previous, current
    return first * s + operator(current) * (2 / _RADIUS) + 2 * previous


def _bessel(z: float, count: int) -> list[float]:
    """J₀(z), J₁(z), …, by Miller's recurrence from a `count` at which they are negligible."""
    values = np.zeros(count + 2)
    values[count] = 1
    for k in range(count, 0, -1):
        values[k - 1] = 2 * k / z * values[k] - values[k + 1]
    return list(map(float, values / (values[0] + 2 * values[2::2].sum())))


_BESSEL = _bessel(_RADIUS, 4 * _RADIUS)
_TERMS = {name: sum(abs(c) > epsilon(name) / 4 for c in _BESSEL) for name in ("float32", "float64")}
