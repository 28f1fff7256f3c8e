"""One table of optimizers for the shared tests, each with its Keras namesake and NumPy rule."""

import dataclasses

import keras
import numpy as np
import pytest

from riemkit.optimizers import RiemannianAdam, RiemannianSGD

RATE = 1 / 16  # Exact in float32, which is the type of every Keras learning rate.


def sgd(g, state, norm2, t, momentum=0.0, nesterov=False):
    state["m"] = momentum * state["m"] - RATE * g
    return momentum * state["m"] - RATE * g if nesterov else state["m"]


def adam(g, state, norm2, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False):
    state["m"] = beta_1 * state["m"] + (1 - beta_1) * g
    state["v"] = beta_2 * state.get("v", 0) + (1 - beta_2) * norm2
    state["top"] = max(state.get("top", 0), state["v"])
    root = np.sqrt(state["top" if amsgrad else "v"])
    return -RATE * np.sqrt(1 - beta_2**t) / (1 - beta_1**t) * state["m"] / (root + epsilon)


@dataclasses.dataclass
class Case:
    name: str
    cls: type
    namesake: type
    rule: object
    arguments: dict

    def make(self, rate=RATE, **options):
        return self.cls(rate, **self.arguments, **options)

    def make_namesake(self, rate=RATE, **options):
        return self.namesake(rate, **self.arguments, **options)

    def reference(self, oracle, start, grads):
        """Where each point ends. A gradient of None leaves a point out of a step."""
        ends = []
        for i, x in enumerate(np.asarray(start, "float64")):
            state = {"m": np.zeros_like(x)}
            for t, grad in enumerate(grads, 1):
                if grad[i] is not None:
                    g = oracle.rgrad(x, np.asarray(grad[i], "float64"))
                    y = oracle.retr(
                        x, self.rule(g, state, oracle.inner(x, g, g), t, **self.arguments)
                    )
                    x, state["m"] = y, oracle.transp(x, y, state["m"])
            ends.append(x)
        return np.array(ends)


_SGD = (RiemannianSGD, keras.optimizers.SGD, sgd)
_ADAM = (RiemannianAdam, keras.optimizers.Adam, adam)
CASES = [
    Case("sgd", *_SGD, {}),
    Case("momentum", *_SGD, {"momentum": 0.8}),
    Case("nesterov", *_SGD, {"momentum": 0.8, "nesterov": True}),
    Case("adam", *_ADAM, {}),
    Case("amsgrad", *_ADAM, {"beta_1": 0.7, "beta_2": 0.6, "epsilon": 1e-3, "amsgrad": True}),
]
every_optimizer = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
# One optimizer for each kind of state, where the rule itself is not what is tested.
each_class = pytest.mark.parametrize("case", [CASES[2], CASES[4]], ids=lambda case: case.name)


def slots_of(optimizer):
    """The state that the rule keeps, as arrays."""
    return [v.numpy() for v in optimizer.variables if len(v.shape)]
