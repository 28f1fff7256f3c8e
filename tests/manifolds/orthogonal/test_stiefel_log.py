"""How far the Stiefel logarithm reaches, and what it gives beyond."""

import numpy as np
import pytest
import scipy.linalg
from keras import ops

from riemkit.manifolds import Sphere, Stiefel
from tests import oracles
from tests.budget import beyond_share, dtypes, slow_to_compile
from tests.support import array, assert_close, eps, gradient

_dtype = dtypes(tensorflow="float32", jax="float64")
both_metrics = pytest.mark.parametrize("metric", ["euclidean", "canonical"])


def setting(metric):
    geometry = oracles.Geometry(Stiefel(metric), oracles.Stiefel(metric, "polar"), ((7, 3),))
    return geometry, geometry.manifold, np.random.default_rng(0)


@both_metrics
def test_it_undoes_exp_up_to_the_injectivity_radius(metric, dtype):
    geometry, stiefel, rng = setting(metric)
    x = geometry.points(rng, 6)
    u = geometry.tangents(rng, x, 3.0 if metric == "euclidean" else 2.7)
    y = geometry.each("exp", x, u)
    assert_close(stiefel.log(x.astype(dtype), y.astype(dtype)), u, 300 * eps(dtype))


@both_metrics
@slow_to_compile
def test_unrelated_frames_converge_beside_easy_ones(metric, dtype):
    geometry, stiefel, rng = setting(metric)
    x, y = geometry.points(rng, 6), geometry.points(rng, 6)
    y[0], y[1] = x[0], x[1] * [1, 1, -1]
    y[2] = x[2] @ scipy.linalg.expm([[0, -2.5, 0], [2.5, 0, 0], [0, 0, 0]])
    x, y = x.astype(dtype), y.astype(dtype)
    assert_close(geometry.each("exp", x, array(stiefel.log(x, y))), y, 100 * eps(dtype))
    distance = array(stiefel.dist(x, y))
    assert_close(stiefel.dist(y, x), distance, 100 * eps(dtype))
    assert_close(
        distance[:3], [0, np.pi, 2.5 * (2 if metric == "euclidean" else 1) ** 0.5], 100 * eps(dtype)
    )
    assert all(np.isfinite(grad).all() for grad in gradient(stiefel.dist, x, y))


@slow_to_compile
@beyond_share
@both_metrics
def test_one_column_is_the_sphere_up_to_its_antipode(metric, dtype):
    geometry, stiefel, rng = setting(metric)
    x = geometry.points(rng, 6, (4, 1))
    y = geometry.each("exp", x, geometry.tangents(rng, x, [1, 2, 3, 3.1, 3.14, np.pi]))
    x, y = x.astype(dtype), y.astype(dtype)
    assert_close(stiefel.dist(x, y), Sphere().dist(x[..., 0], y[..., 0]), 100 * eps(dtype))


@both_metrics
@slow_to_compile
def test_frames_that_no_path_joins_give_nan_and_spare_their_batch(metric, dtype):
    geometry, stiefel, rng = setting(metric)
    x = geometry.points(rng, 6, (3, 3))
    u = geometry.tangents(rng, x, 2.0)
    y = geometry.each("exp", x, u)
    y[0] = -y[0]
    found = array(stiefel.log(x.astype(dtype), y.astype(dtype)))
    assert np.isnan(found[0]).all()
    assert_close(found[1:], u[1:], 100 * eps(dtype))


@slow_to_compile
@beyond_share
@pytest.mark.parametrize("shape", [(5, 3), (400_000, 2)], ids=str)
def test_few_spare_rows_and_very_many(shape):
    stiefel = Stiefel()
    x = stiefel.random(shape, seed=0)
    u = 2 * stiefel.random_tangent(x, seed=1)
    assert_close(stiefel.norm(x, stiefel.log(x, stiefel.exp(x, u)) - u), 0, 2e-5)


def test_a_lost_pair_spares_the_gradients_of_the_others():
    x = np.float32(
        [np.eye(3), scipy.linalg.expm([[0, -0.5, 0], [0.5, 0, 0], [0, 0, 0]]), -np.eye(3)]
    )
    [grad] = gradient(lambda x: Stiefel().pairwise_dist(x, x)[0, 1], x)
    assert_close(Stiefel().norm(x, Stiefel().proju(x, grad)), [1, 1, 0], 1e-5)


@both_metrics
def test_frames_stored_in_16_bits(metric):
    geometry, stiefel, rng = setting(metric)
    x = geometry.points(rng, 60)
    y = geometry.each("exp", x, geometry.tangents(rng, x, 0.5))
    distance = stiefel.dist(*(ops.cast(np.float32(a), "bfloat16") for a in (x, y)))
    assert_close(ops.cast(distance, "float32"), 0.5, 0.01)
