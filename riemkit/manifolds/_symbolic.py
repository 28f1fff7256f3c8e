"""A manifold's method as a node of a functional Keras model."""

from collections.abc import Sequence
from typing import Any

import keras

from riemkit._config import config_of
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
        return config_of(self, ["manifold", "method", "name"])

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ManifoldOperation":
        manifold = keras.saving.deserialize_keras_object(config["manifold"])
        return cls(manifold, config["method"], config["name"])


def is_symbolic(args: Sequence[Any]) -> bool:
    """Whether any of `args` is a `KerasTensor`, as while a functional model is being built."""
    return any(isinstance(value, keras.KerasTensor) for value in args)


def record(manifold: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Add a call of `method` to the functional model, and return its symbolic result."""
    if manifold.has_tensor_parameters or any(map(native.is_variable, args)):
        raise TypeError(
            f"{manifold!r}: a model would not track a variable that is given to `{method}`, or "
            "is the curvature, beside a symbolic tensor. Make the call in a layer."
        )
    return ManifoldOperation(manifold, method)(*args, **kwargs)
