"""A block of variables: its geometry on NumPy arrays, and its columns in the Jacobian."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from riemkit.backend import Tensor, in_numpy, native
from riemkit.manifolds import Manifold, SpecialEuclidean, SpecialOrthogonal
from riemkit.solvers._space import Factor
from riemkit.solvers.lsq.problem._vectors import Array, with_zero
from riemkit.solvers.running._numpy_space import on_numpy


class Block:
    """Points of one manifold, along the first axis of an array.

    Further axes before those of the manifold hold copies of it, which together are one point here.
    A step is given by its coordinates in `basis`.

    Attributes:
        shape: That of the array.
        dim: The number of coordinates of a point.
        columns: `[points, dim]`: the place of each coordinate among all the unknowns. For a point
            that does not move it is their number, where `with_zero` puts a 0.
        is_angle: `[dim]`: which coordinates are known to be angles, and so to have the scale 1.
    """

    def __init__(self, manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> None:
        self.shape, self._manifold, self._like = shape, manifold.unchecked(), like
        self._copies = math.prod(shape[1 : len(shape) - manifold.ndims])
        self._point = shape[len(shape) - manifold.ndims :]
        self.dim = self._copies * manifold.dim(shape)
        self._is_in_numpy = (
            native.compiles and manifold.is_builtin and not manifold.has_tensor_parameters
        )
        self.is_angle: Array = np.tile(_angles(manifold, shape), self._copies)
        self.columns: Array = np.zeros((shape[0], self.dim), int)

    def assign_columns(self, is_free: Array, start: int, size: int) -> None:
        """Give the free points consecutive columns from `start`, of `size` in all."""
        self._free, self._held = np.flatnonzero(is_free), np.flatnonzero(~is_free)
        count = len(self._free) * self.dim
        self.columns[:] = size
        self.columns[self._free] = np.arange(start, start + count).reshape(
            len(self._free), self.dim
        )

    def contains(self, x: Array, dtype: str) -> bool:
        """Whether all the points are on the manifold, to the precision of `dtype`."""
        return bool(self._run(Factor(self._manifold, self.shape, dtype).contains, x).all())

    def project(self, x: Array) -> Array:
        return self._run(self._manifold.projx, x)

    def basis(self, x: Array) -> Array:
        """An orthonormal basis of each point's tangent space, as `[dim, points, *point]`."""
        basis = self._run(self._manifold.tangent_basis, x)
        if self._copies > 1:  # Each tangent moves one copy.
            own = basis.reshape(
                len(x), self._copies, self.dim // self._copies, 1, math.prod(self._point)
            )
            basis = own * np.eye(self._copies, dtype=x.dtype)[:, None, :, None]
        return np.ascontiguousarray(basis.reshape(len(x), self.dim, *x.shape[1:]).swapaxes(0, 1))

    def carry(self, basis: Array, y: Array) -> Array:
        """Tangents at `y` that are close to the `basis` of a point nearby."""
        return self._run(self._manifold.proju, y, basis)

    def retract(self, x: Array, basis: Array, step: Array) -> Array:
        """The end of a step in all unknowns. Points that are not free keep their bits."""
        if not (len(self._free) and self.dim):
            return x
        end = self._end(x, basis, with_zero(step)[self.columns])
        end[self._held] = x[self._held]
        return end

    def sizes(self, x: Array, basis: Array) -> Array:
        """For each coordinate, the step that changes the numbers which it moves by their size."""
        flat = basis.reshape(self.dim, len(x), math.prod(x.shape[1:])).astype(float, copy=False)
        magnitudes = np.einsum("knp,np->nk", abs(flat), abs(x).reshape(flat.shape[1:]))
        return magnitudes / np.einsum("knp,knp->nk", flat, flat)

    def _end(self, x: Array, basis: Array, coordinates: Array) -> Array:
        tangents = np.einsum("nk,kn...->n...", coordinates.astype(x.dtype), basis)
        return np.array(self._run(self._retract, x, tangents))

    def _retract(self, x: Tensor, u: Tensor) -> Tensor:
        return self._manifold.retr(x, self._manifold.damp_step(x, u))

    def _run(self, formula: Callable[..., Any], *arrays: Array) -> Array:
        if self._is_in_numpy:
            return in_numpy(formula, *arrays)
        return on_numpy(formula, self._like)(*arrays)


def _angles(manifold: Manifold, shape: tuple[int, ...]) -> Array:
    """Which coordinates of one point turn it. Those of a rigid motion come first."""
    dim = manifold.dim(shape)
    if isinstance(manifold, SpecialEuclidean):
        return np.arange(dim) < dim - (shape[-1] - 1)
    return np.full(dim, isinstance(manifold, SpecialOrthogonal))
