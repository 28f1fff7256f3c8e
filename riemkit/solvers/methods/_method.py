"""The base class of the methods."""

import abc
import numbers
from typing import Any, ClassVar, NamedTuple

from riemkit.backend import Tensor
from riemkit.backend.dtypes import is_integer
from riemkit.solvers._objective import Objective, Point


class Step(NamedTuple):
    """The outcome of one iteration.

    Attributes:
        point: The new point, or the old one if the method has rejected its step.
        state: What the method keeps for its next iteration.
        has_failed: Whether it can get no further. It is then started anew, and if it fails again
            the run has stalled.
        met_non_finite: Whether the cost was not finite at a point that it tried.
        has_converged: Whether a method that uses no gradient has found a minimum, to within
            `objective.scale.tol`. For other methods the loop decides that.
    """

    point: Point
    state: Any = ()
    has_failed: Tensor = False
    met_non_finite: Tensor = False
    has_converged: Tensor = False


class Method(abc.ABC):
    """A method of minimisation: a value that holds its options, and takes one `step` at a time.

    The loop around it measures the problem's scale, decides when to stop, keeps the history and
    tests the end for a minimum. A subclass that branches with `select` and loops with
    `Objective.while_loop`, and not in Python, also works in a batch and in a `Solver`.

    Attributes:
        uses_gradient: If false, the cost is only called, and never traced or differentiated. Of a
            point only `x` and `cost` then have a meaning, `objective.scale.tol` is a length, and
            the method ends the run with `Step.has_converged`.
        uses_hessian: Whether `step` calls `Objective.hessian`, for which second derivatives of the
            cost are then prepared.

    Examples:
        >>> from riemkit import minimize
        >>> from riemkit.manifolds import Sphere
        >>> class FixedRate(Method):
        ...     def step(self, objective, point, state):
        ...         return Step(objective.trial(point, -0.1 * point.gradient).point)
        >>> result = minimize(lambda x: 3 * x[0] + 4 * x[1], [1.0, 0.0], Sphere(), FixedRate())
        >>> result.converged, round(result.cost, 4)
        (True, -5.0)
    """

    uses_gradient: ClassVar[bool] = True
    uses_hessian: ClassVar[bool] = False

    def init(self, objective: Objective, point: Point) -> Any:
        """The state at the start and after a failure: an array, or a tuple or dict of them."""
        return ()

    @abc.abstractmethod
    def step(self, objective: Objective, point: Point, state: Any) -> Step:
        """One iteration from `point`."""

    @property
    def transported_count(self) -> int:
        """The most tangents that it gives to `Objective.trial`, so that all trials compile once."""
        return 0


def first_step_length(objective: Objective, point: Point) -> Tensor:
    """How far to go along the negative gradient when nothing else is known."""
    space, scale = objective.space, objective.scale
    longest = space.xp.maximum(scale.size, space.full(1))
    return space.xp.minimum(point.grad_norm / scale.curvature, longest)


def require_count(method: Method, name: str) -> None:
    """Raise unless the option `name` is a positive integer."""
    if not is_integer(value := getattr(method, name), least=1):
        raise ValueError(
            f"{type(method).__name__}: `{name}` must be a positive integer; got {value!r}."
        )
    object.__setattr__(method, name, int(value))


def require_between(method: Method, name: str, low: float, high: float) -> None:
    """Raise unless the option `name` is a number above `low` and at most `high`."""
    value = getattr(method, name)
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and low < float(value) <= high
    ):
        raise ValueError(
            f"{type(method).__name__}: `{name}` must be a number in ({low}, {high}]; got {value!r}."
        )
    object.__setattr__(method, name, float(value))
