"""Carry what an optimizer knows of single variables through `model.save`, in its config.

Attributes of a variable are not saved, and its path can change between processes. So a variable
is found again by its position and shape, and by its name only if the list has changed.
"""

import functools
import re
import warnings
from typing import Any, TypeAlias

from riemkit.backend import Variable
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.optimizers._multipliers import Matches
from riemkit.variable._tags import assigned_manifold, name_of, tag

# {"index": among the trainable variables or None, "name": ..., "shape": ...}
Entry: TypeAlias = dict[str, Any]
# {"names": of the trainable variables}, and the entries.
Record: TypeAlias = dict[str, Any]


def restore_tags(saved: Record | None, variables: list[Variable]) -> None:
    """Tag the variables that a config of release 0.1 lists, unless they have a newer tag."""
    if not saved:
        return
    for entry, index in zip(saved["tags"], _find(saved, saved["tags"], variables), strict=True):
        manifold = as_manifold(entry["manifold"])
        if index is None:
            warnings.warn(
                f"The optimizer's config puts {entry['name']!r} of shape {tuple(entry['shape'])} "
                f"on {manifold!r}, but it is not among the trainable variables. If it is frozen, "
                "call assign_to_manifold on it again before training it.",
                stacklevel=2,
            )
        elif not assigned_manifold(variables[index]):
            tag(variables[index], manifold)


def manifolds_by_position(saved: Record | None, count: int) -> dict[int, Manifold]:
    """The manifolds that a config of release 0.1 lists, if it describes `count` variables."""
    entries = saved["tags"] if saved and len(saved["names"]) == count else []
    return {e["index"]: as_manifold(e["manifold"]) for e in entries if e["index"] is not None}


def record_selections(
    matches: Matches, undecayed: list[int], variables: list[Variable]
) -> Record | None:
    """The record of what the keys of `lr_multipliers` found, and of what does not decay."""
    if not matches and not undecayed:
        return None
    names, entries = _names_and_entries(variables)
    return {
        "names": names,
        "matches": [
            {"key": key, "variables": [entries[i] for i in found]} for key, found in matches.items()
        ],
        "undecayed": [entries[i] for i in undecayed],
    }


def restore_selections(
    saved: Record | None, variables: list[Variable]
) -> tuple[Matches, list[int]]:
    """What `record_selections` was given. Keys are left to a new search if the list has changed."""
    if not saved:
        return {}, []
    matches = {}
    for match in saved["matches"] if len(variables) == len(saved["names"]) else []:
        trainable = [entry for entry in match["variables"] if entry["index"] is not None]
        found = [i for i in _find(saved, trainable, variables) if i is not None]
        if len(found) == len(trainable):
            matches[match["key"]] = found
    return matches, [i for i in _find(saved, saved["undecayed"], variables) if i is not None]


def _names_and_entries(variables: list[Variable]) -> tuple[list[str], list[Entry]]:
    """The names of the trainable variables, and an entry for every variable."""
    # Loading builds the optimizer on the variables that are trainable when the model is saved.
    trainable = [variable for variable in variables if variable.trainable]
    positions = {id(variable): index for index, variable in enumerate(trainable)}
    entries = [
        {"index": positions.get(id(v)), "name": _short_name(v), "shape": list(v.shape)}
        for v in variables
    ]
    return list(map(_short_name, trainable)), entries


def _find(saved: Record, entries: list[Entry], variables: list[Variable]) -> list[int | None]:
    """The position of each entry among `variables`, or None."""
    names = list(map(_short_name, variables))
    by_index = _is_renamed(saved["names"], names)

    def position(entry: Entry) -> int | None:
        if by_index:
            found = [] if entry["index"] is None else [entry["index"]]
        else:
            found = [i for i, name in enumerate(names) if name == entry["name"]]
        found = [i for i in found if list(variables[i].shape) == list(entry["shape"])]
        return found[0] if len(found) == 1 else None

    return list(map(position, entries))


def _is_renamed(old: list[str], new: list[str]) -> bool:
    """Whether two lists may name the same variables in the same order."""
    known, unnumbered = set(old), functools.partial(re.sub, r"_\d+", "")
    if len(old) != len(new) or (len(set(new)) == len(new) and set(new) == known):
        return False
    # Keras's numbering can hand a layer the old name of another of its kind, but of no other kind.
    return all(
        b not in known or unnumbered(a) == unnumbered(b) for a, b in zip(old, new, strict=True)
    )


def _short_name(variable: Variable) -> str:
    """The names of the layer and the weight; loading can drop the model's name from a path."""
    return "/".join(name_of(variable).split("/")[-2:])
