"""The state of an optimizer that is pickled or copied without a model, until the copy is built."""

import dataclasses
import warnings
from typing import Any

import keras

from riemkit.backend import Variable, native


def rebuilt(cls: Any, config: dict[str, Any]) -> Any:
    """The optimizer of a config that may hold a lambda. Pickles name this function: keep it."""
    rate = config["learning_rate"]
    if isinstance(rate, dict):
        rate = keras.saving.deserialize_keras_object(rate, safe_mode=False)
    return cls.from_config(config | {"learning_rate": rate})


@dataclasses.dataclass
class Snapshot:
    """Values that wait for the variables that `build` makes.

    Attributes:
        shapes: Those of the variables that the original trained.
        waiting: The values of its state for them.
    """

    shapes: list[tuple[int, ...]]
    waiting: list[Any]

    def restore(self, state: list[Variable], trained: list[Variable], calls: Variable) -> None:
        """Fill the `state` that was built for `trained`, or start afresh if it does not fit."""
        shapes = [tuple(variable.shape) for variable in trained]
        fits = [tuple(v.shape) for v in state] == [value.shape for value in self.waiting]
        with native.outside_trace():
            if fits and shapes == self.shapes:
                for variable, value in zip(state, self.waiting, strict=True):
                    native.replicas.assign(variable, value)
                return
            native.replicas.assign(calls, 0)
        warnings.warn(
            f"This optimizer is a copy of one with state for variables of shapes {self.shapes}, "
            f"which does not fit these, of shapes {shapes}. It starts afresh.",
            stacklevel=3,
        )
