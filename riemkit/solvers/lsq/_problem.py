"""A least-squares problem: its blocks and groups, and its linearisation at a point."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import native
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.lsq._blocks import Block, with_zero
from riemkit.solvers.lsq._groups import JACOBIAN_REMEDY, Group, Rows
from riemkit.solvers.lsq._losses import Array
from riemkit.solvers.lsq._normal_equations import NormalEquations


class Problem:
    """The unknowns are the tangent coordinates of each point that is in a row and is not fixed.

    Attributes:
        size: Their number.
        epsilon: That of the dtype in which points, residuals and Jacobians are computed.
        least_damping: The share of its diagonal that is always added to JᵀJ. It makes a singular
            one definite, and keeps rounding errors from moving a graph that has no fixed point.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        blocks: Sequence[Block],
        groups: Sequence[Group],
        is_fixed: Sequence[Array],
    ) -> None:
        self.unknowns, self.blocks, self.groups = unknowns, blocks, groups
        self.epsilon = unknowns.space.epsilon
        self.least_damping = 1e-14 if unknowns.space.dtype == "float64" else 1e-8
        is_free = [np.zeros_like(fixed) for fixed in is_fixed]
        for group in groups:
            group.require_size(blocks)
            for block, index in group.slots:
                is_free[block][index] = ~is_fixed[block][index]
        counts = [int(free.sum()) * b.dim for free, b in zip(is_free, blocks, strict=True)]
        self.size = sum(counts)
        for i, block in enumerate(blocks):
            block.assign_columns(is_free[i], sum(counts[:i]), self.size)
        self._columns = [group.take_columns(blocks) for group in groups]

    @functools.cached_property
    def normal_equations(self) -> NormalEquations:
        return NormalEquations(self._columns, self.size)

    def start(self) -> "Linearization":
        """The linearisation at the user's point, which raises unless all is finite there."""
        points, dtype = [], self.unknowns.space.dtype
        parts = zip(self.blocks, self.unknowns.space.factors, self.unknowns.parts, strict=True)
        for block, factor, part in parts:
            x = np.array(native.to_numpy(part)).reshape(block.shape)
            if not block.contains(x, factor.dtype):
                self.unknowns.require_on_manifold()
            points.append(x if factor.dtype == dtype else block.project(x))
        for group in self.groups:
            _require_finite(group.call(points), f"{group.label}: the residual")
        start = Linearization(self, points)
        for group, rows in zip(self.groups, start.rows, strict=True):
            _require_finite(rows.residuals, f"{group.label}: the residual")
            by_row = rows.jacobian.reshape(*rows.jacobian.shape[:2], -1, rows.residuals.shape[1])
            sums = abs(by_row).sum(axis=1).reshape(rows.residuals.shape)
            _require_finite(sums, f"{group.label}: the Jacobian", " A norm or root of 0 does that.")
        if not start.is_finite:
            raise ValueError("The cost overflows at the start. Scale the residuals down.")
        return start

    def to_tensors(self, points: Sequence[Array]) -> Any:
        """Points in the form that the user gave."""
        like, factors = self.unknowns.parts[0], self.unknowns.space.factors
        arrays = (x.reshape(f.shape).copy() for x, f in zip(points, factors, strict=True))
        return self.unknowns.unflatten([native.from_numpy(x, like) for x in arrays])

    def sum_by_column(self, terms: Iterable[Array]) -> Array:
        """For each unknown, the sum of its entries in an `[n, Σ dim]` array of each group."""
        total = np.zeros(self.size + 1)
        for group, term in zip(self.groups, terms, strict=True):
            total += np.bincount(group.columns.ravel(), term.ravel(), self.size + 1)
        return total[:-1]

    def by_column(self, values: Iterable[Array]) -> Array:
        """For each unknown, its entry in a `[points, dim]` array of each block."""
        vector = np.empty(self.size + 1)
        for block, value in zip(self.blocks, values, strict=True):
            vector[block.columns] = value
        return vector[:-1]


class Linearization:
    """The residuals and their Jacobian at one point. Vectors have an entry for each unknown."""

    def __init__(
        self, problem: Problem, points: Sequence[Array], bases: Sequence[Array] | None = None
    ) -> None:
        self.problem, self.points = problem, points
        self.bases = bases or [b.basis(x) for b, x in zip(problem.blocks, points, strict=True)]
        self.rows = [self._evaluate(group) for group in problem.groups]
        self.cost = sum((rows.cost for rows in self.rows), 0.0)

    @functools.cached_property
    def gradient(self) -> Array:
        return self.transposed_product([rows.weighted(rows.residuals) for rows in self.rows])

    @functools.cached_property
    def grad_norm(self) -> float:
        return float(np.sqrt(dot(self.gradient, self.gradient)))

    @functools.cached_property
    def diagonal(self) -> Array:
        """That of JᵀJ, with each row weighted by its loss."""
        jacobians = (rows.weighted_jacobian() for rows in self.rows)
        return self.problem.sum_by_column(np.einsum("nkr,nkr->nk", j, j) for j in jacobians)

    @functools.cached_property
    def local_squares(self) -> Array:
        """For each unknown, the weighted sum of the squared residuals of the rows that it is in."""
        terms = [(rows.weighted(rows.residuals**2), rows.jacobian.shape[1]) for rows in self.rows]
        return self.problem.sum_by_column(np.repeat(t.sum(axis=1), count) for t, count in terms)

    @functools.cached_property
    def sizes(self) -> Array:
        """The size of the point along each coordinate, which sets its rounding error."""
        parts = zip(self.problem.blocks, self.points, self.bases, strict=True)
        return self.problem.by_column(block.sizes(x, basis) for block, x, basis in parts)

    @property
    def residual_count(self) -> int:
        return sum(rows.residuals.size for rows in self.rows)

    @property
    def mean_square(self) -> float:
        return 2 * self.cost / self.residual_count

    @functools.cached_property
    def units(self) -> Array:
        """Along each coordinate, the step that changes the residuals by a typical one's size.

        It is at most the size of the point, or 1.
        """
        return np.fmin(np.sqrt(self.mean_square / self.diagonal), np.maximum(self.sizes, 1))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.cost) and np.isfinite(self.diagonal).all())

    def product(self, vector: Array) -> list[Array]:
        """J times a vector, in the shape of each group's residuals."""
        padded, groups = with_zero(vector), self.problem.groups
        return [
            np.einsum("nkr,nk->nr", r.jacobian, padded[group.columns]).reshape(r.residuals.shape)
            for r, group in zip(self.rows, groups, strict=True)
        ]

    def transposed_product(self, values: Sequence[Array]) -> Array:
        """Jᵀ times a value for each residual, as `Rows.weighted` gives them."""
        pairs = zip(self.rows, values, strict=True)
        return self.problem.sum_by_column(np.einsum("nkr,nr->nk", r.jacobian, v) for r, v in pairs)

    def assemble(self) -> None:
        """Give the problem's normal equations the JᵀJ of this point."""
        self.problem.normal_equations.assemble([rows.weighted_jacobian() for rows in self.rows])

    def moved(self, step: Array, keeps_coordinates: bool = False) -> "Linearization":
        """The linearisation at the end of a step.

        A manifold's basis may jump. With `keeps_coordinates` the present one is carried along.
        """
        parts = list(zip(self.problem.blocks, self.points, self.bases, strict=True))
        ends = [block.retract(x, basis, step) for block, x, basis in parts]
        if not keeps_coordinates:
            return Linearization(self.problem, ends)
        bases = [block.carry(basis, y) for (block, _, basis), y in zip(parts, ends, strict=True)]
        return Linearization(self.problem, ends, bases)

    def _evaluate(self, group: Group) -> Rows:
        try:
            rows = group.evaluate(self.points, self.bases)
        except Exception as error:
            if group.jacobians.is_ready:
                raise
            raise ValueError(
                f"{group.label}: the Jacobian cannot be computed, though the residuals can. "
                f"{JACOBIAN_REMEDY}"
            ) from error
        is_fixed = group.columns == self.problem.size
        if np.isfinite(rows.jacobian[is_fixed]).all():
            return rows
        return rows._replace(jacobian=np.where(is_fixed[..., None], 0.0, rows.jacobian))


def dot(u: Array, v: Array) -> float:
    """Not `np.dot`: BLAS gives a long one to several threads, which spin against the backend's."""
    return float(np.einsum("i,i->", u, v))


def _require_finite(values: Array, subject: str, hint: str = "") -> None:
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        others = f", nor are those of {len(bad) - 1} more" * (len(bad) > 1)
        raise ValueError(f"{subject} of row {bad[0]} is not finite at the start{others}.{hint}")
