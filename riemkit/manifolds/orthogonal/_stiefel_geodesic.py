"""The end point of a Stiefel geodesic from `[I; 0]`, and its Jacobian in the velocity.

The velocity is `z = [a; b]` with `a` skew, and the end is

    expm([[(1 + k) a, −bᵀ], [b, 0]]) [I; 0] expm(−k a)

with k = 0 in the canonical metric and 1 in the Euclidean one (Zimmermann and Hüper, "Computing the
Riemannian logarithm on the Stiefel manifold", 2022).
"""

from typing import NamedTuple, Self

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._matrix import congruence, matmul, skew, tmatmul, transpose
from riemkit.numerics._scalar import sinc
from riemkit.numerics.linalg._krylov import conjugate_gradient
from riemkit.numerics.linalg._schur import RealSchur


class _SkewExponential(NamedTuple):
    """`expm` at a skew matrix, with its left-trivialised derivative."""

    schur: RealSchur
    change: Tensor  # expm − I
    halfway: Tensor  # expm(−matrix / 2) times the basis
    weights: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, generator: Tensor) -> Self:
        schur = RealSchur.of(generator)
        halfway = schur.basis + matmul(schur.expm1(-0.5), schur.basis)
        return cls(schur, schur.expm1(), halfway, schur.weights(lambda angle: sinc(angle / 2)))

    def derivative(self, e: Tensor, *, adjoint: bool) -> Tensor:
        """`expm(−matrix)` times the derivative of `expm` along `e`, or the transpose of that."""
        first, last = self.schur.basis, self.halfway
        first, last = (last, first) if adjoint else (first, last)
        e = congruence(transpose(first), e)
        return congruence(last, self.schur.commutator_function(self.weights, e))


class Geodesic(NamedTuple):
    """The geodesic of the velocity `z`, by the two exponentials of the formula above.

    Its methods also take tangents with more rows than `z`. The further rows are the directions that
    are orthogonal to the subspace in which the geodesic lies.
    """

    left: _SkewExponential
    right: _SkewExponential | None  # Of `a`, in the Euclidean metric.

    @classmethod
    def of(cls, z: Tensor, metric: str) -> Self:
        right = _SkewExponential.of(_top(z)) if metric == "euclidean" else None
        return cls(_SkewExponential.of(_generator(z, right is not None)), right)

    def offset(self, p: int) -> Tensor:
        """The end point minus the start, to its own relative accuracy."""
        offset = self.left.change[..., :p]
        if self.right is None:
            return offset
        return offset + matmul(offset + _start(offset), transpose(self.right.change))

    def from_end(self, u: Tensor) -> Tensor:
        """A change of the end, carried back along the rotations to a tangent at the start."""
        inside, outside = self._rows(u)
        u = ops.concatenate([inside + tmatmul(self.left.change, inside), outside], -2)
        return tangent(u if self.right is None else u + matmul(u, self.right.change))

    def to_end(self, u: Tensor) -> Tensor:
        """The transpose of `from_end`."""
        u = tangent(u)
        if self.right is not None:
            u = u + matmul(u, transpose(self.right.change))
        inside, outside = self._rows(u)
        return ops.concatenate([inside + matmul(self.left.change, inside), outside], -2)

    def jacobian(self, u: Tensor, *, adjoint: bool = False) -> Tensor:
        """The map from a change of `z` to `from_end` of the end's change, or its transpose."""
        (inside, outside), p, is_euclidean = self._rows(u), u.shape[-1], self.right is not None
        if adjoint:
            e = self.left.derivative(matmul(inside, transpose(_start(inside))), adjoint=True)
            result = 2 * skew(e)[..., :p] * row_weights(inside, is_euclidean)
        else:
            result = self.left.derivative(_generator(inside, is_euclidean), adjoint=False)[..., :p]
        if self.right is not None:
            correction = self.right.derivative(skew(_top(u)), adjoint=adjoint)
            result = result - matmul(_start(inside), correction)
        if not outside.shape[-2]:
            return result
        schur = self.left.schur  # The further rows see the mean of the flow over time.
        mean = schur.function(sinc(schur.angles), ops.square(sinc(schur.angles / 2)) / 2)
        mean = mean[..., :p, :p]
        return ops.concatenate([result, matmul(outside, transpose(mean) if adjoint else mean)], -2)

    def solve(self, b: Tensor, tolerance: Tensor, damping: Tensor = 0) -> Tensor:
        """`(jacobianᵀ jacobian + damping)⁻¹ b`."""

        def normal(u: Tensor) -> Tensor:
            return self.jacobian(self.jacobian(u), adjoint=True) + damping * u

        return conjugate_gradient(normal, b, tolerance, 100 + 20 * b.shape[-1])

    def _rows(self, u: Tensor) -> tuple[Tensor, Tensor]:
        size = self.left.change.shape[-1]
        return u[..., :size, :], u[..., size:, :]


def _start(z: Tensor) -> Tensor:
    return native.eye(z.shape[-2], z.shape[-1], z)


def _top(z: Tensor) -> Tensor:
    return z[..., : z.shape[-1], :]


def tangent(z: Tensor) -> Tensor:
    """The projection on the tangent space at `[I; 0]`, which makes the top block skew."""
    return ops.concatenate([skew(_top(z)), z[..., z.shape[-1] :, :]], axis=-2)


def row_weights(z: Tensor, is_euclidean: bool) -> Tensor:
    """The weight of each row in the metric. The weighted `z` is half of its generator."""
    size, p = z.shape[-2:]
    return constant(np.where(np.arange(size)[:, None] < p, (1 + is_euclidean) / 2, 1), z)


def _generator(z: Tensor, is_euclidean: bool) -> Tensor:
    return 2 * skew(matmul(z * row_weights(z, is_euclidean), transpose(_start(z))))
