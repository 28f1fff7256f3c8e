import numpy as np
import pytest

from riemkit.manifolds import Sphere
from tests import oracles
from tests.budget import dtypes
from tests.support import array, assert_close, eps, gradient

_dtype = dtypes(jax="float32")
sphere = Sphere()


@pytest.mark.parametrize("stretch", [0, 1, 3])
def test_antipodes_have_a_shortest_path(dtype, stretch):
    rng = np.random.default_rng(0)
    x = np.array([*np.eye(3), *(oracles.Sphere().point(rng, 3) for _ in range(200))], dtype)
    y = -x * np.array(1 + stretch * eps(dtype), dtype)
    u, tolerance = sphere.log(x, y), 20 * eps(dtype)
    assert_close(sphere.norm(x, u), np.pi, tolerance)
    assert_close(sphere.dist(x, y), np.pi, tolerance)
    assert_close(np.sum(x * array(u), axis=1), 0, tolerance)
    assert_close(sphere.exp(x, u), y, tolerance)
    v = sphere.random_tangent(x, seed=0)
    moved = sphere.ptransp(x, y, v)
    assert sphere.check_vector_on_tangent(y, moved)
    assert_close(sphere.norm(y, moved), 1, tolerance)
    for method in (sphere.log, sphere.dist, sphere.dist2, sphere.pairmean, sphere.pairwise_dist):
        assert all(np.isfinite(grad).all() for grad in gradient(method, x, y))


@pytest.mark.parametrize("sign", [1, -1])
def test_near_the_antipode_a_turn_keeps_its_sign(dtype, sign):
    x, y = np.array([[1, 0, 0], [-1, 0, sign * 1e-9]], dtype)
    assert_close(sphere.log(x, y), [0, 0, sign * (np.pi - 1e-9)], 4 * eps(dtype))


def test_the_two_points_of_dimension_zero(dtype):
    x = np.array([[1.0], [-1.0]], dtype)
    assert_close(sphere.random_tangent(x), 0)
    assert_close(sphere.dist(x, x[0]), [0, np.pi], 4 * eps(dtype))


def test_random_points_are_uniform():
    x = array(sphere.random((20_000, 3), seed=0))
    # Archimedes: each coordinate is uniform on [-1, 1].
    assert_close(np.sort(x, axis=0), np.linspace(-np.ones(3), np.ones(3), len(x)), 0.03)
