"""A least-squares problem: its blocks and groups."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import native
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.lsq.problem._blocks import Block
from riemkit.solvers.lsq.problem._groups import Group
from riemkit.solvers.lsq.problem._normal_equations import NormalEquations
from riemkit.solvers.lsq.problem._vectors import Array, with_zero


class Problem:
    """The unknowns are the tangent coordinates of each point that is in a row and is not fixed.

    Attributes:
        size: Their number.
        epsilon: That of the dtype in which points, residuals and Jacobians are computed.
        least_damping: The share of its diagonal that is always added to JᵀJ. It is above the
            eigenvalue that rounding gives a direction which no residual determines.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        blocks: Sequence[Block],
        groups: Sequence[Group],
        is_fixed: Sequence[Array],
    ) -> None:
        self.unknowns, self.blocks, self.groups, self.is_fixed = unknowns, blocks, groups, is_fixed
        self.epsilon = unknowns.space.epsilon
        self.least_damping = 1e-14 if unknowns.space.dtype == "float64" else 1e-12
        is_free = [np.zeros_like(fixed) for fixed in is_fixed]
        for group in groups:
            group.require_size(blocks)
            for i, index in group.variables:
                is_free[i][index] = ~is_fixed[i][index]
        counts = [int(free.sum()) * b.dim for free, b in zip(is_free, blocks, strict=True)]
        self.size = sum(counts)
        for i, block in enumerate(blocks):
            block.assign_columns(is_free[i], sum(counts[:i]), self.size)
        self._columns = [group.take_columns(blocks) for group in groups]
        self._incidences = [
            [_incidence(index, blocks[block].shape[0]) for block, index in group.variables]
            for group in groups
        ]

    @functools.cached_property
    def normal_equations(self) -> NormalEquations:
        return NormalEquations(self._columns, self.size)

    def start(self) -> list[Array]:
        """The user's points, once they are known to be on their manifolds."""
        points, space = [], self.unknowns.space
        for block, factor, part in zip(
            self.blocks, space.factors, self.unknowns.parts, strict=True
        ):
            x = np.array(native.to_numpy(part)).reshape(block.shape)
            if not block.contains(x, factor.dtype):
                self.unknowns.require_on_manifold()
            points.append(x if factor.dtype == space.dtype else block.project(x))
        return points

    def to_tensors(self, points: Sequence[Array]) -> Any:
        """Points in the form that the user gave."""
        like, factors = self.unknowns.parts[0], self.unknowns.space.factors
        arrays = (x.reshape(f.shape).copy() for x, f in zip(points, factors, strict=True))
        return self.unknowns.unflatten([native.from_numpy(x, like) for x in arrays])

    def sum_by_point(self, terms: Iterable[Sequence[Array]]) -> list[Array]:
        """For each block, `[points, numbers]`: the sums of `[n, *point]` for each variable."""
        totals = [np.zeros((block.shape[0], math.prod(block.shape[1:]))) for block in self.blocks]
        for group, incidences, variables in zip(self.groups, self._incidences, terms, strict=True):
            for (block, _), incidence, term in zip(
                group.variables, incidences, variables, strict=True
            ):
                totals[block] += incidence @ term.reshape(len(term), -1)
        return totals

    def sum_by_column(self, terms: Iterable[Array]) -> Array:
        """For each unknown, the sum of its entries in a `[Σ dim, n]` array of each group."""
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

    def largest_in_point(self, vector: Array) -> Array:
        """For each unknown, the largest entry of `vector` among the coordinates of its point."""
        padded = with_zero(vector)
        return self.by_column(
            padded[b.columns.T].max(axis=0, initial=0)[:, None] for b in self.blocks
        )

    @functools.cached_property
    def is_angle(self) -> Array:
        return self.by_column(block.is_angle for block in self.blocks)


def _incidence(index: Array, count: int) -> Any:
    """The sparse matrix with a column for each row, which has a 1 at the row's point."""
    from scipy import sparse  # Importing it with riemkit would slow every program's start.

    entries = np.ones(len(index)), index, np.arange(len(index) + 1)
    return sparse.csc_array(entries, (count, len(index)))
