"""Geometries, as immutable values whose methods are pure functions of tensors."""

from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._grassmannian import Grassmannian
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._poincare import Poincare
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds._stiefel import Stiefel

__all__ = ["Euclidean", "Grassmannian", "Manifold", "Poincare", "Sphere", "Stiefel"]
