"""What an update rule declares, and what the engine tells it."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TypeAlias

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant

State: TypeAlias = dict[str, Tensor]


class Slot(enum.Enum):
    """The kinds of state that a rule keeps for each point. Both start at zero."""

    TANGENT = enum.auto()  # Carried along with the point.
    SCALAR = enum.auto()  # One number, stored at that size.


@dataclasses.dataclass(frozen=True)
class Context:
    """One step, at the points being updated.

    Attributes:
        rate: The learning rate.
        count: The number of this step, from 1, in the dtype of the points.
        norm2: The squared length of a tangent at each point; its square on a plain variable.
    """

    rate: Tensor
    count: Tensor
    norm2: Callable[[Tensor], Tensor]

    def constant(self, value: float) -> Tensor:
        """A hyperparameter at the full precision of the points."""
        return constant(value, self.rate)


# (Riemannian gradient, state, context) -> (step, new state at the old point)
Rule: TypeAlias = Callable[[Tensor, State, Context], tuple[Tensor, State]]
