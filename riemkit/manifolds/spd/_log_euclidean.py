"""The log-Euclidean geometry of positive definite matrices."""

import dataclasses
import math
from typing import Self

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._mixins import BOUND
from riemkit.manifolds.spd._flat import Chart, FlatSPD
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._divided_differences import (
    exp_divided_difference,
    log_divided_difference,
)
from riemkit.numerics._matrix import identity, sym, transpose
from riemkit.numerics._norms import length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import LOG, definite, expm, logm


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

    def _at(self, x: Tensor) -> Chart:
        return _Logarithm(x)


class _Logarithm:
    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.spectrum = definite(x)
        self.slopes = log_divided_difference(transpose(self.spectrum.values), self.spectrum.values)

    def value(self) -> Tensor:
        return logm(self.spectrum)

    def push(self, u: Tensor) -> Tensor:
        return self.spectrum.out_of(self.frame(u))

    def frame(self, u: Tensor) -> Tensor:
        return LOG.derivative(self.spectrum, self.slopes, self.spectrum.into(u))

    def pull(self, w: Tensor) -> Tensor:
        w = self.spectrum.into(w)
        u = w / self.slopes
        # A step of iterative refinement adds nothing to `u` but its derivative in the point.
        residual = w - LOG.derivative(self.spectrum, self.slopes, u)
        return self.spectrum.out_of(u + residual / self.slopes)

    gradient = pull

    def offset(self, other: Self) -> Tensor:
        slopes = log_divided_difference(transpose(other.spectrum.values), self.spectrum.values)
        precise = self.spectrum.difference(other.spectrum, slopes, sym(other.x - self.x))
        return straight_through(other.value() - self.value(), precise)

    def moved(self, w: Tensor) -> Tensor:
        # In the eigenbasis, and in units of the largest eigenvalue, whose logarithm would round.
        spectrum, eye, w = self.spectrum, identity(w), self.spectrum.into(w)
        unit = spectrum.values[..., -1:]
        start = LOG.apply(spectrum, ops.log(spectrum.values / unit), self.slopes)._replace(
            basis=eye
        )
        end = Spectrum.of(start.rotated + w)
        room = constant(math.log(2 * BOUND[dtype_of(w)] ** 2), w) - ops.relu(ops.log(unit))
        end = end._replace(values=ops.minimum(end.values, room))
        plain = unit * spectrum.out_of(expm(end))
        change = start.difference(
            end, exp_divided_difference(transpose(end.values), start.values), w
        )
        precise = sym(self.x) + unit * spectrum.out_of(change)  # So that 0 leaves `x` as it is.
        return straight_through(plain, ops.where(length(w, 2) < 0.5, precise, plain))
