"""The nearest neighbours of points on a manifold."""

from typing import Any

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import is_integer, working_dtype
from riemkit.manifolds._manifold import Manifold, as_manifold
from riemkit.manifolds._symbolic import is_symbolic
from riemkit.manifolds._validation import complex_as_pairs, convert
from riemkit.manifolds.statistics._search import Search

_EAGER_ONLY = (
    "nearest reads the values of its arguments, so it cannot be compiled, batched by vmap, "
    "differentiated, or a node of a model. Call it outside, or take top_k of -pairwise_dist."
)


@native.no_autograph
def nearest(
    manifold: Manifold, queries: Tensor, points: Tensor, k: int = 10
) -> tuple[Tensor, Tensor]:
    """The `k` nearest of `points` to each of `queries`, by an exact search in bounded memory.

    Of points at equal distances, that with the lower index comes first. A query that is among the
    points is its own first neighbour. The search runs on the host, and not in compiled code. Its
    distances have no gradient: for one, call `manifold.dist` on the points that it found.

    Args:
        manifold: A geometry that has `dist`. A tensor as its curvature must hold one number.
        queries: One point, or a batch of any shape.
        points: The points to search, `[n, *point]`: an array, a tensor, or a variable such as
            `layer.embeddings`.
        k: How many to find, from 1 to `n`.

    Returns:
        The distances in rising order, and the int32 indices into `points`. Both have the batch
        shape of `queries`, and then an axis of `k`.

    Raises:
        NotImplementedError: If the geometry has no `dist`.
        TypeError: In compiled code.
        ValueError: If a shape or `k` does not fit, a point is off the manifold or not finite, or
            the geometry cannot compute the distance of some pair.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> distances, indices = nearest(Poincare(), [0.8], [[0.0], [0.5], [0.95]], k=2)
        >>> [int(i) for i in indices], round(float(distances[0]), 4)
        ([1, 2], 1.0986)
    """
    manifold = as_manifold(manifold, constant=False)
    given = {"queries": queries, "points": points}
    if is_symbolic([queries, points]):
        raise TypeError(_EAGER_ONLY)
    given = complex_as_pairs(manifold, given, "pt") or given
    # An array is converted a chunk at a time, so only its dtype is looked at here.
    stand_ins = {n: np.zeros((), v.dtype) if _is_numbers(v) else v for n, v in given.items()}
    tensors, dtype = convert(manifold, stand_ins, "pp")
    queries, points = (
        np.asarray(value) if _is_numbers(value) else _values(tensor)
        for value, tensor in zip(given.values(), tensors, strict=True)
    )
    _require_fit(manifold, queries.shape, points.shape, k)
    batch = queries.shape[: queries.ndim - manifold.ndims]
    search = Search(_with_fixed_curvature(manifold), dtype, tensors[1])
    distances, indices = search.run(queries, points, int(k))
    distances, indices = (
        native.from_numpy(found.reshape(*batch, k).astype(kind), tensors[1])
        for found, kind in ((distances, working_dtype(dtype)), (indices, "int32"))
    )
    return ops.cast(distances, native.result_dtype(dtype, distances)), indices


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiu"


def _values(tensor: Tensor) -> Any:
    if not native.is_concrete(tensor):
        raise TypeError(_EAGER_ONLY)
    return native.view_as_numpy(tensor)


def _require_fit(
    manifold: Manifold, queries: tuple[int, ...], points: tuple[int, ...], k: Any
) -> None:
    ndims = manifold.ndims
    manifold.require_shape(queries, "`queries`")
    manifold.require_shape(points, "`points`")
    if len(points) != ndims + 1 or queries[len(queries) - ndims :] != points[1:]:
        hint = " A vector is one point of Euclidean(1)." * (ndims == 0)
        raise ValueError(
            f"nearest: `queries` has shape {queries} and `points` has shape {points}, but on "
            f"{manifold!r} their last {ndims} axes hold one point and must be equal, and `points` "
            f"needs just one axis before those.{hint}"
        )
    if not (is_integer(k, least=1) and k <= points[0]):
        raise ValueError(
            f"nearest: `k` must be an integer from 1 to the number of points, {points[0]}; got "
            f"{k!r}."
        )


def _with_fixed_curvature(manifold: Manifold) -> Manifold:
    """The manifold with the present value of each tensor curvature, as a number."""
    if not manifold.has_tensor_parameters:
        return manifold
    arrays = [
        a if isinstance(a, np.ndarray) else _values(ops.convert_to_tensor(native.read(a)))
        for a in manifold.array_parameters()
    ]
    fixed = manifold.with_array_parameters(a.reshape(()) if a.size == 1 else a for a in arrays)
    if fixed.has_tensor_parameters:
        raise ValueError(
            f"nearest needs one curvature for all points, but {manifold!r} has several. Search "
            "once for each."
        )
    return fixed
