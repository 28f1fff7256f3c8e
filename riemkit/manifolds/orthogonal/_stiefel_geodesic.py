"""A geodesic of the Stiefel manifold from `[I; 0]`: where it ends, and how that depends on its aim.

The velocity is `z = [a; b]` with `a` skew, and the end is

    expm([[(1 + k) a, −bᵀ], [b, 0]]) [I; 0] expm(−k a)

with k = 0 in the canonical metric and 1 in the Euclidean one (Zimmermann and Hüper, "Computing the
Riemannian logarithm on the Stiefel manifold", 2022).
"""

from typing import NamedTuple, Self

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import congruence, matmul, skew, tmatmul, transpose
from riemkit.numerics._scalar import sinc
from riemkit.numerics.linalg._krylov import conjugate_gradient
from riemkit.numerics.linalg._schur import RealSchur


class _Flow(NamedTuple):
    """`expm` at a skew matrix, and its derivative as seen from the result."""

    planes: RealSchur
    change: Tensor  # expm − I
    halfway: Tensor  # expm(−matrix / 2) times the basis
    weights: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, generator: Tensor) -> Self:
        planes = RealSchur.of(generator)
        halfway = planes.basis + matmul(planes.expm1(-0.5), planes.basis)
        return cls(planes, planes.expm1(), halfway, planes.weights(lambda angle: sinc(angle / 2)))

    def derivative(self, e: Tensor, *, adjoint: bool) -> Tensor:
        first, last = self.planes.basis, self.halfway
        first, last = (last, first) if adjoint else (first, last)
        return congruence(last, self.planes.weigh(self.weights, congruence(transpose(first), e)))


class Geodesic(NamedTuple):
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
        return tangent(u if self.spin is None else u + matmul(u, self.spin.change))

    def to_end(self, u: Tensor) -> Tensor:
        """The transpose of `from_end`."""
        u = tangent(u)
        if self.spin is not None:
            u = u + matmul(u, transpose(self.spin.change))
        inside, outside = self._rows(u)
        return ops.concatenate([inside + matmul(self.main.change, inside), outside], -2)

    def jacobian(self, u: Tensor, *, adjoint: bool = False) -> Tensor:
        """From a change of `z` to `from_end` of the change of the end."""
        (inside, outside), p, spins = self._rows(u), u.shape[-1], self.spin is not None
        if adjoint:
            e = self.main.derivative(matmul(inside, transpose(_start(inside))), adjoint=True)
            result = 2 * skew(e)[..., :p] * row_weights(inside, spins)
        else:
            result = self.main.derivative(_generator(inside, spins), adjoint=False)[..., :p]
        if self.spin is not None:
            spun = self.spin.derivative(skew(_top(u)), adjoint=adjoint)
            result = result - matmul(_start(inside), spun)
        if not outside.shape[-2]:
            return result
        planes = self.main.planes  # A push outside adds up along the way: the mean of the flow.
        mean = planes.function(sinc(planes.angles), ops.square(sinc(planes.angles / 2)) / 2)
        mean = mean[..., :p, :p]
        return ops.concatenate([result, matmul(outside, transpose(mean) if adjoint else mean)], -2)

    def solve(self, b: Tensor, tolerance: Tensor, damping: Tensor = 0) -> Tensor:
        """`(jacobianᵀ jacobian + damping)⁻¹ b`."""

        def normal(u: Tensor) -> Tensor:
            return self.jacobian(self.jacobian(u), adjoint=True) + damping * u

        return conjugate_gradient(normal, b, tolerance, 100 + 20 * b.shape[-1])

    def _rows(self, u: Tensor) -> tuple[Tensor, Tensor]:
        size = self.main.change.shape[-1]
        return u[..., :size, :], u[..., size:, :]


def _start(z: Tensor) -> Tensor:
    return ops.eye(*z.shape[-2:], dtype=dtype_of(z))


def _top(z: Tensor) -> Tensor:
    return z[..., : z.shape[-1], :]


def tangent(z: Tensor) -> Tensor:
    return ops.concatenate([skew(_top(z)), z[..., z.shape[-1] :, :]], axis=-2)


def row_weights(z: Tensor, is_euclidean: bool) -> Tensor:
    """The metric, which also turns `z` into half of its generator."""
    size, p = z.shape[-2:]
    return constant(np.where(np.arange(size)[:, None] < p, (1 + is_euclidean) / 2, 1), z)


def _generator(z: Tensor, is_euclidean: bool) -> Tensor:
    return 2 * skew(matmul(z * row_weights(z, is_euclidean), transpose(_start(z))))
