"""The state of an optimizer that is pickled or copied without a model, until the copy is built."""

import dataclasses
import warnings
from typing import Any

import keras

from riemkit.backend import Variable, native
from riemkit.manifolds import Manifold
from riemkit.optimizers._arguments import opening_stored
from riemkit.variable._tags import tagged_manifold


def rebuilt(cls: Any, config: dict[str, Any]) -> Any:
    """The optimizer of a config that may hold a lambda. Pickles name this function: keep it."""
    rate = config["learning_rate"]
    if isinstance(rate, dict):
        rate = keras.saving.deserialize_keras_object(rate, safe_mode=False)
    with opening_stored():
        return cls.from_config(config | {"learning_rate": rate})


def picklable(manifold: Manifold | None) -> Manifold | str | None:
    """A built-in manifold itself, and the `repr` of a user's, whose class may not be importable."""
    return manifold if manifold is None or manifold.is_builtin else repr(manifold)


@dataclasses.dataclass
class Snapshot:
    """The values for the variables that `build` will make, and what they were made for.

    Attributes:
        shapes: Those of the variables that the original trained.
        values: The values of its state for them.
        manifolds: Their `picklable` manifolds by position, as far as they are known.
    """

    shapes: list[tuple[int, ...]]
    values: list[Any]
    manifolds: dict[int, Manifold | str | None]

    def restore(self, state: list[Variable], trained: list[Variable], calls: Variable) -> None:
        """Fill the `state` that was built for `trained`, or warn and start afresh."""
        mismatch = self._mismatch(state, trained)
        with native.outside_trace():
            if mismatch is None:
                for variable, value in zip(state, self.values, strict=True):
                    native.replicas.assign(variable, value)
                return
            native.replicas.assign(calls, 0)
        warnings.warn(
            f"This optimizer is a copy of one with state for {mismatch}. It starts afresh.",
            stacklevel=3,
        )

    def _mismatch(self, state: list[Variable], trained: list[Variable]) -> str | None:
        shapes = [tuple(variable.shape) for variable in trained]
        if shapes == self.shapes:
            for i, saved in self.manifolds.items():
                if (found := picklable(tagged_manifold(trained[i]))) != saved:
                    old, new = (manifold or "no manifold" for manifold in (saved, found))
                    return f"a variable on {old}, but variable {i} of these is on {new}"
            if [tuple(v.shape) for v in state] == [value.shape for value in self.values]:
                return None
        return f"variables of shapes {self.shapes}, which does not fit these, of shapes {shapes}"
