"""Riemannian stochastic gradient descent."""

from typing import Any

import keras

from riemkit.backend import Tensor
from riemkit.optimizers._optimizer import RiemannianOptimizer, require_in_range
from riemkit.optimizers._rule import Context, Slot, State


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianSGD(RiemannianOptimizer):
    """`keras.optimizers.SGD` on manifolds.

    With the Riemannian gradient `g`:

        m ← momentum · m − rate · g
        x ← retr(x, momentum · m − rate · g if nesterov else m)

    and `m` is transported to the new point. See Bonnabel, "Stochastic gradient descent on
    Riemannian manifolds" (2013).

    Args:
        stabilize: Project each manifold variable and its momentum once in this many steps.

    The other arguments are those of `keras.optimizers.SGD`.

    Example:
        >>> optimizer = RiemannianSGD(0.1, momentum=0.9, nesterov=True)
    """

    _hyperparameters = ("momentum", "nesterov")

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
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
        self.momentum = require_in_range("momentum", momentum, 0, 1, closed=True)
        self.nesterov = nesterov

    def _slots(self) -> dict[str, Slot]:
        return {"momentum": Slot.TANGENT} if self.momentum else {}

    def _rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        descent = -at.rate * grad
        if not state:
            return descent, state
        decay = at.constant(self.momentum)
        momentum = decay * state["momentum"] + descent
        return decay * momentum + descent if self.nesterov else momentum, {"momentum": momentum}
