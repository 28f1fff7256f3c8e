"""Riemannian Adadelta."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.optimizers._arguments import Hyperparameter
from riemkit.optimizers._configurable import shows_shared_options
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, own_rule


@keras.saving.register_keras_serializable(package="riemkit")
class RiemannianAdadelta(RiemannianOptimizer):
    """`keras.optimizers.Adadelta` on manifolds, with two running means for each point.

    With the Riemannian gradient `g`:

        v ← ρ v + (1 − ρ) |g|²
        d = −√(s + ε) / √(v + ε) · g
        s ← ρ s + (1 − ρ) |d|²
        x ← retr(x, rate · d)

    See Zeiler, "ADADELTA: an adaptive learning rate method" (2012), whose rate is 1. The arguments
    are those of the namesake and of `RiemannianOptimizer`.

    Examples:
        >>> optimizer = RiemannianAdadelta(1.0, rho=0.9)
    """

    rho = Hyperparameter("[0, 1]")
    epsilon = Hyperparameter("[0, inf)")

    @shows_shared_options
    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.rho = rho
        self.epsilon = epsilon

    def slots(self) -> dict[str, Slot]:
        return {"accumulated_grad": ScalarSlot(), "accumulated_delta": ScalarSlot()}

    @own_rule(linear=True)
    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        epsilon, s = at.constant(self.epsilon), state["accumulated_delta"]
        v = at.average(state["accumulated_grad"], at.norm2(grad), self.rho)
        d = grad * (-ops.sqrt(s + epsilon) / ops.sqrt(v + epsilon))
        s = at.average(s, at.norm2(d), self.rho)
        return at.rate * d, {"accumulated_grad": v, "accumulated_delta": s}
