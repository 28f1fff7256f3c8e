"""A hierarchy: named nodes, each with any number of parents, and no cycle."""

import dataclasses
import functools
import graphlib
import itertools
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float64]


class HierarchyError(ValueError):
    """Input that is not a hierarchy. The message is meant for whoever supplied it."""


class Link(NamedTuple):
    child: str
    parent: str
    line: int = 0


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    """Nodes and pairs are sorted, so the order of the input changes nothing.

    Attributes:
        names: The name of each node.
        pairs: `[pairs, 2]`: every (node, ancestor), as indices into `names`.
        links: The (child, parent) pairs that no other pairs imply.
    """

    names: list[str]
    pairs: Ids
    links: Ids

    @classmethod
    def from_links(cls, links: Iterable[Link]) -> "Hierarchy":
        """Close (child, parent) links transitively. A link to itself only names a node."""
        lines: dict[tuple[str, str], int] = {}
        for link in links:
            lines.setdefault((link.child, link.parent), link.line)
        names = sorted(set(itertools.chain.from_iterable(lines)))
        lines = {pair: line for pair, line in lines.items() if pair[0] != pair[1]}
        if not lines:
            raise HierarchyError("no node has a parent other than itself")
        index = {name: i for i, name in enumerate(names)}
        parents: dict[int, set[int]] = {i: set() for i in index.values()}
        for child, parent in lines:
            parents[index[child]].add(index[parent])
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            raise _cycle([names[i] for i in reversed(error.args[1])], lines) from None

        ancestors: dict[int, set[int]] = {}
        for node in order:
            higher = set().union(*(ancestors[parent] for parent in parents[node]))
            ancestors[node] = higher | parents[node]
            parents[node] -= higher
        return cls(names, _as_pairs(ancestors), _as_pairs(parents))

    @functools.cached_property
    def descendant_counts(self) -> Ids:
        return np.bincount(self.pairs[:, 1], minlength=len(self.names))

    def subtree(self, root: str) -> "Hierarchy":
        """The part from `root` down. A bare WordNet word stands for its first sense."""
        name = next((n for n in (root, f"{root}.n.01") if n in self.names), None)
        if name is None:
            raise HierarchyError(f"the root {root!r} is not in the hierarchy")
        top = self.names.index(name)
        members = np.append(self.pairs[self.pairs[:, 1] == top, 0], top)
        if len(members) == 1:
            raise HierarchyError(f"the root {name!r} has no descendants")
        kept = self.links[np.isin(self.links, members).all(axis=1)]
        return self.from_links(Link(self.names[a], self.names[b]) for a, b in kept)


def _as_pairs(targets: Mapping[int, set[int]]) -> Ids:
    pairs = [(node, other) for node in sorted(targets) for other in sorted(targets[node])]
    return np.array(pairs, np.int64).reshape(-1, 2)


def warn_of_lookalikes(links: Iterable[Link]) -> None:
    """A slip in typing a name silently splits a tree, but `Turkey` is not `turkey`: only warn."""
    spellings: dict[str, str] = {}
    for child, parent, line in links:
        for name in (child, parent):
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".,").split())
            if (known := spellings.setdefault(key, name)) != name:
                message = f"line {line}: {name!r} and {known!r} are read as different nodes."
                warnings.warn(message, stacklevel=3)
                return


def _cycle(path: list[str], lines: Mapping[tuple[str, str], int]) -> HierarchyError:
    steps = [(lines[pair], *pair) for pair in itertools.pairwise(path)]
    shown = [f"{child!r} is under {parent!r} (line {line})" for line, child, parent in steps]
    if len(shown) > 8:
        shown[4:-3] = ["..."]
    return HierarchyError(f"line {max(steps)[0]} closes a cycle: {', '.join(shown)}")
