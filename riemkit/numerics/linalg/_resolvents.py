"""Derivatives whose tables of divided differences would take `n⁴` numbers, as integrals instead.

The logarithm and the square root are integrals of the resolvent `(x + s)⁻¹` over the shift `s`
(Higham, Functions of Matrices, chapters 6 and 11), and so are their derivatives. The trapezoidal
rule in `log s`, with double exponential tails, has an error that falls exponentially with its step.

All matrices are symmetric and in the eigenbasis of `x`, whose eigenvalues `values` are an ascending
row. The shifts lie along the axis before the matrices' two.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import matmul, sym, transpose
from riemkit.numerics._scalar import nan_where

_NODES = {"float32": 64, "float64": 128}
# This step is reached at a condition number of 1e17 in float32 and 1e38 in float64.
_LONGEST_STEP = 0.75


def log_third_derivative(values: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`∫ Σ r a r b r c r ds`, for the resolvent `r` and every order of the three directions."""
    unit = values[..., -1:]
    shifts, weights = _quadrature(values / unit)
    roots = ops.rsqrt(_per_shift(values / unit) + shifts)
    a, b, c = (transpose(roots) * _per_shift(sym(z) / unit) * roots for z in (a, b, c))
    products = 2 * sym(2 * matmul(a, sym(matmul(b, c))) + matmul(matmul(b, a), c))
    outer = roots * ops.sqrt(shifts)
    return ops.sum(weights * transpose(outer) * outer * products, axis=-3)


class LyapunovRootHessian(NamedTuple):
    """The second derivative in `x` of the square root of the operator `m: s ↦ 2 (x s + s x)`.

    Along `d` and `e` it is `−∫ √t (r m_d r m_e r + r m_e r m_d r) dt / π`, for `r = (m + t)⁻¹`.
    """

    resolvents: Tensor  # Times √t. Each multiplies a matrix entry by entry.
    weights: Tensor
    unit: Tensor

    @classmethod
    def at(cls, values: Tensor) -> Self:
        """The second derivative at the matrix with these eigenvalues."""
        unit = values[..., -1:]
        shifts, weights = _quadrature(values / unit)
        sums = _per_shift(values / unit + transpose(values / unit)) / 2
        weights = weights * constant(-2 / math.pi, unit) * _per_shift(ops.sqrt(unit))
        return cls(ops.sqrt(shifts) / (sums + shifts), weights, unit)

    def along(self, d: Tensor, e: Tensor, s: Tensor) -> Tensor:
        """The operator's second derivative along `d` and `e`, applied to `s`."""
        s = self.resolvents * _per_shift(sym(s))
        terms = self._step(d, self._step(e, s)) + self._step(e, self._step(d, s))
        return ops.sum(self.weights * terms, axis=-3)

    def gradient(self, g: Tensor, e: Tensor, s: Tensor) -> Tensor:
        """The gradient in `d` of the inner product of `g` and `along(d, e, s)`."""
        g, s = (self.resolvents * _per_shift(sym(z)) for z in (g, s))
        terms = matmul(g, self._step(e, s)) + matmul(self._step(e, g), s)
        return sym(ops.sum(self.weights * terms, axis=-3)) / self.unit

    def _step(self, d: Tensor, s: Tensor) -> Tensor:
        return self.resolvents * sym(matmul(_per_shift(sym(d) / self.unit), s))


def _quadrature(values: Tensor) -> tuple[Tensor, Tensor]:
    """Shifts and weights for an integral over `log s`, for eigenvalues of which the largest is 1.

    The weights are NaN if the eigenvalues are too far apart for the number of nodes.
    """
    count, low = _NODES[dtype_of(values)], ops.log(_per_shift(values[..., :1]))
    step = (7 - low) / (count - 1)
    t = low - 3.625 + step * constant(np.arange(count)[:, None, None], values)
    below, above = ops.exp(low - t), ops.exp(t)
    return ops.exp(t - below + above), nan_where(step > _LONGEST_STEP, step) * (1 + below + above)


def _per_shift(a: Tensor) -> Tensor:
    return a[..., None, :, :]
