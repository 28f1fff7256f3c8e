"""The steps of Levenberg–Marquardt, with a quasi-Newton correction near the minimum.

JᵀJ lacks the second derivatives of the residuals. Where those do not vanish, as in any pose graph,
the plain method converges only linearly, and may need hundreds of iterations. So once a step lowers
the cost by less than a fifth (the test of Fletcher and Xu, 1987), the factorisation is kept, as the
initial matrix of L-BFGS, which learns the missing part.
"""

from typing import NamedTuple

import numpy as np

from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.lsq._point import Point, dot

_SLOW = 0.2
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
        scale: D.
        is_fresh: Whether the last step came from a factorisation at its own start.
    """

    def __init__(self, start: Point) -> None:
        self.damping, self.scale, self.is_fresh = 0.0, start.diagonal, True
        self._floor = start.problem.least_damping
        self._pairs: list[tuple[Array, Array, float]] = []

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
        self._penalty = dot(self._shift * q, q) if self.is_fresh else 0.0
        return Step(-q, (dot(at.gradient, q) + self._penalty) / 2)

    def accept(self, step: Step, start: Point, end: Point, gain: float) -> None:
        """Go on from `end`. `gain` is the decrease of the cost over the predicted one."""
        change = end.gradient - start.gradient
        curvature = dot(step.vector, change)
        is_overdamped = self.is_fresh and self.damping > 0 and gain > 0.75
        is_slow = start.cost - end.cost < _SLOW * start.cost
        if is_slow and not is_overdamped and curvature > 0 and len(self._pairs) < _MEMORY:
            self._pairs.append((step.vector, change, curvature))
            self.is_fresh = False
            return
        if gain > 0.75:
            # Damping that has hardly changed the step can go faster.
            self.damping *= min(0.2, self._penalty / step.predicted or 0.2)
            self.damping *= self.damping > self._floor
        elif gain < 0.25 and self.is_fresh:
            self._shorten(step, start, 1.5)
        self.is_fresh = True

    def reject(self, step: Step, start: Point, failures: int) -> None:
        """Prepare a safer step, after `failures` in a row from `start`."""
        if self.is_fresh:
            self._shorten(step, start, 2.0**failures)
        self.is_fresh = True

    def restart(self) -> None:
        """Have the next step be that of Gauss–Newton."""
        self.damping, self.is_fresh = 0.0, True

    def _shorten(self, step: Step, start: Point, factor: float) -> None:
        """Raise λ so that the curvature along the step grows by `factor`."""
        length2 = dot(self.scale * step.vector, step.vector)
        curvature = -dot(start.gradient, step.vector) / length2 if length2 else 1.0
        least = max(self.damping, self._floor)
        self.damping += (factor - 1) * (curvature if curvature > least else least)

    def _factorize(self, at: Point) -> None:
        equations, self._pairs = at.problem.normal_equations, []
        equations.assemble(at.jacobians)
        self.scale = np.maximum(self.scale, at.diagonal)
        while True:
            self._shift = self.damping * self.scale + self._floor * at.diagonal + (at.diagonal == 0)
            if equations.factorize(self._shift):
                return
            if self._floor > 1:
                raise FloatingPointError("The Jacobian is too large or too small to be squared.")
            self._floor *= 100  # Rounding has made a singular matrix indefinite.
