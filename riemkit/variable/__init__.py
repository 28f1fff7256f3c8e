"""Tie variables to manifolds."""

from riemkit.variable._assign import assign_to_manifold, get_manifold
from riemkit.variable._stock import ManifoldInitializer, OnManifold

__all__ = ["ManifoldInitializer", "OnManifold", "assign_to_manifold", "get_manifold"]
