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

_TURN = 2 * math.pi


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
        """An orthonormal basis of each point's tangent space, as `[dim, points, *point]`."""
        basis = self._run(self._manifold.tangent_basis, x)
        if self._copies > 1:  # Each tangent moves one copy.
            own = basis.reshape(len(x), self._copies, -1, 1, math.prod(self._point))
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
        flat = basis.reshape(self.dim, len(x), x[0].size).astype(float, copy=False)
        magnitudes = np.einsum("knp,np->nk", abs(flat), abs(x).reshape(len(x), -1))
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


class LieBlock(Block):
    """Rotations or rigid motions of the plane or of space, which step by the group's exponential.

    A step that turns a whole part of a pose graph is then exactly rigid, and in the coordinates of
    the body frame it leaves JᵀJ as it was. A geodesic moves each position in a straight line, which
    would stretch that part. This restates `group_exp` in fewer operations.
    """

    def __init__(self, manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__(manifold, shape, like)
        self._generators = super().basis(np.eye(shape[-1], dtype=dtype_of(like))[None])[:, 0]
        self._n = shape[-1] - isinstance(manifold, SpecialEuclidean)
        # Each generator takes a column of x to another place, or two columns.
        self._entries = np.argwhere(self._generators).tolist()

    def basis(self, x: Array) -> Array:
        basis = np.zeros((self.dim, *x.shape), x.dtype)
        for k, i, j in self._entries:
            np.multiply(x[:, :, i], self._generators[k, i, j], out=basis[k, :, :, j])
        return basis

    def carry(self, basis: Array, y: Array) -> Array:
        return self.basis(y)

    def _end(self, x: Array, basis: Array, coordinates: Array) -> Array:
        # Products of small matrices are quickest with the batch as the last axis.
        n, top = self._n, x[:, : self._n].transpose(1, 2, 0).astype(float, order="C")
        twist = np.einsum("kij,kn->ijn", self._generators[:, :n], coordinates.T.copy())
        angle = np.sqrt(np.einsum("ijn,ijn->n", twist[:, :n], twist[:, :n]) / 2)
        twist *= _TURN / np.fmax(angle, _TURN)  # A step of many turns would lose digits.
        angle = np.clip(angle, 1e-8, _TURN)
        # x exp(X) = x (I + X + a X² + b X³), as X⁴ = −θ² X².
        a, b = 2 * (np.sin(angle / 2) / angle) ** 2, (angle - np.sin(angle)) / angle**3
        first = _product(top[:, :n], twist)
        second = _product(first[:, :n], twist)
        top += first + a * second + b * _product(second[:, :n], twist)
        turn = top[:, :n]  # A step of Newton–Schulz keeps rounding errors from adding up.
        turn += (turn - _product(turn, _product(turn.swapaxes(0, 1), turn))) / 2
        end = x.copy()
        end[:, :n] = top.transpose(2, 0, 1)
        return end


def _product(a: Array, b: Array) -> Array:
    return np.einsum("ijn,jkn->ikn", a, b)


def make_block(manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> Block:
    """The block whose coordinates and steps suit a solver best."""
    sizes = {SpecialOrthogonal: (2, 3), SpecialEuclidean: (3, 4)}.get(type(manifold), ())
    return (LieBlock if len(shape) == 3 and shape[-1] in sizes else Block)(manifold, shape, like)


def with_zero(vector: Array) -> Array:
    """A vector of all unknowns, with a last entry for the points that do not move."""
    return np.append(vector, 0.0)
