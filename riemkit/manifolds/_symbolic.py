"""A manifold's method as a node of a functional Keras model."""

from collections.abc import Sequence
from typing import Any

import keras

from riemkit.backend import native


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldOperation(keras.Operation):
    """What `manifold.method(...)` records when it is given symbolic tensors."""

    def __init__(self, manifold: Any, method: str, name: str | None = None) -> None:
        super().__init__(name=name)
        if method.startswith("_"):
            raise ValueError(f"`method` must be a public method of {manifold!r}; got {method!r}.")
        self.manifold = manifold
        self.method = method

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.manifold, self.method)(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        manifold = keras.saving.serialize_keras_object(self.manifold)
        return {"manifold": manifold, "method": self.method, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ManifoldOperation":
        manifold = keras.saving.deserialize_keras_object(config["manifold"])
        return cls(manifold, config["method"], config["name"])


def is_symbolic(args: Sequence[Any]) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in args)


def record(manifold: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """The symbolic result of a method."""
    if manifold.has_tensor_parameters or any(map(native.is_variable, args)):
        raise TypeError(
            f"{manifold!r}: a model would not track a variable that is given to `{method}`, or "
            "is the curvature, beside a symbolic tensor. Make the call in a layer."
        )
    return ManifoldOperation(manifold, method)(*args, **kwargs)
