"""From tensors to arrays and back, for the data that the formulas in NumPy serve."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import SLACK
from riemkit.manifolds.spd._saturation import safety_margin
from riemkit.manifolds.spd.in_numpy._matrices import Array, diagonal, norm2, sym, with_diagonal
from riemkit.manifolds.spd.in_numpy._tables import Pairs
from riemkit.numerics._pairwise import wants_products

# The bounds of an ordinary diagonal entry. Within them no product below leaves float64's range.
_RANGES = {"float32": (1e-33, 1e28), "float64": (1e-60, 1e60)}
_LEAST_MARGIN = 2.0**-36  # Nearer to singular, rounding would hide which pairs are close.


class NumpyRoute(NamedTuple):
    """A geometry's formulas in NumPy. Its methods give None for a call that they do not serve.

    Attributes:
        mean_formula: From points `[means, count, n, n]`, weights `[means, count]` that sum to 1,
            and the dtype's epsilon, to the means; NaN if it finds none.
        table_formula: Fills in the distances of `Pairs`.
    """

    mean_formula: Callable[[Array, Array, float], Array]
    table_formula: Callable[[Pairs], None]

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor | None:
        """The table of distances."""
        arrays = native.host_arrays(xs, ys)
        if arrays is None or not all(are_ordinary(a, xs) for a in arrays):
            return None
        rows, columns = (sym(a.astype("float64", copy=False)) for a in arrays)
        pairs = Pairs(rows, columns, wants_products(xs, ys, 2))
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            self.table_formula(pairs)
            if np.isfinite(table := pairs.table()).all():
                return constant(table, xs)
        return None

    def mean(self, points: Tensor, weights: Tensor, axis: int) -> Tensor | None:
        """The Fréchet mean over `axis`, for checked weights that have all the batch axes."""
        arrays = native.host_arrays(points, weights)
        if arrays is None or not arrays[0].size:
            return None
        x, w = np.moveaxis(arrays[0], axis, -3), np.moveaxis(arrays[1], axis, -1)
        shape = (*x.shape[:-3], *x.shape[-2:])
        x, w = _without_padding(x.reshape(-1, *x.shape[-3:]), w.reshape(-1, w.shape[-1]))
        if not are_ordinary(x, points):
            return None
        x, w = sym(x.astype("float64", copy=False)), w.astype("float64")
        is_one_point = (x == x[:, :1]).all(axis=(1, 2, 3))  # Then that is exactly the mean.
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            mean = self.mean_formula(x, w / w.sum(-1, keepdims=True), epsilon(dtype_of(points)))
            mean = np.where(is_one_point[:, None, None], x[:, 0], sym(mean))
            if are_ordinary(mean, points):
                return constant(mean.reshape(shape), points)
        return None


def are_ordinary(x: Array, like: Tensor) -> bool:
    """Whether there are matrices, and all are nearly symmetric, safely definite and well in range.

    `like` is a tensor of such matrices, in the dtype that they are stored in.
    """
    x, (low, high) = x.astype("float64", copy=False), _RANGES[dtype_of(like)]
    variances = diagonal(x)
    if not (x.size and low <= variances.min() and variances.max() <= high):
        return False
    with np.errstate(all="ignore"):
        part, size2 = sym(x), norm2(x)
        if not (math.isfinite(size2.sum()) and (norm2(x - part) <= SLACK**2 / 2 * size2).all()):
            return False
    try:
        margin = max(safety_margin(like), _LEAST_MARGIN)
        np.linalg.cholesky(with_diagonal(part, variances * (1 - margin)))
    except np.linalg.LinAlgError:
        return False
    return True


def _without_padding(points: Array, weights: Array) -> tuple[Array, Array]:
    """Each mean's points that have weight, filled up to one count with weightless copies."""
    if weights.all():
        return points, weights
    order = np.argsort(weights == 0, axis=-1, stable=True)[:, : np.sum(weights > 0, -1).max()]
    weights = np.take_along_axis(weights, order, axis=-1)
    rows = np.arange(len(order))[:, None]
    return points[rows, np.where(weights > 0, order, order[:, :1])], weights
