"""Methods are values with options, and a user can write another."""

import pickle

import numpy as np
import pytest
import scipy.optimize
from keras import ops

from riemkit import manifolds, minimize
from riemkit.solvers import (
    LBFGS,
    ConjugateGradient,
    GradientDescent,
    Method,
    Step,
    TrustRegion,
    line_search,
    select,
)
from tests.solvers import problems
from tests.support import array, assert_close, assert_same

FLAT, SPHERE = manifolds.Euclidean(1), manifolds.Sphere()
RULES = ["hestenes-stiefel", "polak-ribiere", "fletcher-reeves", "liu-storey", "hager-zhang"]
SCALES = np.geomspace(1, 1000, 12)


def quadratic(method, start=None, **options):
    """`Σ s (x − 1)² / 2`, whose Hessian has the eigenvalues `SCALES`."""
    return minimize(
        lambda x: SCALES @ (x - 1) ** 2 / 2,
        np.zeros(12) if start is None else start,
        FLAT,
        method,
        grad=lambda x: SCALES * (x - 1),
        **options,
    )


def test_a_name_stands_for_the_default_value():
    values = [GradientDescent(), ConjugateGradient(), LBFGS(), TrustRegion()]
    for name, value in zip(problems.METHODS, values, strict=True):
        assert np.array_equal(quadratic(name).history, quadratic(value).history)
        assert {pickle.loads(pickle.dumps(value))} == {value}
    assert LBFGS(np.int64(20)) == LBFGS(memory=20) != LBFGS()


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: LBFGS(0), ValueError, "LBFGS: `memory` must be a positive integer; got 0"),
        (lambda: LBFGS(2.5), ValueError, "`memory`"),
        (lambda: LBFGS(curvature=1e-9), ValueError, "`curvature`"),
        (lambda: GradientDescent(sufficient_decrease=0), ValueError, "`sufficient_decrease`"),
        (lambda: ConjugateGradient("HestenesStiefel"), ValueError, "`beta`.*hestenes-stiefel"),
        (lambda: TrustRegion(max_radius=np.nan), ValueError, "`max_radius`"),
        (lambda: TrustRegion(initial_radius=2, max_radius=1), ValueError, "`initial_radius`"),
        (lambda: TrustRegion(initial_radius=np.inf), ValueError, "`initial_radius`"),
        (lambda: TrustRegion(max_inner_iterations=0), ValueError, "`max_inner_iterations`"),
        (lambda: TrustRegion(acceptance=0.5), ValueError, "`acceptance`"),
        (lambda: quadratic(LBFGS), TypeError, r"as in LBFGS\(\)"),
    ],
)
def test_a_bad_option_is_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_a_longer_memory_takes_fewer_iterations():
    counts = [quadratic(LBFGS(memory), tol=1e-8).iterations for memory in (1, 6, 40)]
    assert counts[0] > counts[1] > 1.5 * counts[2]


@pytest.mark.parametrize("rule", RULES)
def test_with_exact_searches_each_rule_is_the_linear_method(rule):
    """The k-th iterate then minimises the cost over the k-th Krylov subspace."""
    costs = quadratic(
        ConjugateGradient(rule, curvature=1e-8, sufficient_decrease=1e-9)
    ).history.cost
    for k in range(1, 6):
        basis = np.linalg.qr(SCALES[:, None] ** np.arange(1, k + 1))[0]
        best = basis @ np.linalg.solve(basis.T * SCALES @ basis, basis.T @ SCALES)
        assert costs[k] == pytest.approx(SCALES @ (best - 1) ** 2 / 2, rel=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_finds_a_subspace(rule):
    cost, x0, manifold, least, _ = problems.pca(np.random.default_rng(0), "float64")
    result = minimize(cost, x0, manifold, ConjugateGradient(rule))
    assert result.converged
    assert result.iterations < 100
    assert result.cost == pytest.approx(least, rel=1e-12)


def test_the_trust_region_keeps_to_its_radii_and_its_count_of_products():
    points, products = [np.zeros(12)], []
    result = quadratic(
        TrustRegion(initial_radius=0.01, max_radius=0.25, max_inner_iterations=9),
        hessp=lambda _, u: products.append(len(points)) or SCALES * u,
        callback=lambda so_far: points.append(so_far.x),
    )
    lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
    assert result.converged
    assert_close(lengths[:3], [0.01, 0.02, 0.04], 1e-12)
    assert lengths.max() == pytest.approx(0.25)
    assert np.bincount(products)[2:].max() == 9


class Newton(Method):
    """It is written for NumPy, with a loop and a branch in Python."""

    uses_hessian = True

    def step(self, objective, point, state):
        hessian = np.array([objective.hessian(point, u) for u in np.eye(len(point.x))])
        if np.linalg.eigvalsh(hessian)[0] <= 0:
            hessian = np.eye(len(point.x))
        found = line_search(objective, point, -np.linalg.solve(hessian, point.gradient))
        return Step(found.point, has_failed=found.has_failed)


def test_a_users_method_gets_numpy_arrays_and_exact_hessians(whole_loop):
    def rosenbrock(x):
        return ops.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start, seen = np.array([1.01, 1.02, 1.03]), []
    result = minimize(rosenbrock, start, FLAT, Newton(), callback=seen.append)
    hessian, gradient = scipy.optimize.rosen_hess(start), scipy.optimize.rosen_der(start)
    assert_close(seen[0].x, start - np.linalg.solve(hessian, gradient), 1e-13)
    assert result.converged
    assert_close(result.x, np.ones(3), 1e-8)


class Halving(Method):
    """It has a state, rejects some steps, and branches with `select`."""

    def init(self, objective, point):
        return {"rate": 16 / point.grad_norm}

    def step(self, objective, point, state):
        end = objective.trial(point, -state["rate"] * point.gradient).point
        falls = end.cost <= point.cost - state["rate"] * point.grad_norm**2 / 4
        return select(falls, (end, state), (point, {"rate": state["rate"] / 2}))


def test_a_users_method_solves_a_batch_as_it_does_each_problem():
    goals = np.random.default_rng(0).normal(size=(20, 3))
    start = np.tile([1.0, 0, 0], (20, 1))

    def solve(x0, goal, **options):
        cost = lambda x, goal: -ops.sum(x * goal, axis=-1)  # noqa: E731
        return minimize(cost, x0, SPHERE, Halving(), 1e-5, args=(goal,), **options)

    together, alone = solve(start, goals, batched=True), solve(start[3], goals[3])
    assert together.converged.all()
    assert_close(together.x, goals / np.linalg.norm(goals, axis=1, keepdims=True), 1e-4)
    assert together.iterations[3] == alone.iterations
    assert_close(array(together.x)[3], alone.x, 1e-12)


def test_a_method_that_gets_nowhere_stalls():
    class Idle(Method):
        def step(self, objective, point, state):
            return Step(point)

    result = quadratic(Idle())
    assert result.message.startswith("Stalled")
    assert_same(result.x, np.zeros(12))
