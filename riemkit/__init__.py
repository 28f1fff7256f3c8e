"""Optimization on Riemannian manifolds, for Keras 3, PyTorch and JAX."""

import importlib as _importlib
import types as _types

from riemkit import (
    _pickles,
    distributions,
    layers,
    manifolds,
    numerics,
    optimizers,
    plot,
    solvers,
    variable,
)
from riemkit.backend import SparseRows
from riemkit.manifolds import frechet_mean, frechet_median, nearest
from riemkit.solvers import (
    Solver,
    check_gradient,
    check_hessian,
    check_retraction,
    least_squares,
    minimize,
)
from riemkit.variable import ManifoldInitializer, OnManifold, assign_to_manifold, get_manifold

_pickles.register_old_modules()

__version__ = "0.2.0"

__all__ = [
    "ManifoldInitializer",
    "OnManifold",
    "Solver",
    "SparseRows",
    "assign_to_manifold",
    "check_gradient",
    "check_hessian",
    "check_retraction",
    "distributions",
    "frechet_mean",
    "frechet_median",
    "get_manifold",
    "layers",
    "least_squares",
    "manifolds",
    "minimize",
    "nearest",
    "numerics",
    "optimizers",
    "plot",
    "solvers",
    "variable",
]


def __getattr__(name: str) -> _types.ModuleType:
    """Import a front end on first use, as each needs a backend of its own."""
    if name in ("torch", "optax"):
        return _importlib.import_module(f"riemkit.{name}")
    raise AttributeError(f"module 'riemkit' has no attribute {name!r}")
