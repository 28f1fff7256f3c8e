"""The matrix JᵀJ: its sparse pattern, which is found once, and its entries at each iteration."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from riemkit.solvers.lsq.problem._cholesky import make_cholesky
from riemkit.solvers.lsq.problem._vectors import Array

_CHUNK = 2**16  # So many products at a time stay in the cache.


class NormalEquations:
    """The upper triangle of JᵀJ in CSR form, dense where two points share a row.

    Args:
        columns: For each group and each of its variables, the `[n, dim]` columns of the points.
            Those of one point are consecutive, or all `size` if it does not move.
        size: The number of unknowns.
    """

    def __init__(self, columns: Sequence[Sequence[Array]], size: int) -> None:
        columns = [[variable for variable in group if variable.shape[1]] for group in columns]
        widths = np.zeros(size + 1, int)  # At the first column of each point, its dimension.
        for variable in itertools.chain(*columns):
            widths[variable[:, 0]] = variable.shape[1]
        widths[size] = 0
        # Two points make a submatrix, named by its first row and column; empty if one is fixed.
        firsts = [np.stack([variable[:, 0] for variable in group], axis=1) for group in columns]
        names = [_submatrix_names(first, size) for first in firsts]
        distinct, found = np.unique(np.concatenate(names, axis=None), return_inverse=True)
        rows, starts = np.divmod(distinct, size + 1)
        ends = np.cumsum(widths[starts])
        offsets = ends - widths[starts]
        offsets -= offsets[np.searchsorted(rows, rows)]  # Of each submatrix within its row.

        heads = np.maximum.accumulate(np.where(widths > 0, np.arange(size + 1), 0))
        depths = np.arange(size + 1) - heads  # Of each row within its submatrices.
        lengths = np.bincount(rows, widths[starts], size + 1).astype(int)[heads] - depths
        indptr = np.append(0, np.cumsum(lengths[:size]))
        self._count, self._diagonal = int(indptr[-1]), indptr[:-1]

        self._places, indices = [], np.empty(self._count + 1, np.int64)
        splits = np.cumsum([name.size for name in names])[:-1]
        for group, name, numbers in zip(columns, names, np.split(found, splits), strict=True):
            places = self._places_of(group, offsets[numbers].reshape(name.shape), indptr - depths)
            indices[places] = np.concatenate(group, axis=1)[:, None, :]
            self._places.append(places)
        self._cholesky = make_cholesky(indptr, indices[:-1])
        self._values = np.zeros(self._count)
        self._jacobians: Sequence[Array] | None = None

    def assemble(self, jacobians: Sequence[Array]) -> None:
        """Take JᵀJ from each group's `[Σ dim, n, r]` Jacobian, unless those are the last ones."""
        if jacobians is self._jacobians:
            return
        values = np.zeros(self._count + 1)
        for jacobian, places in zip(jacobians, self._places, strict=True):
            rows = max(1, _CHUNK // max(1, len(jacobian)) ** 2)
            for start in range(0, len(places), rows):
                part = jacobian[:, start : start + rows].swapaxes(0, 1)
                products = part @ part.mT.copy()  # Without the copy, BLAS takes a slower route.
                np.add.at(values, places[start : start + rows].ravel(), products.ravel())
        self._values, self._jacobians = values[:-1], jacobians

    def factorize(self, damping: Array) -> bool:
        """Factorise JᵀJ + diag(damping). Returns whether that is positive definite."""
        values = self._values.copy()
        values[self._diagonal] += damping
        return self._cholesky.factorize(values)

    def factorize_definite(
        self, diagonal: Array, share: float, damping: Array | float = 0.0
    ) -> tuple[float, Array]:
        """`factorize` with a `share` of its `diagonal` added, or more if rounding needs that.

        Returns that share, and all that was added.
        """
        while not self.factorize(shift := damping + share * diagonal + (diagonal == 0)):
            if (share := 10 * share) > 1:
                raise ValueError("The Jacobian is not finite, or its square is not. Rescale it.")
        return share, shift

    def solve(self, b: Array) -> Array:
        """The inverse of the matrix that was factorised last, times a vector."""
        return self._cholesky.solve(b)

    def _places_of(self, group: Sequence[Array], offsets: Array, origins: Array) -> Array:
        """Where each product of two of a row's columns goes: past the end, unless it is stored."""
        kind: Any = np.int32 if self._count < 2**31 - 2**16 else np.int64
        widths, columns = [variable.shape[1] for variable in group], np.concatenate(group, axis=1)
        variables = np.repeat(np.arange(len(group)), widths)
        within = np.concatenate([np.arange(width, dtype=kind) for width in widths])
        across = offsets.astype(kind)[:, :, variables] + within
        places = across[:, variables] + origins.astype(kind)[columns][:, :, None]
        last = np.where(columns < len(origins) - 1, columns, -1)
        places[columns[:, :, None] > last[:, None, :]] = self._count
        return places


def _submatrix_names(firsts: Array, size: int) -> Array:
    """For each pair of the points of a row, a number that sorts their submatrix in CSR order."""
    a, b = firsts[:, :, None], firsts[:, None, :]
    return np.minimum(a, b) * (size + 1) + np.maximum(a, b)
