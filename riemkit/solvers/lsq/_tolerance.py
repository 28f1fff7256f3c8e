"""When a gradient or a step is small enough, in terms that do not depend on the units."""

import math

import numpy as np

from riemkit.solvers.lsq._levenberg_marquardt import Step
from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.lsq._point import Point, dot


class Tolerance:
    """The user's bound on the gradient norm, or else the default tests."""

    def __init__(self, start: Point, tol: float | None) -> None:
        self._tol, self._ratio = tol, 1.0
        problem = start.problem
        # The share of the cost that may be left. From 1,000 unknowns on it is SciPy's `ftol`. A
        # small problem gets more digits, which there take little time.
        self._share = min(1e-7 * problem.size, 1e-4) ** 2 if tol is None else 0.0
        self._least_sizes = np.minimum(start.sizes, 1)  # For a solution at 0.
        self._resolution = 1e-9 if problem.epsilon < 1e-9 else 2e-6  # As in `minimize`.
        self._rounding = 0.0

    def measure(self, at: Point) -> float:
        """Note the length by which rounding changes the vector of residuals, here and nearby."""
        errors = at.problem.epsilon * np.maximum(at.sizes, self._least_sizes)
        self._rounding = math.sqrt(dot(at.diagonal * errors, errors))
        return self._rounding

    def cost_rounding(self, at: Point) -> float:
        """The change of the cost that rounding can cause."""
        spread = math.sqrt(at.mean_square) * self._rounding
        return 2 * (spread + at.problem.epsilon * at.cost)

    def decrease(self, at: Point) -> float:
        """The decrease of the cost that is not worth a step."""
        return self._share * at.cost + self._rounding ** 2

    def is_met(self, at: Point) -> bool:
        """Whether the gradient is 0, or within the tolerance that the user gave."""
        return at.grad_norm <= (self._tol or 0)

    def is_negligible(self, at: Point, step: Step, is_fresh: bool) -> bool:
        """Whether a step promises too little, both for the whole cost and for each part of it."""
        self._ratio = math.sqrt(self.decrease(at) / step.predicted) if step.predicted > 0 else 1
        if not step.predicted <= self.decrease(at):
            return False
        if not is_fresh or step.predicted <= self._rounding ** 2 / 64:
            return True
        return self._tol is None and self._is_stationary(at, at.diagonal, 1e-3, 0)

    def accepts(self, at: Point, scale: Array) -> bool:
        """Whether a point that no step improves is stationary, and not on a kink or an edge.

        `scale` is the largest diagonal of JᵀJ so far: the present one may be 0 at a minimum.
        """
        units = np.maximum(at.sizes, 1)
        curvature = np.maximum(scale, at.local_squares / units**2)
        return self._tol is None and self._is_stationary(at, curvature, 1e-2, 1)

    def on_gradient(self, at: Point, has_converged: bool) -> float:
        """The tolerance, or the gradient norm at which the default would just be met."""
        if self._tol is not None:
            return self._tol
        return at.grad_norm * (max(self._ratio, 1) if has_converged else self._ratio)

    def _is_stationary(
        self, at: Point, curvature: Array, cosine: float, least_size: float
    ) -> bool:
        """Whether each unknown's column of J is orthogonal to the residuals of its own rows.

        This is MINPACK's test, made local so that a part of little weight is solved too. Where
        residuals vanish, it is enough that the gradient would within a very short step.
        """
        size = max(at.sizes.max(), self._least_sizes.max(), least_size)
        orthogonal = cosine * np.sqrt(curvature * at.local_squares)
        vanishing = self._resolution * size * at.diagonal
        return bool(np.all(abs(at.gradient) <= np.maximum(orthogonal, vanishing)))
