"""Put variables on manifolds, and keep them there when a model is saved or copied."""

from riemkit.variable import _builtin_optimizers, _guards, _saving, _torch_optimizers
from riemkit.variable._assign import assign_to_manifold, get_manifold
from riemkit.variable._initializer import ManifoldInitializer
from riemkit.variable._tags import OnManifold

_saving.extend_keras()
_guards.extend_keras()
_builtin_optimizers.extend_keras()
_torch_optimizers.extend_torch()

__all__ = ["ManifoldInitializer", "OnManifold", "assign_to_manifold", "get_manifold"]
