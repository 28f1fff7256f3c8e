"""The log-Euclidean geometry of positive definite matrices."""

import dataclasses
import math
from typing import Self

import keras

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._mixins import BOUND
from riemkit.manifolds.spd._flat import Chart, FlatSPD
from riemkit.manifolds.spd.in_numpy._means import log_euclidean_mean
from riemkit.manifolds.spd.in_numpy._route import NumpyRoute
from riemkit.manifolds.spd.in_numpy._tables import log_euclidean_table
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._divided_differences import exp_divided_difference, log_divided_difference
from riemkit.numerics._matrix import identity, sym, transpose
from riemkit.numerics._norms import length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import LOG, definite_spectrum, expm, logm
from riemkit.numerics.linalg._triangles import pack_symmetric, unpack_symmetric


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SPDLogEuclidean(FlatSPD):
    """Positive definite matrices at the Frobenius distance of their matrix logarithms.

    See Arsigny, Fillard, Pennec and Ayache, "Geometric means in a novel vector space structure on
    symmetric positive-definite matrices" (2007). A tangent is a change of the matrix itself.

    Examples:
        >>> round(float(SPDLogEuclidean().dist([[100.0, 0.0], [0.0, 1.0]], ops.eye(2))), 4)
        4.6052
    """

    _numpy_route = NumpyRoute(log_euclidean_mean, log_euclidean_table)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The lower triangle, times √2 off the diagonal, of the change of `logm(x)` along `u`."""
        return pack_symmetric(self._chart_at(x).differential(u))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent that changes `logm(x)` by the symmetric matrix of `c`."""
        return self._chart_at(x).inverse_differential(unpack_symmetric(c, x.shape[-1]))

    def _chart_at(self, x: Tensor) -> Chart:
        return _LogEuclideanChart(x)


class _LogEuclideanChart:
    """The matrix logarithm."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.spectrum = definite_spectrum(x)
        self.loewner = log_divided_difference(transpose(self.spectrum.values), self.spectrum.values)

    def value(self) -> Tensor:
        return logm(self.spectrum)

    def differential(self, u: Tensor) -> Tensor:
        return self.spectrum.from_eigenbasis(self.isometry(u))

    def isometry(self, u: Tensor) -> Tensor:
        return LOG.derivative(self.spectrum, self.loewner, self.spectrum.to_eigenbasis(u))

    def inverse_differential(self, w: Tensor) -> Tensor:
        u = LOG.inverse_derivative(self.spectrum, self.loewner, self.spectrum.to_eigenbasis(w))
        return self.spectrum.from_eigenbasis(u)

    pull_gradient = inverse_differential

    def pull_change(self, g: Tensor, u: Tensor) -> Tensor:
        at, basis = (self.spectrum, self.loewner), self.spectrum.to_eigenbasis
        change = LOG.second_derivative(*at, basis(u), LOG.inverse_derivative(*at, basis(g)))
        return -self.spectrum.from_eigenbasis(LOG.inverse_derivative(*at, change))

    def difference(self, other: Self) -> Tensor:
        loewner = log_divided_difference(transpose(other.spectrum.values), self.spectrum.values)
        precise = self.spectrum.difference(other.spectrum, loewner, sym(other.x - self.x))
        return straight_through(other.value() - self.value(), precise)

    def translate(self, w: Tensor) -> Tensor:
        # In the eigenbasis, and in units of the largest eigenvalue, whose logarithm would round.
        spectrum, eye, w = self.spectrum, identity(w), self.spectrum.to_eigenbasis(w)
        unit = spectrum.values[..., -1:]
        logs = ops.log(spectrum.values / unit)
        start = LOG.apply(spectrum, logs, self.loewner)._replace(basis=eye)
        end = Spectrum.of(start.rotated + w)
        limit = constant(math.log(2 * BOUND[dtype_of(w)] ** 2), w) - ops.relu(ops.log(unit))
        end = end._replace(values=ops.minimum(end.values, limit))
        plain = unit * spectrum.from_eigenbasis(expm(end))
        # A short step is added to `x`, so that a zero step returns `x` exactly.
        change = start.difference(end, exp_divided_difference(transpose(end.values), logs), w)
        precise = sym(self.x) + unit * spectrum.from_eigenbasis(change)
        return straight_through(plain, ops.where(length(w, 2) < 0.5, precise, plain))
