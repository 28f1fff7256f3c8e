"""Riemannian stochastic gradient descent."""

from typing import Any

import keras

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, Slot, State, TangentSlot, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianSGD(RiemannianOptimizer):
    """`keras.optimizers.SGD` on manifolds.

    With the Riemannian gradient `g`:

        m ← momentum · m − rate · g
        x ← retr(x, momentum · m − rate · g if nesterov else m)

    and `m` is transported to the new point. See Bonnabel, "Stochastic gradient descent on
    Riemannian manifolds" (2013). The arguments are those of the namesake and of
    `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianSGD(0.1, momentum=0.9, nesterov=True)
    """

    momentum = Hyperparameter("[0, 1]")
    nesterov = Hyperparameter()

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov

    def slots(self) -> dict[str, Slot]:
        return {"momentum": TangentSlot()} if self.momentum else {}

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        return with_momentum(-at.rate * grad, state, at.constant(self.momentum), self.nesterov)


def with_momentum(
    descent: Tensor, state: State, decay: Tensor, nesterov: bool
) -> tuple[Tensor, State]:
    """The step and state of Keras's SGD, whose step without momentum would be `descent`."""
    if not state:
        return descent, state
    momentum = decay * state["momentum"] + descent
    return decay * momentum + descent if nesterov else momentum, {"momentum": momentum}
