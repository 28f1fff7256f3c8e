"""What a method can ask of a problem: the cost at the end of a step, and Hessian products."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from riemkit.backend import Tensor, namespace
from riemkit.numerics._memoize import memoizing
from riemkit.solvers._control import select, while_loop
from riemkit.solvers._space import Space

T = TypeVar("T")

# A step may end where the metric is at most this many times as large. Near the boundary of an open
# set, such as the ball, every gradient is small, so a jump there would seem to have converged.
_MAX_METRIC_GROWTH = 30.0


class Point(NamedTuple):
    """A point with its cost and its gradient. All the unknowns of a problem are one vector.

    Attributes:
        x: The point.
        cost: The cost there.
        gradient: The Riemannian gradient.
        grad_norm: Its length.
        egrad: The Euclidean gradient.
        sensitivity: `Σ |x| |egrad|`. Times epsilon, it is what rounding `x` does to the cost.
    """

    x: Tensor
    cost: Tensor
    gradient: Tensor
    grad_norm: Tensor
    egrad: Tensor
    sensitivity: Tensor

    def is_finite(self) -> Tensor:
        """Whether the cost and the gradient are finite."""
        xp = namespace(self.x)
        return xp.isfinite(self.cost) & xp.isfinite(self.grad_norm)


class Trial(NamedTuple):
    """The end of a step. Its vectors are tangents there.

    Attributes:
        point: The end, with its cost and gradient.
        step: The step.
        gradient_change: The new gradient less the old one.
        tangents: The stack of tangents that was given with the step.
        slope: The inner product of the new gradient and `step`.
        length2: The squared length that the step's coordinates have in the metric of its end.
    """

    point: Point
    step: Tensor
    gradient_change: Tensor
    tangents: Tensor
    slope: Tensor
    length2: Tensor


class Change(NamedTuple):
    """What a step does to the cost."""

    cost: Tensor  # The change of the cost, or infinity if the step must not be taken.
    is_tiny: Tensor  # Whether the step is within the rounding of x.
    is_nonlinear: Tensor  # Whether it ends far from `x + step`, where a retraction may level off.


class Scale(NamedTuple):
    """The units of the problem near its current point."""

    size: Tensor  # Of x, as a length in the metric.
    curvature: Tensor  # The change of the gradient for each unit of length.
    tol: Tensor


class Oracle(NamedTuple):
    """The functions of one problem on its space, for tensors or for NumPy arrays."""

    space: Space
    # From a point, and a stack of a step, the gradient and other tangents.
    evaluate: Callable[[Tensor, Tensor], Trial]
    # From a point, its Euclidean gradient and a tangent: the Riemannian and Euclidean products.
    hessian: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    precondition: Callable[[Tensor, Tensor], Tensor] | None = None

    def point(self, x: Tensor) -> Point:
        """The cost and the gradient at `x` itself."""
        return self.evaluate(x, self.space.zeros(2, x) + math.nan).point


def make_oracle(
    space: Space,
    value_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
    hessian_product: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Oracle:
    """The oracle of a cost with these Euclidean derivatives."""

    def evaluate(start: Tensor, stack: Tensor) -> Trial:
        x, moved = space.retr_transp(start, stack)
        with memoizing(False):  # What is memoized has no derivative.
            cost, egrad = value_and_gradient(x)
        with space.factorizing(x):
            gradient = space.egrad2rgrad(x, egrad)
            norm = space.norm(x, gradient)
            slope, length2 = space.inners(x, (gradient, moved[0]), (stack[0], stack[0]))
        cost = cost[..., None] if space.batch else cost[()]
        point = Point(x, cost, gradient, norm, egrad, space.dot(abs(x), abs(egrad)))
        return Trial(point, moved[0], gradient - moved[1], moved[2:], slope, length2)

    def hessian(x: Tensor, egrad: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        assert hessian_product is not None
        with memoizing(False):
            ehess = hessian_product(x, u)
        return space.ehess2rhess(x, egrad, ehess, u), ehess

    return Oracle(space, evaluate, None if hessian_product is None else hessian)


def make_value_oracle(space: Space, value: Callable[[Tensor], Tensor]) -> Oracle:
    """The oracle of a cost with no gradient, for which zeros stand in.

    A step whose end is not finite stays at its start, with a cost of NaN.
    """

    def evaluate(start: Tensor, stack: Tensor) -> Trial:
        x, moved = space.retr_transp(start, stack)
        is_finite = space.xp.isfinite(space.largest(abs(x)))
        cost = value(x := select(is_finite, x, start))
        cost = select(is_finite, cost[..., None] if space.batch else cost[()], space.full(math.nan))
        zeros, zero = space.xp.zeros_like(x), space.full(0)
        point = Point(x, cost, zeros, zero, zeros, zero)
        return Trial(point, moved[0], zeros, moved[2:], zero, zero)

    return Oracle(space, evaluate)


class Objective(NamedTuple):
    """The problem as a `Method` sees it in one iteration.

    Points and tangents are flat vectors that hold all the unknowns. In a batch they have a row for
    each problem, and a number has the shape `[count, 1]`. In `minimize`, a method of your own gets
    NumPy arrays; in a `Solver` it may get tensors.

    Attributes:
        scale: As last measured: the `size` of the point, the `curvature` along the gradient, and
            the tolerance `tol`.
    """

    oracle: Oracle
    scale: Scale
    least_cost: Tensor  # Of the run so far.
    active: Tensor  # Whether each problem takes part in this iteration.

    @property
    def space(self) -> Space:
        return self.oracle.space

    @property
    def is_preconditioned(self) -> bool:
        return self.oracle.precondition is not None

    def inner(self, point: Point, u: Tensor, v: Tensor) -> Tensor:
        """The inner product of two tangents at `point`."""
        return self.space.inner(point.x, u, v)

    def trial(self, point: Point, step: Tensor, tangents: Tensor | None = None) -> Trial:
        """Retract `step`, and evaluate the cost at its end. The stack `tangents` is transported."""
        space = self.space
        if space.batch:
            step = select(self.active, step, step + math.nan)
        rows = [step[None], point.gradient[None], *([] if tangents is None else [tangents])]
        return self.oracle.evaluate(point.x, space.xp.concatenate(rows))

    def precondition(self, point: Point, u: Tensor) -> Tensor:
        """The preconditioner times the tangent `u`, or `u` if there is none."""
        return u if self.oracle.precondition is None else self.oracle.precondition(point.x, u)

    def hessian(self, point: Point, u: Tensor, difference: Tensor | None = None) -> Tensor:
        """The Riemannian Hessian times the tangent `u`.

        It is exact where the cost allows, and else a difference of gradients over the length
        `difference`, which by default follows the size of the point.
        """
        space, xp = self.space, self.space.xp
        if self.oracle.hessian is not None:
            return self.oracle.hessian(point.x, point.egrad, u)[0]
        if difference is None:
            difference = math.sqrt(space.epsilon) * self.scale.size
        factor = difference / space.norm(point.x, u)
        change = space.proju(point.x, self.trial(point, factor * u).gradient_change)
        return select(xp.isinf(factor), xp.zeros_like(u), change / factor)

    def while_loop(self, goes_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T:
        """Repeat `state = body(state)` for each problem, as long as `goes_on(state)` holds."""
        if not self.space.batch:
            return while_loop(goes_on, body, state)
        return while_loop(lambda s: goes_on(s) & self.active, body, state)

    def change(
        self, start: Point, step: Tensor, slope: Tensor, length: Tensor, trial: Trial
    ) -> Change:
        """What a step of this first slope and length does to the cost.

        Values resolve a minimum only to the root of epsilon, and slopes to epsilon, so the change
        is taken from the slopes where rounding hides it. The idea is that of Hager and Zhang's
        approximate Wolfe conditions (2005).
        """
        space, end = self.space, trial.point
        by_values, by_slopes = end.cost - start.cost, (slope + trial.slope) / 2
        # Over a short step the slopes are so accurate that a worse rounding can be allowed for.
        rounding = self.rounding_error(start)
        noise = select(32 * length <= self.scale.size, 64 * rounding, rounding)
        noise = noise + self.cancellation_error()
        is_hidden = (abs(end.cost - self.least_cost) <= noise) & (abs(by_slopes) <= noise)
        is_allowed = end.is_finite() & (trial.length2 <= _MAX_METRIC_GROWTH**2 * length * length)
        change = select(is_allowed, select(is_hidden, by_slopes, by_values), space.full(math.inf))
        # One sum each for |step| <= epsilon |x|, over what moves, and for |bend| > |step|.
        extent, bend = abs(step), 2 * (end.x - start.x - step)
        room = extent - space.epsilon * abs(start.x)
        beyond_rounding, bent = space.dots((extent, room), (bend - step, bend + step))
        return Change(change, beyond_rounding <= 0, (bent > 0) & ~(beyond_rounding <= 0))

    def rounding_error(self, point: Point) -> Tensor:
        """The error of the cost from rounding, as far as its value and gradient show."""
        return 8 * self.space.epsilon * (abs(point.cost) + point.sensitivity)

    def cancellation_error(self) -> Tensor:
        """The further error from terms of the cost that cancel."""
        return 2 * self.space.epsilon * self.scale.curvature * self.scale.size * self.scale.size
