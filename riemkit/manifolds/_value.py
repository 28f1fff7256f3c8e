"""A manifold as a value: its config, its array parameters, equality, hashing and `repr`."""

from collections.abc import Hashable, Iterable
from typing import Any, Self

import keras
import numpy as np

from riemkit._config import config_of, constructor_arguments
from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of


class Value:
    """An immutable object that keeps its constructor's arguments as attributes of the same names.

    The arguments are of two kinds. Arrays, tensors and variables are *array parameters*, which
    compiled code can take as inputs. All the others are the *static config*, which it depends on.
    """

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this object: by default, the attributes of their names."""
        if self.has_tensor_parameters:
            raise ValueError(
                f"{self!r} has a tensor as its curvature, so it cannot be saved. Make it inside "
                "the layer that owns the curvature."
            )
        if missing := [n for n in constructor_arguments(type(self)) if not hasattr(self, n)]:
            raise NotImplementedError(
                f"{type(self).__name__} must keep its arguments {missing} as attributes of the "
                "same names, or define get_config()."
            )
        return config_of(self, self._arguments())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The object that `config` describes."""
        return cls._from_arguments({name: _deserialize(value) for name, value in config.items()})

    def static_config(self) -> Hashable:
        """The class and the arguments, with only the shape and dtype of each array parameter."""

        def describe(argument: Any) -> Hashable:
            if _is_array(argument):
                return tuple(argument.shape), dtype_of(argument)
            return argument.static_config() if isinstance(argument, Value) else argument

        leaves = keras.tree.flatten_with_path(self._arguments())
        return type(self), *((path, describe(leaf)) for path, leaf in leaves)

    def array_parameters(self) -> list[Tensor]:
        """The arguments that are arrays, tensors or variables, those of factors included."""
        return [a for leaf in keras.tree.flatten(self._arguments()) for a in _arrays_in(leaf)]

    def with_array_parameters(self, arrays: Iterable[Tensor]) -> Self:
        """An object of the same static config, with `arrays` in place of `array_parameters()`."""
        given, count = list(arrays), len(self.array_parameters())
        if len(given) != count:
            raise ValueError(f"{self!r} has {count} array parameters; got {len(given)}.")
        if not given:
            return self

        def replace(argument: Any) -> Any:
            own = [given.pop(0) for _ in _arrays_in(argument)]
            if isinstance(argument, Value):
                return argument.with_array_parameters(own)
            return own[0] if own else argument

        arguments = self._arguments()
        leaves = [replace(leaf) for leaf in keras.tree.flatten(arguments)]
        return self._from_arguments(keras.tree.pack_sequence_as(arguments, leaves))

    @property
    def has_tensor_parameters(self) -> bool:
        """Whether an array parameter may change in training, or differ from point to point.

        Such an object equals only itself, and cannot be saved or assigned to a variable.
        """
        return False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value):
            return NotImplemented
        if self is other or self.has_tensor_parameters or other.has_tensor_parameters:
            return self is other
        return type(self) is type(other) and self.get_config() == other.get_config()

    def __hash__(self) -> int:
        if self.has_tensor_parameters:
            return id(self)
        try:
            return hash((type(self), frozenset(self.get_config().items())))
        except (TypeError, NotImplementedError):  # A config may hold lists, or not exist.
            return hash(type(self))

    def __repr__(self) -> str:
        try:
            arguments = self._arguments() if self.array_parameters() else self.get_config()
        except NotImplementedError:
            return f"{type(self).__name__}(...)"
        listed = ", ".join(f"{name}={_show(value)}" for name, value in arguments.items())
        return f"{type(self).__name__}({listed})"

    def _arguments(self) -> dict[str, Any]:
        names = constructor_arguments(type(self))
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or ops.is_tensor(value) or native.is_variable(value)


def _arrays_in(argument: Any) -> list[Tensor]:
    if isinstance(argument, Value):
        return argument.array_parameters()
    return [argument] if _is_array(argument) else []


def _deserialize(value: Any) -> Any:
    is_serialized = isinstance(value, dict) and {"class_name", "config"} <= value.keys()
    return keras.saving.deserialize_keras_object(value) if is_serialized else value


def _show(value: Any) -> str:
    return f"<tensor of shape {tuple(value.shape)}>" if _is_array(value) else repr(value)
