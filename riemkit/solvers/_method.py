"""What a method sees, and what it must supply.

The loop evaluates the cost once in each round. A method asks for a step, is told what lies at its
end, and says whether to go there. So it has no loop of its own, and in a batch no problem waits for
another's line search.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from riemkit.backend import Tensor
from riemkit.solvers._space import Space

State = TypeVar("State")


class Point(NamedTuple):
    x: Tensor
    cost: Tensor
    gradient: Tensor  # The Riemannian one.
    norm: Tensor  # Its length.
    leverage: Tensor  # Σ |x ∂cost/∂x|: what the cost gains or loses by the rounding of x.


class Outcome(NamedTuple):
    """How good a step is."""

    slope: Tensor  # The rate at which the cost changes at its end, for each whole step.
    change: Tensor  # Of the cost. It is infinite where the step must not be taken.
    is_tiny: Tensor  # Whether the step is within the rounding of x.
    is_bent: Tensor  # Whether its end is far from `x + step`. A retraction may level off there.


class Trial(NamedTuple):
    """The end of a step. Its vectors are tangents there."""

    point: Point
    step: Tensor
    swing: Tensor  # The change of the gradient.
    carried: Tensor
    outcome: Callable[[], Outcome]  # Worked out on demand, as a Hessian product needs none.


class Scale(NamedTuple):
    """The units of the problem near its current point."""

    size: Tensor  # Of x, as a length in the metric.
    curvature: Tensor  # The change of the gradient for each unit of length.
    tol: Tensor


class Verdict(NamedTuple):
    moves: Tensor  # Whether the trial becomes the current point.
    counts: Tensor  # Whether an iteration has ended.
    is_stuck: Tensor  # Whether the method gives up, until it is restarted.


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC, Generic[State]):
    """A state, and a step in two halves. Each function is pure."""

    space: Space

    @abc.abstractmethod
    def start(self, point: Point, scale: Scale) -> State:
        """The state that knows nothing but the gradient."""

    @abc.abstractmethod
    def ask(self, state: State, point: Point, scale: Scale) -> tuple[Tensor, Tensor]:
        """The step to try, and a stack of tangents to carry along it."""

    @abc.abstractmethod
    def tell(self, state: State, point: Point, scale: Scale, trial: Trial) -> tuple[State, Verdict]:
        """The next state, and what has become of the step."""
