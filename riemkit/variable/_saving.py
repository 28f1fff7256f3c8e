"""Save the tags of `assign_to_manifold` with a layer or model, whose own config lacks them."""

import json
from typing import Any

import keras

from riemkit.backend.keras_internals import extend_cloning, extend_h5_configs, extend_layer_configs
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.variable._projection import can_project, is_float, project_all
from riemkit.variable._tags import assigned_manifold, tag

# The key of the record in a serialized layer, beside "config" and "build_config".
KEY = "riemkit_constraints"


def extend_keras() -> None:
    """Make Keras record and restore the tags whenever it serializes or clones a layer."""
    extend_layer_configs(KEY, record_tags, restore_tags)
    extend_h5_configs(KEY, record_tags, restore_tags)
    extend_cloning(record_tags, restore_tags)


def record_tags(layer: keras.Layer) -> dict[str, Any] | None:
    """The assigned manifolds among `layer.weights`, or None if there are none.

    The weights of sublayers are included, because a subclassed model does not serialize those.
    A weight is identified by its position, as its name can change between processes.
    """
    weights = layer.weights
    tags = [
        {
            "index": index,
            "shape": list(weight.shape),
            "manifold": keras.saving.serialize_keras_object(manifold),
        }
        for index, weight in enumerate(weights)
        if (manifold := assigned_manifold(weight)) is not None
    ]
    return {"weight_count": len(weights), "tags": tags} if tags else None


def restore_tags(layer: keras.Layer, record: dict[str, Any]) -> None:
    """Tag the weights of `layer` as `record_tags` found them, and project their new values.

    Keras loads the saved values, if there are any, afterwards.
    """
    weights, tags = layer.weights, record["tags"]
    if len(weights) != record["weight_count"] or any(
        list(weights[entry["index"]].shape) != entry["shape"] for entry in tags
    ):
        # Nothing is lost if the records of its sublayers have been restored, nor if the layer is
        # yet to be built by the model around it, which has a record of its own.
        needed = sum(not _is_euclidean(entry["manifold"]) for entry in tags)
        found = [manifold for weight in weights if (manifold := assigned_manifold(weight))]
        if layer.built and sum(type(manifold) is not Euclidean for manifold in found) < needed:
            raise ValueError(
                f"This copy of layer {layer.name!r} does not have the weights of the original, so "
                "it would lose the manifolds of assign_to_manifold. Give those weights the "
                "constraint OnManifold(manifold) where they are made. To open a file, create and "
                "tag the model, and call its `load_weights`."
            )
        return
    for entry in tags:
        weight = weights[entry["index"]]
        # A layer that tags its own weight needs no registered class to be loaded.
        if not _is_serialized_as(assigned_manifold(weight), entry["manifold"]):
            manifold = as_manifold(entry["manifold"])
            tag(weight, manifold, skip_projection=not is_float(weight))
            if is_float(weight) and can_project(weight):
                project_all([(weight, manifold)])


def _is_euclidean(saved: dict[str, Any]) -> bool:
    return saved.get("registered_name") == keras.saving.get_registered_name(Euclidean)


def _is_serialized_as(manifold: Manifold | None, saved: dict[str, Any]) -> bool:
    own = keras.saving.serialize_keras_object(manifold) or {}
    return all(json.dumps(own.get(k)) == json.dumps(saved[k]) for k in ("class_name", "config"))
