"""Flat space."""

import dataclasses
import math
import numbers

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds._manifold import Manifold
from riemkit.numerics._matrix import pairwise_dot, pairwise_noise
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import safe_sqrt


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Euclidean(Manifold):
    """Flat space, whose points are numbers (`ndims=0`), vectors (1), matrices (2) and so on.

    Example:
        >>> float(Euclidean(1).dist([0.0, 0.0], [3.0, 4.0]))
        5.0
    """

    ndims: int = 0

    def __post_init__(self) -> None:
        ndims = self.ndims
        if isinstance(ndims, bool) or not isinstance(ndims, numbers.Integral) or ndims < 0:
            raise ValueError(f"`ndims` must be a non-negative integer; got {ndims!r}.")
        object.__setattr__(self, "ndims", int(ndims))

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor:
        if not self.ndims:
            return super().pairwise_dist(xs, ys)
        xs, ys = self._as_vectors(xs), self._as_vectors(ys)
        # Centred, so that the error follows the spread of the points and not their offset.
        finite = ops.where(ops.isfinite(xs), xs, ops.zeros_like(xs))
        count = ops.cast(ops.maximum(ops.shape(xs)[-2], 1), dtype_of(xs))
        centre = ops.stop_gradient(ops.sum(finite, axis=-2, keepdims=True) / count)
        pair = (xs - centre, ys - centre)
        return safe_sqrt(pairwise_dot(pair, pair), pairwise_noise(*(dot(z, z) for z in pair)))

    def _as_vectors(self, x: Tensor) -> Tensor:
        shape = ops.shape(x)
        return ops.reshape(x, (*shape[: -self.ndims], math.prod(shape[-self.ndims :])))

    def _from_noise(self, noise: Tensor) -> Tensor:
        return noise / 16
