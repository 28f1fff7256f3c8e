"""An undirected graph with features, and the pairs of nodes that link prediction samples."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu

Pairs: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.floating]

FEWEST_EDGES = 10  # To hold some out for the test, for stopping, and for each step's loss.


class GraphError(Exception):
    """A graph or a file that cannot be used. The message names the cause."""


class Graph(NamedTuple):
    """A row of features for each node, and each edge once, with its lower id first."""

    features: Floats
    edges: Pairs

    @classmethod
    def of(cls, features: Floats, pairs: Pairs) -> "Graph":
        """The graph of `pairs`, which may be repeated, reversed, or join a node to itself."""
        edges = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)
        nodes = len(features)
        if len(edges) < FEWEST_EDGES:
            raise GraphError(f"training needs {FEWEST_EDGES} different edges; got {len(edges)}")
        if len(edges) > 0.9 * nodes * (nodes - 1) / 2:
            raise GraphError("nearly all pairs of nodes are edges, which leaves none to predict")
        return cls(features, edges)

    def hide(self, share: float, rng: np.random.Generator) -> tuple["Graph", Pairs]:
        """The graph without a random share of its edges, and those edges."""
        order, count = rng.permutation(len(self.edges)), max(1, round(share * len(self.edges)))
        return Graph(self.features, self.edges[np.sort(order[count:])]), self.edges[order[:count]]

    def absent_pairs(self, count: int, rng: np.random.Generator) -> Pairs:
        """Pairs of two nodes that are no edges, drawn uniformly and independently."""
        nodes, found = len(self.features), self.edges[:0]
        while len(found) < count:
            pairs = np.sort(rng.integers(nodes, size=(count + 64, 2)), axis=1)
            is_edge = np.isin(pairs @ [nodes, 1], self.edges @ [nodes, 1])
            found = np.vstack([found, pairs[~is_edge & (pairs[:, 0] != pairs[:, 1])]])
        return found[:count]


def generated(rng: np.random.Generator, nodes: int = 1000) -> Graph:
    """A random hyperbolic graph (Krioukov et al., 2010), whose features are noisy directions.

    Points are scattered in a hyperbolic disc, and near ones are joined. That gives the few hubs and
    the many triangles of real networks.
    """
    radius = 2 * np.log(nodes) - 1
    r = np.arccosh(1 + rng.random(nodes) * (np.cosh(0.75 * radius) - 1)) / 0.75
    angles = rng.uniform(0, 2 * np.pi, nodes)
    cosh = np.outer(np.cosh(r), np.cosh(r))
    cosh -= np.outer(np.sinh(r), np.sinh(r)) * np.cos(angles[:, None] - angles)
    is_linked = np.arccosh(np.maximum(cosh, 1)) + rng.logistic(size=cosh.shape) < radius
    waves = angles[:, None] * np.arange(1, 5)
    features = np.hstack([np.cos(waves), np.sin(waves)]) + rng.normal(0, 0.7, (nodes, 8))
    return Graph.of(features, np.argwhere(np.triu(is_linked)))


def roc_auc(of_edges: Floats, of_others: Floats) -> float:
    """The chance that an edge has a higher score than another pair. A tie counts half."""
    return float(mannwhitneyu(of_edges, of_others).statistic / (len(of_edges) * len(of_others)))
