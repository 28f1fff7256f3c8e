"""Carry what an optimizer knows of single variables through `model.save`, in its config.

Attributes of a variable are not saved, and its path can change between processes. So a variable
is found again by its position and shape, and by its name only if the list has changed.
"""

import contextlib
import contextvars
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras

from riemkit.backend import Variable
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.optimizers._multipliers import Matches
from riemkit.variable._tags import assigned_manifold, name_of, tag

# {"index": among the trainable variables or None, "name": ..., "shape": ...}
Entry: TypeAlias = dict[str, Any]
# {"names": of the trainable variables}, and the entries.
Record: TypeAlias = dict[str, Any]

_model: contextvars.ContextVar[keras.Model | None] = contextvars.ContextVar("model", default=None)


@contextlib.contextmanager
def loading_into(model: keras.Model) -> Iterator[None]:
    """Let `restore_tags` reach the frozen weights of the model whose optimizer is being built."""
    token = _model.set(model)
    try:
        yield
    finally:
        _model.reset(token)


def restore_tags(saved: Record | None, variables: list[Variable]) -> list[Entry]:
    """Tag the variables that a config of release 0.1 lists, unless they have a newer tag.

    Returns:
        The entries that were not found.
    """
    if not saved:
        return []
    model, lost = _model.get(), []
    frozen = [] if model is None else model.non_trainable_weights
    for entry, index in zip(saved["tags"], _find(saved, saved["tags"], variables), strict=True):
        manifold = as_manifold(entry["manifold"])
        found = [v for v in frozen if _fits(entry, v)] if index is None else [variables[index]]
        if len(found) != 1:
            lost.append(entry)
            warnings.warn(
                f"The optimizer's config puts {entry['name']!r} of shape {tuple(entry['shape'])} "
                f"on {manifold!r}, but it is not among the trainable variables. If it is frozen, "
                "call assign_to_manifold on it again before training it.",
                stacklevel=2,
            )
        elif not assigned_manifold(found[0]):
            tag(found[0], manifold)
    return lost


def lookalike(lost: list[Entry], candidates: list[Variable]) -> tuple[str, str] | None:
    """The name of an entry that was not found, and of a variable that it may be, renumbered."""
    pairs = ((entry, v) for entry in lost for v in candidates if _fits(entry, v, unnumbered))
    return next(((entry["name"], name_of(v)) for entry, v in pairs), None)


def _fits(entry: Entry, variable: Variable, trim: Any = str) -> bool:
    names = (trim(short_name(name)) for name in (entry["name"], name_of(variable)))
    return len(set(names)) == 1 and list(entry["shape"]) == list(variable.shape)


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
) -> tuple[Matches, list[int], list[Entry]]:
    """What `record_selections` was given, and the undecayed entries that were not found.

    Keys are left to a new search if the list has changed.
    """
    if not saved:
        return {}, [], []
    matches = {}
    for match in saved["matches"] if len(variables) == len(saved["names"]) else []:
        trainable = [entry for entry in match["variables"] if entry["index"] is not None]
        found = [i for i in _find(saved, trainable, variables) if i is not None]
        if len(found) == len(trainable):
            matches[match["key"]] = found
    places = _find(saved, saved["undecayed"], variables)
    pairs = zip(saved["undecayed"], places, strict=True)
    lost = [entry for entry, i in pairs if i is None and entry["index"] is not None]
    return matches, [i for i in places if i is not None], lost


def record_exclusions(variables: Sequence[Variable], patterns: Sequence[str]) -> Record | None:
    """The arguments of `exclude_from_weight_decay`, for an optimizer that is not built yet."""
    entries = [{"name": name_of(v), "shape": list(v.shape)} for v in variables if v.trainable]
    return {"variables": entries, "patterns": list(patterns)} if entries or patterns else None


def restore_exclusions(
    saved: Record | None, variables: list[Variable]
) -> tuple[list[int], list[Entry]]:
    """The positions that `record_exclusions` names, and the entries that are not found."""
    if not saved:
        return [], []
    patterns, lost = saved["patterns"], []
    found = [i for i, v in enumerate(variables) if any(re.search(p, v.name) for p in patterns)]
    for entry in saved["variables"]:
        same = [i for i, v in enumerate(variables) if _fits(entry, v)]
        same = [i for i in same if name_of(variables[i]) == entry["name"]] or same
        if len(same) == saved["variables"].count(entry):
            found += same
        else:
            lost.append(entry)
    return found, lost


def _names_and_entries(variables: list[Variable]) -> tuple[list[str], list[Entry]]:
    """The names of the trainable variables, and an entry for every variable."""
    # Loading builds the optimizer on the variables that are trainable when the model is saved.
    trainable = [variable for variable in variables if variable.trainable]
    positions = {id(variable): index for index, variable in enumerate(trainable)}
    entries = [
        {"index": positions.get(id(v)), "name": short_name(name_of(v)), "shape": list(v.shape)}
        for v in variables
    ]
    return [short_name(name_of(v)) for v in trainable], entries


def _find(saved: Record, entries: list[Entry], variables: list[Variable]) -> list[int | None]:
    """The position of each entry among `variables`, or None."""
    names = [short_name(name_of(v)) for v in variables]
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
    known = set(old)
    if len(old) != len(new) or (len(set(new)) == len(new) and set(new) == known):
        return False
    # Keras's numbering can hand a layer the old name of another of its kind, but of no other kind.
    return all(
        b not in known or unnumbered(a) == unnumbered(b) for a, b in zip(old, new, strict=True)
    )


def short_name(path: str) -> str:
    """The names of the layer and the weight; loading can drop the model's name from a path."""
    return "/".join(path.split("/")[-2:])


def unnumbered(name: str) -> str:
    """A name without the numbers that Keras adds to make automatic names distinct."""
    return re.sub(r"_\d+", "", name)
