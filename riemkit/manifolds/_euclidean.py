"""Flat space."""

import dataclasses
import math

import keras
import numpy as np

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import is_integer
from riemkit.manifolds._manifold import Manifold, MeanSolver
from riemkit.numerics._batches import broadcast, weighted_sum
from riemkit.numerics._chords import Array, Chords, chords, squared_lengths


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Euclidean(Manifold):
    """Flat space, whose points are numbers (`ndims=0`), vectors (1), matrices (2) and so on.

    Args:
        ndims: The number of axes of one point. Optimizers keep one second moment for each point.

    Examples:
        >>> float(Euclidean(1).dist([0.0, 0.0], [3.0, 4.0]))
        5.0
    """

    ndims: int = 0

    def __post_init__(self) -> None:
        ndims = self.ndims
        if not is_integer(ndims, least=0):
            raise ValueError(f"`ndims` must be a non-negative integer; got {ndims!r}.")
        object.__setattr__(self, "ndims", int(ndims))

    def projx(self, x: Tensor) -> Tensor:
        """`x` itself."""
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` itself."""
        return u

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`ehess` itself."""
        return broadcast(ehess, u)[0]

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x + u`."""
        return x + u

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`y − x`."""
        return y - x

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v` itself."""
        return v

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The entries of `u`, along one axis."""
        batch = tuple(ops.shape(u))[: len(u.shape) - self.ndims]
        return ops.reshape(u, (*batch, math.prod(self._point_shape(x))))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`c`, in the shape of a point."""
        return ops.reshape(c, (*ops.shape(c)[:-1], *self._point_shape(x)))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape)

    def _chart(self, x: Tensor) -> Tensor:
        return x

    def _chords(self, x: Array) -> Chords:
        squares = squared_lengths(x)
        return chords(x, squares, np.full_like(squares, 2), is_on=True, curvature=0.0)

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        return weighted_sum(weights, points)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return noise / 16
