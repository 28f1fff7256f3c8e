"""Equality, hashing, `repr` and serialization, all from the arguments of the constructor."""

import functools
import inspect
from typing import Any, Self


class Value:
    """An object that is the same as any other of its class with the same config."""

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this object: by default, the attributes of their names."""
        missing = [name for name in self._argument_names() if not hasattr(self, name)]
        if missing:
            raise NotImplementedError(
                f"{type(self).__name__} must keep its arguments {missing} as attributes of the "
                "same names, or define get_config()."
            )
        return {name: getattr(self, name) for name in self._argument_names()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The object that `config` describes."""
        return cls(**config)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value):
            return NotImplemented
        return self is other or (
            type(self) is type(other) and self.get_config() == other.get_config()
        )

    def __hash__(self) -> int:
        try:
            return hash((type(self), frozenset(self.get_config().items())))
        except (TypeError, NotImplementedError):  # A user's config may hold lists, or not exist.
            return hash(type(self))

    def __repr__(self) -> str:
        try:
            arguments = ", ".join(f"{key}={value!r}" for key, value in self.get_config().items())
        except NotImplementedError:
            arguments = "..."
        return f"{type(self).__name__}({arguments})"

    @classmethod
    @functools.cache
    def _argument_names(cls) -> list[str]:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
