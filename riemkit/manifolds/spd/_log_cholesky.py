"""The log-Cholesky geometry of positive definite matrices."""

import dataclasses
from typing import Self

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._positive import Positive
from riemkit.manifolds.spd._base import from_factor
from riemkit.manifolds.spd._flat import Chart, FlatSPD
from riemkit.manifolds.spd.in_numpy._means import log_cholesky_mean
from riemkit.manifolds.spd.in_numpy._route import NumpyRoute
from riemkit.manifolds.spd.in_numpy._tables import log_cholesky_table
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, transpose
from riemkit.numerics._scalar import log_ratio
from riemkit.numerics.linalg._cholesky import CholeskyFactor, strictly_lower
from riemkit.numerics.linalg._triangles import pack_lower, unpack_lower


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

    _uses_cholesky = True
    _numpy_route = NumpyRoute(log_cholesky_mean, log_cholesky_table)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The lower triangle of the change of the Cholesky factor, relative on its diagonal."""
        return pack_lower(self._chart_at(x).differential(u))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent that changes the logarithm of `x` by the lower triangular matrix of `c`."""
        return self._chart_at(x).inverse_differential(unpack_lower(c, x.shape[-1]))

    def _chart_at(self, x: Tensor) -> Chart:
        return _LogCholeskyChart(x)


class _LogCholeskyChart:
    """The Cholesky factor, with the logarithm of its diagonal."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.factor = x, CholeskyFactor.of(x)
        self.pivots = diagonal(self.factor.lower)
        self.units = self._triangle(1, self.pivots)

    def value(self) -> Tensor:
        return self._triangle(self.factor.lower, ops.log(self.pivots))

    def differential(self, u: Tensor) -> Tensor:
        return self.factor.derivative(u) * self._triangle(1, 1 / self.pivots)

    isometry = differential

    def inverse_differential(self, w: Tensor) -> Tensor:
        return 2 * sym(matmul(w * self.units, transpose(self.factor.lower)))

    def pull_gradient(self, g: Tensor) -> Tensor:
        return 2 * matmul(sym(g), self.factor.lower) * self.units

    def pull_change(self, g: Tensor, u: Tensor) -> Tensor:
        g, change = 2 * sym(g), self.factor.derivative(u)
        of_units = matmul(g, self.factor.lower) * identity(change) * change
        return matmul(g, change) * self.units + of_units

    def difference(self, other: Self) -> Tensor:
        change = self.factor.difference(other.factor, other.x - self.x)
        return self._triangle(change, log_ratio(other.pivots, self.pivots, diagonal(change)))

    def translate(self, w: Tensor) -> Tensor:
        pivots = Positive().unchecked().exp(self.pivots, self.pivots * diagonal(w))
        new = self._triangle(self.factor.lower + w, pivots)
        growth = ops.expm1(ops.minimum(diagonal(w), 1))
        change = self._triangle(
            w, ops.where(diagonal(w) < 1, self.pivots * growth, pivots - self.pivots)
        )
        return from_factor(new, change, near=self.factor.lower, x=self.x)

    def _triangle(self, strict: Tensor, pivots: Tensor) -> Tensor:
        return strictly_lower(self.x) * strict + identity(self.x) * pivots
