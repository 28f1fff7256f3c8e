"""Tables of distances. Matrix products tell, for each pair, the cheapest formula that is accurate.

As on every geometry, a large table may lose about 8 bits beside `dist`, and a small one none.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from riemkit.manifolds.spd.in_numpy._matrices import (
    Array,
    diagonal,
    flat,
    from_spectrum,
    invert_lower,
    log_ratio,
    norm2,
    product_t,
    with_diagonal,
)
from riemkit.numerics._pairwise import CANCELLED, ROUNDED

_CHUNK = 2**16  # The most entries of matrices that are gathered at a time.
# From indices of some pairs' rows and columns in `Pairs.points`, to their squared distances.
Squares = Callable[[Array, Array], Array]


class Pairs:
    """A table of squared distances that is being filled in, for `xs` and `ys` of `pairwise_dist`.

    Attributes:
        points: Both in one stack. If they are equal it holds one, and only pairs below the
            diagonal are computed.
        is_large: Whether formulas that lose bits may be used.
    """

    def __init__(self, xs: Array, ys: Array, is_large: bool) -> None:
        self.is_large = is_large
        self._is_symmetric = np.array_equal(xs, ys)
        sets = [xs] if self._is_symmetric else [xs, ys]
        self.points = np.concatenate([z.reshape(-1, *z.shape[-2:]) for z in sets])
        places = np.arange(len(self.points))
        self._rows = places[: math.prod(xs.shape[:-2])].reshape(xs.shape[:-2])
        self._columns = places[-math.prod(ys.shape[:-2]) :].reshape(ys.shape[:-2])
        self._pair_places = np.broadcast_arrays(*self.spread(places))
        self._squares = np.zeros(self._pair_places[0].shape)
        self._is_open = np.ones(self._squares.shape, bool)
        if self._is_symmetric:
            self._is_open = np.tril(self._is_open, -1)

    def spread(self, numbers: Array) -> tuple[Array, Array]:
        """A number for each point, along the rows and along the columns of the table."""
        return numbers[self._rows][..., :, None], numbers[self._columns][..., None, :]

    def inner(self, a: Array, b: Array) -> Array:
        """The table of inner products of the row's matrix in `a` and the column's in `b`."""
        return flat(a)[self._rows] @ flat(b)[self._columns].mT

    def accept(self, squares: Array, where: Array) -> None:
        """Take the entries that are still open from the table `squares`, `where` it is good."""
        np.copyto(self._squares, squares, where=where & self._is_open)
        self._is_open &= ~where

    def compute(self, squares: Squares, where: Array = np.True_) -> None:
        """Compute the entries that are still open and in `where`, a chunk at a time."""
        places, size = np.flatnonzero(where & self._is_open), 1 + _CHUNK // self.points[0].size
        for start in range(0, len(places), size):
            chunk = np.unravel_index(places[start : start + size], self._squares.shape)
            self._squares[chunk] = squares(*(index[chunk] for index in self._pair_places))
        self._is_open &= ~where

    def table(self) -> Array:
        """The distances."""
        return np.sqrt(self._squares + self._squares.mT if self._is_symmetric else self._squares)


def affine_invariant_table(pairs: Pairs) -> None:
    """`Σ log² λ`, over the eigenvalues of `x⁻¹y`."""
    x, n = pairs.points, pairs.points.shape[-1]
    lower = np.linalg.cholesky(x)
    whitener = invert_lower(lower)

    def by_offset(i: Array, j: Array) -> Array:
        excess = product_t(whitener[i] @ (x[j] - x[i]), whitener[i])
        return np.sum(np.log1p(np.linalg.eigvalsh(excess)) ** 2, axis=-1)

    def by_eigenvalues(i: Array, j: Array) -> Array:
        quotient = whitener[i] @ lower[j]
        return np.sum(np.log(np.linalg.eigvalsh(product_t(quotient, quotient))) ** 2, axis=-1)

    def by_singular_values(i: Array, j: Array) -> Array:
        return 4 * np.sum(np.log(np.linalg.svdvals(whitener[i] @ lower[j])) ** 2, axis=-1)

    inverse = whitener.mT @ whitener
    total, inverse_total = pairs.inner(inverse, x), pairs.inner(x, inverse)  # Σ λ and Σ 1/λ.
    pairs.compute(by_offset, total + inverse_total - 2 * n < 0.25)  # That is at least Σ log² λ.
    if pairs.is_large:
        # The least eigenvalue is off by roundings of the largest. That is harmless if they are of
        # like size, or if rounding the points moves it as far, by their scaled condition numbers.
        conditions = np.add(*pairs.spread(np.vecdot(diagonal(x), diagonal(inverse))))
        pairs.compute(by_eigenvalues, total * inverse_total < n * n / CANCELLED + conditions)
    pairs.compute(by_singular_values)


def log_euclidean_table(pairs: Pairs) -> None:
    """The Frobenius distances between the logarithms."""
    x = pairs.points
    values, basis = np.linalg.eigh(x)

    def by_offset(i: Array, j: Array) -> Array:
        a, b = values[j][:, :, None], values[i][:, None, :]
        loewner = np.where(a == b, 1 / a, log_ratio(a, b, a - b) / (a - b))
        return norm2(loewner * (basis[j].mT @ (x[j] - x[i]) @ basis[i]))

    _flat_table(pairs, from_spectrum(_centred_log(values), basis), by_offset)


def log_cholesky_table(pairs: Pairs) -> None:
    """The Frobenius distances between the factors, with the logarithms of their diagonals."""
    x, lower = pairs.points, np.linalg.cholesky(pairs.points)
    pivots, inverse = diagonal(lower), functools.cache(lambda: invert_lower(lower))

    def by_offset(i: Array, j: Array) -> Array:
        """See `CholeskyFactor.difference`."""
        t = product_t(inverse()[j] @ (x[j] - x[i]), inverse()[i])
        shares = diagonal(t) * pivots[i] / (pivots[i] + pivots[j])
        precise = lower[j] @ with_diagonal(np.tril(t), shares)
        change = np.where(norm2(t)[:, None, None] < 1, precise, lower[j] - lower[i])
        return norm2(with_diagonal(change, log_ratio(pivots[j], pivots[i], diagonal(change))))

    _flat_table(pairs, with_diagonal(lower, _centred_log(pivots)), by_offset)


def _centred_log(values: Array) -> Array:
    """Logarithms less a constant, so that their rounding does not depend on the data's unit."""
    return np.log(values / np.median(values))


def _flat_table(pairs: Pairs, chart: Array, by_offset: Squares) -> None:
    """By products; where those cancel, by differences; and where those round, `by_offset`."""
    if pairs.is_large:
        floors = np.maximum(*pairs.spread(ROUNDED * (1 + norm2(chart))))
        squares, sizes = _by_products(pairs, chart - chart.mean(axis=0))
        pairs.accept(squares, squares > CANCELLED * sizes + floors)
        is_apart = squares > floors + CANCELLED * ROUNDED * sizes
        pairs.compute(lambda i, j: norm2(chart[j] - chart[i]), is_apart)
    pairs.compute(by_offset)


def _by_products(pairs: Pairs, a: Array) -> tuple[Array, Array]:
    """The table of `|a[i] − a[j]|²`, and that of the terms which cancel in it."""
    sizes = np.add(*pairs.spread(norm2(a)))
    return sizes - 2 * pairs.inner(a, a), sizes


def bures_wasserstein_table(pairs: Pairs) -> None:
    """`tr x + tr y − 2 tr √(x y)`, or for a close pair the length of its horizontal lift."""
    x, lower = pairs.points, np.linalg.cholesky(pairs.points)
    values, basis = np.linalg.eigh(x)
    traces = diagonal(x).sum(axis=-1)

    def by_traces(i: Array, j: Array) -> Array:
        return traces[i] + traces[j] - 2 * np.linalg.svdvals(lower[i].mT @ lower[j]).sum(axis=-1)

    def by_lift(i: Array, j: Array) -> Array:
        """See `_horizontal_lift`. This works in the eigenbasis of the row's point."""
        own, roots, other = values[i], np.sqrt(values[i])[:, None, :], basis[i].mT @ lower[j]
        left, _, right = np.linalg.svd(other.mT * roots)
        lift = other @ (left @ right) - roots * np.eye(x.shape[-1])
        log = basis[i].mT @ (x[j] - x[i]) @ basis[i] - product_t(lift, lift)
        precise = norm2(log / (own[:, :, None] + own[:, None, :]) * roots)
        squares = np.where(norm2(lift) < own[:, 0], precise, norm2(lift))
        return squares * (x[i] != x[j]).any(axis=(-2, -1))

    if pairs.is_large:
        # The squared distance between the square roots is between one and two times this one.
        squares, sizes = _by_products(pairs, from_spectrum(np.sqrt(values), basis))
        pairs.compute(by_traces, squares > CANCELLED * sizes)
    pairs.compute(by_lift)
