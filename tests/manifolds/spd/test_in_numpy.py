"""Eager means and tables in NumPy: as accurate as the general route, and only for plain data."""

import contextlib
import functools

import numpy as np
import pytest
from keras import ops

from riemkit import frechet_mean, manifolds
from riemkit.backend import Native, native
from riemkit.manifolds import Manifold
from riemkit.manifolds.spd.in_numpy import _means, _tables
from riemkit.manifolds.statistics import _centre
from tests.budget import beyond_share, share
from tests.oracles import BY_NAME
from tests.oracles.precise import exact, funcm
from tests.support import (
    BACKEND,
    array,
    assert_close,
    assert_off_manifold,
    assert_same,
    compiled,
    dtype_of,
    eps,
    gradient,
    only_on,
    tensor,
)

NAMES = ["SPDAffineInvariant", "SPDBuresWasserstein", "SPDLogEuclidean", "SPDLogCholesky"]
AFFINE, BURES, LOG_EUCLIDEAN, LOG_CHOLESKY = ALL = [BY_NAME[name].manifold for name in NAMES]
each_geometry = pytest.mark.parametrize("manifold", ALL, ids=repr)


@pytest.fixture
def numpy_only(monkeypatch):
    if not native.is_on_cpu(tensor(0.0)):
        pytest.skip("a feature of CPUs")

    def fail(*_):
        pytest.fail("The general route ran.")

    monkeypatch.setattr(_centre, "_general_centre", fail)
    monkeypatch.setattr(Manifold, "pairwise_dist", fail)


@contextlib.contextmanager
def general_route():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Native, "host_arrays", lambda *_: None)
        yield


def oracle_of(manifold):
    return BY_NAME[type(manifold).__name__].oracle


def covariances(count, spread, condition=10.0, n=4):
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.standard_normal((n, n)))[0] * np.geomspace(1, condition**0.5, n)
    steps = spread * rng.standard_normal((count, n, n)) / np.sqrt(n)
    x = np.array([mixing @ funcm(step, "exp") @ mixing.T for step in steps])
    return (x + x.mT) / 2


def unrelated(count, condition, n=4):
    turns = np.linalg.qr(np.random.default_rng(0).standard_normal((count, n, n)))[0]
    x = turns * np.geomspace(1, condition, n) @ turns.mT
    return (x + x.mT) / 2


@each_geometry
@pytest.mark.parametrize(("copies", "roundings"), [(1, 100), (20, 2**11)], ids=["small", "large"])
def test_a_table_is_accurate_at_every_distance(manifold, copies, roundings, dtype, numpy_only):
    spreads = [0, 30 * eps(dtype), 1e-3, 0.1, 1, 1.5]
    x = (1e-12 * covariances(6, np.array(spreads)[:, None, None])).astype(dtype)
    distance = oracle_of(manifold).exact_dist
    expected = np.zeros((6, 6))
    for i, j in zip(*np.tril_indices(6, -1), strict=True):
        expected[i, j] = expected[j, i] = distance(exact(x[i]), exact(x[j]))
    x, expected = np.tile(x, (copies, 1, 1)), np.tile(expected, (copies, copies))
    table, rtol = manifold.pairwise_dist(x, x), max(roundings * eps("float64"), eps(dtype))
    assert dtype_of(table) == dtype
    assert_close(table, expected, rtol=rtol)
    assert_close(manifold.pairwise_dist(x[1:], x[::-1]), expected[1:, ::-1], rtol=rtol)


def test_far_pairs_do_not_square_the_condition_number(numpy_only):
    x, distance = unrelated(3, 1e7), oracle_of(AFFINE).exact_dist
    expected = [float(distance(exact(x[0]), exact(y))) for y in x[1:]]
    table = AFFINE.pairwise_dist(np.tile(x[:1], (50, 1, 1)), np.tile(x[1:], (50, 1, 1)))
    assert_close(array(table)[0, :2], expected, rtol=1e7 * eps("float64"))


@each_geometry
def test_tables_broadcast_and_go_in_chunks(manifold, monkeypatch, numpy_only):
    monkeypatch.setattr(_tables, "_CHUNK", 100)
    x = covariances(21, 1)
    whole = array(manifold.pairwise_dist(x, x))
    rows, columns = np.arange(6).reshape(2, 1, 3), np.arange(1, 21).reshape(4, 5)
    expected = whole[rows[..., None], columns[:, None]]
    assert_close(manifold.pairwise_dist(x[rows], x[columns]), expected, rtol=1e-12)
    expected = whole[columns[..., None], columns[:, None]]
    assert_close(manifold.pairwise_dist(x[columns], x[columns]), expected, rtol=1e-12)


SAMPLES = {
    "clustered": covariances(5, 1e-6),
    "spread": covariances(5, 1.5),
    "unrelated": unrelated(5, 1e4),
    "in tesla squared": 1e-26 * covariances(5, 1),
    "of unlike sizes": covariances(5, 1) * np.geomspace(1e-3, 1e3, 5)[:, None, None],
}
WEIGHTS = np.array([0.1, 0.3, 0.05, 0.35, 0.2])


def fixed_point_map(manifold, mean, points):
    """One step of the textbook iteration, at 80 digits. Its fixed point is the mean."""
    oracle, points = oracle_of(manifold), exact(points)

    def average(function):
        return sum(weight * function(x) for weight, x in zip(WEIGHTS, points, strict=True))

    if manifold in (LOG_EUCLIDEAN, LOG_CHOLESKY):
        return oracle.unchart(average(oracle.chart))
    root = funcm(exact(mean), "sqrt")
    whitener = funcm(funcm(exact(mean), "log") / -2, "exp")
    if manifold == AFFINE:
        return root @ funcm(average(lambda x: funcm(whitener @ x @ whitener, "log")), "exp") @ root
    factor = whitener @ average(lambda x: funcm(root @ x @ root, "sqrt"))
    return factor @ factor.T


@each_geometry
@pytest.mark.parametrize("sample", share(SAMPLES, ["spread"]))
def test_the_mean_is_a_fixed_point_to_rounding(manifold, sample, dtype, numpy_only):
    points = SAMPLES[sample].astype(dtype)
    mean = frechet_mean(manifold, points, WEIGHTS)
    assert dtype_of(mean) == dtype
    expected = fixed_point_map(manifold, array(mean), points).astype(float)
    relative = max(4 * eps(dtype), (2000 if sample == "unrelated" else 100) * eps("float64"))
    assert_close(mean, expected, relative * np.abs(expected).max())


@beyond_share
@each_geometry
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_general_route_finds_the_same_mean(manifold, sample):
    expected = array(frechet_mean(manifold, SAMPLES[sample], WEIGHTS))
    with general_route():
        mean = frechet_mean(manifold, SAMPLES[sample], WEIGHTS)
    assert_close(mean, expected, 1e-12 * np.abs(expected).max())


@each_geometry
def test_each_mean_of_a_batch_has_its_own_points(manifold, numpy_only):
    x, labels = covariances(7, 1), np.array([2, 0, 0, 1, 2, 0, 0])
    members = labels == np.arange(3)[:, None]
    padded = np.where(members[..., None, None], x, np.nan)
    means = array(frechet_mean(manifold, padded, members, axis=1))
    for mean, is_member in zip(means, members, strict=True):
        assert_close(frechet_mean(manifold, x[is_member]), mean, 1e-13)
    assert_same(means[1], x[3])


@pytest.mark.parametrize("manifold", share(ALL, [LOG_CHOLESKY]), ids=repr)
@pytest.mark.parametrize(
    "bad", [np.diag([1.0, 1, 1, -1]), np.eye(4) + 0.1 * np.eye(4, k=1), 2 - np.eye(4)]
)
def test_a_bad_point_is_still_named(manifold, bad):
    x = covariances(3, 1)
    y = np.stack([x[0], bad, x[1]])
    assert_off_manifold(manifold.pairwise_dist, x, y, match=r"`ys\[1\]` is not on the manifold")
    with pytest.raises(ValueError, match=r"`points\[1\]` is not on the manifold"):
        frechet_mean(manifold, y)


@beyond_share
def test_unusual_data_takes_the_general_route(monkeypatch):
    x = np.array([np.diag([1.0, 4]), np.diag([9.0, 1]), np.diag([np.nan, 1])])
    table = array(AFFINE.pairwise_dist(x[:1], x))
    assert_close(table[0, :2], [0, np.hypot(np.log(9), np.log(4))], 1e-15)
    assert np.isnan(table[0, 2])
    assert_close(BURES.pairwise_dist(x[:1], np.diag([1.0, 0])[None]), [[2]], 1e-15)
    assert_close(frechet_mean(AFFINE, 1e200 * x[:2]) / 1e200, np.diag([3, 2]), 1e-14)
    assert tuple(AFFINE.pairwise_dist(x[:0], x[:2]).shape) == (0, 2)
    monkeypatch.setattr(_means, "_MAX_ITERATIONS", 1)
    assert_close(frechet_mean(AFFINE, x[:2]), np.diag([3, 2]), 1e-14)


@beyond_share
def test_a_subclass_keeps_its_own_distance():
    class Doubled(manifolds.SPDLogCholesky):
        def dist(self, x, y, keepdims=False):
            return 2 * super().dist(x, y, keepdims)

    x = covariances(3, 1)
    assert_close(Doubled().pairwise_dist(x, x), 2 * LOG_CHOLESKY.pairwise_dist(x, x), 1e-14)


# On this geometry, the mean and the distances of 1 x 1 matrices are those of `log(x) / 2`.
X = np.array([1.0, 4.0])[:, None, None]
SLOPES = {
    "mean": (functools.partial(frechet_mean, LOG_CHOLESKY), [1, 1 / 4]),
    "table": (lambda x: LOG_CHOLESKY.pairwise_dist(x, X[:1] / 2), [1 / 2, 1 / 8]),
}


@pytest.mark.parametrize(("function", "slopes"), SLOPES.values(), ids=SLOPES)
def test_derivatives_and_traces_do_not_take_it(function, slopes):
    assert_close(gradient(function, X)[0].ravel(), slopes, 1e-14)
    traced = compiled(function)
    for x in (X, 2 * X):
        assert_close(traced(tensor(x)), function(x), 1e-14)


def test_weights_alone_have_a_derivative():
    (found,) = gradient(functools.partial(frechet_mean, LOG_CHOLESKY, tensor(X)), np.ones(2))
    assert_close(found, np.log(2) * np.array([-1, 1]), 1e-14)


@only_on("tensorflow", "torch")
@pytest.mark.parametrize(("function", "slopes"), SLOPES.values(), ids=SLOPES)
def test_eager_forward_mode_does_not_take_it(function, slopes):
    x = tensor(X)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.autodiff.ForwardAccumulator(x, ops.ones_like(x)) as accumulator:
            change = accumulator.jvp(function(x))
    else:
        from torch.autograd import forward_ad

        with forward_ad.dual_level():
            change = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * 0 + 1))).tangent
    assert_close(ops.sum(change), sum(slopes), 1e-14)
