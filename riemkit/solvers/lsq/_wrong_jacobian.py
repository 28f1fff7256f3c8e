"""Detect a Jacobian that is not that of the residuals.

Automatic differentiation misses what passes through NumPy or `stop_gradient`, and the Jacobians
assume that rows are independent. Then the slope of a residual differs from the Jacobian's by the
same amount over steps of several lengths, and on both sides. Curvature, rounding and kinks do not.
"""

import numpy as np

from riemkit.solvers.lsq.problem._groups import JACOBIAN_REMEDY
from riemkit.solvers.lsq.problem._point import Point
from riemkit.solvers.lsq.problem._vectors import Array


def require_right_jacobians(at: Point) -> None:
    """Raise a `ValueError` that names a row whose Jacobian is wrong. It usually takes one step."""
    sizes = np.maximum(at.sizes, at.typical_steps)
    _check_along(at, sizes)
    effects = sizes * np.sqrt(at.diagonal)
    if np.any(is_large := effects > 1e3 * np.median(effects)):
        # Their slopes hide the others', and their rounding calls for longer steps.
        _check_along(at, np.where(is_large, 0, 4 * sizes))


def _check_along(at: Point, sizes: Array) -> None:
    problem = at.problem
    direction = sizes * np.random.default_rng(0).uniform(-1, 1, problem.size)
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
        for suspect, excess, original, slope in zip(suspects, excesses, first, slopes, strict=True):
            # The measured slope must stay too: beyond a peak it fades, and the excess is steady.
            suspect &= (
                abs(excess - original) <= np.minimum(abs(original), abs(original + slope)) / 8
            )
        if not any(suspect.any() for suspect in suspects):
            return
    group, suspect = next((g, s) for g, s in zip(problem.groups, suspects, strict=True) if s.any())
    rows = "" if group.is_dense else " Each row must also depend on its own points alone."
    raise ValueError(
        f"{group.label}: the Jacobian of row {np.argwhere(suspect)[0, 0]} is not that of its "
        f"residual. {JACOBIAN_REMEDY}{rows}"
    )
