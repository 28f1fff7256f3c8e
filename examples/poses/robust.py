"""A start that false loop closures do not ruin, by graduated non-convexity.

The chordal relaxation is solved again and again, with the closures weighted by the Geman–McClure
loss of their last residuals. Its width halves each time, from the largest residual to the noise.
"""

from typing import NamedTuple

import numpy as np

from poses.chordal import chordal_start
from poses.graph import Floats, Mask, PoseGraph

MOST_ROUNDS = 60
SETTLED = 0.02  # The change of a weight in the last round.
NEGLIGIBLE = 1e-4  # A false closure with a lower weight would only fill the factors.
LEAST_NOISE = 1e-6  # A thousandth of a stated deviation, squared: exact data must keep its edges.


class RobustStart(NamedTuple):
    """Poses, the edges that agree with them, and the usual cost that one true closure adds."""

    poses: Floats
    is_kept: Mask
    noise: float


def is_odometry(graph: PoseGraph) -> Mask:
    """The edges that alone join a pose to the next, provided that most poses have such an edge."""
    low, high = np.sort(graph.edges, axis=1).T
    is_next = high - low == 1
    counts = np.bincount(low[is_next], minlength=len(graph.ids))
    return is_next & (counts[low] == 1) & (2 * np.count_nonzero(counts) > np.unique(low).size)


def robust_start(graph: PoseGraph) -> RobustStart:
    """Trust the odometry, and find the closures that agree with it and with each other."""
    is_closure = ~is_odometry(graph)
    if not graph.loops or not is_closure.any():
        return RobustStart(chordal_start(graph), np.ones_like(is_closure), 1.0)
    trust, width = np.ones(len(graph.edges)), np.inf
    for _ in range(MOST_ROUNDS):
        poses = _weighted_start(graph, trust)
        costs = graph.column_costs(poses).sum(axis=1)
        # A loop spreads its error over its edges, so each shows only a part of it.
        noise = max(float(np.median(costs[is_closure])) * len(costs) / graph.loops, LEAST_NOISE)
        width = max(min(width, costs[is_closure].max()) / 2, noise)
        last, trust = trust, np.where(is_closure, (width / (width + costs)) ** 2, 1.0)
        if width == noise and np.abs(trust - last).max() < SETTLED:
            break
    # Real noise has heavy tails. So a closure also stays if it is within 4 of its own deviations,
    # unless the file overstates those grossly.
    limit = np.clip(16.0, 15 * noise, 1000 * noise)
    return RobustStart(poses, ~is_closure | (costs <= limit), noise)


def _weighted_start(graph: PoseGraph, trust: Floats) -> Floats:
    is_used = trust > NEGLIGIBLE
    lighter = graph.with_edges(is_used)
    if lighter.pieces.max() == graph.pieces.max():
        return chordal_start(lighter, trust[is_used])
    return chordal_start(graph, np.maximum(trust, NEGLIGIBLE**2))
