"""A block of variables: its geometry on NumPy arrays, and its columns in the Jacobian."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from riemkit.backend import Tensor, in_numpy, native
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds import Manifold, SpecialEuclidean, SpecialOrthogonal
from riemkit.solvers._space import Factor
from riemkit.solvers.lsq._losses import Array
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
    """

    def __init__(self, manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> None:
        self.shape, self._manifold, self._like = shape, manifold.unchecked(), like
        self._copies = math.prod(shape[1 : len(shape) - manifold.ndims])
        self._point = shape[len(shape) - manifold.ndims :]
        self.dim = self._copies * manifold.dim(shape)
        self._is_in_numpy = (
            native.compiles and manifold.is_builtin and not manifold.has_tensor_parameters
        )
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
        """An orthonormal basis of each point's tangent space, as `[points, dim, *point]`."""
        basis = self._run(self._manifold.tangent_basis, x)
        if self._copies > 1:  # Each tangent moves one copy.
            own = basis.reshape(len(x), self._copies, self.dim // self._copies, 1, -1)
            basis = own * np.eye(self._copies, dtype=x.dtype)[:, None, :, None]
        return basis.reshape(len(x), self.dim, *self.shape[1:])

    def carry(self, basis: Array, y: Array) -> Array:
        """Tangents at `y` that are close to the `basis` of a point nearby."""
        return self._run(self._manifold.proju, y[:, None], basis)

    def retract(self, x: Array, basis: Array, step: Array) -> Array:
        """The end of a step in all unknowns. Points that are not free keep their bits."""
        if not (len(self._free) and self.dim):
            return x
        end = self._end(x, basis, with_zero(step)[self.columns].astype(x.dtype))
        end[self._held] = x[self._held]
        return end

    def sizes(self, x: Array, basis: Array) -> Array:
        """For each coordinate, the step that changes the numbers that it moves by their own size."""
        flat = basis.reshape(len(x), self.dim, x[0].size).astype(float, copy=False)
        magnitudes = np.einsum("nkp,np->nk", abs(flat), abs(x).reshape(len(x), -1))
        return magnitudes / np.einsum("nkp,nkp->nk", flat, flat)

    def _end(self, x: Array, basis: Array, coordinates: Array) -> Array:
        return np.array(
            self._run(self._retract, x, np.einsum("nk,nk...->n...", coordinates, basis))
        )

    def _retract(self, x: Tensor, u: Tensor) -> Tensor:
        return self._manifold.retr(x, self._manifold.damp_step(x, u))

    def _run(self, formula: Callable[..., Any], *arrays: Array) -> Array:
        if self._is_in_numpy:
            return in_numpy(formula, *arrays)
        return on_numpy(formula, self._like)(*arrays)


class LieBlock(Block):
    """Rotations or rigid motions, with coordinates in the body frame and steps by `group_exp`.

    A step that turns a whole part of a pose graph is then exactly rigid, and leaves JᵀJ as it was.
    A geodesic moves each position in a straight line, which would stretch that part.
    """

    def __init__(self, manifold: Any, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__(manifold, shape, like)
        self._group, size = manifold.unchecked(), shape[-1]
        generators = super().basis(np.eye(size, dtype=dtype_of(like))[None])[0]
        self._twists = self._run(self._group.vee, generators)
        # The basis at x is x times each generator. This matrix does that for a flattened x.
        self._to_basis = np.einsum("ab,kcd->ackbd", np.eye(size), generators).reshape(size**2, -1)
        self._to_basis = self._to_basis.astype(generators.dtype)

    def basis(self, x: Array) -> Array:
        return (x.reshape(len(x), -1) @ self._to_basis).reshape(len(x), self.dim, *x.shape[1:])

    def carry(self, basis: Array, y: Array) -> Array:
        return self.basis(y)

    def _end(self, x: Array, basis: Array, coordinates: Array) -> Array:
        return self._run(self._screw, x, coordinates @ self._twists)

    def _screw(self, x: Tensor, twist: Tensor) -> Tensor:
        # With an axis of 1, `group_exp` cannot mistake three twists for a matrix.
        return self._group.compose(x, self._group.group_exp(twist[:, None])[:, 0])


def make_block(manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> Block:
    """The block whose coordinates and steps suit a solver best."""
    is_group = type(manifold) in (SpecialOrthogonal, SpecialEuclidean)
    is_small = len(shape) == 3 and 1 <= manifold.dim(shape) <= 6
    return (LieBlock if is_group and is_small else Block)(manifold, shape, like)


def with_zero(vector: Array) -> Array:
    """A vector of all unknowns, with a last entry for the points that do not move."""
    return np.append(vector, 0.0)
