"""Each update rule once more, for one float64 point, written from its paper or Keras's manual.

A rule returns the step and changes `state`, whose keys `m` and `a` are tangents.
"""

import dataclasses
import functools

import keras
import numpy as np

from tests.support import array


@dataclasses.dataclass
class At:
    rate: float
    t: int
    norm2: object
    size: float = 1.0  # |w|
    weight_decay: float = 0.0
    w: object = 0.0


def sgd(g, state, at, momentum=0.0, nesterov=False):
    state["m"] = momentum * state["m"] - at.rate * g
    return momentum * state["m"] - at.rate * g if nesterov else state["m"]


def adam(g, state, at, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False):
    state["m"] = beta_1 * state["m"] + (1 - beta_1) * g
    state["v"] = beta_2 * state.get("v", 0) + (1 - beta_2) * at.norm2(g)
    state["top"] = max(state.get("top", 0), state["v"])
    root = np.sqrt(state["top" if amsgrad else "v"])
    return -at.rate * np.sqrt(1 - beta_2**at.t) / (1 - beta_1**at.t) * state["m"] / (root + epsilon)


def adagrad(g, state, at, initial_accumulator_value=0.1, epsilon=1e-7):
    state.setdefault("squares", []).append(at.norm2(g))
    return -at.rate * g / np.sqrt(initial_accumulator_value + sum(state["squares"]) + epsilon)


def adadelta(g, state, at, rho=0.95, epsilon=1e-7):
    state["v"] = rho * state.get("v", 0) + (1 - rho) * at.norm2(g)
    ratio = (state.get("s", 0) + epsilon) / (state["v"] + epsilon)
    state["s"] = rho * state.get("s", 0) + (1 - rho) * ratio * at.norm2(g)
    return -at.rate * np.sqrt(ratio) * g


def rmsprop(g, state, at, rho=0.9, momentum=0.0, epsilon=1e-7, centered=False):
    state["v"] = rho * state.get("v", 0) + (1 - rho) * at.norm2(g)
    state["a"] = rho * state["a"] + (1 - rho) * g
    variance = state["v"] - centered * at.norm2(state["a"])
    return sgd(g / np.sqrt(variance + epsilon), state, at, momentum)


def novograd(
    g, state, at, beta_1=0.9, beta_2=0.999, epsilon=1e-7, grad_averaging=False, amsgrad=False
):
    is_later = "v" in state
    state["v"] = beta_2 * state["v"] + (1 - beta_2) * at.norm2(g) if is_later else at.norm2(g)
    state["top"] = max(state.get("top", 0), state["v"])
    d = g / (np.sqrt(state["top" if amsgrad else "v"]) + epsilon) + at.weight_decay * at.w
    return sgd(d * (1 - beta_1) if grad_averaging and is_later else d, state, at, beta_1)


def lars(g, state, at, momentum=0.9, trust_coefficient=1e-3, epsilon=0.0, nesterov=False):
    slope, trust = np.sqrt(at.norm2(g)), 1
    if slope and at.size:
        trust = trust_coefficient * at.size / (slope + at.weight_decay * at.size + epsilon)
    return sgd(trust * (g + at.weight_decay * at.w), state, at, momentum, nesterov)


class Layerwise(keras.optimizers.Optimizer):
    """A NumPy rule on whole variables, inside Keras's own handling of the other options."""

    def __init__(self, rule, rate, weight_decay=0.0, **options):
        super().__init__(rate, **options)
        self.step_of, self.coupled_decay, self.calls = rule, weight_decay, 0
        self.state_of = functools.cache(lambda index: {"m": 0})

    def apply(self, grads, trainable_variables=None):
        self.calls += 1
        super().apply(grads, trainable_variables)

    def update_step(self, gradient, variable, learning_rate):
        if self.calls % (self.gradient_accumulation_steps or 1):
            return  # On JAX, Keras steps on every call, and then undoes what it can see.
        w, g = (array(x).astype("float64") for x in (variable, gradient))
        decay = self.coupled_decay * self._use_weight_decay(variable)
        rate = float(array(learning_rate))
        at = At(rate, 0, lambda u: np.sum(u * u), np.sqrt(np.sum(w * w)), decay, w)
        step = self.step_of(g, self.state_of(self._get_variable_index(variable)), at)
        variable.assign(np.asarray(w + step, array(variable).dtype))
