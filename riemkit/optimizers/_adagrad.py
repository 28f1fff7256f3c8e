"""Riemannian Adagrad."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianAdagrad(RiemannianOptimizer):
    """`keras.optimizers.Adagrad` on manifolds, with one accumulator for each point.

    With the Riemannian gradient `g`:

        a ← a + |g|²
        x ← retr(x, −rate · g / √(a + ε))

    See Bécigneul and Ganea, "Riemannian adaptive optimization methods" (2019). The arguments are
    those of the namesake and of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianAdagrad(0.1, initial_accumulator_value=0.01)
    """

    initial_accumulator_value = Hyperparameter("[0, inf)")
    epsilon = Hyperparameter("[0, inf)")

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon

    def slots(self) -> dict[str, Slot]:
        return {"accumulator": ScalarSlot(self.initial_accumulator_value)}

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        total = state["accumulator"] = state["accumulator"] + at.norm2(grad)
        return grad * (-at.rate / ops.sqrt(total + at.constant(self.epsilon))), state
