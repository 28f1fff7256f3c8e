"""The Keras face of the engine: state, config, and `apply` on a compiled step."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import keras

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, require_float, working_dtype
from riemkit.backend.keras_internals import OptimizerInternals, in_stateless_scope
from riemkit.optimizers import _saved_tags
from riemkit.optimizers._gradients import checked
from riemkit.optimizers._plan import Options, Plan, Weight
from riemkit.optimizers._rule import Context, Slot, State
from riemkit.optimizers._step import Store, step
from riemkit.variable import _claim, _is_table, _name, _other_constraint, _tagged_manifold


@dataclasses.dataclass
class _Engine:
    """What an optimizer has built, out of reach of the containers that Keras tracks and wraps."""

    saved_tags: _saved_tags.Record | None = None
    weights: list[Weight] = dataclasses.field(default_factory=list)
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    states: list[dict[str, Variable]] = dataclasses.field(default_factory=list)
    settings: tuple[Any, ...] = ()
    steps: dict[tuple[Any, ...], Callable[..., Any]] = dataclasses.field(default_factory=dict)


class RiemannianOptimizer(OptimizerInternals):
    """The base of the Riemannian optimizers. A subclass gives `_slots` and `_rule`.

    It replaces Keras's `apply`, which clips sparse rows before summing them and passes over the
    whole of a constrained variable on every step.

    Attributes:
        skipped_points: An integer variable: how many times a point of a manifold variable kept
            its value and state because its gradient or its new value was not finite.
    """

    # The attributes that `_rule` reads. They go into the config, and changing one recompiles.
    _hyperparameters: ClassVar[tuple[str, ...]] = ()

    def __init__(self, learning_rate: Any, *, stabilize: int | None = None, **kwargs: Any) -> None:
        if isinstance(learning_rate, numbers.Real):
            learning_rate = require_in_range("learning_rate", learning_rate, 0, math.inf)
        if stabilize is not None and (
            isinstance(stabilize, bool)
            or not isinstance(stabilize, numbers.Integral)
            or stabilize < 1
        ):
            raise ValueError(f"`stabilize` must be a positive integer or None; got {stabilize!r}.")
        saved_tags = kwargs.pop("manifolds", None)  # Written by `get_config`.
        super().__init__(learning_rate, **kwargs)
        self.stabilize = None if stabilize is None else int(stabilize)
        self.skipped_points = self.add_variable(
            (), dtype="int", aggregation="only_first_replica", name="skipped_points"
        )
        self._engine = _Engine(saved_tags)

    def _slots(self) -> dict[str, Slot]:
        """The state of the rule. Its order is part of the saved format."""
        raise NotImplementedError

    def _rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        """The step for the Riemannian gradient `grad`, and the new state. A pure function."""
        raise NotImplementedError

    @native.untransformed
    def build(self, variables: Iterable[Variable]) -> None:
        """Create the state for `variables`, whose manifolds are fixed from here on."""
        if self.built:
            return
        variables, engine = list(variables), self._engine
        if native.replicas() > 1:
            raise NotImplementedError(
                f"{type(self).__name__} does not sum gradients over the replicas of a "
                "tf.distribute strategy. Train on one device."
            )
        for variable in variables:
            if dtype_of(variable) == "float64":
                require_float("float64", f"Variable {_name(variable)!r}")
        if engine.saved_tags:
            _saved_tags.restore(engine.saved_tags, variables)
        unprojected = _claim(self, variables)
        super().build(variables)
        engine.slots = self._slots()
        for index, variable in enumerate(variables):
            weight = self._describe(variable, id(variable) in unprojected)
            state = {"value": variable} | self._option_variables(index)
            for name, slot in {} if weight.is_overwritten else engine.slots.items():
                shape, dtype = weight.slot_shape(slot), working_dtype(weight.dtype)
                state[name] = self._add_state(variable, name, shape, dtype)
            engine.weights.append(weight)
            engine.states.append(state)

    @native.untransformed
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Take one step. Each gradient is a tensor, sparse rows, or None to skip its variable."""
        if len(grads) == 0:
            return
        if trainable_variables is None:
            positions = self._all_positions()
        else:
            variables = list(trainable_variables)
            self.build(variables)
            positions = self._positions(variables)
        gradients = self._checked(grads, positions)
        if in_stateless_scope():
            for variable, value in self._stepped(native.read, gradients, self._rate()):
                variable.assign(value)
        else:
            self._compiled(gradients, in_place=True)(gradients, self._rate())
        for index in gradients:
            variable = self._engine.states[index]["value"]
            if constraint := _other_constraint(variable):
                variable.assign(constraint(variable))

    @native.untransformed
    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` on values: the new `trainable_variables` and the new `optimizer_variables`."""
        gradients = self._checked(grads, self._all_positions())
        trained, own = self._built_variables(), self.variables
        values = _values_by_id("trainable_variables", trained, trainable_variables)
        values |= _values_by_id("optimizer_variables", own, optimizer_variables)
        with keras.StatelessScope([(variable, values[id(variable)]) for variable in own]):
            rate = self._rate()
        stepped = self._stepped(lambda variable: values[id(variable)], gradients, rate)
        values |= {id(variable): value for variable, value in stepped}
        for variable in (trained[index] for index in gradients):
            if constraint := _other_constraint(variable):
                values[id(variable)] = constraint(values[id(variable)])
        return [values[id(v)] for v in trained], [values[id(v)] for v in own]

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Not available: all variables are updated in one compiled step."""
        raise NotImplementedError(
            f"{type(self).__name__} updates all variables in one step. Call `apply` instead."
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config |= {name: getattr(self, name) for name in (*self._hyperparameters, "stabilize")}
        tags = (
            _saved_tags.record(self._built_variables()) if self.built else self._engine.saved_tags
        )
        return config | {"manifolds": tags} if tags else config

    def _describe(self, variable: Variable, is_unprojected: bool) -> Weight:
        manifold = _tagged_manifold(variable)
        return Weight(
            name=_name(variable),
            shape=tuple(variable.shape),
            dtype=dtype_of(variable),
            manifold=manifold,
            is_table=_is_table(variable),
            is_unprojected=is_unprojected,
            decays=manifold is None and self._decays(variable),
            is_overwritten=getattr(variable, "overwrite_with_gradient", False),
        )

    def _all_positions(self) -> list[int]:
        if not self.built:
            raise ValueError(
                f"{type(self).__name__} does not know its variables yet. Call `build` first."
            )
        return list(range(len(self._engine.weights)))

    def _checked(self, grads: Sequence[Any], positions: list[int]) -> dict[int, Any]:
        """The gradients that exist, by position. Raises before anything has changed."""
        if len(grads) != len(positions):
            raise ValueError(
                f"`grads` must hold one gradient for each of the {len(positions)} variables; "
                f"got {len(grads)}."
            )
        weights = self._engine.weights
        if len(set(positions)) != len(positions):
            twice = next(weights[i].name for i in positions if positions.count(i) > 1)
            raise ValueError(f"Variable {twice!r} is given twice. Sum its gradients instead.")
        pairs = zip(positions, grads, strict=True)
        gradients = {i: checked(grad, weights[i]) for i, grad in pairs if grad is not None}
        if not gradients:
            raise ValueError("No gradients provided for any variable.")
        if missing := [weights[i].name for i in positions if i not in gradients]:
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=3)
        return gradients

    def _rate(self) -> Tensor:
        rate = self.learning_rate
        dtype = working_dtype(dtype_of(rate)) if hasattr(rate, "dtype") else keras.config.floatx()
        return native.read(as_tensor(rate, dtype))

    def _store(self, gradients: dict[int, Any]) -> Store:
        """The variables that a step with these gradients reads and writes."""
        states = enumerate(self._engine.states)
        weights = {i: state for i, state in states if i in gradients or "average" in state}
        return {"calls": self._call_counter(), "skipped": self.skipped_points, "weights": weights}

    def _stepped(
        self, read: Callable[[Variable], Tensor], gradients: dict[int, Any], rate: Tensor
    ) -> Iterable[tuple[Variable, Tensor]]:
        """Variables with their values after a step from the values that `read` gives them."""
        store = self._store(gradients)
        before = keras.tree.map_structure(read, store)
        after = self._compiled(gradients, in_place=False)(before, gradients, rate)
        return zip(keras.tree.flatten(store), keras.tree.flatten(after), strict=True)

    def _compiled(self, gradients: dict[int, Any], *, in_place: bool) -> Callable[..., Any]:
        engine = self._engine
        options = Options(*(getattr(self, field.name) for field in dataclasses.fields(Options)))
        settings = (options, *(getattr(self, name) for name in self._hyperparameters))
        if settings != engine.settings:
            if self._slots().keys() - engine.slots.keys():
                raise ValueError(
                    f"{type(self).__name__} was built with the state {list(engine.slots)}, but its "
                    f"settings now call for {list(self._slots())}. Make a new optimizer."
                )
            engine.settings, engine.steps = settings, {}
        key = (in_place, *sorted(gradients))
        if key not in engine.steps:
            pure = functools.partial(step, Plan(self._rule, engine.slots, options, engine.weights))
            engine.steps[key] = (
                native.compile_in_place(pure, self._store(gradients))
                if in_place
                else native.compile_pure(pure)
            )
        return engine.steps[key]


def require_in_range(
    name: str, value: Any, low: float, high: float, *, closed: bool = False
) -> float:
    """`value` as a float in [low, high), or in [low, high] if `closed`."""
    if not isinstance(value, numbers.Real) or not (
        low <= float(value) < high or (closed and value == high)
    ):
        interval = f"[{low}, {high}{']' if closed else ')'}"
        raise ValueError(f"`{name}` must be a number in {interval}; got {value!r}.")
    return float(value)


def _values_by_id(name: str, variables: list[Variable], values: Sequence[Any]) -> dict[int, Tensor]:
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
