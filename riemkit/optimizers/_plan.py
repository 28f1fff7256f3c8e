"""Everything about a step that is fixed when it is compiled."""

import dataclasses
import functools

from riemkit.manifolds import Euclidean, Manifold
from riemkit.optimizers._rule import Rule, Slot


@dataclasses.dataclass(frozen=True)
class Weight:
    """How one variable is trained.

    Attributes:
        manifold: Its geometry, or None for a plain variable.
        is_table: Whether rows with an all-zero gradient are left alone when it arrives dense.
        is_unprojected: Whether it had no value to project when the optimizer was built.
        decays: Whether `weight_decay` applies.
        is_overwritten: Whether its "gradient" is its next value, as for Keras's float8 scales.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    manifold: Manifold | None
    is_table: bool
    is_unprojected: bool
    decays: bool
    is_overwritten: bool

    @functools.cached_property
    def geometry(self) -> Manifold:
        return self.manifold or Euclidean()

    @property
    def has_rows(self) -> bool:
        """Whether each row holds whole points, and so can move alone."""
        return len(self.shape) > self.geometry.ndims

    def slot_shape(self, slot: Slot) -> tuple[int, ...]:
        ndims = 0 if slot is Slot.TANGENT else self.geometry.ndims
        return self.shape[: len(self.shape) - ndims] + (1,) * ndims


@dataclasses.dataclass(frozen=True)
class Options:
    """The optimizer's attributes of these names."""

    weight_decay: float | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    stabilize: int | None


@dataclasses.dataclass(frozen=True)
class Plan:
    rule: Rule
    slots: dict[str, Slot]
    options: Options
    weights: list[Weight]

    @property
    def tangent_slots(self) -> list[str]:
        return [name for name, slot in self.slots.items() if slot is Slot.TANGENT]
