"""Cholesky factors."""

import dataclasses
from collections.abc import Sequence

import keras

from riemkit.backend import Tensor
from riemkit.manifolds._composite import Composite, Part
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._mixins import Square
from riemkit.manifolds._positive import Positive
from riemkit.numerics._matrix import diagonal, identity
from riemkit.numerics.linalg._cholesky import below


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cholesky(Square, Composite):
    """Lower triangular matrices with a positive diagonal: Euclidean below it, `Positive` on it.

    See Lin, "Riemannian geometry of symmetric positive definite matrices via Cholesky
    decomposition" (2019).

    Examples:
        >>> round(float(Cholesky().pairmean([[1.0, 0.0], [2.0, 9.0]], keras.ops.eye(2))[1, 1]), 4)
        3.0
    """

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(Euclidean(2)), Part(Positive(), copy_axes=2)]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return [x * below(x), diagonal(x)]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] * below(parts[0]) + identity(parts[0]) * parts[1]
