"""How well distances reconstruct a hierarchy (Nickel and Kiela, 2017)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from hierarchy.graph import Floats, Ids


class Scores(NamedTuple):
    mean_rank: float
    mean_average_precision: float


def to_ball(points: ArrayLike) -> Floats:
    """Points of the unit hyperboloid in the ball, in float64 so that no distance changes."""
    space = np.asarray(points, np.float64)[:, 1:]
    return space / (1 + np.sqrt(1 + np.square(space).sum(axis=1, keepdims=True)))


def score(points: ArrayLike, pairs: Ids, *, is_flat: bool = False) -> Scores:
    """Score points of the unit ball, or of flat space, against sorted (node, ancestor) pairs.

    The rank of a pair is 1 plus the number of non-ancestors, the node itself left out, that are
    nearer to the node than the ancestor is. Mean rank averages over pairs, and MAP over the nodes
    that have an ancestor.
    """
    points = np.asarray(points, np.float64)
    gaps = 1 if is_flat else 1 - np.square(points).sum(axis=1)
    # No node compares as nearer than NaN, which would make such points score perfectly.
    if not (np.isfinite(points).all() and np.all(gaps > 0)):
        raise ValueError("The points must be finite, and inside the unit ball unless `is_flat`.")
    nodes, starts = np.unique(pairs[:, 0], return_index=True)
    rank_sum, precisions = 0, []
    for node, ancestors in zip(nodes, np.split(pairs[:, 1], starts[1:]), strict=True):
        # For one node, this increases with the distance.
        away = cdist(points[node, None], points, "sqeuclidean")[0] / gaps
        wanted = np.sort(away[ancestors])
        away[ancestors] = away[node] = np.inf
        intruders = np.searchsorted(np.sort(away[away < wanted[-1]]), wanted)
        found = np.arange(1, len(wanted) + 1)
        rank_sum += int(np.sum(1 + intruders))
        precisions.append(np.mean(found / (found + intruders)))
    return Scores(rank_sum / len(pairs), float(np.mean(precisions)))
