"""The base class of the methods, and what the loop gives them.

The loop evaluates the cost once in each round. A method proposes a step, receives what lies at its
end, and decides whether to accept it. So a method has no loop of its own, and in a batch no problem
waits for the line search of another.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._space import Space

State = TypeVar("State")


class Point(NamedTuple):
    """A point with its cost and its Riemannian gradient."""

    x: Tensor
    cost: Tensor
    gradient: Tensor
    grad_norm: Tensor
    egrad: Tensor  # The Euclidean gradient.
    sensitivity: Tensor  # Σ |x ∂cost/∂x|: times epsilon, what rounding x does to the cost.

    def is_finite(self) -> Tensor:
        return ops.isfinite(self.cost) & ops.isfinite(self.grad_norm)


class Change(NamedTuple):
    """What a step does to the cost."""

    cost: Tensor  # The change of the cost, or infinity if the step must not be taken.
    slope: Tensor  # The derivative of the cost along the step, at its end.
    is_tiny: Tensor  # Whether the step is within the rounding of x.
    is_nonlinear: Tensor  # Whether it ends far from `x + step`, where a retraction may level off.


class Trial(NamedTuple):
    """The end of a proposed step. Its vectors are tangents there."""

    point: Point
    step: Tensor
    gradient_change: Tensor
    transported: Tensor  # The tangents that the method gave with its step.
    change: Callable[[], Change]  # Computed on demand, as a Hessian product does not need it.


class Scale(NamedTuple):
    """The units of the problem near its current point."""

    size: Tensor  # Of x, as a length in the metric.
    curvature: Tensor  # The change of the gradient for each unit of length.
    tol: Tensor


class Decision(NamedTuple):
    """What a method makes of a trial."""

    accepts: Tensor  # Whether the trial becomes the current point.
    ends_iteration: Tensor
    has_failed: Tensor  # Whether the method can get no further until it is restarted.


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC, Generic[State]):
    """A method of minimisation: pure functions of a state, which is a pytree of tensors.

    They branch with `select` and `cond`, never in Python. Equal methods share compiled code.
    """

    @property
    def transported_count(self) -> int:
        """The number of tangents that `propose` gives to be transported."""
        return 0

    @abc.abstractmethod
    def init(self, space: Space, point: Point, scale: Scale) -> State:
        """The state at the start, and after a restart."""

    @abc.abstractmethod
    def propose(self, space: Space, state: State, scale: Scale) -> tuple[Tensor, Tensor]:
        """The step to try, and a stack of tangents to transport along it."""

    @abc.abstractmethod
    def update(
        self, space: Space, state: State, point: Point, scale: Scale, trial: Trial
    ) -> tuple[State, Decision]:
        """The next state, and the decision on the step from `point` to `trial.point`."""


def first_step_length(space: Space, point: Point, scale: Scale) -> Tensor:
    """How far to go along the negative gradient when nothing else is known."""
    return ops.minimum(point.grad_norm / scale.curvature, ops.maximum(scale.size, space.full(1)))
