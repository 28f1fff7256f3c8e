"""A problem at one point: its cost and gradient, and on request its Jacobian."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from riemkit.solvers.lsq.problem._problem import Problem
from riemkit.solvers.lsq.problem._vectors import Array, dot, with_zero


class Point:
    """A vector has an entry for each unknown. J has each row scaled by the root of its weight.

    Attributes:
        arrays: The points of each block.
        bases: Their tangent bases, in which vectors are coordinates.
        rows: The residuals of each group.
    """

    def __init__(
        self, problem: Problem, arrays: Sequence[Array], bases: Sequence[Array] | None = None
    ) -> None:
        self.problem, self.arrays = problem, arrays
        self.bases = bases or [b.basis(x) for b, x in zip(problem.blocks, arrays, strict=True)]
        results = [group.evaluate(arrays) for group in problem.groups]
        self.rows = [rows for rows, _ in results]
        self.cost = sum((rows.cost for rows in self.rows), 0.0)
        egrads = problem.sum_by_point(gradients for _, gradients in results)
        self.gradient = problem.by_column(
            np.einsum("knp,np->nk", basis.reshape(len(basis), *egrad.shape), egrad)
            for basis, egrad in zip(self.bases, egrads, strict=True)
        )
        self.grad_norm = math.sqrt(dot(self.gradient, self.gradient))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.cost) and math.isfinite(self.grad_norm)

    @property
    def mean_square(self) -> float:
        """The square of a typical residual."""
        return 2 * self.cost / sum(rows.residuals.size for rows in self.rows)

    @functools.cached_property
    def sizes(self) -> Array:
        """The size of the point along each coordinate, which sets its rounding error."""
        parts = zip(self.problem.blocks, self.arrays, self.bases, strict=True)
        return self.problem.by_column(block.sizes(x, basis) for block, x, basis in parts)

    def moved(self, step: Array, keeps_coordinates: bool = False) -> "Point":
        """The end of a step. A basis may jump, unless `keeps_coordinates` carries it along."""
        parts = list(zip(self.problem.blocks, self.arrays, self.bases, strict=True))
        ends = [block.retract(x, basis, step) for block, x, basis in parts]
        if not keeps_coordinates:
            return Point(self.problem, ends)
        bases = [block.carry(basis, y) for (block, _, basis), y in zip(parts, ends, strict=True)]
        return Point(self.problem, ends, bases)

    # What needs the Jacobian

    @functools.cached_property
    def jacobians(self) -> list[Array]:
        """J for each group, as `Group.jacobian` has it."""
        jacobians = []
        for group, rows in zip(self.problem.groups, self.rows, strict=True):
            is_fixed = group.columns == self.problem.size
            if is_fixed.all():
                jacobians.append(
                    np.zeros((*is_fixed.shape, rows.residuals.size // is_fixed.shape[1]))
                )
                continue
            jacobian = group.jacobian(self.arrays, self.bases)
            if not np.isfinite(jacobian[is_fixed]).all():
                jacobian = np.where(is_fixed[..., None], 0.0, jacobian)
            by_row = jacobian.reshape(len(jacobian), *rows.residuals.shape)
            jacobians.append(rows.weighted(by_row).reshape(jacobian.shape))
        return jacobians

    @functools.cached_property
    def diagonal(self) -> Array:
        """That of JᵀJ."""
        return self.problem.sum_by_column(np.einsum("knr,knr->kn", j, j) for j in self.jacobians)

    @functools.cached_property
    def local_squares(self) -> Array:
        """For each unknown, the weighted sum of the squares of the residuals that it changes."""
        squares = [np.square(rows.weighted(rows.residuals)) for rows in self.rows]
        return self.problem.sum_by_column(
            np.einsum("knr,nr->kn", j != 0, square.reshape(j.shape[1:]))
            for square, j in zip(squares, self.jacobians, strict=True)
        )

    @functools.cached_property
    def ridge(self) -> Array:
        """A least curvature for each unknown, so that rounding errors of J drive no long step.

        Along a direction that nothing determines, they give a gradient of about ε |J| |r|. And the
        column of an angle with no effect, as a heading has none on a range, holds nothing else.
        """
        epsilon, squares = self.problem.epsilon, self.local_squares
        noise = epsilon * np.sqrt(self.diagonal) * np.sqrt(squares)
        angles = math.sqrt(epsilon) * self.problem.is_angle * squares
        return 16 * noise / np.maximum(self.sizes, 1) + angles

    @functools.cached_property
    def typical_steps(self) -> Array:
        """Along each coordinate, the step that changes the residuals by a typical one's size.

        It is at most the size of the point, or 1.
        """
        return np.fmin(np.sqrt(self.mean_square / self.diagonal), np.maximum(self.sizes, 1))

    def product(self, vector: Array) -> list[Array]:
        """J times a vector, in the shape of each group's residuals."""
        parts = zip(self.problem.groups, self.rows, self.jacobians, strict=True)
        return [
            np.einsum("knr,kn->nr", j, with_zero(vector)[group.columns]).reshape(r.residuals.shape)
            for group, r, j in parts
        ]

    def model_error(self, step: Array, end: "Point") -> tuple[list[Array], list[Array]]:
        """The change of the residuals that J predicts for a step, and the true one less that."""
        linear = self.product(step)
        parts = zip(self.rows, end.rows, linear, strict=True)
        return linear, [a.weighted(b.residuals - a.residuals) - change for a, b, change in parts]

    def transposed_product(self, values: Sequence[Array]) -> Array:
        """Jᵀ times a value for each residual."""
        pairs = zip(self.jacobians, values, strict=True)
        terms = (np.einsum("knr,nr->kn", j, value.reshape(j.shape[1:])) for j, value in pairs)
        return self.problem.sum_by_column(terms)


def starting_point(problem: Problem) -> Point:
    """The user's point. It raises unless the residuals and their derivatives are finite there."""
    arrays = problem.start()
    for group in problem.groups:
        _require_finite(group.call(arrays), f"{group.label}: the residual")
    start = Point(problem, arrays)
    if start.is_finite and np.isfinite(start.diagonal).all():
        return start
    for group, rows, jacobian in zip(problem.groups, start.rows, start.jacobians, strict=True):
        _require_finite(rows.residuals, f"{group.label}: the residual")
        sums = abs(jacobian).sum(axis=0).reshape(rows.residuals.shape)
        _require_finite(sums, f"{group.label}: the Jacobian", " A norm or a root of 0 has none.")
    raise ValueError("The cost or its gradient overflows at the start. Scale the residuals down.")


def _require_finite(values: Array, subject: str, hint: str = "") -> None:
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        others = f", nor are those of {len(bad) - 1} more" * (len(bad) > 1)
        raise ValueError(f"{subject} of row {bad[0]} is not finite at the start{others}.{hint}")
