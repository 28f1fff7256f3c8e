"""The options that all Riemannian optimizers share."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import keras

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor
from riemkit.backend.keras_internals import OptimizerInternals
from riemkit.optimizers import _multipliers, _saved
from riemkit.optimizers._arguments import (
    ClippingLimit,
    FixedOnceBuilt,
    Flag,
    Hyperparameter,
    Period,
)
from riemkit.optimizers._snapshot import Snapshot
from riemkit.updates import checked_rate, require_in

Init = TypeVar("Init", bound=Callable[..., None])


@dataclasses.dataclass
class _Untracked:
    """What an optimizer keeps out of reach of the containers that Keras tracks and wraps.

    Attributes:
        tags: The record `manifolds` of the config that it came from, for `build` to resolve.
        selections: The record of that name, likewise.
        exclusions: The record of that name, likewise.
        excluded: The arguments of `exclude_from_weight_decay`, until `build`.
        refusals: The reasons why it must not take a step, by the subject of each.
        reported: The number of skipped points that a warning has told of.
        matches: The positions of the variables that each key of `multipliers` has found.
        undecayed: The positions of those that are excluded from weight decay.
        settings: Those that its steps were last compiled for.
    """

    multipliers: _multipliers.Multipliers
    tags: _saved.Record | None
    selections: _saved.Record | None
    exclusions: _saved.Record | None
    excluded: tuple[list[Variable], list[str]] | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    reported: int = 0
    is_loaded: bool = False
    snapshot: Snapshot | None = None
    matches: _multipliers.Matches = dataclasses.field(default_factory=dict)
    undecayed: list[int] = dataclasses.field(default_factory=list)
    settings: tuple[Any, ...] = ()


class OptimizerOptions(OptimizerInternals):
    """The options of a Riemannian optimizer, and their checks."""

    weight_decay = Hyperparameter("[0, inf)", optional=True)
    clipnorm = ClippingLimit()
    clipvalue = ClippingLimit()
    global_clipnorm = ClippingLimit()
    use_ema = FixedOnceBuilt(Flag())
    ema_momentum = Hyperparameter("[0, 1]")
    ema_overwrite_frequency = Period(off=(None, 0))
    loss_scale_factor = Hyperparameter("(0, inf)", optional=True)
    gradient_accumulation_steps = FixedOnceBuilt(Period(2, off=(None, 0)))
    stabilize = Period()
    max_step_norm = Hyperparameter("(0, inf)", optional=True)

    def __init__(
        self,
        learning_rate: Any,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        stabilize: int | None = None,
        max_step_norm: float | None = None,
        lr_multipliers: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("decay"):  # Keras would ignore it.
            raise ValueError("`decay` is not supported. Give a schedule as `learning_rate`.")
        untracked = _Untracked(
            _multipliers.checked(lr_multipliers),
            tags=kwargs.pop("manifolds", None),  # Only release 0.1 wrote it.
            selections=kwargs.pop("selections", None),
            exclusions=kwargs.pop("exclusions", None),
        )
        if not callable(learning_rate):
            learning_rate = require_in("[0, inf)", "learning_rate", learning_rate)
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **kwargs,
        )
        self.stabilize = stabilize
        self.max_step_norm = max_step_norm
        self.skipped_points = self.add_variable(
            (), dtype="int", aggregation="only_first_replica", name="skipped_points"
        )
        self._untracked = untracked

    @property
    def learning_rate(self) -> Tensor:
        """The rate of the next step."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
            checked_rate(as_tensor(value(self._call_counter()), "float32"))
        elif isinstance(value, str | bool):  # These would convert to a number.
            require_in("[0, inf)", "learning_rate", value)
        elif not callable(value):
            rate = checked_rate(native.read(as_tensor(value, "float32")))
            if native.is_concrete(rate) and float(rate) == 0:
                value = 0.0  # A config that held a rounding error below 0 would not load.
        keras.optimizers.Optimizer.learning_rate.fset(self, value)

    @property
    def lr_multipliers(self) -> dict[str, float] | None:
        """The factors of the learning rate, by regular expression."""
        return self._untracked.multipliers

    @lr_multipliers.setter
    def lr_multipliers(self, value: Mapping[str, float] | None) -> None:
        self._untracked.multipliers = _multipliers.checked(value)
        self._untracked.refusals.pop("lr_multipliers", None)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As in Keras. It replaces the exclusions of the config that this optimizer came from."""
        if isinstance(var_names, str):  # Keras would take each letter for a pattern.
            raise ValueError(f"`var_names` must be a list of strings; got {var_names!r}.")
        own, variables = self._untracked, list(var_list or ())
        super().exclude_from_weight_decay(variables, var_names)
        own.excluded, own.exclusions = (variables, list(var_names or ())), None

    def _report_skipped_points(self) -> None:
        """Warn if `skipped_points` has grown. The loss may show no sign of it."""
        own, count = self._untracked, native.read(self.skipped_points)
        if native.is_concrete(count) and int(count) > own.reported:
            own.reported = int(count)
            warnings.warn(
                f"{type(self).__name__} has skipped a point {own.reported} times, as its gradient "
                "was NaN, infinite or too large, or had an id outside its table. Look in the loss "
                "for a root, norm or logarithm of 0.",
                stacklevel=2,
            )

    def _refuse_steps(self, subject: str, message: str) -> None:
        """Have each step raise. Building must not, as it is part of opening a saved model."""
        self._untracked.refusals[subject] = message
        self._untracked.settings = ()

    def _hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hyperparameter_names()}

    def _require_valid_options(self) -> None:
        """Refuse what `opening_stored` has let through, and what `_refuse_steps` was told."""
        if refusals := self._untracked.refusals:
            raise ValueError(" ".join(refusals.values()))
        for name, value in self._hyperparameters().items():
            # Not `setattr`, which on TensorFlow does nothing for the value that is there.
            if isinstance(option := getattr(type(self), name), Hyperparameter):
                option.__set__(self, value)

    @classmethod
    @functools.cache
    def _hyperparameter_names(cls) -> list[str]:
        members = (member for base in cls.__mro__ for member in vars(base).items())
        return [name for name, value in members if isinstance(value, Hyperparameter)]

    def _trained(self) -> list[Variable]:
        if not self.built:
            raise ValueError(
                f"{type(self).__name__} does not know its variables yet. Call `build` first."
            )
        return self._built_variables()


def shows_shared_options(init: Init) -> Init:
    """Have `help` and notebooks show the options that `*args` and `**kwargs` stand for."""
    own = inspect.signature(init)
    named = {k: p for k, p in own.parameters.items() if k not in ("args", "kwargs")}
    shared = [
        p if "args" in own.parameters or p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY)
        for name, p in inspect.signature(OptimizerOptions.__init__).parameters.items()
        if name not in named
    ]
    vars(init)["__signature__"] = own.replace(parameters=[*named.values(), *shared])
    return init
