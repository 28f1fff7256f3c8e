"""What is particular to the simplex, doubly stochastic matrices and positive numbers."""

import numpy as np
import pytest
import scipy.optimize

from riemkit.manifolds import DoublyStochastic, Positive, Simplex
from riemkit.optimizers import RiemannianRMSprop
from tests import oracles
from tests.budget import dtypes, slow_to_compile
from tests.support import array, assert_close, eps, gradient, tensor, variable

_dtype = dtypes(jax="float32")
birkhoff, oracle = DoublyStochastic(), oracles.DoublyStochastic()


def test_simplex_distances_reach_the_corners(dtype):
    x, y = (
        np.array([[1, 0, 0], [0.5, 0.5, 0]], dtype),
        np.array([[0, 1, 0], [0.2, 0.3, 0.5]], dtype),
    )
    assert_close(Simplex().dist(x, y), 2 * np.arccos(np.sqrt(x * y).sum(axis=1)), 10 * eps(dtype))
    assert all(np.isfinite(grad).all() for grad in gradient(Simplex().dist, x, y))
    assert not Simplex().check_point_on_manifold(x)
    assert_close(Simplex().projx(x), x, 2e-15)
    assert Simplex().check_point_on_manifold(Simplex().projx(x))


def test_a_simplex_of_one_entry_and_a_matrix_of_one(dtype):
    for manifold, x in [(Simplex(), np.ones(1, dtype)), (birkhoff, np.ones((1, 1), dtype))]:
        assert_close(manifold.projx(-3 * x), 1)
        assert_close(manifold.retr(x, manifold.egrad2rgrad(x, x)), 1)
        assert_close(manifold.random_tangent(x), 0)


def test_a_longer_step_towards_the_boundary_never_turns_back(dtype):
    steps = np.geomspace(1e-2, 1e4, 20)[:, None] * [-1, 0.5, 0.5]
    first = array(Simplex().retr(np.array([0.1, 0.4, 0.5], dtype), steps.astype(dtype)))[:, 0]
    assert (np.diff(first[first > 1e-15]) < 0).all()


@pytest.mark.parametrize("n", [4, 40])
def test_balancing_matrices_that_stall_sinkhorn(n, dtype):
    rng, eye = np.random.default_rng(0), np.eye(n)
    blocks, first_column = np.kron(np.eye(2), np.ones((n // 2, n // 2))), np.tile(eye[0], (n, 1))
    hard = [eye, np.tri(n), blocks, first_column, first_column + first_column.T]
    a = np.array(
        [*hard, *np.exp(rng.standard_normal((3, n, n)).T * [1, 5, 30]).T.clip(0, 1e30)], dtype
    )
    x = array(birkhoff.projx(a))
    assert all(oracle.is_point(point.astype("float64"), 20 * eps(dtype)) for point in x)
    assert_close(x[:3], [eye, eye, blocks * 2 / n], 0.6)
    assert_close(x[5], oracle.normalized(a[5].astype("float64")), 20 * eps(dtype))
    u = birkhoff.proju(x, rng.standard_normal(x.shape).astype(dtype))
    for axis in (1, 2):
        assert_close(array(u).sum(axis=axis), 0, 100 * n * eps(dtype))


def test_the_derivative_of_balancing():
    rng = np.random.default_rng(0)
    a, (da, w) = rng.uniform(0.1, 3, (4, 4)), rng.standard_normal((2, 4, 4))
    [grad] = gradient(lambda a: birkhoff.projx(a) * tensor(w), a)
    change = oracle.normalized(a + 1e-6 * da) - oracle.normalized(a - 1e-6 * da)
    assert_close(np.sum(grad * da), np.sum(w * change) / 2e-6, 1e-8)


@slow_to_compile
def test_training_finds_an_assignment_and_a_rare_class():
    cost = np.random.default_rng(0).uniform(size=(6, 6)).astype("float32")
    wanted = np.float32([0.9, 0.099, 0.001])
    plan, p = (
        variable(np.ones((6, 6)), birkhoff, "float32"),
        variable(np.ones(3), Simplex(), "float32"),
    )
    optimizer = RiemannianRMSprop()
    for rate in 0.3 * np.cos(np.linspace(0, np.pi / 2, 300)) ** 2:
        optimizer.learning_rate = rate
        optimizer.apply([cost, -wanted / p.numpy()], [plan, p])
    assert_close(plan.value, np.eye(6)[scipy.optimize.linear_sum_assignment(cost)[1]], 1e-4)
    assert_close(p.value, wanted, rtol=0.02)
    assert int(optimizer.skipped_points) == 0


def test_positive_numbers_across_the_range_of_their_type(dtype):
    tiny, huge = np.array([-0.75, 0.75], dtype) * np.log(np.finfo(dtype).max)
    x, y = np.exp([tiny, huge]), np.exp([huge, tiny])
    assert_close(Positive().dist(x, y), huge - tiny, rtol=4 * eps(dtype))
    assert_close(Positive().exp(x, Positive().log(x, y)), y, rtol=4 * huge * eps(dtype))
    floor = {"float32": 1e-15, "float64": 1e-150}[dtype]
    assert_close(
        Positive().projx(np.array([-1, 0, *x], dtype)), [floor, floor, *x], rtol=eps(dtype)
    )
    assert_close(Positive().retr(x, x / 2), x * np.exp(0.5), rtol=4 * eps(dtype))


def test_the_shortest_step_of_a_positive_number_moves_it(dtype):
    x = np.array([1.9, 3e-20, 7e20], dtype)
    for y in (np.nextafter(x, 0), np.nextafter(x, np.inf)):
        assert_close(Positive().retr(x, y - x), y)


def test_a_saturated_step_has_no_gradient():
    for grad in gradient(Positive().exp, np.float32([1e-10, 1, 1]), np.float32([1, 100, -100])):
        assert_close(grad, 0)
