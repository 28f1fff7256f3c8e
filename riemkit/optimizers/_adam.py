"""Riemannian Adam and AMSGrad."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, TangentSlot, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianAdam(RiemannianOptimizer):
    """`keras.optimizers.Adam` on manifolds, with one second moment for each point.

    With the Riemannian gradient `g`, at step `t`:

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) |g|²
        x ← retr(x, −rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε))

    and `m` is transported to the new point. `amsgrad` divides by the largest `v` so far. See
    Bécigneul and Ganea, "Riemannian adaptive optimization methods" (2019). The arguments are those
    of the namesake and of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianAdam(1e-2, amsgrad=True, stabilize=100)
    """

    beta_1 = Hyperparameter("[0, 1)")
    beta_2 = Hyperparameter("[0, 1)")
    epsilon = Hyperparameter("[0, inf)")
    amsgrad = Hyperparameter()

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"momentum": TangentSlot(), "velocity": ScalarSlot()}
        return slots | {"velocity_hat": ScalarSlot()} if self.amsgrad else slots

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        m, v = state["momentum"], state["velocity"]
        # Keras's Adam averages in this form, which rounds otherwise than `at.average`.
        m = state["momentum"] = m + (grad - m) * at.constant(1 - self.beta_1)
        v = state["velocity"] = v + (at.norm2(grad) - v) * at.constant(1 - self.beta_2)
        if self.amsgrad:
            v = state["velocity_hat"] = ops.maximum(state["velocity_hat"], v)
        bias_1 = 1 - ops.power(at.constant(self.beta_1), at.count)
        bias_2 = 1 - ops.power(at.constant(self.beta_2), at.count)
        rate = at.rate * ops.sqrt(bias_2) / bias_1
        return m * (-rate / (ops.sqrt(v) + at.constant(self.epsilon))), state
