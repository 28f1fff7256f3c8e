"""What the embedding of a hierarchy is trained on, in NumPy.

A node is pulled to its ancestors against sampled other nodes, as in Nickel and Kiela, "Poincaré
embeddings for learning hierarchical representations" (2017). docs/wordnet.md gives the reasons for
the rest.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from hierarchy.graph import Hierarchy, Ids

ANCESTORS, OTHERS = 8, 96  # In a row of a batch. Each ancestor is set against all the others.
SHARPNESS = 3.0  # Of the softmax. At 1, points run to where float32 stops them.
RATE, LAST_RATE = 0.15, 0.005
FEWEST_ROWS, FEWEST_STEPS, MOST_STEPS = 256, 16, 40  # Of a batch, and of an epoch.

# Rows of (node, ancestors, other nodes), and which of the others are neither it nor an ancestor.
Batch = tuple[NDArray[np.int32], NDArray[np.bool_]]
# From the number of a step and the ancestors in its rows to the other nodes in them.
DrawOthers = Callable[[int, Ids], Ids]


def epoch_shape(hierarchy: Hierarchy) -> tuple[int, int]:
    """The steps of an epoch and the rows of each, which cover every node that has an ancestor."""
    nodes = len(np.unique(hierarchy.pairs[:, 0]))
    rows = max(FEWEST_ROWS, math.ceil(nodes / MOST_STEPS))
    return max(FEWEST_STEPS, math.ceil(nodes / rows)), rows


def batches(
    hierarchy: Hierarchy, rng: np.random.Generator, draw: DrawOthers | None = None
) -> Iterator[Batch]:
    """Endless batches of one shape. Without `draw`, the other nodes are drawn uniformly."""
    count, (lower, upper) = len(hierarchy.names), hierarchy.pairs.T
    related, is_inner = lower * count + upper, hierarchy.descendant_counts > 0
    depths = np.bincount(lower, minlength=count)
    firsts = np.cumsum(depths) - depths
    for step, nodes in enumerate(_shuffled(np.flatnonzero(depths), epoch_shape(hierarchy)[1], rng)):
        ancestors = upper[firsts[nodes] + rng.integers(depths[nodes], size=(len(nodes), ANCESTORS))]
        others = draw(step, ancestors) if draw else rng.integers(count, size=(len(nodes), OTHERS))
        counts, inner = others != nodes, is_inner[others]  # Most are leaves, and need no search.
        keys = (nodes * count + others)[inner]
        counts[inner] &= related.take(np.searchsorted(related, keys), mode="clip") != keys
        yield np.hstack([nodes, ancestors, others]).astype(np.int32), counts


def _shuffled(nodes: Ids, rows: int, rng: np.random.Generator) -> Iterator[Ids]:
    """Full columns from one shuffled pass after another. Each is sorted, for quick searches."""
    waiting = nodes[:0]
    while True:
        while len(waiting) < rows:
            waiting = np.concatenate([waiting, rng.permutation(nodes)])
        yield np.sort(waiting[:rows])[:, None]
        waiting = waiting[rows:]
