"""An exact search for neighbours, in NumPy, one block of queries and chunk of points at a time.

A cheap table rules out the pairs that are farther apart than a query's k-th neighbour so far. The
manifold's `dist` measures the rest. Where the curvature is constant the table comes from
`numerics/_chords.py`, and what a table in float32 leaves goes on in float64, which parts close
points and near ties. Elsewhere the table is `pairwise_dist`.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, in_numpy, native
from riemkit.backend.dtypes import working_dtype
from riemkit.manifolds._manifold import Manifold
from riemkit.numerics._chords import Array, Chords, centred, excess

_CHUNK = 2**20  # The most coordinates in a chunk of points. An eighth are measured at a time.
_TABLE = 2**20  # The most entries in a table from chords.
_PAIRS = 2**21  # The most coordinates in all pairs of a table from `pairwise_dist`.
_BLOCK = 256  # The most queries in a block.
_TABLE_ERROR = 2.0**-6  # Of `pairwise_dist`, which loses up to 8 bits: 500 times that, in float32.


class _Rows(NamedTuple):
    """Some points or queries, in the order of their indices."""

    indices: Array
    values: Array
    chords: Chords | None


class _Neighbours:
    """The best so far for a block of queries, sorted by distance and then by index."""

    def __init__(self, count: int, k: int) -> None:
        self.distances = np.full((count, k), math.inf)
        self.indices = np.full((count, k), np.iinfo("int32").max, "int32")
        self.waiting = np.zeros(0, "int32")  # Points that are still to be compared with these.

    def offer(self, rows: Array, indices: Array, distances: Array) -> None:
        """Keep each of these pairs of a query's row and a point's index that is among the best."""
        limits, k = self.distances[rows, -1], self.distances.shape[1]
        enters = (distances < limits) | ((distances == limits) & (indices < self.indices[rows, -1]))
        changed = np.unique(rows[enters])
        rows = np.concatenate([changed.repeat(k), rows[enters]])
        distances = np.concatenate([self.distances[changed].ravel(), distances[enters]])
        indices = np.concatenate([self.indices[changed].ravel(), indices[enters]])
        order = np.lexsort((indices, distances, rows))
        best = order[np.searchsorted(rows[order], changed)[:, None] + np.arange(k)]
        self.distances[changed], self.indices[changed] = distances[best], indices[best]


class Search:
    """A search on a manifold without tensor parameters.

    Args:
        manifold: The geometry.
        dtype: The float type to which the points were rounded.
        like: A tensor on the device for the formulas that do not run in NumPy.
    """

    def __init__(self, manifold: Manifold, dtype: str, like: Tensor) -> None:
        self.manifold, self.dtype, self.like = manifold, dtype, like
        self._unchecked, self._centre = manifold.unchecked(), np.zeros(0)

    @np.errstate(all="ignore")
    def run(self, queries: Array, points: Array, k: int) -> tuple[Array, Array]:
        """The distances and the indices, each `[queries, k]`, for arguments that fit."""
        batch = queries.shape[: queries.ndim - self.manifold.ndims]
        queries, size = queries.reshape(-1, *points.shape[1:]), math.prod(points.shape[1:])
        if not len(queries):
            return np.zeros((0, k)), np.zeros((0, k), "int32")
        read_queries = functools.partial(self._read, "queries", batch, queries)
        sample = read_queries(0, _BLOCK).chords
        if sample is not None and self.dtype == "float64":  # Narrower points leave bits to spare.
            self._centre = np.median(sample.coordinates, axis=0)
        entries = _PAIRS // size if sample is None else _TABLE
        per_block = max(1, min(len(queries), _BLOCK, math.isqrt(entries), entries // (4 * k)))
        per_chunk = max(k, min(_CHUNK // (size + 6), entries // per_block))
        # Few enough queries at a time that their chords take little memory too.
        per_pass = per_block * max(1, _CHUNK // (per_block * size))
        # No pair of the first chunk is ruled out, so where a cheap table follows, it is short.
        is_short = sample is not None and len(points) > per_chunk
        opening = max(k, per_chunk // 8) if is_short else per_chunk
        bounds, found = [0, *range(opening, len(points), per_chunk), len(points)], []
        for first in range(0, len(queries), per_pass):
            starts = range(first, min(first + per_pass, len(queries)), per_block)
            blocks = [read_queries(start, per_block) for start in starts]
            best = [_Neighbours(len(block.values), k) for block in blocks]
            for start, end in itertools.pairwise(bounds):
                chunk = self._read("points", points.shape[:1], points, start, end - start)
                for block, neighbours in zip(blocks, best, strict=True):
                    if chunk.chords is None or self.dtype == "float64":
                        self._visit(block, chunk, neighbours)
                    else:
                        due = opening if end < len(points) else 1
                        self._shortlist(block, chunk, neighbours, points, due)
            found += best
        distances, indices = [n.distances for n in found], [n.indices for n in found]
        return np.concatenate(distances), np.concatenate(indices)

    def _shortlist(
        self, block: _Rows, chunk: _Rows, best: _Neighbours, points: Array, due: int
    ) -> None:
        """Note the points that float32 cannot rule out. Once `due` wait, visit them in float64."""
        limits, left = best.distances[:, -1], chunk.indices
        if limits.max() < math.inf:
            left = left[~(self._table(block, chunk)(limits).min(axis=0) > 0)]
        best.waiting = np.concatenate([best.waiting, left])
        if len(best.waiting) >= due:
            values = points[best.waiting].astype("float32", copy=False)
            wide = self._rows(block.indices, block.values.astype("float64"))
            self._visit(wide, self._rows(best.waiting, values.astype("float64")), best)
            best.waiting = best.waiting[:0]

    def _visit(self, block: _Rows, chunk: _Rows, best: _Neighbours) -> None:
        """Offer `best` every pair that the table does not rule out."""
        (count, k), width = best.distances.shape, len(chunk.values)
        excess_over = self._table(block, chunk)

        def offer(pairs: Array) -> None:
            if len(pairs):
                rows, columns = np.divmod(pairs, width)
                best.offer(rows, chunk.indices[columns], self._measure(block, chunk, rows, columns))

        def are_out() -> Array:
            limits = best.distances[:, -1]
            is_out = excess_over(limits) > 0
            is_out[(limits == 0) & (best.indices[:, -1] < chunk.indices[0])] = True  # Later ties.
            return is_out

        is_first = best.distances[0, -1] == math.inf
        is_out = np.zeros((count, width), bool) if is_first else are_out()
        if is_out.size - np.count_nonzero(is_out) > 4 * count * k:
            # The limits are loose, as they are at first. The likeliest pairs tighten them.
            gaps = 1 if chunk.chords is None else chunk.chords.gaps
            columns = np.argpartition(excess_over(np.zeros(count)) / gaps, k)[:, :k]
            likeliest = (columns + width * np.arange(count)[:, None]).ravel()
            offer(likeliest)
            is_out = are_out()
            is_out.flat[likeliest] = True
        offer(np.flatnonzero(~is_out))

    def _table(self, block: _Rows, chunk: _Rows) -> Callable[[Array], Array]:
        """From a limit for each query to a table that is positive only for pairs beyond it."""
        if block.chords is not None and chunk.chords is not None:
            return functools.partial(excess, block.chords, chunk.chords, centre=self._centre)
        own = self._unchecked  # Nothing is known of the error of a user's `pairwise_dist`.
        pairwise = own.pairwise_dist if own.is_builtin else own._pairwise_directly
        table = self._call(pairwise, block.values, chunk.values)
        return lambda limits: (1 - _TABLE_ERROR) * table - limits[:, None]

    def _measure(self, block: _Rows, chunk: _Rows, rows: Array, columns: Array) -> Array:
        """The distances of pairs. A point that has rounded to a rim keeps its own dtype."""
        distances, is_wide = np.empty(len(rows)), np.zeros(len(rows), bool)
        if block.chords is not None and chunk.chords is not None:
            is_wide = ~np.isnan(block.chords.gaps[rows] + chunk.chords.gaps[columns])
        step = max(1, _CHUNK // (8 * block.values[0].size))
        for dtype, chosen in (("float64", is_wide), (working_dtype(self.dtype), ~is_wide)):
            places = np.flatnonzero(chosen)
            for part in (places[i : i + step] for i in range(0, len(places), step)):
                if not self.manifold.is_builtin:  # Few sizes, as JAX compiles for each.
                    part = np.resize(part, 1 << (len(part) - 1).bit_length())
                x, y = block.values[rows[part]], chunk.values[columns[part]]
                distances[part] = self._call(self._unchecked.dist, x.astype(dtype), y.astype(dtype))
        if len(failed := np.flatnonzero(np.isnan(distances))):
            query, point = block.indices[rows[failed[0]]], chunk.indices[columns[failed[0]]]
            raise ValueError(
                f"nearest: {self.manifold!r} found no distance between query {query} and "
                f"`points[{point}]`. They are too far apart for its `log`, or too ill-conditioned "
                "for their dtype."
            )
        return distances

    def _rows(self, indices: Array, values: Array) -> _Rows:
        flat = values.reshape(len(values), -1)
        chords = self.manifold._chords(flat) if self.manifold.is_builtin else None
        if chords is not None and self._centre.size:
            chords = centred(chords, self._centre)
        return _Rows(indices, values, chords)

    def _read(self, name: str, batch: tuple[int, ...], x: Array, start: int, count: int) -> _Rows:
        """`count` rows of the argument `name`, unless one is not finite or is off the manifold."""
        values = x[start : start + count].astype(working_dtype(self.dtype), copy=False)
        rows = self._rows(np.arange(start, start + len(values), dtype="int32"), values)
        doubtful = (
            slice(None) if rows.chords is None else np.flatnonzero(np.isnan(rows.chords.gaps))
        )

        def refuse(is_bad: Array | None, message: Callable[[tuple[int, ...]], str]) -> None:
            if is_bad is not None and is_bad.any():
                place = np.unravel_index(rows.indices[doubtful][np.argmax(is_bad)], batch)
                raise ValueError(message(tuple(map(int, place))))

        if len(values := values[doubtful]):
            refuse(
                ~np.isfinite(values).reshape(len(values), -1).all(axis=1),
                lambda index: f"nearest: `{name}{list(index) or ''}` holds NaN or infinity.",
            )
            refuse(
                self._call(lambda x: self._unchecked.is_far_off(x, self.dtype), values),
                functools.partial(self.manifold.off_message, name),
            )
        return rows

    def _call(self, method: Callable[..., Tensor], *arrays: Array) -> Any:
        """A method of the manifold, on arrays. It runs in NumPy if the backend would compile it."""
        if native.compiles and self.manifold.is_builtin:
            return in_numpy(method, *arrays)
        result = method(*(native.from_numpy(array, self.like) for array in arrays))
        return None if result is None else native.to_numpy(result)
