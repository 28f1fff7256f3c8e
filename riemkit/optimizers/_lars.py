"""Riemannian LARS."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, Slot, State, TangentSlot, own_rule
from riemkit.optimizers._sgd import with_momentum


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianLARS(RiemannianOptimizer):
    """SGD with momentum, with a rate for each point of a manifold, and for each plain variable.

    With the Riemannian gradient `g`, and 1 for `|x|` on a manifold:

        trust = trust_coefficient · |x| / (|g| + weight_decay · |x| + ε), or 1 if |x| or |g| is 0
        m ← momentum · m − rate · trust · (g + weight_decay · x)
        x ← retr(x, m)

    and `m` is transported to the new point. See You, Gitman and Ginsburg, "Large batch training of
    convolutional networks" (2017).

    Args:
        trust_coefficient: The length of a step at rate 1 without momentum, as a fraction of `|x|`.
        weight_decay: Acts on plain variables only.
        nesterov: As in `RiemannianSGD`.

    The other arguments are those of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianLARS(1.0, weight_decay=1e-4)
    """

    momentum = Hyperparameter("[0, 1]")
    trust_coefficient = Hyperparameter("(0, inf)")
    epsilon = Hyperparameter("[0, inf)")
    nesterov = Hyperparameter()
    weight_decay = Hyperparameter("[0, inf)", optional=True)

    layerwise = True
    couples_weight_decay = True

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        weight_decay: float | None = 0.0,
        epsilon: float = 0.0,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.momentum = momentum
        self.trust_coefficient = trust_coefficient
        self.epsilon = epsilon
        self.nesterov = nesterov

    def slots(self) -> dict[str, Slot]:
        return {"momentum": TangentSlot()} if self.momentum else {}

    @own_rule(linear=False)  # It needs the lengths of gradients whose squares underflow.
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        size, slope = at.point_norm(), at.norm(grad)
        d = grad + at.weight_decay * at.point
        # `d` is divided first: the trust alone overflows where the gradient is tiny.
        bound = slope + at.weight_decay * size + at.constant(self.epsilon)
        trusted = d / bound * (at.constant(self.trust_coefficient) * size)
        d = ops.where(ops.equal(size, 0) | ops.equal(slope, 0), d, trusted)
        return with_momentum(-at.rate * d, state, at.constant(self.momentum), self.nesterov)
