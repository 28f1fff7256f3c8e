"""When a gradient or a step is small enough, in terms that do not depend on the units."""

import math

import numpy as np

from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.lsq._point import Point, dot


class Tolerance:
    """The user's bound on the gradient norm, or else the default tests.

    Attributes:
        rounding: The length by which rounding the point changes the vector of all residuals.
    """

    def __init__(self, start: Point, tol: float | None) -> None:
        self._tol, self._ratio, self.rounding = tol, 1.0, 0.0
        # The share of the cost that may be left. From 1,000 unknowns on it is SciPy's `ftol`. A
        # small problem gets more digits, which there take little time.
        self._share = min(1e-7 * start.problem.size, 1e-4) ** 2 if tol is None else 0.0
        self._least_sizes = np.minimum(start.sizes, 1)  # For a solution at 0.
        self._resolution = 1e-9 if start.problem.epsilon < 1e-9 else 2e-6  # As in `minimize`.

    def measure(self, at: Point) -> None:
        """Take the scales from the Jacobian at this point. They also serve for points nearby."""
        sizes = np.maximum(at.sizes, self._least_sizes)
        errors = at.problem.epsilon * sizes
        self.rounding = math.sqrt(dot(at.diagonal * errors, errors))
        self._bounds = self._gradient_bounds(at, 1e-3, at.diagonal, sizes.max())

    def cost_rounding(self, at: Point) -> float:
        """The change of the cost that rounding can cause."""
        return 2 * (math.sqrt(at.mean_square) * self.rounding + at.problem.epsilon * at.cost)

    def decrease(self, at: Point) -> float:
        """The decrease of the cost that is not worth a step."""
        return self._share * at.cost + self.rounding**2

    def is_met(self, at: Point) -> bool:
        """Whether the gradient is 0, or within the tolerance that the user gave."""
        return at.grad_norm <= (self._tol or 0)

    def is_negligible(self, at: Point, predicted: float) -> bool:
        """Whether a step promises too little, both for the whole cost and for each part of it."""
        self._ratio = math.sqrt(self.decrease(at) / predicted) if predicted > 0 else 1
        if not predicted <= self.decrease(at):
            return False
        is_stationary = self._tol is None and np.all(abs(at.gradient) <= self._bounds)
        return bool(is_stationary) or predicted <= self.rounding**2 / 64

    def accepts(self, at: Point, scale: Array) -> bool:
        """Whether a point that no step improves is stationary, and not on a kink or an edge.

        `scale` is the largest diagonal of JᵀJ so far: the present one may be 0 at a minimum.
        """
        sizes = np.maximum(at.sizes, 1)
        curvature = np.maximum(scale, at.local_squares / sizes**2)
        bounds = self._gradient_bounds(at, 1e-2, curvature, sizes.max())
        return self._tol is None and bool(np.all(abs(at.gradient) <= bounds))

    def on_gradient(self, at: Point, has_converged: bool) -> float:
        """The tolerance, or the gradient norm at which the default would just be met."""
        if self._tol is not None:
            return self._tol
        return at.grad_norm * (max(self._ratio, 1) if has_converged else self._ratio)

    def _gradient_bounds(self, at: Point, cosine: float, curvature: Array, size: float) -> Array:
        """Each unknown's column of J must be nearly orthogonal to the residuals of its own rows.

        This is MINPACK's test, made local so that a part of little weight is solved too. Where the
        residuals vanish, it is enough that the gradient would within a very short step.
        """
        orthogonal = cosine * np.sqrt(curvature * at.local_squares)
        return np.maximum(orthogonal, self._resolution * size * at.diagonal)
