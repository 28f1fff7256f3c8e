"""What is particular to the Stiefel manifold and the Grassmannian."""

import itertools

import numpy as np
import pytest
from scipy.stats import ortho_group

from riemkit.manifolds import Grassmannian, SpecialOrthogonal, Stiefel
from tests import oracles
from tests.budget import dtypes, share, slow_except, slow_to_compile
from tests.support import array, assert_close, compiled, eps, gradient, tensor

_dtype = dtypes(tensorflow="float64", jax="float32")
grassmannian = Grassmannian()
OPTIONS = list(itertools.product(["euclidean", "canonical"], ["polar", "qr", "cayley"]))


@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_every_metric_goes_with_every_retraction(options, dtype):
    rng, oracle, stiefel = np.random.default_rng(0), oracles.Stiefel(*options), Stiefel(*options)
    x = oracle.point(rng, (8, 3))
    u = oracle.tangent(rng, x, 2.0)
    rounded, tolerance = (x.astype(dtype), u.astype(dtype)), 10 * eps(dtype)
    assert_close(stiefel.retr(*rounded), oracle.retr(x, u), tolerance)
    assert_close(stiefel.retr(rounded[0], 0 * rounded[1]), x, tolerance)
    assert_close(stiefel.exp(*rounded), oracle.exp(x, u), tolerance)


@pytest.mark.parametrize("metric", ["euclidean", "canonical"])
def test_long_geodesics_lose_accuracy_only_with_their_length(metric, dtype):
    rng, oracle = np.random.default_rng(0), oracles.Stiefel(metric, "polar")
    x = oracle.point(rng, (4, 3))
    u = oracle.tangent(rng, x, 300.0)
    end = Stiefel(metric).exp(x.astype(dtype), u.astype(dtype))
    assert_close(end, oracle.exp(x, u), 10 * 300 * eps(dtype))


@pytest.mark.parametrize(
    "manifold",
    slow_except([*(Stiefel(*o) for o in OPTIONS[: share(4, 1)]), grassmannian], [grassmannian]),
    ids=repr,
)
def test_no_n_by_n_matrix_is_formed(manifold):
    x = manifold.random((400_000, 2), seed=0)  # Its square would take 640 GB.
    u = manifold.random_tangent(x, seed=0)
    for end in compiled(lambda x, u: (manifold.retr(x, u), manifold.exp(x, u)))(x, u):
        assert manifold.check_point_on_manifold(end)
        assert oracles.Frames().is_point(array(end).astype("float64"), 2e-5)


def test_a_long_sum_that_ends_within_a_block_has_a_float64_gradient():
    x, u = np.random.default_rng(0).standard_normal((2, 9000, 2))
    x = np.linalg.qr(x)[0]
    (found,) = gradient(lambda u: grassmannian.proju(tensor(x), u) ** 2 / 2, u)
    assert_close(tensor(found), u - x @ (x.T @ u), 1e-13)


@pytest.mark.parametrize(
    ("manifold", "n"), [(grassmannian, 3), (Stiefel(), 1), (SpecialOrthogonal(), 1)], ids=repr
)
def test_dimension_zero_has_no_tangents(manifold, n, dtype):
    x = manifold.random((50, n, n), dtype=dtype, seed=0)
    assert_close(manifold.random_tangent(x, seed=1), 0)
    assert_close(manifold.exp(x, manifold.proju(x, x)), x, 10 * eps(dtype))


def test_all_bases_of_the_whole_space_are_one_point(dtype):
    x, y = (ortho_group.rvs(3, random_state=seed).astype(dtype) for seed in (0, 1))
    assert_close(grassmannian.dist(x, y), 0, eps(dtype))
    assert_close(grassmannian.log(x, y), 0, eps(dtype))


def test_random_frames_are_uniform():
    x = array(Stiefel().random((20_000, 3, 2), seed=0)).reshape(-1, 6)
    assert_close(np.sort(x, axis=0), np.linspace(-np.ones(6), np.ones(6), len(x)), 0.03)


def test_subspaces_do_not_depend_on_their_bases(dtype):
    rng, oracle, m = np.random.default_rng(0), oracles.Grassmannian(), grassmannian
    x, y = oracle.point(rng, (7, 3)), oracle.point(rng, (7, 3))
    v, (r, s) = oracle.tangent(rng, x), ortho_group.rvs(3, size=2, random_state=0)
    x, y, v, r, s = (a.astype(dtype) for a in (x, y, v, r, s))
    tolerance = 100 * eps(dtype)
    assert_close(m.dist(x @ r, y @ s), m.dist(x, y), tolerance)
    assert_close(m.dist(x, x @ r), 0, tolerance)
    assert_close(m.log(x @ r, y @ s), array(m.log(x, y)) @ r, tolerance)
    for transport in (m.transp, m.ptransp):
        assert_close(transport(x @ r, y @ s, v @ r), array(transport(x, y, v)) @ s, tolerance)


@pytest.mark.parametrize(
    "angles",
    [[0.5], [0.5, 0.5, 0.5], [0.5, 0.0, 0.2], [0.5 - 1e-6, 1e-6, 0.25], [0.3, 0.3, 0.3]],
    ids=str,
)
@pytest.mark.parametrize("rotate", [False, True])
@slow_to_compile
def test_principal_angles_at_and_near_the_cut_locus(dtype, angles, rotate):
    angles, p = np.pi * np.array(angles), len(angles)
    x = np.eye(2 * p, p)
    y = np.vstack([np.diag(np.cos(angles).round(15)), np.diag(np.sin(angles))])
    if rotate:
        q = ortho_group.rvs(2 * p, random_state=0)
        x, y = q @ x, q @ y @ ortho_group.rvs(p, random_state=1).reshape(p, p)
    x, y, m, tolerance = x.astype(dtype), y.astype(dtype), grassmannian, 30 * eps(dtype)
    assert_close(m.dist(x, y), np.linalg.norm(angles), tolerance)
    assert_close(m.pairwise_dist(x[None], y[None]), np.linalg.norm(angles), tolerance)
    u = array(m.log(x, y))
    assert_close(np.linalg.svd(u, compute_uv=False), np.sort(angles)[::-1], tolerance)
    end = array(m.exp(x, u))
    assert_close(end @ end.T, y @ y.T, tolerance)
    v = m.random_tangent(x, seed=0)
    assert_close(m.norm(y, m.ptransp(x, y, v)), 1, tolerance)
    # The distance falls at unit rate along a shortest path, also where there are several.
    [grad] = gradient(lambda y: m.dist(tensor(x), y), y)
    assert_close(m.norm(y, m.proju(y, grad)), 1, 3 * tolerance)
    assert all(np.isfinite(grad).all() for grad in gradient(m.log, x, y))


def test_the_two_axes_of_the_plane_are_a_right_angle_apart(dtype):
    x, y = np.eye(2, dtype=dtype)[:, :, None]
    assert_close(grassmannian.dist(x, y), np.pi / 2, eps(dtype))
