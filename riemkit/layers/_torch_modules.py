"""Which layers are to behave as PyTorch's own modules do, when Keras runs on PyTorch."""

import keras

from riemkit.backend import native
from riemkit.backend.keras_internals import all_layers, holds_layer
from riemkit.layers._base import GeometricLayer
from riemkit.layers._embedding import ManifoldEmbedding
from riemkit.variable._tags import assigned_manifold, tagged_manifold


def extend_layers() -> None:
    """Install the backend's wrappers, if it has any."""
    native.extend_layers(_is_ours, _prepare)


def _is_ours(layer: keras.Layer) -> bool:
    """Whether `layer` is or holds one of riemkit's, or has built a weight under `OnManifold`."""
    return holds_layer(layer, (GeometricLayer, ManifoldEmbedding)) or any(
        tagged_manifold(weight) and not assigned_manifold(weight) for weight in layer.weights
    )


def _prepare(layer: keras.Layer) -> bool:
    if isinstance(layer, ManifoldEmbedding) and not layer.built:
        layer.build()
    return not layer.built and any(
        not each.built and getattr(each, "_has_weights", True) for each in all_layers(layer)
    )
