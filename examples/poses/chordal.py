"""The chordal relaxation: linear least squares for the rotations, and then for the positions."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from poses.graph import Floats, Indices, Mask, PoseGraph, PoseGraphError, join

FADED = 1e-100
ILL_CONDITIONED = "the information of some edges exceeds that of others by too much for float64"
# A symmetric ordering, and no pivoting. With its default supernodes, SuperLU takes six times as
# long on 100,000 poses.
POSITIVE_DEFINITE = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.0,
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True},
}


def chordal_start(graph: PoseGraph, trust: Floats | float = 1.0) -> Floats:
    """Poses near the minimum of the chordal cost, with the anchors where the graph has them.

    `trust` multiplies each edge's weights.
    """
    kappa, *_, tau = graph.weights.T * trust
    return _with_positions(graph, _chordal_rotations(graph, kappa), tau)


def _chordal_rotations(graph: PoseGraph, kappa: Floats) -> Floats:
    """The matrices that minimise `Σ κ‖Rⱼ − Rᵢ R̃‖²`, each projected to the nearest rotation."""
    d = graph.dim
    transposes, is_known = graph.given[:, :d, :d].mT.copy(), graph.is_anchor.copy()
    differences = edge_differences(graph, graph.measured[:, :d, :d].mT)
    targets = np.zeros((len(graph.edges) * d, d))
    weights = np.repeat(kappa * (graph.edges[:, 0] != graph.edges[:, 1]), d)
    # The matrices shrink exponentially with the distance from an anchor. Those that come near to
    # underflow are solved for again, from the others.
    while not is_known.all():
        flat = _fit(differences, targets, weights, transposes.reshape(-1, d), is_known.repeat(d))
        relaxed = flat.reshape(-1, d, d)
        is_new = ~is_known & (np.abs(relaxed).max(axis=(1, 2)) > FADED)
        is_new = is_new if is_new.any() else ~is_known
        transposes[is_new] = nearest_rotations(relaxed[is_new])
        is_known |= is_new
    return transposes.mT


def _with_positions(graph: PoseGraph, rotations: Floats, tau: Floats) -> Floats:
    """The poses with these rotations whose positions minimise `Σ τ‖tⱼ − tᵢ − Rᵢ t̃‖²`."""
    steps = np.einsum("eab,eb->ea", rotations[graph.edges[:, 0]], graph.measured[:, :-1, -1])
    differences = edge_differences(graph, np.ones((len(steps), 1, 1)))
    return join(rotations, _fit(differences, steps, tau, graph.given[:, :-1, -1], graph.is_anchor))


def nearest_rotations(matrices: Floats) -> Floats:
    left, _, right = np.linalg.svd(matrices)
    left[:, :, -1] *= np.sign(np.linalg.det(left @ right))[:, None]
    return left @ right


def edge_differences(graph: PoseGraph, blocks: Floats) -> Any:
    """The sparse matrix that gives `xⱼ − block @ xᵢ` for each edge."""
    count, size, _ = blocks.shape

    def at(poses: Indices, values: Floats) -> Any:
        shape = count * size, len(graph.ids) * size
        return scipy.sparse.bsr_array((values, poses, np.arange(count + 1)), shape).tocsc()

    first, second = graph.edges.T
    return at(second, np.tile(np.eye(size), (count, 1, 1))) - at(first, blocks)


def factorise(matrix: Any) -> Any:
    """The factors of a sparse positive definite matrix."""
    try:
        return splu(matrix.tocsc(), **POSITIVE_DEFINITE)
    except RuntimeError:
        raise PoseGraphError(ILL_CONDITIONED) from None


def _fit(matrix: Any, targets: Floats, weights: Floats, x: Floats, is_known: Mask) -> Floats:
    """`x`, with the rows that are not known set to minimise `Σ weights (matrix @ x − targets)²`."""
    x = np.where(is_known[:, None], x, 0.0)
    free = matrix[:, ~is_known]
    weighted = free.T @ scipy.sparse.diags_array(weights)
    factors = factorise(weighted @ free)
    for _ in range(2):  # The second step is as large as the error of the first.
        x[~is_known] += (step := factors.solve(weighted @ (targets - matrix @ x)))
    if not np.abs(step).max(initial=0) <= 0.1 * np.abs(x).max():
        raise PoseGraphError(ILL_CONDITIONED)
    return x
