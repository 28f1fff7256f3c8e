"""Run the pure step on an optimizer's variables, compiling it once for each set of gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.optimizers._plan import Plan
from riemkit.optimizers._step import Store, step


@dataclasses.dataclass(eq=False)
class Engine:
    """A plan, and the variables that it works on.

    Attributes:
        states: For each weight, the variables of its `State`.
    """

    plan: Plan
    calls: Variable
    skipped: Variable
    states: list[dict[str, Variable]]
    _steps: dict[tuple[Any, ...], Callable[..., Any]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def step_in_place(self, gradients: dict[int, Any], rate: Tensor) -> None:
        self._compiled(gradients, in_place=True)(gradients, rate)

    def stepped(
        self, read: Callable[[Variable], Tensor], gradients: dict[int, Any], rate: Tensor
    ) -> Iterable[tuple[Variable, Tensor]]:
        """Variables with their values after a step from the values that `read` gives them."""
        store = self._store(gradients)
        before = keras.tree.map_structure(read, store)
        after = self._compiled(gradients, in_place=False)(before, gradients, rate)
        return zip(keras.tree.flatten(store), keras.tree.flatten(after), strict=True)

    def _store(self, gradients: dict[int, Any]) -> Store:
        """The variables that a step with these gradients reads and writes."""
        weights = {
            i: state
            for i, state in enumerate(self.states)
            if i in gradients
            or state.keys() & {"average", "accumulated"}
            or self.plan.weights[i].is_unprojected
        }
        return {"calls": self.calls, "skipped": self.skipped, "weights": weights}

    def _compiled(self, gradients: dict[int, Any], *, in_place: bool) -> Callable[..., Any]:
        key = (in_place, native.replicas.own(), *sorted(gradients))
        if key not in self._steps:
            pure = functools.partial(step, self.plan)
            self._steps[key] = (
                native.compile_in_place(pure, self._store(gradients))
                if in_place
                else native.compile_pure(pure)
            )
        return self._steps[key]


def values_by_id(name: str, variables: list[Variable], values: Sequence[Any]) -> dict[int, Tensor]:
    """The argument `name` of `stateless_apply`, checked, by the id of each value's variable."""
    tensors = [
        native.read(as_tensor(x, dtype_of(v))) for v, x in zip(variables, values, strict=False)
    ]
    expected, given = ([tuple(x.shape) for x in group] for group in (variables, tensors))
    if len(values) != len(variables) or given != expected:
        raise ValueError(
            f"`{name}` must hold {len(variables)} tensors of shapes {expected}; "
            f"got {len(values)} of shapes {given}."
        )
    return dict(zip(map(id, variables), tensors, strict=True))
