"""The logarithm of the Stiefel manifold, by shooting.

Two frames span at most 2p dimensions, which hold the geodesic too. In a basis of those that starts
with `x`, damped Gauss–Newton steps aim it at `y`.
"""

import functools
import math
from collections.abc import Callable

import keras
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds.orthogonal._frames import stiefel_tangent
from riemkit.manifolds.orthogonal._path_straightening import first_guess
from riemkit.manifolds.orthogonal._stiefel_geodesic import Shot, row_weights, tangent
from riemkit.numerics._batches import broadcast
from riemkit.numerics._first_order import variation
from riemkit.numerics._matrix import matmul, polish, tmatmul
from riemkit.numerics._norms import clip_length, dot, length, normalize
from riemkit.numerics._scalar import clamp
from riemkit.numerics.linalg._orthonormal import polar_factor

_MOST_SHOTS = 60


def logarithm(
    x: Tensor, y: Tensor, metric: str, *, for_length: bool = False
) -> tuple[Tensor, Tensor]:
    """`log(x, y)`, and where that was not found and 0 stands in for it.

    With `for_length`, only the derivative of its length is right.
    """
    x, y = broadcast(x, y)
    dx, dy = (stiefel_tangent(ops.stop_gradient(point), variation(point)) for point in (x, y))
    x, y = ops.stop_gradient(x), ops.stop_gradient(y)
    basis, z, shot, lost = _solver(metric)(x, y)

    def turned(u: Tensor) -> Tensor:
        """The change of `u` under a rotation of space that changes `x` by `dx`."""
        along = tmatmul(x, u)
        return matmul(dx, along) - matmul(x, tmatmul(dx, u) + matmul(tmatmul(x, dx), along))

    # That rotation carries the whole geodesic along. What is left is a change of its end.
    u, miss = matmul(basis, z), dy - turned(y)
    inside, size = tmatmul(basis, miss), z.shape[-2]
    outside = [miss - matmul(basis, inside)] * (size < x.shape[-2])
    dz = shot.from_end(ops.concatenate([inside, *outside], axis=-2))
    if not for_length:  # By Gauss's lemma, the Jacobian does not change the part along `z`.
        dz = _inverse(metric)(shot.jacobian(dz, adjoint=True), z)
    u = u + turned(u) + matmul(basis, dz[..., :size, :])
    return (u + dz[..., size:, :] if outside else u), lost


@functools.cache
def _inverse(metric: str) -> Callable[[Tensor, Tensor], Tensor]:
    def solve(b: Tensor, z: Tensor) -> Tensor:
        return Shot.of(z, metric).solve(tangent(b), constant(epsilon(dtype_of(b)), b))

    return native.linearized(native.nondifferentiable(solve))


@functools.cache
def _solver(metric: str) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Shot, Tensor]]:
    def solve(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Shot, Tensor]:
        x, y = map(_sharpened, (x, y))
        basis = _basis(x, y)
        z, lost = _shoot(tmatmul(basis, y - x), metric)
        return basis, z, Shot.of(z, metric), lost

    return native.nondifferentiable(solve)


def _sharpened(x: Tensor) -> Tensor:
    """A frame that was stored in a narrower type, made orthonormal. Any other keeps its bits."""
    sharp = polish(polish(x))
    return ops.where(length(sharp - x, 2) > 2.0**-14, sharp, x)


def _basis(x: Tensor, y: Tensor) -> Tensor:
    """`x`, and then orthonormal columns that with it span `y`."""
    n, p = x.shape[-2:]
    if n == p:
        return x

    def across(u: Tensor) -> Tensor:
        return u - matmul(x, tmatmul(x, u))

    rest = across(across(y - x))
    if n < 2 * p:
        generic = keras.random.uniform((n, n - p), -1.0, 1.0, dtype="float32", seed=0)
        rest = across(ops.cast(generic, dtype_of(x)))
    rest = across(normalize(rest, 2, default=rest))
    return ops.concatenate([x, polar_factor(ops.concatenate([x, rest], axis=-1))[..., p:]], -1)


def _shoot(target: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    """The velocity of a geodesic with the offset `target`, and whether none was found."""
    (size, p), eps = target.shape[-2:], epsilon(dtype_of(target))
    far = length(target, 2)
    # Shooting stops at the first, or where rounding stalls it below the second.
    exact, enough = (far * constant(k * eps, far) for k in (1, 16 * math.sqrt(size)))
    weights = row_weights(target, metric == "euclidean")

    def is_unfinished(shots: Tensor, _z: Tensor, step: Tensor, _error: Tensor) -> Tensor:
        return (shots < _MOST_SHOTS) & ops.any(ops.abs(step) > 0)

    def improve(shots: Tensor, z: Tensor, step: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        shot = Shot.of(z + step, metric)
        miss = target - shot.offset(p)
        residual = shot.from_end(miss)
        # A small miss has a normal part from the points' rounding, which no shot can remove.
        error = length(ops.where(length(miss, 2) < 0.125, residual, miss), 2)
        better = error < best
        done = (error <= exact) | ((error > best / 2) & (best <= enough))
        slope = shot.jacobian(ops.where(better & ~done, residual, 0 * residual), adjoint=True)
        tolerance = clamp(error, constant(math.sqrt(eps), far), constant(0.05, far))
        aim = shot.solve(slope, tolerance, damping=error * error / (16 * p))
        aim = clip_length(aim, constant(math.sqrt(p), z), 2)
        z, best = ops.where(better, z + step, z), ops.where(better, error, best)
        return shots + 1, z, ops.where(better | done, aim, step / 4), best

    guess, longest = first_guess(target, metric)
    is_near = far < 0.25
    guess = ops.where(is_near, tangent(target), guess)
    start = ops.zeros((), "int32"), 0 * guess, guess, 0 * far + constant(1e9, far)
    _, z, _, error = ops.while_loop(is_unfinished, improve, start)
    is_shortest = is_near | (dot(z, z * weights, 2) <= longest * longest)
    found = ((error <= enough) | ops.equal(far, 0)) & is_shortest
    return ops.where(found, z, ops.zeros_like(z)), ~found
