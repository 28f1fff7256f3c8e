"""What an update rule declares, and what the engine tells it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant

State: TypeAlias = dict[str, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class TangentSlot:
    """State that is a tangent at each point. It starts at zero, and moves with its point."""


@dataclasses.dataclass(frozen=True)
class ScalarSlot:
    """State that is one number for each point, with the point's axes kept at size 1.

    A rule sees each factor of a `Product` as a point of its own.
    """

    initial: float = 0.0


Slot: TypeAlias = TangentSlot | ScalarSlot

_RESERVED = ("value", "average", "accumulated")  # The engine keeps these beside the slots.
GRADIENT = "<gradient>"  # Where it travels with them.


def checked_slots(optimizer: Any) -> dict[str, Slot]:
    """What an optimizer's `slots` declares."""
    slots = dict(optimizer.slots())
    for name, slot in slots.items():
        if not isinstance(slot, TangentSlot | ScalarSlot) or name in _RESERVED:
            raise ValueError(
                f"{type(optimizer).__name__}.slots() must map names other than {_RESERVED} to "
                f"TangentSlot() or ScalarSlot(); got {name!r}: {slot!r}."
            )
    return slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """One step, at the points being updated. Only the optimizer makes one, for its rule.

    The functions give one number for each point, in the shape of a `ScalarSlot`. A point of a
    plain variable is one entry, or the whole variable under a layerwise rule.

    Attributes:
        rate: The learning rate, times the variable's multiplier.
        count: The number of this step, from 1, in the dtype of the points.
        point: The points. With a sparse gradient or a large table, these are some of its rows.
        weight_decay: The optimizer's, or 0 on a manifold and for a variable that is excluded.
        inner: `inner(u, v)`, the inner product of two tangents.
        norm: `norm(u)`, the length of a tangent, right also where its square is out of range.
        point_norm: `point_norm()`, the length of a point of a plain variable, and 1 on a manifold.
    """

    rate: Tensor
    count: Tensor
    point: Tensor
    weight_decay: Tensor
    inner: Callable[[Tensor, Tensor], Tensor]
    norm: Callable[[Tensor], Tensor]
    point_norm: Callable[[], Tensor]

    def norm2(self, u: Tensor) -> Tensor:
        """The squared length of a tangent."""
        return self.inner(u, u)

    def constant(self, value: float) -> Tensor:
        """A hyperparameter at the full precision of the points."""
        return constant(value, self.rate)

    def average(self, old: Tensor, new: Tensor, decay: float) -> Tensor:
        """The next value of a running mean: `decay * old + (1 - decay) * new`."""
        return self.constant(decay) * old + self.constant(1 - decay) * new


# (Riemannian gradient, state, context) -> (step, new state at the old point)
Rule: TypeAlias = Callable[[Tensor, State, Context], tuple[Tensor, State]]


# The functions themselves are kept, so that no subclass or wrapper inherits what they promise.
_own_rules: dict[Callable[..., Any], bool] = {}


def own_rule(*, linear: bool) -> Callable[[Method], Method]:
    """Mark a rule of riemkit's, which treats each point alone and has no branches.

    Args:
        linear: Whether it only adds tangents, and scales them by what `at.inner` and scalars give.
    """

    def mark(rule: Method) -> Method:
        _own_rules[rule] = linear
        return rule

    return mark


def is_own(rule: Rule) -> bool:
    return getattr(rule, "__func__", rule) in _own_rules


def is_linear(rule: Rule) -> bool:
    return _own_rules.get(getattr(rule, "__func__", rule), False)
