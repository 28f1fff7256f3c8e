"""When a gradient or a step is small enough, in terms that do not depend on the units."""

import math

import numpy as np

from riemkit.solvers.lsq._levenberg_marquardt import Step
from riemkit.solvers.lsq.problem._point import Point
from riemkit.solvers.lsq.problem._vectors import Array, dot


class Tolerance:
    """The user's bound on the gradient norm, or else the default tests.

    Attributes:
        rounding: The length by which rounding the point changes the vector of all residuals.
    """

    def __init__(self, start: Point, tol: float | None) -> None:
        self._tol, self.rounding = tol, 0.0
        # The share of the cost that may be left. From 1,000 unknowns on it is SciPy's `ftol`. A
        # small problem gets more digits, which there take little time.
        self._share = min(1e-7 * start.problem.size, 1e-4) ** 2 if tol is None else 0.0
        self._least_sizes = np.minimum(start.sizes, 1)  # For a solution at 0.
        self._resolution = 1e-8 if start.problem.epsilon < 1e-9 else 2e-6  # Of a point's size.
        self.measure(start)

    def measure(self, at: Point) -> None:
        """Take the scales from the Jacobian at this point. They also serve for points nearby."""
        sizes, self._diagonal = np.maximum(at.sizes, self._least_sizes), at.diagonal
        self._errors = at.problem.epsilon * sizes
        self.rounding = math.sqrt(dot(at.diagonal * self._errors, self._errors))
        self._bounds = self._gradient_bounds(
            at, 1e-3, at.diagonal + at.ridge, self._resolution * sizes
        )

    def cost_rounding(self, at: Point) -> float:
        """The change of the cost that rounding can cause."""
        return 2 * (math.sqrt(at.mean_square) * self.rounding + at.problem.epsilon * at.cost)

    def decrease(self, at: Point) -> float:
        """The decrease of the cost that is not worth a step.

        It includes what each unknown promises by a step too short for its dtype. One that promises
        nothing adds nothing, so a heavy prior that is met does not hide the other residuals.
        """
        steps = np.fmin(2 * abs(at.gradient) / self._diagonal, self._errors)
        return self._share * at.cost + dot(self._diagonal * steps, steps)

    def is_met(self, at: Point) -> bool:
        """Whether the gradient is 0, or within the tolerance that the user gave."""
        return at.grad_norm <= (self._tol or 0)

    def is_negligible(self, at: Point, step: Step) -> bool:
        """Whether a step promises too little, both for the whole cost and for each part of it."""
        if not step.predicted <= self.decrease(at):
            return False
        if self._tol is None and np.all(abs(at.gradient) <= self._bounds):
            return True
        return bool(np.all(abs(step.vector) <= self._errors)) or step.predicted <= 0

    def accepts(self, at: Point, scale: Array) -> bool:
        """Whether a point that no step improves is stationary, and not on a kink or an edge.

        `scale` is the damping's: the diagonal of JᵀJ may be 0 at a minimum.
        """
        steps = np.maximum(self._resolution * at.sizes, 16 * at.problem.epsilon)
        bounds = self._gradient_bounds(at, 1e-2, scale, steps)
        return self._tol is None and bool(np.all(abs(at.gradient) <= bounds))

    def on_gradient(self, at: Point, predicted: float) -> float:
        """The tolerance, or the gradient norm at which a step that promises so much would pass."""
        if self._tol is not None:
            return self._tol
        return at.grad_norm * (math.sqrt(self.decrease(at) / predicted) if predicted > 0 else 1)

    def _gradient_bounds(self, at: Point, cosine: float, curvature: Array, steps: Array) -> Array:
        """Each unknown's column of J must be nearly orthogonal to the residuals that it changes.

        This is MINPACK's test, made local so that a part of little weight is solved too. Where the
        residuals vanish, it is enough that the gradient would within one of these very short steps.
        """
        orthogonal = cosine * np.sqrt(curvature * at.local_squares)
        vanishing = at.problem.largest_in_point(steps) * at.diagonal
        return np.maximum(orthogonal, vanishing)
