"""The settings of an optimizer, and their checks."""

import contextlib
import contextvars
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from riemkit.backend.dtypes import is_integer
from riemkit.updates import require_in

CLIPPING_OPTIONS = ("clipnorm", "global_clipnorm", "clipvalue")

_is_opening = contextvars.ContextVar("is_opening", default=False)


@contextlib.contextmanager
def opening_stored() -> Iterator[None]:
    """Let bad options through, as release 0.1 did: its files must open. A step refuses them."""
    token = _is_opening.set(True)
    try:
        yield
    finally:
        _is_opening.reset(token)


class Hyperparameter:
    """Declares, in the body of an optimizer's class, an argument that it keeps as an attribute.

    The attribute is saved in the config, and changing it compiles the step again.

    Args:
        interval: The numbers that it may be set to, written like `"[0, 1)"` or `"(0, inf)"`.
            Without one it may be anything that JSON holds.
        optional: Whether it may also be None.
    """

    def __init__(self, interval: str | None = None, *, optional: bool = False) -> None:
        self._interval, self._optional = interval, optional

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        if self._name not in vars(optimizer):
            raise AttributeError(f"{type(optimizer).__name__} has not set `{self._name}`.")
        return vars(optimizer)[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        try:
            value = self._checked(optimizer, value)
        except ValueError:
            if not _is_opening.get():
                raise
        vars(optimizer)[self._name] = value

    def _checked(self, optimizer: Any, value: Any) -> Any:
        if not self._interval or (self._optional and value is None):
            return value
        return require_in(self._interval, self._name, value)


class Flag(Hyperparameter):
    """An option that is true or false."""

    def _checked(self, optimizer: Any, value: Any) -> bool:
        is_number = isinstance(value, numbers.Real | np.bool_)
        if not (value is None or (is_number and value in (0, 1))):
            raise ValueError(f"`{self._name}` must be True or False; got {value!r}.")
        return bool(value)


class Period(Hyperparameter):
    """A number of steps from `least` up. If it is optional, any value of `off` turns it off."""

    def __init__(self, least: int = 1, off: tuple[int | None, ...] = (None,)) -> None:
        self._least, self._off = least, off

    def _checked(self, optimizer: Any, value: Any) -> int | None:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if is_integer(value, self._least):
            return int(value)
        if (value is None or is_integer(value, 0)) and value in self._off:
            return None
        raise ValueError(
            f"`{self._name}` must be an integer from {self._least} up"
            f"{', or None' if self._off else ''}; got {value!r}."
        )


class ClippingLimit(Hyperparameter):
    """One of `CLIPPING_OPTIONS`, which exclude each other. As in Keras, 0 turns it off."""

    def __init__(self) -> None:
        super().__init__("[0, inf]", optional=True)

    def _checked(self, optimizer: Any, value: Any) -> float | None:
        value = super()._checked(optimizer, value)
        for other in CLIPPING_OPTIONS:
            if value is not None and other != self._name and vars(optimizer).get(other) is not None:
                raise ValueError(
                    f"Only one of `{self._name}` and `{other}` can be set. Set `{other}` to None."
                )
        return value


class FixedOnceBuilt(Hyperparameter):
    """An `option` that gives the state its meaning, and so cannot change once there is state."""

    def __init__(self, option: Hyperparameter) -> None:
        self._option = option

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._option._name = name

    def _checked(self, optimizer: Any, value: Any) -> Any:
        value = self._option._checked(optimizer, value)
        if getattr(optimizer, "built", False) and value != vars(optimizer)[self._name]:
            raise ValueError(
                f"`{self._name}` cannot change after the optimizer has built its state. "
                "Make a new optimizer."
            )
        return value
