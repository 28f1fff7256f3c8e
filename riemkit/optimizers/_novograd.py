"""Riemannian NovoGrad."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._scalar import nonzero
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, TangentSlot, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianNovoGrad(RiemannianOptimizer):
    """NovoGrad, with one second moment for each point of a manifold, and for each plain variable.

    With the Riemannian gradient `g`:

        v ← β₂ v + (1 − β₂) |g|², or |g|² at first
        d = g / (√v + ε) + weight_decay · x
        m ← β₁ m − rate · d
        x ← retr(x, m)

    and `m` is transported to the new point. A point's first step is that of its first gradient
    other than zero, however late a batch touches it. See Ginsburg et al., "Stochastic gradient
    methods with layer-wise adaptive moments for training of deep networks" (2019).

    Args:
        beta_1: The decay of `m`.
        beta_2: The decay of `v`.
        weight_decay: Acts on plain variables only.
        grad_averaging: Whether to multiply `d` by `1 − β₁` after the first step.
        amsgrad: Whether to divide by the largest `v` so far.

    The other arguments are those of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianNovoGrad(1e-2, weight_decay=1e-3, grad_averaging=True)
    """

    beta_1 = Hyperparameter("[0, 1)")
    beta_2 = Hyperparameter("[0, 1)")
    epsilon = Hyperparameter("[0, inf)")
    grad_averaging = Hyperparameter()
    amsgrad = Hyperparameter()
    weight_decay = Hyperparameter("[0, inf)", optional=True)

    layerwise = True
    couples_weight_decay = True

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float | None = 0.0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.grad_averaging = grad_averaging
        self.amsgrad = amsgrad

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"momentum": TangentSlot(), "velocity": ScalarSlot()}
        return slots | {"velocity_hat": ScalarSlot()} if self.amsgrad else slots

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        is_first = ops.equal(state["velocity"], 0)
        v = at.average(state["velocity"], at.norm2(grad), self.beta_2)
        v = state["velocity"] = ops.where(is_first, at.norm2(grad), v)
        if self.amsgrad:
            v = state["velocity_hat"] = ops.maximum(state["velocity_hat"], v)
        size = ops.sqrt(v) + at.constant(self.epsilon)
        d = grad / nonzero(size, ops.equal(size, 0)) + at.weight_decay * at.point
        rate = at.rate
        if self.grad_averaging:
            rate = ops.where(is_first, rate, rate * at.constant(1 - self.beta_1))
        m = state["momentum"] = at.constant(self.beta_1) * state["momentum"] - rate * d
        return m, state
