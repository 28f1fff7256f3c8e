"""Keras optimizers that move each variable along its manifold."""

from riemkit.optimizers._adadelta import RiemannianAdadelta
from riemkit.optimizers._adagrad import RiemannianAdagrad
from riemkit.optimizers._adam import RiemannianAdam
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._lars import RiemannianLARS
from riemkit.optimizers._loss_scale import LossScaleOptimizer
from riemkit.optimizers._novograd import RiemannianNovoGrad
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rmsprop import RiemannianRMSprop
from riemkit.optimizers._rule import Context, ScalarSlot, TangentSlot
from riemkit.optimizers._sgd import RiemannianSGD

__all__ = [
    "Context",
    "Hyperparameter",
    "LossScaleOptimizer",
    "RiemannianAdadelta",
    "RiemannianAdagrad",
    "RiemannianAdam",
    "RiemannianLARS",
    "RiemannianNovoGrad",
    "RiemannianOptimizer",
    "RiemannianRMSprop",
    "RiemannianSGD",
    "ScalarSlot",
    "TangentSlot",
]
