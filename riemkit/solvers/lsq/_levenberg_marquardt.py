"""The steps of Levenberg–Marquardt, with a quasi-Newton correction near the minimum.

JᵀJ lacks the second derivatives of the residuals. Where those do not vanish, as in any pose graph,
the plain method converges only linearly, and may need hundreds of iterations. So once a step lowers
the cost by only a small share (Fletcher and Xu, 1987), the factorisation is kept, as the initial
matrix of L-BFGS, which learns the missing part.
"""

import math
from typing import NamedTuple

import numpy as np

from riemkit.solvers.lsq.problem._point import Point
from riemkit.solvers.lsq.problem._vectors import Array, dot

GOOD_GAIN, _POOR_GAIN = 0.75, 0.25
_SLOW, _SLOW_IF_DAMPED = 0.1, 0.2
_MEMORY = 15  # After so many steps with one factorisation, a new one is made.


class Step(NamedTuple):
    """A step in all unknowns, and the decrease of the cost that the model predicts for it."""

    vector: Array
    predicted: float


class LevenbergMarquardt:
    """Proposes steps from `(JᵀJ + λ D) step = −gradient`, and learns from how they turn out.

    D is the largest diagonal of JᵀJ so far (Moré, 1978), so that steps do not depend on the units.

    Attributes:
        damping: λ. It starts at 0, for a Gauss–Newton step.
        is_fresh: Whether the last step came from a factorisation at its own start.
    """

    def __init__(self, start: Point) -> None:
        self.damping, self.is_fresh, self._largest = 0.0, True, start.diagonal
        self._floor = start.problem.least_damping
        self._pairs: list[tuple[Array, Array, float]] = []

    def scale(self, at: Point) -> Array:
        """D, which is at least the curvature at which a step of an unknown's own size matters."""
        return np.maximum(self._largest, at.local_squares / np.maximum(at.sizes, 1) ** 2)

    def propose(self, at: Point) -> Step:
        equations = at.problem.normal_equations
        if self.is_fresh:
            self._factorize(at)
        # The two loops of Nocedal and Wright, Algorithm 7.4.
        q, weights = at.gradient, []
        for s, y, curvature in reversed(self._pairs):
            weights.append(dot(s, q) / curvature)
            q = q - weights[-1] * y
        q = equations.solve(q)
        for s, y, curvature in self._pairs:
            q += (weights.pop() - dot(y, q) / curvature) * s
        if not self.is_fresh:
            return Step(-q, dot(at.gradient, q) / 2)
        slope, penalty = dot(at.gradient, q), dot(self._shift * q, q)
        self._is_damped = penalty > slope / 64  # Less damping than that hardly changes the step.
        self._predicted = (slope + penalty) / 2
        return Step(-q, self._predicted)

    def overreaches(self, step: Step, start: Point, end: Point) -> bool:
        """Whether a step is over twice the size of the point, and J mispredicts it by over 1/16.

        It may lower the cost and yet end on a plateau, as when the rate of an exponential soars.
        """
        if not self._relative_length(step) > 2:
            return False
        linear, errors = start.model_error(step.vector, end)
        return not sum(np.sum(e * e) for e in errors) <= sum(np.sum(c * c) for c in linear) / 16**2

    def corrected(self, step: Step, start: Point, end: Point) -> Step | None:
        """The step, bent to undo the curvature of the residuals that it met, if that is small.

        This is the geodesic acceleration of Transtrum and Sethna (2012), from the step's own end.
        """
        if not (self.is_fresh and end.is_finite):
            return None
        errors = start.model_error(step.vector, end)[1]
        bend = start.problem.normal_equations.solve(start.transposed_product(errors))
        is_small = dot(self._scale * bend, bend) < dot(self._scale * step.vector, step.vector) / 4
        return Step(step.vector - bend, step.predicted) if is_small else None

    def accept(self, step: Step, start: Point, end: Point, gain: float) -> None:
        """Go on from `end`. `gain` is the decrease of the cost over the predicted one."""
        change = end.gradient - start.gradient
        curvature = dot(step.vector, change)
        is_overdamped = self.is_fresh and self.damping and self._is_damped and gain > GOOD_GAIN
        is_slow = start.cost - end.cost < (_SLOW_IF_DAMPED if self.damping else _SLOW) * start.cost
        if is_slow and not is_overdamped and curvature > 0 and len(self._pairs) < _MEMORY:
            self._pairs.append((step.vector, change, curvature))
            self.is_fresh = False
            return
        if gain > GOOD_GAIN and self.damping:
            self._divide_length(step, start, 1 / 3)
        elif gain < _POOR_GAIN and self.is_fresh:
            self._divide_length(step, start, 2)
        self.is_fresh = True

    def reject(self, step: Step, start: Point, failures: int) -> None:
        """Prepare a safer step, after `failures` in a row from `start`."""
        if self.is_fresh:
            self._divide_length(step, start, max(2**failures, self._relative_length(step)))
        elif step.predicted > self._predicted > 0:
            # J has directions that nothing determines, as without a fixed point, and those have
            # turned since the factorisation. Their share of a step falls as 1 / λ: make it 1%.
            least = max(self.damping, self._floor) * 100 * step.predicted / self._predicted
            self.damping = max(self.damping, min(least, 1e-4))
        self.is_fresh = True

    def restart(self) -> None:
        """Have the next step be that of Gauss–Newton."""
        self.damping, self.is_fresh = 0.0, True

    def _relative_length(self, step: Step) -> float:
        return math.sqrt(np.mean(np.square(step.vector / self._sizes)))

    def _divide_length(self, step: Step, start: Point, divisor: float) -> None:
        """Change λ to divide the step's length in D by this, by one Newton step (Moré, §5)."""
        lowered = self._scale * step.vector
        slope = dot(lowered, start.problem.normal_equations.solve(lowered))
        curvature = dot(lowered, step.vector) / slope if slope > 0 else 1.0
        change = (divisor - 1) * max(curvature, self.damping, self._floor)
        self.damping = max(self.damping + change, 0.0)

    def _factorize(self, at: Point) -> None:
        equations, self._pairs = at.problem.normal_equations, []
        equations.assemble(at.jacobians)
        self._largest, self._sizes = np.maximum(self._largest, at.diagonal), np.maximum(at.sizes, 1)
        self._scale = self.scale(at)
        damping = self.damping * self._scale + at.ridge
        self._floor, self._shift = equations.factorize_definite(at.diagonal, self._floor, damping)
