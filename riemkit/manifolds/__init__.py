"""Geometries, as immutable values whose methods are pure functions of tensors."""

from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._positive import Positive
from riemkit.manifolds._product import Product
from riemkit.manifolds._reshaped import Reshaped
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds.complex._euclidean import ComplexEuclidean
from riemkit.manifolds.complex._frames import ComplexGrassmannian, ComplexStiefel
from riemkit.manifolds.complex._hermitian import HermitianPositiveDefinite
from riemkit.manifolds.complex._siegel import Siegel
from riemkit.manifolds.complex._sphere import ComplexCircle, ComplexSphere
from riemkit.manifolds.complex._unitary import SpecialUnitary, Unitary
from riemkit.manifolds.groups._special_euclidean import SpecialEuclidean
from riemkit.manifolds.groups._special_orthogonal import SpecialOrthogonal
from riemkit.manifolds.hyperbolic._hyperboloid import Hyperboloid
from riemkit.manifolds.hyperbolic._poincare import Poincare
from riemkit.manifolds.hyperbolic._stereographic import Stereographic
from riemkit.manifolds.low_rank._fixed_rank import FixedRank
from riemkit.manifolds.low_rank._psd_fixed_rank import PSDFixedRank
from riemkit.manifolds.orthogonal._generalized_stiefel import GeneralizedStiefel
from riemkit.manifolds.orthogonal._grassmannian import Grassmannian
from riemkit.manifolds.orthogonal._stiefel import Stiefel
from riemkit.manifolds.orthogonal._symplectic_stiefel import SymplecticStiefel
from riemkit.manifolds.probability._doubly_stochastic import DoublyStochastic
from riemkit.manifolds.probability._simplex import Simplex
from riemkit.manifolds.spd._affine_invariant import SPDAffineInvariant
from riemkit.manifolds.spd._bures_wasserstein import SPDBuresWasserstein
from riemkit.manifolds.spd._cholesky import Cholesky
from riemkit.manifolds.spd._correlation import Correlation
from riemkit.manifolds.spd._log_cholesky import SPDLogCholesky
from riemkit.manifolds.spd._log_euclidean import SPDLogEuclidean
from riemkit.manifolds.statistics._mean import frechet_mean
from riemkit.manifolds.statistics._median import frechet_median
from riemkit.manifolds.statistics._nearest import nearest

__all__ = [
    "Cholesky",
    "ComplexCircle",
    "ComplexEuclidean",
    "ComplexGrassmannian",
    "ComplexSphere",
    "ComplexStiefel",
    "Correlation",
    "DoublyStochastic",
    "Euclidean",
    "FixedRank",
    "GeneralizedStiefel",
    "Grassmannian",
    "HermitianPositiveDefinite",
    "Hyperboloid",
    "Manifold",
    "PSDFixedRank",
    "Poincare",
    "Positive",
    "Product",
    "Reshaped",
    "SPDAffineInvariant",
    "SPDBuresWasserstein",
    "SPDLogCholesky",
    "SPDLogEuclidean",
    "Siegel",
    "Simplex",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Sphere",
    "Stereographic",
    "Stiefel",
    "SymplecticStiefel",
    "Unitary",
    "frechet_mean",
    "frechet_median",
    "nearest",
]
