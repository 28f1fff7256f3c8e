"""The one way to make a Keras config: from attributes named like the constructor's arguments."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np


def is_builtin_class(cls: type) -> bool:
    """Whether `cls` is riemkit's own, and not a user's subclass."""
    return cls.__module__.startswith("riemkit.")


def constructor_arguments(cls: type) -> tuple[str, ...]:
    """The names of the arguments of `cls.__init__`, without `self`, `*args` and `**kwargs`."""
    return _argument_names(cls.__init__)  # type: ignore[misc]


@functools.cache
def _argument_names(method: Callable[..., None]) -> tuple[str, ...]:
    _, *parameters = inspect.signature(method).parameters.values()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def config_of(instance: Any, names: Iterable[str]) -> dict[str, Any]:
    """The attributes `names` of `instance`, `serialized`."""
    return serialized({name: getattr(instance, name) for name in names})


def serialized(arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, with Keras objects, functions and arrays serialized."""
    return {name: _serialize_tree(value) for name, value in arguments.items()}


def _serialize_tree(value: Any) -> Any:
    is_leaf = isinstance(value, (str, float, int))  # An eager step compares manifolds by config.
    return value if is_leaf else keras.tree.map_structure(_serialize, value)


def _serialize(value: Any) -> Any:
    if hasattr(value, "get_config") or inspect.isfunction(value) or isinstance(value, np.ndarray):
        return keras.saving.serialize_keras_object(value)
    return value
