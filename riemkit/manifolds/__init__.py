"""Geometries, as immutable values whose methods are pure functions of tensors."""

from riemkit.manifolds._cholesky import Cholesky
from riemkit.manifolds._doubly_stochastic import DoublyStochastic
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._grassmannian import Grassmannian
from riemkit.manifolds._hyperboloid import Hyperboloid
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._mean import frechet_mean
from riemkit.manifolds._poincare import Poincare
from riemkit.manifolds._positive import Positive
from riemkit.manifolds._product import Product
from riemkit.manifolds._reshaped import Reshaped
from riemkit.manifolds._simplex import Simplex
from riemkit.manifolds._spd_affine_invariant import SPDAffineInvariant
from riemkit.manifolds._spd_bures_wasserstein import SPDBuresWasserstein
from riemkit.manifolds._spd_log_cholesky import SPDLogCholesky
from riemkit.manifolds._spd_log_euclidean import SPDLogEuclidean
from riemkit.manifolds._special_euclidean import SpecialEuclidean
from riemkit.manifolds._special_orthogonal import SpecialOrthogonal
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds._stiefel import Stiefel

__all__ = [
    "Cholesky",
    "DoublyStochastic",
    "Euclidean",
    "Grassmannian",
    "Hyperboloid",
    "Manifold",
    "Poincare",
    "Positive",
    "Product",
    "Reshaped",
    "SPDAffineInvariant",
    "SPDBuresWasserstein",
    "SPDLogCholesky",
    "SPDLogEuclidean",
    "Simplex",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "frechet_mean",
]
