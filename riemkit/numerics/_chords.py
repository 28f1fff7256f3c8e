"""Rule out far pairs of points, in a space of constant curvature, by one matrix product.

In each model of curvature `K`, two points at the distance `d` have coordinates with
`|a − b|² = gap(a) gap(b) sin²(√K d/2) / K`. So whether `d` exceeds a limit is the sign of an
expression that is linear in `(b, |b|², gap(b))`. All of this is in NumPy, in the points' dtype.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# By the bytes of a number: the relative error that is forgiven in the squared chord of a limit,
# and the range of a squared length that leaves room for products.
_MARGIN = {4: 2.0**-9, 8: 2.0**-30}
_LEAST, _MOST = {4: 1e-30, 8: 1e-290}, {4: 1e30, 8: 1e150}


class Chords(NamedTuple):
    """Points, in coordinates whose chords give their distances.

    Attributes:
        coordinates: `[n, d]`, each right to `rounding`.
        squares: Their squared lengths.
        gaps: No less than the true gaps, but for `rounding`. NaN marks a point that may be off its
            manifold, or is out of range. No pair with such a point is ruled out.
        curvature: `K`.
    """

    coordinates: Array
    squares: Array
    gaps: Array
    curvature: float


def squared_lengths(x: Array) -> Array:
    """That of each row. `vecdot` takes twice as long for short rows."""
    return np.vecdot(x, x) if x.shape[-1] > 32 else np.square(x) @ np.ones(x.shape[-1], x.dtype)


def rounding(x: Array) -> float:
    """A bound on the relative error of three sums along a row, and of a few more operations."""
    return 2 * (x.shape[-1] + 8) * float(np.finfo(x.dtype).eps)


def chords(x: Array, squares: Array, gaps: Array, is_on: Any, curvature: float) -> Chords:
    """`Chords`, after setting `gaps` to NaN where a point is out of range or `is_on` is false."""
    gaps[~((squares < _MOST[x.itemsize]) & is_on)] = math.nan
    return Chords(x, squares, gaps, curvature)


def centred(points: Chords, centre: Array) -> Chords:
    """The points less `centre`, so that errors follow their spread and not their offset."""
    moved = points.coordinates - centre
    return points._replace(coordinates=moved, squares=squared_lengths(moved))


def excess(queries: Chords, points: Chords, limits: Array, centre: Array) -> Array:
    """A table that is positive only where a point is farther from a query than that one's limit.

    It is `|a − b|²`, less a bound on its error, less the squared chord that the limit allows. A
    product errs by at most `rounding (|a|² + |b|²)`. A coordinate was rounded before `centre` was
    taken from it, and `(r + δ)² <= (1 + m) r² + (1 + 1/m) δ²` bounds that for any margin `m`.
    """
    a, b = queries.coordinates, points.coordinates
    error, margin = rounding(a), _MARGIN[a.itemsize]
    moved = 8 * error**2 / margin
    kept = 1 - error - moved
    allowed = (1 + 2 * (margin + error)) * queries.gaps * _half_sine(limits, queries.curvature) ** 2
    own = kept * queries.squares - (moved * (centre @ centre) + _LEAST[a.itemsize])
    allowed, own = (z.astype(a.dtype)[:, None] for z in (allowed, own))
    if len(a) > 4:  # Then a copy of the points costs less than more passes over the table.
        left = np.hstack([-2 * a, np.full_like(own, kept), -allowed, own])
        return left @ np.column_stack([b, points.squares, points.gaps, np.ones_like(points.gaps)]).T
    table = np.stack([b @ row for row in -2 * a])
    table += kept * points.squares + own
    table -= allowed * points.gaps
    return table


def _half_sine(distances: Array, curvature: float) -> Array:
    """`sin(√K d/2) / √K`, continued to `K <= 0`, and to a `d` beyond the diameter."""
    root = math.sqrt(abs(curvature))
    if curvature > 0:
        return np.sin(np.minimum(root * distances / 2, math.pi / 2)) / root
    return np.sinh(root * distances / 2) / root if curvature else distances / 2
