"""What riemkit's other folders may use of this one, beside the public members of `Manifold`.

`docs/architecture.md` describes the protocol. These names are not part of the users' API.
"""

from riemkit.manifolds._fused import FusedKernel, LinearCombination, TangentCoefficients
from riemkit.manifolds._manifold import as_manifold
from riemkit.manifolds._mixins import BOUND
from riemkit.manifolds._origin import fixed_shape, from_features, require_geodesics, to_features
from riemkit.manifolds._symbolic import is_symbolic
from riemkit.manifolds._validation import Shape, convert, shape_of, static_shape
from riemkit.manifolds.hyperbolic._base import Hyperbolic
from riemkit.manifolds.hyperbolic._learned import LEARNED, Learned
from riemkit.manifolds.statistics._centre import batch_axis, require_mean
from riemkit.manifolds.statistics._mean import masked_mean

__all__ = [
    "BOUND",
    "LEARNED",
    "FusedKernel",
    "Hyperbolic",
    "Learned",
    "LinearCombination",
    "Shape",
    "TangentCoefficients",
    "as_manifold",
    "batch_axis",
    "convert",
    "fixed_shape",
    "from_features",
    "is_symbolic",
    "masked_mean",
    "require_geodesics",
    "require_mean",
    "shape_of",
    "static_shape",
    "to_features",
]
