"""A block of rotations or rigid motions, which steps by the exponential of the group."""

import math

import numpy as np

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds import Manifold, SpecialEuclidean, SpecialOrthogonal
from riemkit.solvers.lsq.problem._blocks import Block
from riemkit.solvers.lsq.problem._vectors import Array
from riemkit.solvers.running._cache import cached

_TURN = 2 * math.pi


class LieBlock(Block):
    """Rotations or rigid motions of the plane or of space.

    A step that turns a whole part of a pose graph is then exactly rigid, and in the coordinates of
    the body frame it leaves JᵀJ as it was. A geodesic moves each position in a straight line, which
    would stretch that part. This restates `group_exp` in fewer operations.
    """

    def __init__(self, manifold: Manifold, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__(manifold, shape, like)
        identity = np.eye(shape[-1], dtype=dtype_of(like))[None]
        key = "generators", manifold.static_config(), identity.shape, identity.dtype
        self._generators = cached(key, lambda: Block.basis(self, identity)[:, 0])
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
