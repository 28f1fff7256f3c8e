"""Carry the tags of `assign_to_manifold` through `model.save`, in the optimizer's config.

Attributes of a variable are not saved, and its path can change between processes. So a tag is
found again by the variable's position and shape, and by its name only if the list has changed.
"""

import warnings
from typing import Any, TypeAlias

import keras

from riemkit.backend import Variable
from riemkit.manifolds._manifold import as_manifold
from riemkit.variable import _assigned_manifold, _name, _tag

# {"names": of the trainable variables, "tags": [{"index", "name", "shape", "manifold"}]}
Record: TypeAlias = dict[str, Any]


def record(variables: list[Variable]) -> Record | None:
    """The record of the variables that were tagged by hand, if there are any."""
    # Loading builds the optimizer on the variables that are trainable when the model is saved.
    trainable = [variable for variable in variables if variable.trainable]
    positions = {id(variable): index for index, variable in enumerate(trainable)}
    tags = [
        {
            "index": positions.get(id(variable)),
            "name": _short_name(variable),
            "shape": list(variable.shape),
            "manifold": keras.saving.serialize_keras_object(manifold),
        }
        for variable in variables
        if (manifold := _assigned_manifold(variable))
    ]
    return {"names": list(map(_short_name, trainable)), "tags": tags} if tags else None


def restore(saved: Record, variables: list[Variable]) -> None:
    """Tag the recorded variables again, unless they have a newer tag."""
    names = list(map(_short_name, variables))
    is_reordered = len(set(names)) == len(names) and set(names) == set(saved["names"])
    by_index = len(names) == len(saved["names"]) and not is_reordered
    for tag in saved["tags"]:
        if by_index:
            matches = [] if tag["index"] is None else [variables[tag["index"]]]
        else:
            matches = [variable for variable in variables if _short_name(variable) == tag["name"]]
        matches = [variable for variable in matches if list(variable.shape) == list(tag["shape"])]
        manifold = as_manifold(tag["manifold"])
        if len(matches) != 1:
            warnings.warn(
                f"The optimizer's config puts {tag['name']!r} of shape {tuple(tag['shape'])} on "
                f"{manifold!r}, but it is not among the trainable variables. If it is frozen, call "
                "assign_to_manifold on it again before training it.",
                stacklevel=2,
            )
        elif not _assigned_manifold(matches[0]):
            _tag(matches[0], manifold)


def _short_name(variable: Variable) -> str:
    """The names of the layer and the weight; loading can drop the model's name from a path."""
    return "/".join(_name(variable).split("/")[-2:])
