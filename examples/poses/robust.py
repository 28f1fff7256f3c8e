"""A start that false loop closures do not ruin, by graduated non-convexity.

The chordal relaxation is solved again and again, with the closures weighted by the Geman–McClure
loss of their last residuals. Its width halves each time, from the largest residual to the noise.
A closure whose residual is then far beyond the noise is rejected. That choice is where the search
of `poses.consensus` begins.
"""

from typing import NamedTuple

import numpy as np

from poses.chordal import chordal_start
from poses.consensus import Rival, best_consensus
from poses.graph import Floats, Mask, PoseGraph
from poses.linearised import Linearised

MOST_ROUNDS = 60
SETTLED = 0.02  # The change of a weight in the last round.
SECOND_WIDTHS = [64, 32, 16, 8, 4]  # In units of the noise.
DISPUTED = 100  # Ten deviations between two measurements of one step, squared.
NEGLIGIBLE = 1e-4  # A false closure with a lower weight would only fill the factors.
LEAST_NOISE = 1e-6  # A thousandth of a stated deviation, squared: exact data must keep its edges.


class RobustStart(NamedTuple):
    """Poses, the edges that agree with them, and a scale of the loss that spares true edges.

    `rival` is a choice of edges that fits about as well but gives another map, if one is found.
    """

    poses: Floats
    is_kept: Mask
    scale: float
    rival: Rival | None = None


def is_odometry(graph: PoseGraph) -> Mask:
    """The edges between neighbours in the order of ids, if most have one. Repeats must agree."""
    low, high = np.sort(graph.edges, axis=1).T
    is_next = high - low == 1
    is_forward = graph.edges[:, 0, None, None] == low[:, None, None]
    steps = np.where(is_forward, graph.measured, np.linalg.inv(graph.measured))
    one_step = graph.given.copy()
    one_step[low[is_next]] = steps[is_next]
    conflict = np.sum(graph.weights[:, None] * (steps - one_step[low]) ** 2, axis=(1, 2))
    is_disputed = np.isin(low, low[is_next & (conflict > DISPUTED)])
    return is_next & ~is_disputed & (2 * np.unique(low[is_next]).size > np.unique(low).size)


def robust_start(graph: PoseGraph) -> RobustStart:
    """Trust the odometry, and find the closures that agree with it and with each other."""
    is_closure = ~is_odometry(graph)
    loops = min(graph.loops, int(is_closure.sum()))
    if not loops:
        return RobustStart(chordal_start(graph), np.ones_like(is_closure), 1.0)

    def trust_at(width: float) -> Floats:
        return np.where(is_closure, (width / (width + costs)) ** 2, 1.0)

    # The noise is the usual cost that one true closure adds.
    trust, width = np.ones(len(graph.edges)), np.inf
    for _ in range(MOST_ROUNDS):
        poses, costs = _weighted_start(graph, trust)
        # Closures that form a tree can be met exactly, so only the `loops` worst tell the noise.
        # And a loop spreads its error over its edges, so each shows only a part of it.
        usual = float(np.median(np.sort(costs[is_closure])[-loops:]))
        noise = max(usual * len(costs) / loops, LEAST_NOISE)
        width = max(min(width, costs[is_closure].max()) / 2, noise)
        last, trust = trust, trust_at(width)
        if width == noise and np.abs(trust - last).max() < SETTLED:
            break
    # So narrow a loss also drops a few true closures of long loops. A wider one takes them back.
    for factor in SECOND_WIDTHS:
        poses, costs = _weighted_start(graph, trust_at(factor * noise))
    # Real noise has heavy tails. So a closure also stays if it is within 4 of its own deviations,
    # unless the file overstates those grossly.
    limit = np.clip(16.0, 15 * noise, 1000 * noise)
    is_kept = ~is_closure | (costs <= limit)
    best, rival = best_consensus(graph, is_closure, is_kept)
    if (best != is_kept).any():  # The poses and the noise were those of a bent map.
        fit, kept = Linearised(graph, best), graph.with_edges(best)
        poses, noise = fit.poses, max(fit.cost / max(kept.loops, 1), LEAST_NOISE)
    return RobustStart(poses, best, (3 * noise) ** 0.5, rival)


def _weighted_start(graph: PoseGraph, trust: Floats) -> tuple[Floats, Floats]:
    """The chordal start under `trust`, and the full cost of each edge there."""
    is_used = trust > NEGLIGIBLE
    lighter = graph.with_edges(is_used)
    if lighter.pieces.max() == graph.pieces.max():
        poses = chordal_start(lighter, trust[is_used])
    else:
        poses = chordal_start(graph, np.maximum(trust, NEGLIGIBLE**2))
    return poses, graph.column_costs(poses).sum(axis=1)
