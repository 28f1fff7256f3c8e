"""Detect a Jacobian that is not that of the residuals.

Automatic differentiation misses what passes through NumPy or `stop_gradient`, and the Jacobians
assume that rows are independent. Then the slope of a residual differs from the Jacobian's by the
same amount over steps of several lengths, and on both sides. Curvature, rounding and kinks do not.
"""

import numpy as np

from riemkit.solvers.lsq._groups import JACOBIAN_REMEDY
from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.lsq._point import Point


def require_right_jacobians(at: Point) -> None:
    """Raise a `ValueError` that names a row whose Jacobian is wrong. It usually takes one step."""
    problem = at.problem
    direction = np.maximum(at.sizes, at.units) * np.random.default_rng(0).uniform(
        -1, 1, problem.size
    )
    slopes = at.product(direction)
    lengths = [1e-6, 1e-5, 1e-4] if problem.epsilon < 1e-9 else [1e-3, 4e-3, 16e-3]
    first: list[Array] = []
    for h in (sign * length for length in lengths for sign in (1, -1)):
        end = at.moved(h * direction)
        changes = [
            a.weighted(b.residuals - a.residuals) for a, b in zip(at.rows, end.rows, strict=True)
        ]
        excesses = [change / h - slope for change, slope in zip(changes, slopes, strict=True)]
        if not first:
            first = excesses
            suspects = [  # A residual that does not change at all may be below its own rounding.
                (abs(excess) > 1e-3 * abs(slope).max(axis=1, keepdims=True)) & (change != 0)
                for excess, slope, change in zip(excesses, slopes, changes, strict=True)
            ]
        for suspect, excess, original in zip(suspects, excesses, first, strict=True):
            suspect &= abs(excess - original) <= abs(original) / 8
        if not any(suspect.any() for suspect in suspects):
            return
    group, suspect = next((g, s) for g, s in zip(problem.groups, suspects, strict=True) if s.any())
    rows = "" if group.is_dense else " Each row must also depend on its own points alone."
    raise ValueError(
        f"{group.label}: the Jacobian of row {np.argwhere(suspect)[0, 0]} is not that of its "
        f"residual. {JACOBIAN_REMEDY}{rows}"
    )
