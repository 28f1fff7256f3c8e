"""Where training starts by default: each branch in a region of its own.

From points that know nothing of the hierarchy, some branches end torn in two: see `random_start`.
"""

import numpy as np
from numpy.typing import NDArray

from hierarchy.graph import Floats, Hierarchy

LEAF_DEPTH = 7.5  # It leaves room to grow: float32 stops a point at 12.2.


def rough_layout(hierarchy: Hierarchy, dim: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Points of the unit ball. The smaller a node's subtree, the farther out it is."""
    sizes = 1 + hierarchy.descendant_counts
    depths = LEAF_DEPTH * (1 - np.log(sizes) / np.log(len(sizes)))
    directions = _wedges(hierarchy, rng) if dim == 2 else _turns(hierarchy, depths, dim, rng)
    return (directions * np.tanh(depths[:, None] / 2)).astype(np.float32)


def _turns(hierarchy: Hierarchy, depths: Floats, dim: int, rng: np.random.Generator) -> Floats:
    """A node turns at random from its ancestors' direction, by less the deeper its parent is.

    Points at the angle `exp(−depth / 2)` from a node are about as far from it as the centre is.
    """
    lower, upper = hierarchy.pairs.T
    parent_depths = np.zeros_like(depths)
    np.maximum.at(parent_depths, lower, depths[upper])
    turns = unit(rng.standard_normal((len(depths), dim))) * np.exp(-parent_depths[:, None] / 2)
    turns[hierarchy.descendant_counts == len(depths) - 1] = 0  # A sole root has every direction.
    directions = turns.copy()
    np.add.at(directions, lower, turns[upper])
    return unit(directions)


def _wedges(hierarchy: Hierarchy, rng: np.random.Generator) -> Floats:
    """In a plane, branches cannot pass each other. Each gets an arc in proportion to its size."""
    count = len(hierarchy.names)
    parents = np.full(count, count)  # One parent of each node; the roots share an extra one.
    parents[hierarchy.links[:, 0]] = hierarchy.links[:, 1]
    downwards = np.lexsort((rng.random(count), -hierarchy.descendant_counts))
    widths = np.ones(count + 1)
    for node in downwards[::-1]:
        widths[parents[node]] += widths[node]
    starts, taken = np.zeros(count + 1), np.full(count + 1, 0.5)
    for node in downwards:
        starts[node] = starts[parents[node]] + taken[parents[node]]
        taken[parents[node]] += widths[node]
    return on_circle(2 * np.pi * (starts + widths / 2)[:count] / widths[count])


def on_circle(angles: Floats) -> Floats:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
