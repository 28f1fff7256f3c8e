"""Base classes that unrelated geometries share, and the bounds of positive numbers."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._validation import as_static_shape
from riemkit.numerics._norms import dot, length

Linear: TypeAlias = Callable[[Tensor], Tensor]

# Where a positive number saturates, with its inverse. A Riemannian gradient is about its square.
BOUND = {"float16": 1e4, "bfloat16": 1e15, "float32": 1e15, "float64": 1e150}


def ceiling(size: Tensor) -> Tensor:
    """How far `retr` may raise a positive number from `size`.

    A weight that runs away stops at `BOUND`, where its Riemannian gradient is still finite, so that
    it can come back. Data that is given in larger units moves freely up to the square of that.
    """
    bound = BOUND[dtype_of(size)]
    return ops.where(size > constant(bound, size), constant(bound**2, size), constant(bound, size))


class Square(Manifold):
    """A manifold whose points are square matrices."""

    ndims = 2
    _least_size = 1

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the last two axes hold a square matrix of a size that the manifold has."""
        if not super().check_shape(shape_or_tensor):
            return False
        sizes = set(as_static_shape(shape_or_tensor)[-2:]) - {None}
        return len(sizes) <= 1 and all(n and n >= self._least_size for n in sizes)

    @property
    def shape_requirement(self) -> str:
        return f"square matrices, a shape [..., n, n] with n >= {self._least_size}"


class FactoredMetric(Manifold):
    """A manifold with `inner(x, u, v) = dot(F u, F v)`, for a linear map `F` at each point."""

    @abc.abstractmethod
    def _metric_factor(self, x: Tensor) -> Linear:
        """The map `F` at `x`."""

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """The inner product of two tangents at `x`, in the manifold's metric."""
        factor = self._metric_factor(x)
        first = factor(u)
        return self._per_point(dot(first, first if v is u else factor(v), self.ndims), keepdims)

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """The length of a tangent at `x`. Its gradient at 0 is 0."""
        return self._per_point(length(self._metric_factor(x)(u), self.ndims), keepdims)
