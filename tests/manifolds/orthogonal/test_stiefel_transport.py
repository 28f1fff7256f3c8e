"""Stiefel's parallel transport beyond the contract: far pairs, velocities of low rank, units."""

import numpy as np
import pytest

from riemkit.manifolds import Stiefel
from tests.budget import beyond_share
from tests.oracles import frames
from tests.support import array, assert_close, eps, gradient, tensor

pytestmark = beyond_share
metrics = pytest.mark.parametrize("metric", ["euclidean", "canonical"])


@metrics
@pytest.mark.parametrize("shape", [(5, 4), (9, 3)], ids=str)
def test_unrelated_frames_and_vectors_in_any_units(metric, shape):
    rng, oracle, manifold = np.random.default_rng(1), frames.Stiefel(metric, ""), Stiefel(metric)
    x, y = oracle.point(rng, shape), oracle.point(rng, shape)
    v, units = oracle.tangent(rng, x), np.array([1e-200, 1, 1e200])[:, None, None]
    expected = oracle.ptransp(x, array(manifold.log(x, y)), v)
    moved = array(manifold.ptransp(x, y, units * v)) / units
    assert_close(moved, [expected] * 3, 100 * eps("float64"))


@metrics
def test_the_derivative_where_only_one_column_leaves_the_span(metric):
    rng, oracle, manifold = np.random.default_rng(0), frames.Stiefel(metric, ""), Stiefel(metric)
    x, u = np.eye(9, 3), np.zeros((9, 3))
    u[0, 1], u[1, 0], u[5, 2] = 0.7, -0.7, 0.9
    v, du, w = (oracle.tangent(rng, x) for _ in range(3))
    ends = [oracle.exp(x, u + h * du) for h in (1e-5, -1e-5)]
    values = [np.sum(w * oracle.ptransp(x, u + h * du, v)) for h in (1e-5, -1e-5)]
    [grad] = gradient(lambda y: manifold.ptransp(x, y, v) * tensor(w), oracle.exp(x, u))
    assert np.sum(grad * np.subtract(*ends)) == pytest.approx(np.subtract(*values), 1e-7)


def test_frames_that_no_geodesic_joins_give_nan_and_spoil_no_others():
    y = np.array([np.diag([1.0, -1.0]), np.eye(2)])
    v = np.array([[0.0, -1.0], [1.0, 0.0]])
    moved = array(Stiefel().ptransp(np.eye(2), y, v))
    assert np.isnan(moved[0]).all()
    assert_close(moved[1], v, 1e-14)
