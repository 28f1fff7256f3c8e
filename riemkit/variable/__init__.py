"""Put variables on manifolds, and keep them there when a model is saved or copied."""

from riemkit.backend import keras_internals
from riemkit.variable import _registry, _saving
from riemkit.variable._assign import assign_to_manifold, get_manifold
from riemkit.variable._initializer import ManifoldInitializer
from riemkit.variable._tags import OnManifold

keras_internals.extend_layer_configs(_saving.KEY, _saving.record_tags, _saving.restore_tags)
keras_internals.extend_cloning(_saving.record_tags, _saving.restore_tags)
keras_internals.check_before_training(_registry.require_same_manifolds)

__all__ = ["ManifoldInitializer", "OnManifold", "assign_to_manifold", "get_manifold"]
