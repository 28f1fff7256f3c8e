"""Choose the closures by truncated least squares, in a best-first search.

Where loops are few, a false closure bends the odometry until its own residual is small. It shows
only in the cost of the whole graph. So the score of a choice is the least cost of the kept edges,
plus a penalty for each rejected closure. The search adds or drops a closure, or a run of them, and
fits next the choice whose predicted score is least.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.special import chdtri

from poses.chordal import nearest_rotations
from poses.graph import Floats, Indices, Mask, PoseGraph
from poses.linearised import Linearised

FALSE_ALARM = 1e-5  # The chance that Gaussian noise costs a closure more than the penalty.
FOLLOWER = 1 / 3  # Of the penalty, for each further closure of a run that is rejected whole.
SUSPECTS = 40  # Closures of each sort that are tried from one choice.
MOST_FITS, LEAST_FITS, MOST_WORK = 40, 6, 40_000  # The work is fits times edges.
LEAST_VARIANCE = 1e-6  # Exact data must keep its edges.
# Penalties above the best score, beyond which a choice is not fitted. It is generous, because the
# linear model overstates the cost of a large bend.
REACH = 2
STEEP = 2 / 3  # Of the cost: what is left by a choice that sheds much of it.
CLOSE = 0.5  # Of the penalty: scores that differ by less do not settle the choice.
OTHER_MAP = 0.05  # A `map_distance`.


class Choice(NamedTuple):
    """Kept edges, with their least cost and its positions, and the penalties of the others."""

    is_kept: Mask
    cost: float
    penalties: float
    positions: Floats


class Rival(NamedTuple):
    """The closures that another choice treats otherwise, and the distance of its map."""

    is_disputed: Mask
    distance: float


def map_distance(positions: Floats, reference: Floats) -> float:
    """The RMS distance after the best rigid alignment, as a share of the reference's radius."""
    a, b = (x - x.mean(axis=0) for x in (positions, reference))
    gap = np.linalg.norm(a @ nearest_rotations((a.T @ b)[None])[0] - b)
    return float(gap / np.linalg.norm(b)) if b.any() else 0.0


def best_consensus(graph: PoseGraph, is_closure: Mask, is_kept: Mask) -> tuple[Mask, Rival | None]:
    """The edges of the best choice that a search from `is_kept` finds, and its rival if any."""
    runs = _runs(graph, is_closure)
    fitted: dict[bytes, Choice] = {}
    predicted: list[Choice] = []
    variances: list[float] = []

    def score(choice: Choice) -> float:
        return choice.cost + penalty * choice.penalties

    for _ in range(np.clip(MOST_WORK // len(is_kept), LEAST_FITS, MOST_FITS)):
        fit = Linearised(graph, is_kept)
        choice = Choice(is_kept, fit.cost, _penalties(runs, is_kept), fit.poses[:, :-1, -1])
        fitted[is_kept.tobytes()] = choice
        if loops := min(graph.with_edges(is_kept).loops, int(np.sum(is_closure & is_kept))):
            variances.append(_variance(fit.cost, loops, fit.freedoms))
        # A false closure inflates the variance, so the least that was seen holds for all choices.
        variance = min(variances, default=1.0)
        penalty = variance * float(chdtri(fit.freedoms, FALSE_ALARM))
        best = min(fitted.values(), key=score)

        flips = _flips(graph, fit, runs, is_closure)
        steepest = min(flips, key=lambda other: other.cost)
        # A worse choice is worth a fit if it frees the map, to suit other closures perhaps.
        predicted += [
            other
            for other in flips
            if score(other) < score(choice)
            or map_distance(other.positions, choice.positions) > OTHER_MAP
        ]
        queue = [other for other in predicted if score(other) < score(best) + REACH * penalty]
        queue.sort(key=score)
        # One that sheds much of a cost too high for the stated noise may lower the penalty.
        if variance > 1 and steepest.cost < STEEP * fit.cost:
            queue.insert(0, steepest)
        predicted = [other for other in queue if other.is_kept.tobytes() not in fitted]
        if not predicted:
            break
        is_kept = predicted[0].is_kept

    best, *others = sorted(fitted.values(), key=score)
    for other in others:
        distance = map_distance(other.positions, best.positions)
        if score(other) < score(best) + CLOSE * penalty and distance > OTHER_MAP:
            return best.is_kept, Rival(other.is_kept != best.is_kept, distance)
    return best.is_kept, None


def _flips(graph: PoseGraph, fit: Linearised, runs: Indices, is_closure: Mask) -> list[Choice]:
    """The predicted choices that differ from the fitted one in a closure, or in a run."""
    costs, choices = graph.column_costs(fit.poses).sum(axis=1), []
    for subset in _suspects(costs, runs, is_closure, fit.is_kept):
        is_kept = fit.is_kept.copy()
        is_kept[subset] ^= True
        cost, positions = fit.flip(subset)
        choices.append(Choice(is_kept, cost, _penalties(runs, is_kept), positions))
    return choices


def _runs(graph: PoseGraph, is_closure: Mask) -> Indices:
    """For each edge, the number of its run: of closures that are neighbours at both ends."""
    closures = np.flatnonzero(is_closure)
    tree = KDTree(np.sort(graph.edges[closures], axis=1))
    pairs = closures[tree.query_pairs(1, p=np.inf, output_type="ndarray")]
    links = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(is_closure),) * 2)
    return connected_components(links, directed=False)[1]


def _penalties(runs: Indices, is_kept: Mask) -> float:
    """One for each rejected closure, but less for a whole run, which is a single mistake."""
    is_dropped = np.bincount(runs, is_kept) == 0
    followers = np.count_nonzero(is_dropped[runs]) - np.count_nonzero(is_dropped)
    return float(np.count_nonzero(~is_kept) - (1 - FOLLOWER) * followers)


def _variance(cost: float, loops: int, freedoms: int) -> float:
    """The variance over the stated one: 1 if the cost allows that, or else an upper bound."""
    least, most = cost / chdtri(freedoms * loops, [FALSE_ALARM, 1 - FALSE_ALARM])
    # Real noise has heavy tails, so the worst true closure grows with their number. On the public
    # graphs it costs 9 variances among 20 loops, 89 among 785, and 455 among 4,615.
    tails = np.clip(loops / 40, 1, 20)
    return float(most if least > 1 else np.clip(most * tails, LEAST_VARIANCE, 1))


def _suspects(costs: Floats, runs: Indices, is_closure: Mask, is_kept: Mask) -> list[Indices]:
    """Single closures to add or drop, and runs of them.

    Of many, it takes the kept ones that cost most, the kept ones in the shortest runs, and the
    rejected ones that cost least.
    """
    by_cost = np.flatnonzero(is_closure)[np.argsort(-costs[is_closure])]
    kept, rejected = by_cost[is_kept[by_cost]], by_cost[~is_kept[by_cost]]
    run_costs, run_sizes = np.bincount(runs, costs), np.bincount(runs)
    lonely = kept[np.lexsort((-run_costs[runs[kept]], run_sizes[runs[kept]]))]
    subsets = []
    for chosen in (np.union1d(kept[:SUSPECTS], lonely[:SUSPECTS]), rejected[-SUSPECTS:]):
        in_runs = [chosen[runs[chosen] == run] for run in np.unique(runs[chosen])]
        subsets += [*chosen[:, None], *(run for run in in_runs if len(run) > 1)]
    return subsets
