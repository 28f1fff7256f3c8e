"""Everything about a step that is fixed when it is compiled."""

import dataclasses
import functools
from typing import Self

from riemkit.backend import Variable
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds import Euclidean, Manifold
from riemkit.optimizers._rule import Rule, Slot, TangentSlot, is_own
from riemkit.variable._tags import is_table, name_of, tagged_manifold


@dataclasses.dataclass(frozen=True)
class Weight:
    """How one variable is trained.

    Attributes:
        manifold: Its geometry, or None for a plain variable.
        is_layer: Whether it is plain, and the rule sees the whole of it as one point.
        is_table: Whether rows with an all-zero gradient are left alone when it arrives dense.
        is_unprojected: Whether it had no value to project when the optimizer was built.
        is_excluded: Whether the user excluded it from `weight_decay`.
        is_overwritten: Whether its "gradient" is its next value, as for Keras's float8 scales.
        rate_factor: Its entry of `lr_multipliers`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    manifold: Manifold | None
    is_layer: bool
    is_table: bool
    is_unprojected: bool
    is_excluded: bool
    is_overwritten: bool
    rate_factor: float = 1.0

    @classmethod
    def of(
        cls, variable: Variable, *, layerwise: bool, is_unprojected: bool, is_excluded: bool
    ) -> Self:
        manifold = tagged_manifold(variable)
        return cls(
            name=name_of(variable),
            shape=tuple(variable.shape),
            dtype=dtype_of(variable),
            manifold=manifold,
            is_layer=manifold is None and layerwise,
            is_table=is_table(variable),
            is_unprojected=is_unprojected,
            is_excluded=is_excluded,
            is_overwritten=getattr(variable, "overwrite_with_gradient", False),
        )

    @functools.cached_property
    def geometry(self) -> Manifold:
        return self.manifold or Euclidean()

    @property
    def has_rows(self) -> bool:
        """Whether each row holds whole points of its geometry, and so can move alone."""
        return len(self.shape) > self.geometry.ndims

    @property
    def rule_ndims(self) -> int:
        """The number of axes of what the rule sees as one point."""
        return len(self.shape) if self.is_layer else self.geometry.ndims

    def slot_shape(self, slot: Slot) -> tuple[int, ...]:
        if isinstance(slot, TangentSlot):
            return self.shape
        scalar = self.manifold.factor_shape if self.manifold else (1,) * self.rule_ndims
        return self.shape[: len(self.shape) - self.rule_ndims] + scalar


@dataclasses.dataclass(frozen=True)
class Options:
    """The optimizer's attributes of these names."""

    weight_decay: float | None
    couples_weight_decay: bool
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    stabilize: int | None
    max_step_norm: float | None


@dataclasses.dataclass(frozen=True)
class Plan:
    rule: Rule
    slots: dict[str, Slot]
    options: Options
    weights: list[Weight]

    @property
    def tangent_slots(self) -> list[str]:
        return [name for name, slot in self.slots.items() if isinstance(slot, TangentSlot)]

    def is_all_own(self, weight: Weight) -> bool:
        """Whether no user's code takes part, which may count on seeing one variable as it is."""
        return is_own(self.rule) and weight.geometry.is_builtin
