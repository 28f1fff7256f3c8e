"""Symmetric and lower triangular matrices as vectors of the same Euclidean length.

A vector holds the lower triangle, row by row. Each `pack_*` is the orthogonal projection on its
kind of matrix, in those coordinates, and each `unpack_*` is its inverse.
"""

import math

import numpy as np

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._batches import prepend_zero
from riemkit.numerics._matrix import transpose


def pack_lower(a: Tensor) -> Tensor:
    """The `n(n + 1)/2` entries of the lower triangle."""
    n = a.shape[-1]
    rows, columns = np.tril_indices(n)
    return _take(ops.reshape(a, (*ops.shape(a)[:-2], n * n)), rows * n + columns)


def unpack_lower(c: Tensor, n: int) -> Tensor:
    """The lower triangular `n x n` matrix with the entries `c`."""
    triangle, places = np.tril_indices(n), np.zeros((n, n), int)
    places[triangle] = 1 + np.arange(len(triangle[0]))
    flat = _take(prepend_zero(c), places.ravel())
    return ops.reshape(flat, (*ops.shape(c)[:-1], n, n))


def pack_symmetric(a: Tensor) -> Tensor:
    """The lower triangle of the symmetric part of `a`, times √2 off the diagonal."""
    return pack_lower((a + transpose(a)) * _weights(a))


def unpack_symmetric(c: Tensor, n: int) -> Tensor:
    """The symmetric `n x n` matrix with the coordinates `c`."""
    lower = unpack_lower(c, n)
    return (lower + transpose(lower)) * _weights(lower)


def _weights(a: Tensor) -> Tensor:
    return constant(np.where(np.eye(a.shape[-1]), 0.5, math.sqrt(0.5)), a)


def _take(vectors: Tensor, places: np.ndarray) -> Tensor:
    # With a leading axis, as TensorFlow's gradient along the first one is sparse.
    return ops.take(vectors[None], places.astype("int32"), axis=-1)[0]
