"""The log-Cholesky geometry of positive definite matrices."""

import dataclasses
from typing import Self

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.manifolds._positive import Positive
from riemkit.manifolds.spd._base import square_of
from riemkit.manifolds.spd._flat import Chart, FlatSPD
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, transpose
from riemkit.numerics._scalar import log_ratio
from riemkit.numerics.linalg._cholesky import CholeskyFactor, below


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SPDLogCholesky(FlatSPD):
    """Positive definite matrices with the geometry that their factors have on `Cholesky`.

    Its logarithm of a matrix is the Cholesky factor, with the logarithm taken of the diagonal.
    It needs no eigenvalues, but depends on the order and the units of the variables. See Lin,
    "Riemannian geometry of symmetric positive definite matrices via Cholesky decomposition" (2019).

    Examples:
        >>> round(float(SPDLogCholesky().dist([[100.0, 0.0], [0.0, 1.0]], ops.eye(2))), 4)
        2.3026
    """

    def _at(self, x: Tensor) -> Chart:
        return _LogFactor(x)


class _LogFactor:
    """The Cholesky factor, with the logarithm of its diagonal."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.factor = x, CholeskyFactor.of(x)
        self.pivots = diagonal(self.factor.lower)
        self.units = self._triangle(1, self.pivots)

    def value(self) -> Tensor:
        return self._triangle(self.factor.lower, ops.log(self.pivots))

    def push(self, u: Tensor) -> Tensor:
        return self.factor.derivative(u) * self._triangle(1, 1 / self.pivots)

    frame = push

    def pull(self, w: Tensor) -> Tensor:
        return 2 * sym(matmul(w * self.units, transpose(self.factor.lower)))

    def gradient(self, g: Tensor) -> Tensor:
        return 2 * matmul(sym(g), self.factor.lower) * self.units

    def offset(self, other: Self) -> Tensor:
        change = self.factor.difference(other.factor, other.x - self.x)
        return self._triangle(change, log_ratio(other.pivots, self.pivots, diagonal(change)))

    def moved(self, w: Tensor) -> Tensor:
        pivots = Positive().unchecked().exp(self.pivots, self.pivots * diagonal(w))
        new = self._triangle(self.factor.lower + w, pivots)
        return square_of(new, near=self.factor.lower, x=self.x)

    def _triangle(self, strict: Tensor, pivots: Tensor) -> Tensor:
        return below(self.x) * strict + identity(self.x) * pivots
