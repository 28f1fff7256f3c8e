"""Riemannian Adam and AMSGrad."""

import math
from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._optimizer import RiemannianOptimizer, require_in_range
from riemkit.optimizers._rule import Context, Slot, State


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianAdam(RiemannianOptimizer):
    """`keras.optimizers.Adam` on manifolds, with one second moment for each point.

    With the Riemannian gradient `g`, at step `t`:

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) |g|²
        x ← retr(x, −rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε))

    and `m` is transported to the new point. `amsgrad` divides by the largest `v` so far. See
    Bécigneul and Ganea, "Riemannian adaptive optimization methods" (2019).

    Args:
        stabilize: Project each manifold variable and its momentum once in this many steps.

    The other arguments are those of `keras.optimizers.Adam`.

    Example:
        >>> optimizer = RiemannianAdam(1e-2, amsgrad=True, stabilize=100)
    """

    _hyperparameters = ("beta_1", "beta_2", "epsilon", "amsgrad")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        stabilize: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            stabilize=stabilize,
            **kwargs,
        )
        self.beta_1 = require_in_range("beta_1", beta_1, 0, 1)
        self.beta_2 = require_in_range("beta_2", beta_2, 0, 1)
        self.epsilon = require_in_range("epsilon", epsilon, 0, math.inf)
        self.amsgrad = amsgrad

    def _slots(self) -> dict[str, Slot]:
        slots = {"momentum": Slot.TANGENT, "velocity": Slot.SCALAR}
        return slots | {"velocity_hat": Slot.SCALAR} if self.amsgrad else slots

    def _rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        m, v = state["momentum"], state["velocity"]
        m = m + (grad - m) * at.constant(1 - self.beta_1)
        v = v + (at.norm2(grad) - v) * at.constant(1 - self.beta_2)
        new = state | {"momentum": m, "velocity": v}
        if self.amsgrad:
            v = new["velocity_hat"] = ops.maximum(state["velocity_hat"], v)
        bias_1 = 1 - ops.power(at.constant(self.beta_1), at.count)
        bias_2 = 1 - ops.power(at.constant(self.beta_2), at.count)
        rate = at.rate * ops.sqrt(bias_2) / bias_1
        return m * (-rate / (ops.sqrt(v) + at.constant(self.epsilon))), new
