"""Keras layers whose weights, inputs or outputs lie on manifolds."""

from riemkit.layers import _curvature, _model_inputs, _torch_modules
from riemkit.layers._batch_norm import ManifoldBatchNorm, SPDBatchNorm
from riemkit.layers._covariance import Covariance
from riemkit.layers._curvature import LearnedCurvature
from riemkit.layers._embedding import ManifoldEmbedding
from riemkit.layers._orthogonal import OrthogonalConv2D, OrthogonalDense, OrthogonalRNNCell
from riemkit.layers._pooling import FrechetPooling
from riemkit.layers._prototypes import ManifoldPrototypes
from riemkit.layers._spd import BiMap, LogEig, ReEig
from riemkit.layers.hyperbolic._attention import HyperbolicAttention
from riemkit.layers.hyperbolic._convolution import HyperbolicConv2D
from riemkit.layers.hyperbolic._dense import HyperbolicDense, HyperbolicMLR
from riemkit.layers.hyperbolic._graph import HyperbolicGraphConv
from riemkit.layers.hyperbolic._origin_maps import ExpMap0, LogMap0

_torch_modules.extend_layers()  # First, as a model's call wraps a layer's.
_model_inputs.extend_models()
_curvature.keep_shared_in_copies()

__all__ = [
    "BiMap",
    "Covariance",
    "ExpMap0",
    "FrechetPooling",
    "HyperbolicAttention",
    "HyperbolicConv2D",
    "HyperbolicDense",
    "HyperbolicGraphConv",
    "HyperbolicMLR",
    "LearnedCurvature",
    "LogEig",
    "LogMap0",
    "ManifoldBatchNorm",
    "ManifoldEmbedding",
    "ManifoldPrototypes",
    "OrthogonalConv2D",
    "OrthogonalDense",
    "OrthogonalRNNCell",
    "ReEig",
    "SPDBatchNorm",
]
