"""`marginal_covariance`: parts of the inverse of JᵀJ, a column at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from riemkit.solvers.lsq._wrong_jacobian import require_right_jacobians
from riemkit.solvers.lsq.problem._arguments import make_problem, select_points
from riemkit.solvers.lsq.problem._blocks import Block
from riemkit.solvers.lsq.problem._point import Point, starting_point
from riemkit.solvers.lsq.problem._residuals import Residuals
from riemkit.solvers.lsq.problem._vectors import Array, dot, with_zero


def marginal_covariance(
    residuals: Sequence[Residuals] | Residuals | Callable[..., Any],
    x: Any,
    manifold: Any,
    points: Mapping[Any, Any] | None = None,
    *,
    fixed: Mapping[Any, Any] | None = None,
    joint: bool = False,
    args: Any = (),
    loss: str = "linear",
    scale: float = 1.0,
) -> Any:
    """The covariance of chosen points of a solution of `least_squares`: their part of `(JᵀJ)⁻¹`.

    It is in the coordinates of each manifold's `to_coordinates`, and for residuals whose noise has
    the variance 1. A robust loss gives each row its weight at `x`. The work is one factorisation,
    and two or three solves for each coordinate.

    Args:
        residuals: As for `least_squares`.
        x: The solution.
        manifold: As for `least_squares`.
        points: For some blocks, the chosen points: indices, a mask, or `True` for all. The dense
            form takes none.
        fixed: As for `least_squares`. A fixed point has the covariance 0.
        joint: Whether to return one matrix, with the covariances between the points too.
        args: In the dense form, as for `least_squares`.
        loss: Likewise.
        scale: Likewise.

    Returns:
        A dict with a `[count, dim, dim]` NumPy array for each block of `points`. With `joint`, one
            matrix in the order of `points`; in the dense form, one for all arrays of `x` in turn.

    Raises:
        ValueError: If the residuals do not determine a chosen point, as in a graph with no fixed
            point; and as `least_squares` does.

    Examples:
        >>> from riemkit.manifolds import Euclidean
        >>> steps = Residuals(lambda a, b: b - a - 1, [("x", [0, 1]), ("x", [1, 2])])
        >>> x, flat = {"x": [[5.0], [6.0], [7.0]]}, {"x": Euclidean(1)}
        >>> found = marginal_covariance([steps], x, flat, {"x": [1, 2]}, fixed={"x": [0]})
        >>> found["x"].ravel().round(3)
        array([1., 2.])
    """
    problem = make_problem(residuals, x, manifold, "x", fixed, args, loss, scale, Block)
    chosen: list[tuple[Any, str, Array]] = []  # The key, the name and the columns of each point.
    if callable(residuals):
        if points is not None:
            raise ValueError("`points` needs `Residuals`. The dense form gives the whole matrix.")
        chosen, joint = [(None, "`x`", np.arange(problem.size))], True
    else:
        blocks = dict(zip(x, zip(problem.blocks, problem.is_fixed, strict=True), strict=True))
        counts = {key: block.shape[0] for key, (block, _) in blocks.items()}
        selected = select_points(points, counts, "points")
        for key, indices in selected.items():
            block, is_fixed = blocks[key]
            for i in indices:
                chosen.append((key, f"`x[{key!r}][{i}]`", block.columns[i]))
                if not is_fixed[i] and problem.size in block.columns[i]:
                    raise ValueError(f"{chosen[-1][1]} is in no residual, so it has no covariance.")
    with np.errstate(all="ignore"):
        inverse = _Inverse(starting_point(problem))
        if joint:
            rows = np.concatenate([np.zeros(0, int), *(columns for *_, columns in chosen)])
            parts = (inverse.entries(rows, columns, name) for _, name, columns in chosen)
            return _symmetric(np.concatenate([np.zeros((0, len(rows))), *parts]))
        found = {
            key: [inverse.entries(c, c, name) for k, name, c in chosen if k == key]
            for key in selected
        }
    shapes = {key: (len(found[key]), *[blocks[key][0].dim] * 2) for key in found}
    return {key: _symmetric(np.reshape(found[key], shapes[key])) for key in found}


class _Inverse:
    """The inverse of JᵀJ, from the factorisation of JᵀJ plus a tiny share of its diagonal."""

    def __init__(self, at: Point) -> None:
        self._size = at.problem.size
        if not self._size:
            return
        require_right_jacobians(at)
        self._equations = at.problem.normal_equations
        self._equations.assemble(at.jacobians)
        # Above the eigenvalue that the rounding of J gives a direction which nothing determines.
        least = max(1e-15, 100 * at.problem.epsilon**2)
        # And above the rounding errors that are all the column of an angle with no effect.
        ridge = (
            at.problem.epsilon**1.5 * at.problem.is_angle * at.problem.largest_in_point(at.diagonal)
        )
        self._shift = self._equations.factorize_definite(at.diagonal, least, ridge)[1]

    def entries(self, rows: Array, columns: Array, name: str) -> Array:
        """The entries in these rows, for each column of the point `name`."""
        found = [with_zero(self._column(column, name))[rows] for column in columns]
        return np.reshape(found, (len(columns), len(rows)))

    def _column(self, index: int, name: str) -> Array:
        """A Neumann series undoes the shift. Its terms do not shrink where J has no rank."""
        if index == self._size:
            return np.zeros(self._size)
        term = total = self._equations.solve((np.arange(self._size) == index).astype(float))
        if not dot(self._shift * term, term) <= term[index] / 16:
            raise ValueError(
                f"The residuals do not determine {name}, to the precision of its dtype, so its "
                "covariance is infinite. Fix a point in each piece of the graph, or add a prior."
            )
        for _ in range(8):
            if abs(dot(self._shift * term, total)) <= 1e-9 * total[index]:
                break
            term = self._equations.solve(self._shift * term)
            total = total + term
        return total


def _symmetric(a: Array) -> Array:
    return (a + a.mT) / 2
