"""A run ends at a minimum or says why not, and reports its progress."""

import pickle

import numpy as np
import pytest
from keras import ops

from riemkit import least_squares, manifolds, plot
from tests.budget import beyond_share, share
from tests.solvers.lsq.graphs import FLAT, ring, solve_chain, solve_ring
from tests.support import assert_close, assert_same, tensor

STEPS = np.arange(1.0, 21.0) / 5
# From Moré, Garbow and Hillstrom (1981): the residuals, the start and the least sum of squares.
CLASSICS = {
    "Rosenbrock": (lambda x: ops.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), [-1.2, 1], 0),
    "Brown badly scaled": (
        lambda x: ops.stack([x[0] - 1e6, 5e5 * x[1] - 1, x[0] * x[1] - 2]),
        [1, 1],
        0,
    ),
    "Powell singular": (
        lambda x: ops.stack(
            [x[0] + 10 * x[1], x[2] - x[3], (x[1] - 2 * x[2]) ** 2, (x[0] - x[3]) ** 2]
        ),
        [3, -1, 0, 1],
        0,
    ),
    "Brown and Dennis": (
        lambda x: (
            (x[0] + tensor(STEPS) * x[1] - tensor(np.exp(STEPS))) ** 2
            + (x[2] + x[3] * tensor(np.sin(STEPS)) - tensor(np.cos(STEPS))) ** 2
        ),
        [25, 5, -5, -1],
        85822.2016,
    ),
    "a Jacobian of 0 at the minimum": (lambda x: x * x + 1, [3], 1),
    "not finite beyond 0": (lambda x: ops.log(x) + 5, [10], 0),
}


@pytest.mark.parametrize("name", share(CLASSICS, ["Brown and Dennis", "not finite beyond 0"]))
def test_classic_problems(name):
    function, start, least = CLASSICS[name]
    found = least_squares(function, np.array(start, float), FLAT)
    assert found.converged
    assert 2 * found.cost == pytest.approx(least, rel=1e-8, abs=1e-18)
    assert np.all(np.diff(found.history.cost) <= 1e-12 * found.history.cost[1:] + 1e-18)


UP, WEIGHTS = np.array([[0.0], [0.0], [1.0]]), np.sqrt(np.arange(6.0, 0.0, -1.0))
CRITICAL = {
    "a maximum on a sphere": (lambda x, w: w * x, np.eye(6)[0], manifolds.Sphere(), WEIGHTS, 0.5),
    "a half turn": (lambda r, v: r @ v + v, np.eye(3), manifolds.SpecialOrthogonal(), UP, 0),
    "no Jacobian": (lambda x, y: x[:1] * x[1:] - y, np.zeros(2), FLAT, np.ones(1), 0),
    "reached by symmetry": (
        lambda x, w: w * x,
        np.array([0.6, 0.8, 0, 0, 0, 0]),
        manifolds.Sphere(),
        WEIGHTS,
        0.5,
    ),
}


@pytest.mark.parametrize("name", share(CRITICAL, ["a maximum on a sphere", "reached by symmetry"]))
@pytest.mark.parametrize("dtype", share(["float32", "float64"], ["float64"]))
def test_a_critical_point_that_is_no_minimum_is_left(name, dtype):
    function, start, manifold, data, least = CRITICAL[name]
    found = least_squares(function, start.astype(dtype), manifold, args=data)
    assert found.converged
    assert found.cost == pytest.approx(least, abs=1e-6)


@beyond_share
@pytest.mark.parametrize("function", [lambda x: abs(x - 0.25) + 1, lambda x: ops.sqrt(x) + 1])
def test_a_kink_or_an_edge_is_no_convergence(function):
    found = least_squares(function, np.array([1.3]), FLAT)
    assert found.cost == pytest.approx(0.5, abs=1e-6)
    assert found.message.startswith("Stalled") or found.grad_norm == 0


def solve(**options):
    return solve_ring(*ring(), fixed={"poses": [0]}, **options)


def test_a_tolerance_bounds_the_gradient_until_rounding_does():
    loose, tight, beyond = solve(tol=1e-2), solve(tol=1e-11), solve(tol=0)
    assert loose.converged
    assert loose.tol == 1e-2 >= loose.grad_norm > 1e-11
    assert tight.converged
    assert tight.grad_norm <= 1e-11
    assert not beyond.converged
    assert beyond.message.startswith("Stalled")
    assert beyond.grad_norm < 1e-12


@pytest.mark.parametrize("limit", [0, 2])
def test_the_most_iterations(limit):
    found = solve(max_iterations=limit)
    assert (found.converged, found.iterations, len(found.history)) == (False, limit, limit + 1)
    assert "max_iterations" in found.message
    assert found.grad_norm > found.tol


def test_a_callback_sees_each_iteration_and_can_stop():
    seen = []
    whole = solve(callback=seen.append)
    assert [result.iterations for result in seen] == list(range(1, whole.iterations + 1))
    assert_same([result.cost for result in seen], whole.history.cost[1:])
    stopped = solve(callback=lambda result: result.iterations == 2)
    assert (stopped.converged, stopped.message) == (False, "Stopped by the callback.")
    assert_same(stopped.x["poses"], seen[1].x["poses"])


def test_an_interrupt_carries_the_result():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        solve(callback=interrupt)
    assert caught.value.result.cost == solve(max_iterations=1).cost


def test_progress_has_a_line_for_each_iteration(capsys):
    found = solve(verbose=True)
    heading, *lines, message = capsys.readouterr().out.splitlines()
    table = np.array([line.split() for line in lines], float)
    assert (heading.split()[:2], message) == (["iteration", "cost"], found.message)
    assert_same(table[:, 0], np.arange(found.iterations + 1.0))
    assert_close(table[:, 1], found.history.cost, rtol=1e-8)


def test_a_result_is_drawn_and_pickled():
    from matplotlib.figure import Figure

    found = pickle.loads(pickle.dumps(solve()))
    axes = plot.history(found, field="cost", ax=Figure().add_subplot())
    assert_same(axes.lines[0].get_ydata(), found.history.cost)


def test_the_start_is_left_as_it_was():
    start = np.zeros((4, 2))
    assert solve_chain(x0=start).converged
    assert not start.any()
