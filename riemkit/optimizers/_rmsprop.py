"""Riemannian RMSprop."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, TangentSlot, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianRMSprop(RiemannianOptimizer):
    """`keras.optimizers.RMSprop` on manifolds, with one second moment for each point.

    With the Riemannian gradient `g`, and `a = 0` unless `centered`:

        v ← ρ v + (1 − ρ) |g|²
        a ← ρ a + (1 − ρ) g
        m ← momentum · m + rate · g / √(v − |a|² + ε)
        x ← retr(x, −m)

    and `a` and `m` are transported to the new point. The arguments are those of the namesake and
    of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianRMSprop(1e-2, momentum=0.9, centered=True)
    """

    rho = Hyperparameter("[0, 1]")
    momentum = Hyperparameter("[0, 1]")
    epsilon = Hyperparameter("(0, inf)")
    centered = Hyperparameter()

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.rho = rho
        self.momentum = momentum
        self.epsilon = epsilon
        self.centered = centered

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"velocity": ScalarSlot()}
        if self.momentum:
            slots["momentum"] = TangentSlot()
        return slots | {"average_gradient": TangentSlot()} if self.centered else slots

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        v = state["velocity"] = at.average(state["velocity"], at.norm2(grad), self.rho)
        if self.centered:
            a = state["average_gradient"] = at.average(state["average_gradient"], grad, self.rho)
            v = ops.relu(v - at.norm2(a))  # Under a steady gradient it rounds to below 0.
        m = grad * (at.rate / ops.sqrt(v + at.constant(self.epsilon)))
        if self.momentum:
            m = state["momentum"] = at.constant(self.momentum) * state["momentum"] + m
        return -m, state
