"""Keras layers whose weights, inputs or outputs lie on manifolds."""

from riemkit.layers import _model_inputs, _torch_modules
from riemkit.layers._batch_norm import ManifoldBatchNorm, SPDBatchNorm
from riemkit.layers._covariance import Covariance
from riemkit.layers._embedding import ManifoldEmbedding
from riemkit.layers._hyperbolic import ExpMap0, HyperbolicDense, HyperbolicMLR, LogMap0
from riemkit.layers._orthogonal import OrthogonalConv2D, OrthogonalDense, OrthogonalRNNCell
from riemkit.layers._pooling import FrechetPooling
from riemkit.layers._prototypes import ManifoldPrototypes
from riemkit.layers._spd import BiMap, LogEig, ReEig

_torch_modules.extend_layers()  # First, as a model's call wraps a layer's.
_model_inputs.extend_models()

__all__ = [
    "BiMap",
    "Covariance",
    "ExpMap0",
    "FrechetPooling",
    "HyperbolicDense",
    "HyperbolicMLR",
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
