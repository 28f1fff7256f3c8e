"""Optimization on Riemannian manifolds, for TensorFlow and Keras 3."""

from riemkit import layers, manifolds, numerics, optimizers, variable
from riemkit.backend import SparseRows
from riemkit.manifolds import frechet_mean
from riemkit.variable import ManifoldInitializer, OnManifold, assign_to_manifold, get_manifold

__version__ = "0.1.0"

__all__ = [
    "ManifoldInitializer",
    "OnManifold",
    "SparseRows",
    "assign_to_manifold",
    "frechet_mean",
    "get_manifold",
    "layers",
    "manifolds",
    "numerics",
    "optimizers",
    "variable",
]
