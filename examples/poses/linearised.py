"""A pose graph's least squares, linearised: it predicts what adding or dropping edges would do.

A residual here has one entry for each freedom of a pose: the error of the translation, and the
rotation vector of the error, in the world's frame. Each is in units of its stated deviation.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial.transform import Rotation

from poses.chordal import chordal_start, edge_differences, factorise
from poses.graph import Floats, Indices, Mask, PoseGraph, join

MOST_STEPS = 25  # A drive of 10,000 poses with 18 loops takes about 10.
SETTLED = 0.01  # The share of the cost that a further step would remove.


class Linearised:
    """The fit of the kept edges, by Gauss–Newton steps from their chordal start."""

    def __init__(self, graph: PoseGraph, is_kept: Mask) -> None:
        kept = graph.with_edges(is_kept)
        self.is_kept, self.freedoms = is_kept, math.comb(graph.dim + 1, 2)
        self.poses, self._is_free = chordal_start(kept), ~kept.is_anchor
        is_free, is_used = self._is_free.repeat(self.freedoms), is_kept.repeat(self.freedoms)
        step = np.zeros(len(is_free))
        for _ in range(MOST_STEPS):
            residuals, jacobian = _linearise(graph, self.poses)
            self._jacobian = jacobian[:, is_free].tocsr()
            used = self._jacobian[is_used]
            self._factors = factorise(used.T @ used)
            step[is_free] = -self._factors.solve(used.T @ residuals[is_used])
            self.poses = _moved(self.poses, step.reshape(-1, self.freedoms))
            self._residuals = residuals + jacobian @ step
            self._least_cost = float(np.sum(self._residuals[is_used] ** 2))
            before = float(np.sum(residuals[is_used] ** 2))
            if is_settled := self._least_cost >= (1 - SETTLED) * before:
                break
        # A linear model that has not settled may promise too much.
        self.cost = self._least_cost if is_settled else before

    def flip(self, edges: Indices) -> tuple[float, Floats]:
        """The cost and the positions after adding these rejected edges, or dropping kept ones.

        With the leverage `H = J (JᵀJ)⁻¹ Jᵀ` of their rows, the cost changes by `± rᵀ (I ± H)⁻¹ r`.
        """
        rows = (self.freedoms * edges[:, None] + np.arange(self.freedoms)).ravel()
        jacobian, residuals = self._jacobian[rows], self._residuals[rows]
        sign = -1 if self.is_kept[edges[0]] else 1
        responses = self._factors.solve(jacobian.T.toarray())
        # An edge that closes no loop has a leverage of 1, and no residual.
        spread = (1 + 1e-8) * np.eye(len(rows)) + sign * (jacobian @ responses)
        pull = sign * np.linalg.solve(spread, residuals)
        positions = self.poses[:, :-1, -1].copy()
        steps = (responses @ pull).reshape(-1, self.freedoms)
        positions[self._is_free] -= steps[:, : positions.shape[1]]
        return float(self._least_cost + residuals @ pull), positions


def _linearise(graph: PoseGraph, poses: Floats) -> tuple[Floats, Any]:
    """The residuals of all edges, and their sparse Jacobian in the steps of `_moved`."""
    d, (first, second) = graph.dim, poses[graph.edges.T]
    expected = first @ graph.measured
    turns = second[:, :d, :d] @ expected[:, :d, :d].mT
    arms = (expected - first)[:, :d, d]
    blocks = np.tile(np.eye(math.comb(d + 1, 2)), (len(arms), 1, 1))
    if d == 2:
        angles = np.arctan2(turns[:, 1, :1], turns[:, 0, :1])
        blocks[:, :2, 2] = arms[:, ::-1] * [-1, 1]
    else:
        angles = Rotation.from_matrix(turns).as_rotvec()
        blocks[:, :3, 3:] = np.cross(arms[:, None], np.eye(3))
    kappa, *_, tau = graph.weights.T
    roots = np.sqrt(np.column_stack([tau] * d + [(d - 1) * kappa] * angles.shape[1])).ravel()
    errors = np.column_stack([(second - expected)[:, :d, d], angles]).ravel()
    return roots * errors, scipy.sparse.diags_array(roots) @ edge_differences(graph, blocks)


def _moved(poses: Floats, steps: Floats) -> Floats:
    d = poses.shape[-1] - 1
    turns = Rotation.from_rotvec(steps[:, d:] * ([0, 0, 1] if d == 2 else 1)).as_matrix()
    return join(turns[:, :d, :d] @ poses[:, :d, :d], poses[:, :d, d] + steps[:, :d])
