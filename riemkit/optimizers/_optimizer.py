"""The Keras face of the engine: `build` and `apply`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import keras

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, require_float, working_dtype
from riemkit.backend.keras_internals import in_stateless_scope
from riemkit.optimizers import _multipliers, _saved
from riemkit.optimizers._arguments import require_rate
from riemkit.optimizers._configurable import Configurable
from riemkit.optimizers._engine import Engine, values_by_id
from riemkit.optimizers._given import of_all_replicas
from riemkit.optimizers._plan import Options, Plan, Weight
from riemkit.optimizers._rule import Context, ScalarSlot, Slot, State, checked_slots
from riemkit.variable._registry import register, require_same_manifolds
from riemkit.variable._tags import name_of, other_constraint


class RiemannianOptimizer(Configurable):
    """The base of the Riemannian optimizers. A subclass gives a `rule`, and `slots` for its state.

    Args:
        stabilize: Project each manifold variable and its tangent state once in this many steps.
        max_step_norm: The longest step of a point in its manifold's norm, and of each entry of a
            plain variable.
        lr_multipliers: `{regular expression: factor}`. The first key that is found in a variable's
            path, or in its name if it has no path, multiplies its learning rate.

    The other arguments are those of `keras.optimizers.Optimizer`.

    Attributes:
        skipped_points: An integer variable: how many times a point of a manifold variable kept
            its value and state because its gradient or its new value was not finite.
        layerwise: Whether the rule sees a plain variable as one point, not each of its entries.
        couples_weight_decay: Whether the rule applies `at.weight_decay` itself. If not, plain
            variables shrink before each step, as in Keras.

    Examples:
        >>> class Normalized(RiemannianOptimizer):
        ...     def rule(self, grad, state, at):
        ...         return -at.rate * grad / (at.norm(grad) + 1e-12), state
        >>> w = keras.Variable([1.0, 1.0])
        >>> Normalized(0.25).apply([keras.ops.array([8.0, -2.0])], [w])
        >>> w.numpy().tolist()
        [0.75, 1.25]
    """

    layerwise: ClassVar[bool] = False
    couples_weight_decay: ClassVar[bool] = False

    def slots(self) -> dict[str, Slot]:
        """The state of the rule, by name. Its order is part of what is saved."""
        return {}

    def rule(self, grad: Tensor, state: State, at: Context) -> tuple[Tensor, State]:
        """The tangent to move along for the Riemannian gradient `grad`, and the new state.

        It is compiled, so it must be a pure function made of `keras.ops`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `rule(grad, state, at)`.")

    @native.no_autograph
    def build(self, variables: Iterable[Variable]) -> None:
        """Create the state for `variables`, whose manifolds are fixed from here on."""
        if not self.built:
            variables = list(variables)
            named = [(name_of(variable), variable) for variable in variables]
            with native.replicas.building(self._call_counter(), named):
                self._build(variables)

    def _build(self, variables: list[Variable]) -> None:
        own, slots = self._untracked, checked_slots(self)
        for variable in variables:
            if dtype_of(variable) == "float64":
                require_float("float64", f"Variable {name_of(variable)!r}")
        if self._has_schedule():  # Checked now, as a compiled `fit` cannot.
            with native.outside_trace():
                self._rate()
        known, undecayed = _saved.restore_selections(own.selections, variables)
        # A model must open whatever its keys. Its first step will raise, unless they are changed.
        own.matches = _multipliers.search(own.multipliers, variables, known, warn=own.is_loaded)
        _saved.restore_tags(own.tags, variables)
        unprojected, existing = register(self, variables), len(self.variables)
        super().build(variables)
        excluded = {i for i, variable in enumerate(variables) if not self._decays(variable)}
        own.undecayed = sorted(excluded.union(undecayed))
        weights = [
            Weight.of(
                variable,
                layerwise=self.layerwise,
                is_unprojected=id(variable) in unprojected,
                is_excluded=index in own.undecayed,
            )
            for index, variable in enumerate(variables)
        ]
        states = [self._new_state(index, weight, slots) for index, weight in enumerate(weights)]
        plan = Plan(self.rule, slots, self._options(), weights)
        self._engine = Engine(plan, self._call_counter(), self.skipped_points, states)
        if own.snapshot:
            own.snapshot.restore(self.variables[existing:], variables, self._call_counter())
            own.snapshot = None

    # Keras's own `apply` clips sparse rows before summing them, and passes over the whole of a
    # constrained variable on every step.
    @native.no_autograph
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Take one step. Each gradient is a tensor, sparse rows, or None to skip its variable."""
        if len(grads) == 0:
            return
        variables = self._trained() if trainable_variables is None else list(trainable_variables)
        native.replicas.require_step(self._call_counter())
        grads = of_all_replicas(grads, variables)
        rate = self._rate()
        self.build(variables)  # After the checks, as it projects.
        pairs = zip(self._positions(variables), grads, strict=True)
        gradients = {i: grad for i, grad in pairs if grad is not None}
        engine = self._current_engine()
        if in_stateless_scope():
            for variable, value in engine.stepped(native.read, gradients, rate):
                variable.assign(value)
        else:
            engine.step_in_place(gradients, rate)
        for variable in (engine.states[index]["value"] for index in gradients):
            if constraint := other_constraint(variable):
                variable.assign(constraint(variable))

    @native.no_autograph
    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` on values: the new `trainable_variables` and the new `optimizer_variables`."""
        trained, own = self._trained(), self.variables
        grads = of_all_replicas(grads, trained)
        gradients = {i: grad for i, grad in enumerate(grads) if grad is not None}
        values = values_by_id("trainable_variables", trained, trainable_variables)
        values |= values_by_id("optimizer_variables", own, optimizer_variables)
        with keras.StatelessScope([(variable, values[id(variable)]) for variable in own]):
            rate = self._rate()
        stepped = self._current_engine().stepped(lambda v: values[id(v)], gradients, rate)
        values |= {id(variable): value for variable, value in stepped}
        for variable in (trained[index] for index in gradients):
            if constraint := other_constraint(variable):
                values[id(variable)] = constraint(values[id(variable)])
        return [values[id(v)] for v in trained], [values[id(v)] for v in own]

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Not available: all variables are updated in one compiled step."""
        raise NotImplementedError(
            f"{type(self).__name__} updates all variables in one step. Call `apply` instead."
        )

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Under `use_ema`, give each variable its average, if a step has made one."""
        if not (self.use_ema and self.built):
            return
        # The averages start at zero, and the loss scaler may have skipped every step.
        calls = native.read(self._call_counter())
        if not native.is_concrete(calls) or int(calls) > 0:
            super().finalize_variable_values(var_list)
            for variable in var_list:  # JAX's next `fit` would donate one shared array twice.
                variable.assign(keras.ops.copy(native.read(variable)))

    def _new_state(self, index: int, weight: Weight, slots: dict[str, Slot]) -> State:
        variable, dtype = self._trained()[index], working_dtype(weight.dtype)
        state = {"value": variable} | self._option_variables(index)
        for name, slot in {} if weight.is_overwritten else slots.items():
            initial = slot.initial if isinstance(slot, ScalarSlot) else 0
            state[name] = self._add_state(variable, name, weight.slot_shape(slot), dtype, initial)
        return state

    def _rate(self) -> Tensor:
        rate = self.learning_rate
        dtype = working_dtype(dtype_of(rate)) if hasattr(rate, "dtype") else keras.config.floatx()
        rate = native.read(as_tensor(rate, dtype))
        require_rate(rate)
        return rate

    def _options(self) -> Options:
        return Options(*(getattr(self, field.name) for field in dataclasses.fields(Options)))

    def _current_engine(self) -> Engine:
        """The engine, made anew if a setting has changed since its steps were compiled."""
        require_same_manifolds(self)
        own, plan = self._untracked, self._engine.plan
        settings = (self._options(), list((own.multipliers or {}).items()), self._hyperparameters())
        if settings == own.settings:
            return self._engine
        if self.slots().keys() - plan.slots.keys():
            raise ValueError(
                f"{type(self).__name__} was built with the state {list(plan.slots)}, but its "
                f"settings now call for {list(self.slots())}. Make a new optimizer."
            )
        multipliers = _multipliers.checked(own.multipliers)
        own.matches = _multipliers.search(multipliers, self._trained(), own.matches)
        weights = [
            dataclasses.replace(
                weight, rate_factor=_multipliers.factor(i, multipliers, own.matches)
            )
            for i, weight in enumerate(plan.weights)
        ]
        plan = dataclasses.replace(plan, options=self._options(), weights=weights)
        self._engine, own.settings = dataclasses.replace(self._engine, plan=plan), settings
        return self._engine
