"""A pose graph in the plane or in space, and its chordal cost."""

import dataclasses
import functools
from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class PoseGraphError(ValueError):
    """A graph that cannot be read or solved. The message is for the user."""


@dataclasses.dataclass(frozen=True, eq=False)
class PoseGraph:
    """Poses, and measurements of one pose as seen from another.

    A pose is held as in a g2o file, so that it is written as it was read: `x y angle` in the plane,
    and `x y z qx qy qz qw` in space.

    Attributes:
        ids: The id of each pose, in rising order.
        vertices: The given value of each pose, or NaNs where it has none.
        is_fixed: For each pose, whether it must keep that value.
        edges: `[m, 2]` indices of poses. The second is measured in the frame of the first.
        measurements: The measured pose of each edge.
        information: The inverse covariance of each edge, with the translation first.
    """

    ids: NDArray[np.uint64]
    vertices: Floats
    is_fixed: Mask
    edges: Indices
    measurements: Floats
    information: Floats

    @property
    def dim(self) -> int:
        return 2 if self.vertices.shape[1] == 3 else 3

    @property
    def has_vertex(self) -> Mask:
        return ~np.isnan(self.vertices[:, 0])

    @functools.cached_property
    def given(self) -> Floats:
        """The vertices as homogeneous matrices, with the identity for those that are missing."""
        poses = np.tile(np.eye(self.dim + 1), (len(self.ids), 1, 1))
        poses[self.has_vertex] = to_matrices(self.vertices[self.has_vertex])
        return poses

    @functools.cached_property
    def measured(self) -> Floats:
        """The measurements as homogeneous matrices."""
        return to_matrices(self.measurements)

    @functools.cached_property
    def weights(self) -> Floats:
        """Each edge's weight for each column of a pose: κ for the rotation's, and then τ.

        They are those of SE-Sync (Rosen, Carlone, Bandeira and Leonard, 2019), and 0 for a block
        of the information that is not positive definite.
        """
        d = self.dim
        tau = _harmonic_mean_eigenvalue(self.information[:, :d, :d])
        kappa = _harmonic_mean_eigenvalue(self.information[:, d:, d:]) / (1 if d == 2 else 2)
        return np.stack([kappa] * d + [tau], axis=1)

    @functools.cached_property
    def pieces(self) -> Indices:
        """For each pose, the number of its connected component."""
        links = np.ones(len(self.edges)), tuple(self.edges.T)
        adjacency = scipy.sparse.coo_array(links, (len(self.ids),) * 2)
        return connected_components(adjacency, directed=False)[1]

    @functools.cached_property
    def is_anchor(self) -> Mask:
        """The poses that stay: the fixed ones, or else a piece's first with a vertex, or first."""
        order = np.lexsort((~self.has_vertex, ~self.is_fixed))
        is_anchor = self.is_fixed.copy()
        is_anchor[order[np.unique(self.pieces[order], return_index=True)[1]]] = True
        return is_anchor

    @property
    def loops(self) -> int:
        """The number of edges beyond those that it takes to place every pose."""
        return len(self.edges) - int(np.count_nonzero(~self.is_anchor))

    def with_edges(self, chosen: Mask | Indices) -> Self:
        """The same poses, with only these edges."""
        return dataclasses.replace(
            self,
            edges=self.edges[chosen],
            measurements=self.measurements[chosen],
            information=self.information[chosen],
        )

    def column_costs(self, poses: Floats) -> Floats:
        """The terms of `cost`, by edge and by column of the pose."""
        first, second = self.edges.T
        return self.weights * np.sum((poses[second] - poses[first] @ self.measured) ** 2, axis=1)

    def cost(self, poses: Floats) -> float:
        """The chordal cost, `Σ κ‖Rⱼ − Rᵢ R̃‖² + τ‖tⱼ − tᵢ − Rᵢ t̃‖²`."""
        return float(self.column_costs(poses).sum())


def to_matrices(rows: Floats) -> Floats:
    """Poses in the form of a g2o file as homogeneous matrices. Quaternions are normalised."""
    d = 2 if rows.shape[1] == 3 else 3
    turns = Rotation.from_rotvec(rows[:, 2:] * [0, 0, 1]) if d == 2 else Rotation(rows[:, 3:])
    return join(turns.as_matrix()[:, :d, :d], rows[:, :d])


def to_rows(poses: Floats) -> Floats:
    """Homogeneous matrices in the form of a g2o file."""
    if poses.shape[-1] == 3:
        return np.column_stack([poses[:, :2, 2], np.arctan2(poses[:, 1, 0], poses[:, 0, 0])])
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat(canonical=True)
    return np.column_stack([poses[:, :3, 3], quaternions])


def join(rotations: Floats, positions: Floats) -> Floats:
    """The homogeneous matrices `[[R, t], [0, 1]]`."""
    poses = np.tile(np.eye(positions.shape[1] + 1), (len(positions), 1, 1))
    poses[:, :-1, :-1], poses[:, :-1, -1] = rotations, positions
    return poses


def _harmonic_mean_eigenvalue(blocks: Floats) -> Floats:
    """`n / trace(inv(block))`, or 0 for a block that is not positive definite."""
    eigenvalues = np.linalg.eigvalsh(blocks)
    rounding = 4 * np.finfo(float).eps * eigenvalues[:, -1:]
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / np.mean(1 / np.where(eigenvalues > np.abs(rounding), eigenvalues, 0), axis=1)
