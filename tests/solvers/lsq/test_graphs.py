"""The structure of a sparse problem: blocks, groups, fixed points, pieces and covariances."""

import numpy as np
import pytest
import scipy.linalg
from keras import ops

from riemkit import least_squares, manifolds
from riemkit.backend import native
from riemkit.solvers import Residuals, marginal_covariance
from riemkit.solvers.lsq.problem import _cholesky, _lie_block
from riemkit.solvers.lsq.problem._normal_equations import NormalEquations
from tests.budget import beyond_share, share
from tests.solvers.lsq.graphs import (
    FLAT,
    SE,
    chain,
    chain_solution,
    chordal,
    incidence,
    points,
    ring,
    solve_chain,
    solve_ring,
)
from tests.support import assert_close, assert_same, tensor

MEASURED = np.arange(8.0).reshape(4, 2)


@pytest.fixture(params=sorted({False, _cholesky.HAS_PARDISO}), ids=["qdldl", "pardiso"].__getitem__)
def _each_library(request, monkeypatch):
    monkeypatch.setattr(_cholesky, "HAS_PARDISO", request.param)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("seed", range(6))
def test_the_normal_equations_are_those_of_the_dense_jacobian(seed):
    """With fixed points, edges in both directions, repeated ones, and a point twice in a row."""
    rng, dims, size = np.random.default_rng(seed), [3, 1, 2], 24
    starts = np.cumsum([0, 12, 4])
    blocks = [np.arange(s, s + 4 * d).reshape(4, d) for s, d in zip(starts, dims, strict=True)]
    blocks = [np.concatenate([block, np.full_like(block[:1], size)]) for block in blocks]
    columns = [[blocks[b][rng.integers(5, size=9)] for b in g] for g in [(0, 0), (2, 0, 1, 2)]]
    columns += [[block] for block in blocks]
    jacobians, dense = [], []
    for group in columns:
        flat = np.concatenate(group, axis=1)
        jacobians.append(rng.normal(size=(flat.shape[1], len(flat), 2)))
        dense.append(np.einsum("knr,nkc->nrc", jacobians[-1], np.eye(size + 1)[flat])[..., :size])
    dense = np.concatenate(dense).reshape(-1, size)
    equations, (damping, b) = NormalEquations(columns, size), rng.random((2, size))
    equations.assemble(jacobians)
    for sign in (-100, 1, -100, 2):  # It also recovers from a matrix that is not definite.
        assert equations.factorize(sign * damping) == (sign > 0)
        if sign > 0:
            expected = np.linalg.solve(dense.T @ dense + np.diag(sign * damping), b)
            assert_close(equations.solve(b), expected, 1e-11)


@pytest.mark.parametrize("fixed", [[0], 0, [True, False, False, False], {0}, range(1), [0, 0]])
def test_a_fixed_point_is_named_in_any_usual_way(fixed):
    assert_close(points(solve_chain(fixed={"x": fixed})), chain_solution(MEASURED), 1e-10)


def test_a_problem_with_nothing_to_move_has_converged():
    found = solve_chain(fixed={"x": True})
    assert (found.converged, found.iterations, found.cost) == (True, 0, np.sum(MEASURED**2) / 2)


def test_empty_groups_and_blocks_count_for_nothing():
    nothing = Residuals(abs, [("x", []), ("poses", [])])
    start = {"poses": np.zeros((0, 4, 4)), "x": np.zeros((4, 2)), "lines": np.zeros((0, 2, 3))}
    spaces = {"poses": SE, "x": FLAT, "lines": manifolds.Sphere()}
    found = least_squares([nothing, chain()], start, spaces, fixed={"x": 0})
    assert points(found, "poses").shape == (0, 4, 4)
    assert_close(points(found), chain_solution(MEASURED), 1e-10)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("dtype", share(["float32", "float64"], ["float64"]))
def test_a_graph_in_pieces_with_no_fixed_point_solves_and_stays_near_its_start(dtype):
    start, i, j, measured = ring()
    anchored = solve_ring(start, i, j, measured, fixed={"poses": [0]})
    twice = np.concatenate([start, start, start[:1]]).astype(dtype)
    edges = np.append(i, i + 12), np.append(j, j + 12), np.tile(measured, (2, 1, 1))
    free = solve_ring(twice, *edges)
    assert free.converged
    assert free.cost == pytest.approx(2 * anchored.cost, rel=1e-8 if dtype == "float64" else 1e-5)
    assert abs(points(free, "poses") - twice).max() < 3  # The radius of the ring.
    assert_same(free.x["poses"][24], twice[24])  # It is in no row.


def test_large_residuals_converge_in_a_few_iterations():
    """Plain Levenberg–Marquardt is linear here, and needs over a hundred for this gradient."""
    start, i, j, measured = ring(noise=0.4)
    found = solve_ring(start, i, j, measured, fixed={"poses": [0]}, tol=1e-9)
    assert found.converged
    assert found.iterations <= 45
    poses = points(found, "poses")
    assert found.cost == pytest.approx(np.sum((poses[j] - poses[i] @ measured) ** 2) / 2, rel=1e-13)
    assert_close(SE.projx(poses), poses, 1e-14)


SO, WEIGHTED = manifolds.SpecialOrthogonal(), manifolds.SpecialEuclidean(3.0)


@pytest.mark.parametrize(("group", "size"), [(SO, 2), (SO, 3), (WEIGHTED, 3), (WEIGHTED, 4)])
def test_a_step_on_a_group_is_its_exponential(group, size):
    rng, block = (
        np.random.default_rng(0),
        _lie_block.make_block(group, (5, size, size), tensor([0.0])),
    )
    x = native.to_numpy(group.random((5, size, size), "float64", seed=0))
    block.assign_columns(np.ones(5, bool), 0, 5 * block.dim)
    step = rng.normal(size=(5, block.dim)) * np.array([0, 1e-9, 1e-4, 1, 2])[:, None]
    basis = block.basis(x)
    twists = np.linalg.solve(x, np.einsum("nk,knab->nab", step, basis))
    assert_close(block.retract(x, basis, step.ravel()), x @ scipy.linalg.expm(twists), 1e-13)
    gram = group.inner(x, basis[:, None], basis[None])
    assert_close(gram, np.eye(block.dim)[..., None] * np.ones(5), 1e-14)


@beyond_share
@pytest.mark.parametrize(("group", "size"), [(SO, 1), (SO, 4), (SO, 5), (SE, 2), (SE, 5)])
def test_groups_of_other_sizes(group, size):
    start, goal = (group.random((2, size, size), "float64", seed=seed) for seed in (0, 1))
    goal = group.pairmean(start, goal)
    misfit = Residuals(lambda x, y: ops.reshape(x - y, (2, -1)), [("x", [0, 1])], args=goal)
    assert_close(least_squares([misfit], {"x": start}, {"x": group}).x["x"], goal, 1e-12)


def test_blocks_on_several_manifolds_with_several_groups():
    """Directions on spheres, two for each point, and a positive length, from vectors."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(3, 2, 4))
    truth /= np.linalg.norm(truth, axis=-1, keepdims=True)

    def scaled(directions, length, seen):
        return ops.reshape(length[:, None, None] * directions - seen, (-1, 8))

    groups = [
        Residuals(scaled, [("directions", [2, 0, 1]), ("length", 1)], args=3 * truth[[2, 0, 1]]),
        Residuals(lambda a, b: (a - 2 * b)[:, None], [("length", [0]), ("length", [1])]),
    ]
    start = {"length": np.ones(2), "directions": np.full((3, 2, 4), 0.5)}
    spaces = {"directions": manifolds.Sphere(), "length": manifolds.Positive()}
    found = least_squares(groups, start, spaces)
    assert found.converged
    assert_close(found.x["directions"], truth, 1e-10)
    assert_close(found.x["length"], [6, 3], 1e-10)


def test_complex_points_and_residuals():
    phases = np.exp(1j * np.array([0, 1, 2.5, -2]))
    i, j = np.array([0, 1, 2, 0]), np.array([1, 2, 3, 3])
    turns = Residuals(
        lambda a, b, turn: (b - a * turn)[:, None], [("z", i), ("z", j)], phases[j] / phases[i]
    )
    start = {"z": phases * np.exp([0, 0.5j, -0.5j, 0.3j])}
    found = least_squares([turns], start, {"z": manifolds.ComplexCircle()}, fixed={"z": [0]})
    np.testing.assert_allclose(points(found, "z"), phases, atol=1e-12)


@pytest.mark.usefixtures("_each_library")
def test_covariances_are_blocks_of_the_inverse():
    matrix = np.kron(incidence((0, 1, 2, 0), (1, 2, 3, 3), 4)[:, 1:], np.eye(2))
    inverse = scipy.linalg.block_diag(np.zeros((2, 2)), np.linalg.inv(matrix.T @ matrix))
    problem = [chain()], {"x": chain_solution(MEASURED)}, {"x": FLAT}, {"x": [3, 0, 1]}
    each = marginal_covariance(*problem, fixed={"x": [0]})["x"]
    assert_close(each, [inverse[k : k + 2, k : k + 2] for k in (6, 0, 2)], 1e-12)
    order = [6, 7, 0, 1, 2, 3]
    joint = marginal_covariance(*problem, fixed={"x": [0]}, joint=True)
    assert_close(joint, inverse[np.ix_(order, order)], 1e-12)


def test_the_covariance_of_the_dense_form_has_the_weights_of_its_loss():
    matrix, x = np.random.default_rng(0).normal(size=(9, 3)), np.array([1.0, 2.0, 3.0])
    weights = 1 / (1 + (matrix @ x / 2) ** 2)
    found = marginal_covariance(
        lambda x, a: ops.sum(a * x, 1), x, FLAT, args=matrix, loss="cauchy", scale=2
    )
    assert_close(found, np.linalg.inv(matrix.T * weights @ matrix), 1e-12)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("dtype", share(["float32", "float64"], ["float64"]))
def test_a_covariance_that_is_infinite_is_refused(dtype):
    start, i, j, measured = ring()
    edges = np.append(i, i + 12), np.append(j, j + 12)
    group = Residuals(chordal, [("p", edges[0]), ("p", edges[1])], np.tile(measured, (2, 1, 1)))
    problem = [group], {"p": np.concatenate([start, start, start[:1]]).astype(dtype)}, {"p": SE}
    anchored = marginal_covariance(*problem, {"p": [5]}, fixed={"p": [0]})["p"]
    both = marginal_covariance(*problem, {"p": [17]}, fixed={"p": [0, 12]})["p"]
    assert_close(anchored, both, 1e-9)
    with pytest.raises(ValueError, match=r"do not determine `x\['p'\]\[17\]`"):
        marginal_covariance(*problem, {"p": [5, 17]}, fixed={"p": [0]})
    with pytest.raises(ValueError, match=r"`x\['p'\]\[24\]` is in no residual"):
        marginal_covariance(*problem, {"p": [24]}, fixed={"p": [0]})
