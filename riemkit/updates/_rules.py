"""The built-in update rules.

In the formulas `x` is a point, `g` its Riemannian gradient and `t` the number of the step. After
each step, the tangents of the state are transported to the new point.
"""

import dataclasses

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._scalar import nonzero
from riemkit.updates._rule import (
    Context,
    Rule,
    Scalar,
    ScalarSlot,
    Slot,
    Slots,
    TangentSlot,
    is_set,
)


@dataclasses.dataclass(frozen=True)
class SGD(Rule):
    """Stochastic gradient descent with momentum.

        m ← momentum · m − rate · g
        x ← retr(x, momentum · m − rate · g if nesterov else m)

    See Bonnabel, "Stochastic gradient descent on Riemannian manifolds" (2013).
    """

    momentum: Scalar = 0.0
    nesterov: bool = False

    is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        return {"momentum": TangentSlot()} if is_set(self.momentum) else {}

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        return _with_momentum(-at.rate * grad, state, at.constant(self.momentum), self.nesterov)


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    """Adam, with one second moment for each point.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) |g|²
        x ← retr(x, −rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε))

    `amsgrad` divides by the largest `v` so far. See Bécigneul and Ganea, "Riemannian adaptive
    optimization methods" (2019).
    """

    beta_1: Scalar = 0.9
    beta_2: Scalar = 0.999
    epsilon: Scalar = 1e-7
    amsgrad: bool = False

    is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"momentum": TangentSlot(), "velocity": ScalarSlot()}
        return slots | {"velocity_hat": ScalarSlot()} if self.amsgrad else slots

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        m, v = state["momentum"], state["velocity"]
        # Keras's Adam averages in this form, which rounds differently from `at.average`.
        m = state["momentum"] = m + (grad - m) * at.constant(1 - self.beta_1)
        v = state["velocity"] = v + (at.norm2(grad) - v) * at.constant(1 - self.beta_2)
        if self.amsgrad:
            v = state["velocity_hat"] = ops.maximum(state["velocity_hat"], v)
        bias_1 = 1 - ops.power(at.constant(self.beta_1), at.count)
        bias_2 = 1 - ops.power(at.constant(self.beta_2), at.count)
        rate = at.rate * ops.sqrt(bias_2) / bias_1
        return m * (-rate / (ops.sqrt(v) + at.constant(self.epsilon))), state


@dataclasses.dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad, with one accumulator for each point.

        a ← a + |g|²
        x ← retr(x, −rate · g / √(a + ε))

    See Bécigneul and Ganea, "Riemannian adaptive optimization methods" (2019).
    """

    initial_accumulator_value: Scalar = 0.1
    epsilon: Scalar = 1e-7

    is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        return {"accumulator": ScalarSlot(self.initial_accumulator_value)}

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        total = state["accumulator"] = state["accumulator"] + at.norm2(grad)
        return grad * (-at.rate / ops.sqrt(total + at.constant(self.epsilon))), state


@dataclasses.dataclass(frozen=True)
class Adadelta(Rule):
    """Adadelta, with two running means for each point.

        v ← ρ v + (1 − ρ) |g|²
        d = −√(s + ε) / √(v + ε) · g
        s ← ρ s + (1 − ρ) |d|²
        x ← retr(x, rate · d)

    See Zeiler, "ADADELTA: an adaptive learning rate method" (2012), whose rate is 1.
    """

    rho: Scalar = 0.95
    epsilon: Scalar = 1e-7

    is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        return {"accumulated_grad": ScalarSlot(), "accumulated_delta": ScalarSlot()}

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        epsilon, s = at.constant(self.epsilon), state["accumulated_delta"]
        v = at.average(state["accumulated_grad"], at.norm2(grad), self.rho)
        d = grad * (-ops.sqrt(s + epsilon) / ops.sqrt(v + epsilon))
        s = at.average(s, at.norm2(d), self.rho)
        return at.rate * d, {"accumulated_grad": v, "accumulated_delta": s}


@dataclasses.dataclass(frozen=True)
class RMSprop(Rule):
    """RMSprop, with one second moment for each point.

        v ← ρ v + (1 − ρ) |g|²
        a ← ρ a + (1 − ρ) g if centered, else 0
        m ← momentum · m + rate · g / √(v − |a|² + ε)
        x ← retr(x, −m)

    This is the form of `keras.optimizers.RMSprop`.
    """

    rho: Scalar = 0.9
    momentum: Scalar = 0.0
    epsilon: Scalar = 1e-7
    centered: bool = False

    is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"velocity": ScalarSlot()}
        if is_set(self.momentum):
            slots["momentum"] = TangentSlot()
        return slots | {"average_gradient": TangentSlot()} if self.centered else slots

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        v = state["velocity"] = at.average(state["velocity"], at.norm2(grad), self.rho)
        if self.centered:
            a = state["average_gradient"] = at.average(state["average_gradient"], grad, self.rho)
            v = ops.relu(v - at.norm2(a))  # Under a steady gradient it rounds to below 0.
        m = grad * (at.rate / ops.sqrt(v + at.constant(self.epsilon)))
        if is_set(self.momentum):
            m = state["momentum"] = at.constant(self.momentum) * state["momentum"] + m
        return -m, state


@dataclasses.dataclass(frozen=True)
class NovoGrad(Rule):
    """NovoGrad, with one second moment for each point of a manifold, and for each plain variable.

        v ← β₂ v + (1 − β₂) |g|², or |g|² at first
        d = g / (√v + ε) + weight_decay · x
        m ← β₁ m − rate · d
        x ← retr(x, m)

    A point's first step is that of its first gradient other than zero, however late a batch
    touches it. See Ginsburg et al., "Stochastic gradient methods with layer-wise adaptive moments
    for training of deep networks" (2019).
    """

    beta_1: Scalar = 0.9
    beta_2: Scalar = 0.999
    epsilon: Scalar = 1e-7
    grad_averaging: bool = False
    amsgrad: bool = False

    layerwise = couples_weight_decay = is_pointwise = is_linear = True

    def slots(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {"momentum": TangentSlot(), "velocity": ScalarSlot()}
        return slots | {"velocity_hat": ScalarSlot()} if self.amsgrad else slots

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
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


@dataclasses.dataclass(frozen=True)
class LARS(Rule):
    """SGD with momentum, with a rate for each point of a manifold, and for each plain variable.

        trust = trust_coefficient · |x| / (|g| + weight_decay · |x| + ε), or 1 if |x| or |g| is 0
        m ← momentum · m − rate · trust · (g + weight_decay · x)
        x ← retr(x, m)

    On a manifold `|x|` is 1. See You, Gitman and Ginsburg, "Large batch training of convolutional
    networks" (2017).
    """

    momentum: Scalar = 0.9
    trust_coefficient: Scalar = 0.001
    epsilon: Scalar = 0.0
    nesterov: bool = False

    # Not `is_linear`: it needs the lengths of gradients whose squares underflow.
    layerwise = couples_weight_decay = is_pointwise = True

    def slots(self) -> dict[str, Slot]:
        return {"momentum": TangentSlot()} if is_set(self.momentum) else {}

    def rule(self, grad: Tensor, state: Slots, at: Context) -> tuple[Tensor, Slots]:
        size, slope = at.point_norm(), at.norm(grad)
        d = grad + at.weight_decay * at.point
        # `d` is divided first: the trust alone overflows where the gradient is tiny.
        bound = slope + at.weight_decay * size + at.constant(self.epsilon)
        trusted = d / bound * (at.constant(self.trust_coefficient) * size)
        d = ops.where(ops.equal(size, 0) | ops.equal(slope, 0), d, trusted)
        return _with_momentum(-at.rate * d, state, at.constant(self.momentum), self.nesterov)


def _with_momentum(
    descent: Tensor, state: Slots, decay: Tensor, nesterov: bool
) -> tuple[Tensor, Slots]:
    """The step and state of Keras's SGD, whose step without momentum would be `descent`."""
    if not state:
        return descent, state
    momentum = decay * state["momentum"] + descent
    return decay * momentum + descent if nesterov else momentum, {"momentum": momentum}
