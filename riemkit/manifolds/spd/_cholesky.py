"""Cholesky factors."""

import dataclasses
import math
from collections.abc import Sequence

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._composite import Composite, Part, Shapes
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._manifold import SLACK
from riemkit.manifolds._mixins import Square
from riemkit.manifolds._positive import LONGEST_STEP, Positive, limit_entries
from riemkit.numerics._matrix import diagonal, identity, transpose
from riemkit.numerics._norms import length
from riemkit.numerics.linalg._cholesky import strictly_lower
from riemkit.numerics.linalg._triangles import pack_lower, unpack_lower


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

    _points_are = "lower triangular matrices with a positive diagonal"

    # The Euclidean part is 0 from the diagonal up, so the parts' own coordinates are too many.

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The lower triangle of `u`, row by row, with its diagonal divided by that of `x`."""
        return pack_lower(self._join([u, diagonal(u) / diagonal(x)]))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The lower triangular matrix of `c`, with its diagonal multiplied by that of `x`."""
        lower = unpack_lower(c, x.shape[-1])
        return self._join([lower, diagonal(lower) * diagonal(x)])

    def limit_step(self, x: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
        # The same as part by part, with no splitting: off the diagonal the limit is never reached.
        limit = ops.where(identity(x) > 0, LONGEST_STEP * x, ops.abs(u) + 1)
        return limit_entries(limit, u, *momenta)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.comb(shape[0] + 1, 2)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        above = length(transpose(x) * strictly_lower(x), 2) > SLACK * length(x, 2)
        return above | super()._is_far_off(x, rounding)

    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return [shape, (1, shape[0])]

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(Euclidean(2)), Part(Positive(), copy_axes=2)]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return [x * strictly_lower(x), diagonal(x)]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] * strictly_lower(parts[0]) + identity(parts[0]) * parts[1]
