"""What the recipe does differently when the points start near the origin.

The burn-in is that of Nickel and Kiela (2017). docs/wordnet.md gives the reasons for the rest.
"""

import numpy as np
from numpy.typing import NDArray

from hierarchy.graph import Hierarchy, Ids
from hierarchy.recipe import OTHERS, DrawOthers

SPREAD = 1e-4  # Of each coordinate in the ball.
BURN_IN, WARM_UP = 0.1, 0.5  # Where each ends, as a part of the run.
BETA_2 = 0.99  # Adam must forget the first gradients, which are far larger than the last.


def near_origin(count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Points of the unit ball that know nothing of the hierarchy."""
    return rng.uniform(-SPREAD, SPREAD, (count, dim)).astype(np.float32)


def sharpness(dim: int) -> float:
    """No more than the rate at which volume grows, or the points may never leave the centre."""
    return min(dim - 1.0, 4.0)


def coarse_to_fine(hierarchy: Hierarchy, steps: int, rng: np.random.Generator) -> DrawOthers:
    """Draw other nodes that part the large branches first, and near relatives last."""
    (lower, upper), sizes = hierarchy.pairs.T, hierarchy.descendant_counts
    descendants, firsts = lower[np.argsort(upper, kind="stable")], np.cumsum(sizes) - sizes

    def draw(step: int, ancestors: Ids) -> Ids:
        shape = len(ancestors), OTHERS
        if step < BURN_IN * steps:
            return rng.choice(upper, shape)  # A node is there once for each of its descendants.
        others = rng.integers(len(sizes), size=shape)
        if step >= WARM_UP * steps:
            above = ancestors[:, 0]
            others[:, 0] = descendants[firsts[above] + rng.integers(sizes[above])]
        return others

    return draw
