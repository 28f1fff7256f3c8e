"""Carry the tags of `assign_to_manifold` through `model.save`, in the optimizer's config.

Attributes of a variable are not saved, and its path can change between processes. So a tag is
recorded with the variable's position among those that the optimizer was built on, and its shape.
"""

import warnings
from typing import Any, TypeAlias

import keras

from riemkit.backend import Variable
from riemkit.manifolds._manifold import as_manifold
from riemkit.variable import _assigned_manifold, _name, _tag

# {"count": variables built, "tags": [{"index", "name", "shape", "manifold"}]}
Record: TypeAlias = dict[str, Any]


def record(variables: list[Variable]) -> Record | None:
    """The record of the variables that were tagged by hand, if there are any."""
    tags = [
        {
            "index": index,
            "name": _name(variable),
            "shape": list(variable.shape),
            "manifold": keras.saving.serialize_keras_object(manifold),
        }
        for index, variable in enumerate(variables)
        if (manifold := _assigned_manifold(variable))
    ]
    return {"count": len(variables), "tags": tags} if tags else None


def restore(saved: Record, variables: list[Variable]) -> None:
    """Tag the recorded variables again, without changing a value or a newer tag."""
    for tag in saved["tags"]:
        if len(variables) == saved["count"]:
            candidates = [variables[tag["index"]]]
        else:  # Layers were frozen or thawed after the optimizer was built.
            candidates = [v for v in variables if _same_weight(_name(v), tag["name"])]
        candidates = [v for v in candidates if list(v.shape) == list(tag["shape"])]
        manifold = as_manifold(tag["manifold"])
        if len(candidates) != 1:
            warnings.warn(
                f"The optimizer's config puts {tag['name']!r} of shape {tuple(tag['shape'])} on "
                f"{manifold!r}, but it is not among the trainable variables. If it is frozen, call "
                "assign_to_manifold on it again before training it.",
                stacklevel=2,
            )
        elif not _assigned_manifold(candidates[0]):
            _tag(candidates[0], manifold)


def _same_weight(path: str, other: str) -> bool:
    """Whether layer and weight names agree; loading can drop the model's name from a path."""
    return path.split("/")[-2:] == other.split("/")[-2:]
