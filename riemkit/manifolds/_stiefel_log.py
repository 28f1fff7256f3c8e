"""The logarithm of the Stiefel manifold, by shooting.

Two frames span at most 2p dimensions, which hold the geodesic too. In a basis that starts with `x`,
the velocity is `z = [a; b]` with `a` skew, and the geodesic ends at

    expm([[(1 + k) a, −bᵀ], [b, 0]]) [I; 0] expm(−k a)

with k = 0 in the canonical metric and 1 in the Euclidean one (Zimmermann and Hüper, "Computing the
Riemannian logarithm on the Stiefel manifold", 2022). Damped Gauss–Newton steps aim it at `y`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._stiefel_guess import first_guess
from riemkit.numerics._first_order import variation
from riemkit.numerics._krylov import conjugate_gradient
from riemkit.numerics._matrix import congruence, matmul, skew, sym, tmatmul, transpose
from riemkit.numerics._norms import broadcast, clip_length, dot, length, normalize
from riemkit.numerics._orthonormal import polar_factor
from riemkit.numerics._planes import Planes, sinc
from riemkit.numerics._scalar import clamp

_MOST_SHOTS = 60


class _Flow(NamedTuple):
    """`expm` at a skew matrix, and its derivative as seen from the result."""

    planes: Planes
    change: Tensor  # expm − I
    halfway: Tensor  # expm(−matrix / 2) times the basis
    weights: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, generator: Tensor) -> Self:
        planes = Planes.of(generator)
        halfway = planes.basis + matmul(planes.expm1(-0.5), planes.basis)
        return cls(planes, planes.expm1(), halfway, planes.weights(lambda angle: sinc(angle / 2)))

    def derivative(self, e: Tensor, *, adjoint: bool) -> Tensor:
        first, last = self.planes.basis, self.halfway
        first, last = (last, first) if adjoint else (first, last)
        return congruence(last, self.planes.weigh(self.weights, congruence(transpose(first), e)))


class _Shot(NamedTuple):
    """The geodesic of a velocity. Rows beyond those of `z` are directions outside its space."""

    main: _Flow
    spin: _Flow | None  # Of `a`, in the Euclidean metric.

    @classmethod
    def of(cls, z: Tensor, metric: str) -> Self:
        spin = _Flow.of(_top(z)) if metric == "euclidean" else None
        return cls(_Flow.of(_generator(z, spin is not None)), spin)

    def offset(self, p: int) -> Tensor:
        """The end less the start."""
        offset = self.main.change[..., :p]
        if self.spin is None:
            return offset
        return offset + matmul(offset + _start(offset), transpose(self.spin.change))

    def from_end(self, u: Tensor) -> Tensor:
        """A change of the end, carried back along the rotations to a tangent at the start."""
        inside, outside = self._rows(u)
        u = ops.concatenate([inside + tmatmul(self.main.change, inside), outside], -2)
        return _tangent(u if self.spin is None else u + matmul(u, self.spin.change))

    def jacobian(self, u: Tensor, *, adjoint: bool = False) -> Tensor:
        """From a change of `z` to `from_end` of the change of the end."""
        (inside, outside), p, spins = self._rows(u), u.shape[-1], self.spin is not None
        if adjoint:
            e = self.main.derivative(matmul(inside, transpose(_start(inside))), adjoint=True)
            result = 2 * skew(e)[..., :p] * _row_weights(inside, spins)
        else:
            result = self.main.derivative(_generator(inside, spins), adjoint=False)[..., :p]
        if self.spin is not None:
            spun = self.spin.derivative(skew(_top(u)), adjoint=adjoint)
            result = result - matmul(_start(inside), spun)
        if not outside.shape[-2]:
            return result
        angles = self.main.planes.angles
        mean = self.main.planes.function(sinc(angles), ops.square(sinc(angles / 2)) / 2)[
            ..., :p, :p
        ]
        return ops.concatenate([result, matmul(outside, transpose(mean) if adjoint else mean)], -2)

    def solve(self, b: Tensor, tolerance: Tensor, damping: Tensor = 0) -> Tensor:
        """`(jacobianᵀ jacobian + damping)⁻¹ b`."""

        def normal(u: Tensor) -> Tensor:
            return self.jacobian(self.jacobian(u), adjoint=True) + damping * u

        return conjugate_gradient(normal, b, tolerance, 100 + 20 * b.shape[-1])

    def _rows(self, u: Tensor) -> tuple[Tensor, Tensor]:
        size = self.main.change.shape[-1]
        return u[..., :size, :], u[..., size:, :]


def logarithm(x: Tensor, y: Tensor, metric: str, *, for_length: bool = False) -> Tensor:
    """`log(x, y)`, or NaN. With `for_length`, only the derivative of its length is right."""
    x, y = broadcast(x, y)
    dx, dy = (_projected(ops.stop_gradient(point), variation(point)) for point in (x, y))
    x, y = ops.stop_gradient(x), ops.stop_gradient(y)
    basis, z, shot = _solver(metric)(x, y)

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
    return u + dz[..., size:, :] if outside else u


@functools.cache
def _inverse(metric: str) -> Callable[[Tensor, Tensor], Tensor]:
    def solve(b: Tensor, z: Tensor) -> Tensor:
        return _Shot.of(z, metric).solve(_tangent(b), constant(epsilon(dtype_of(b)), b))

    return native.linearized(native.opaque(solve))


@functools.cache
def _solver(metric: str) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, _Shot]]:
    def solve(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, _Shot]:
        basis = _basis(x, y)
        z = _shoot(tmatmul(basis, y - x), metric)
        return basis, z, _Shot.of(z, metric)

    return native.opaque(solve)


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


def _shoot(target: Tensor, metric: str) -> Tensor:
    """The velocity of a geodesic with the offset `target`, or NaN."""
    (size, p), eps = target.shape[-2:], epsilon(dtype_of(target))
    far = length(target, 2)
    # Shooting stops at the first, or where rounding stalls it below the second.
    exact, enough = (far * constant(k * eps, far) for k in (1, 16 * math.sqrt(size)))
    weights = _row_weights(target, metric == "euclidean")

    def is_unfinished(shots: Tensor, _z: Tensor, step: Tensor, _error: Tensor) -> Tensor:
        return (shots < _MOST_SHOTS) & ops.any(ops.abs(step) > 0)

    def improve(shots: Tensor, z: Tensor, step: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        shot = _Shot.of(z + step, metric)
        miss = target - shot.offset(p)
        residual = shot.from_end(miss)
        # A small miss has a normal part from the points' rounding, which no shot can remove.
        error = length(ops.where(length(miss, 2) < 0.125, residual, miss), 2)
        better = error < best
        done = (error <= exact) | ((error > best / 2) & (best <= enough))
        slope = shot.jacobian(ops.where(better & ~done, residual, 0 * residual), adjoint=True)
        tolerance = clamp(error, constant(math.sqrt(eps), far), constant(0.05, far))
        aim = clip_length(
            shot.solve(slope, tolerance, error * error / (16 * p)), constant(math.sqrt(p), z), 2
        )
        z, best = ops.where(better, z + step, z), ops.where(better, error, best)
        return shots + 1, z, ops.where(better | done, aim, step / 4), best

    guess, longest = first_guess(target, metric)
    is_near = far < 0.25
    guess = ops.where(is_near, _tangent(target), guess)
    start = ops.zeros((), "int32"), 0 * guess, guess, 0 * far + constant(1e9, far)
    _, z, _, error = ops.while_loop(is_unfinished, improve, start)
    is_shortest = is_near | (dot(z, z * weights, 2) <= longest * longest)
    found = ((error <= enough) | ops.equal(far, 0)) & is_shortest
    return ops.where(found, z, constant(math.nan, z))


def _start(z: Tensor) -> Tensor:
    return ops.eye(*z.shape[-2:], dtype=dtype_of(z))


def _top(z: Tensor) -> Tensor:
    return z[..., : z.shape[-1], :]


def _tangent(z: Tensor) -> Tensor:
    return ops.concatenate([skew(_top(z)), z[..., z.shape[-1] :, :]], axis=-2)


def _projected(x: Tensor, u: Tensor) -> Tensor:
    return u - matmul(x, sym(tmatmul(x, u)))


def _row_weights(z: Tensor, is_euclidean: bool) -> Tensor:
    """The metric, which also turns `z` into half of its generator."""
    size, p = z.shape[-2:]
    return constant(np.where(np.arange(size)[:, None] < p, (1 + is_euclidean) / 2, 1), z)


def _generator(z: Tensor, is_euclidean: bool) -> Tensor:
    return 2 * skew(matmul(z * _row_weights(z, is_euclidean), transpose(_start(z))))
