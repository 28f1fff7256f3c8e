"""Keras optimizers that move each variable along its manifold."""

from riemkit.optimizers._adam import RiemannianAdam
from riemkit.optimizers._sgd import RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianSGD"]
