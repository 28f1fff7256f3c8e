"""`PSDFixedRank`: other factors of a matrix, ill-conditioned ones, lower ranks, and optima."""

import numpy as np
import pytest
import scipy.linalg
from keras import ops

import riemkit
from riemkit.manifolds import PSDFixedRank, SPDBuresWasserstein
from tests.budget import beyond_share, slow_to_compile
from tests.oracles import low_rank
from tests.support import array, assert_close, eps, gradient, tensor

MANIFOLD, ORACLE, SHAPE = PSDFixedRank(), low_rank.PSDFixedRank(), (6, 3)


def turns(rng, *batch):
    return np.linalg.qr(rng.standard_normal((*batch, 3, 3)))[0]


@beyond_share
def test_methods_follow_a_change_of_either_factor_and_of_units():
    rng, units = np.random.default_rng(0), np.array([1, 1e-30, 1e-12, 1e30])[:, None, None]
    x = ORACLE.point(rng, SHAPE)
    u, v, (p, q) = ORACLE.tangent(rng, x), ORACLE.tangent(rng, x), turns(rng, 2, 4)
    xs, ys, vs = (np.float32(units * a) for a in (x @ p, (x + u) @ q, v @ p))
    for result, expected in [
        (MANIFOLD.projx(xs), x @ p),
        (MANIFOLD.log(xs, ys), u @ p),
        (MANIFOLD.dist(xs, ys, keepdims=True), 1),
        (MANIFOLD.transp(xs, ys, vs), ORACLE.transp(x, x + u, v) @ q),
        (MANIFOLD.ptransp(xs, ys, vs), ORACLE.ptransp(x, u, v) @ q),
        (riemkit.frechet_mean(MANIFOLD, np.stack([xs, ys])), (x + u / 2) @ p),
    ]:
        assert_close(tensor(array(result) / units), expected, 1e-5)


@slow_to_compile
def test_close_points_with_an_ill_conditioned_factor():
    rng = np.random.default_rng(0)
    x = np.float32(np.linalg.qr(rng.standard_normal(SHAPE))[0] * [1, 2e-3, 1e-3] @ turns(rng))
    ys = np.float32([x + t * rng.standard_normal(SHAPE) for t in (1e-2, 1e-4, 1e-6)])
    expected = [ORACLE.dist(np.float64(x), np.float64(y)) for y in ys]
    assert_close(MANIFOLD.dist(x, ys), expected, rtol=1e-4)
    noise = np.float32(rng.standard_normal(SHAPE))
    expected = ORACLE.proju(np.float64(x), np.float64(noise))
    assert_close(MANIFOLD.proju(x, noise), expected, 3e3 * eps("float32"))


@beyond_share
def test_the_cut_locus_and_lower_ranks():
    x = np.eye(4, 2) * [3, 4]
    ys = np.array([np.eye(4, 2, -2), 0 * x, x * [1, 0], np.eye(4)[:, [0, 2]]])
    assert_close(MANIFOLD.dist2(x, ys), [27, 25, 16, 21], 1e-13)
    assert_close(MANIFOLD.dist2(ys, x), [27, 25, 16, 21], 1e-13)
    u = array(MANIFOLD.log(x, ys))
    assert_close(MANIFOLD.to_matrix(x + u), ys @ ys.mT, 1e-13)
    assert_close(tensor(gradient(MANIFOLD.dist2, x + 0 * ys, ys)[0]), -2 * u, 1e-13)


@beyond_share
def test_projx_changes_a_matrix_of_lower_rank_far_less_than_its_factor(dtype):
    x = np.random.default_rng(0).standard_normal((6, 2)) @ [[1, 0.1, 3], [0, 0.2, -1]]
    projected = MANIFOLD.projx(x.astype(dtype))
    assert MANIFOLD.check_point_on_manifold(projected)
    assert_close(MANIFOLD.to_matrix(projected), x @ x.T, eps(dtype) ** 0.5 / 100 * np.sum(x * x))


@beyond_share
def test_full_rank_is_the_bures_wasserstein_geometry():
    x, y = np.random.default_rng(0).standard_normal((2, 5, 3, 3))
    assert_close(MANIFOLD.dist(x, y), SPDBuresWasserstein().dist(x @ x.mT, y @ y.mT), 1e-11)


@beyond_share
def test_a_large_table_and_its_gradient():
    rng = np.random.default_rng(0)
    xs = np.float32(rng.standard_normal((45, *SHAPE)))
    ys = np.float32(xs + np.geomspace(1e-5, 1, 45)[:, None, None] * rng.standard_normal(xs.shape))
    pairs = np.float64(xs)[:, None], np.float64(ys)
    assert_close(MANIFOLD.pairwise_dist(xs, ys), MANIFOLD.dist(*pairs), rtol=1e-5)
    far = np.float64(ys[::-1] + 1)
    expected = gradient(MANIFOLD.dist, pairs[0], far)[1]
    assert_close(tensor(gradient(MANIFOLD.pairwise_dist, np.float64(xs), far)[1]), expected, 1e-9)


@beyond_share
@pytest.mark.parametrize(
    ("method", "dtype", "values"),
    [("lbfgs", "float64", [5, 4, 2, 1, 0.5, -3]), ("trust-region", "float32", [5, 4, 0, 0, 0, -3])],
)
def test_the_nearest_covariance_of_low_rank(method, dtype, values):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    goal = basis * values @ basis.T

    def cost(x):
        return ops.sum(ops.square(MANIFOLD.to_matrix(x) - tensor(goal, dtype)))

    result = riemkit.minimize(cost, ORACLE.point(rng, SHAPE).astype(dtype), MANIFOLD, method)
    assert result.converged, result.message
    top, vectors = scipy.linalg.eigh(goal, subset_by_index=(3, 5))
    tolerance = {"float32": 2e-3, "float64": 1e-7}[dtype]
    assert_close(MANIFOLD.to_matrix(result.x), vectors * top @ vectors.T, tolerance)


def test_a_rank_above_the_size_is_refused():
    with pytest.raises(ValueError, match=r"\(2, 3\).*a rank k that is at most the size n"):
        MANIFOLD.projx(np.ones((2, 3)))
