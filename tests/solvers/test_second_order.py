"""A run converges at a minimum, and nowhere else."""

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from riemkit.solvers.optimality import _review
from tests.budget import all_slow, beyond_share, beyond_tensorflow_share, share, slow_to_compile
from tests.solvers import problems
from tests.solvers.problems import METHODS
from tests.support import array, assert_close, assert_same, only_on, tensor

SPHERE, FLAT = manifolds.Sphere(), manifolds.Euclidean(1)
WEIGHTS, AXES = np.arange(6.0, 0, -1), np.eye(6)
# A maximum, a saddle, a start whose descent ends at a saddle, the minimum, and any point.
STARTS = np.array([AXES[0], AXES[4], [0.6, 0.8, 0, 0, 0, 0], AXES[5], np.full(6, 6**-0.5)])


def quotient(weights, constant=0.0, dtype="float64"):
    weights, constant = tensor(weights, dtype), tensor(constant, dtype)
    return lambda x: ops.sum(weights * x * x, axis=-1) + constant


@pytest.mark.parametrize("method", share(METHODS, ["lbfgs"]))
@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_maximum_or_saddle_is_left(method, tol):
    for start in STARTS[:3]:
        result = minimize(quotient(WEIGHTS), start, SPHERE, method, tol)
        assert result.converged
        assert result.cost == pytest.approx(1, rel=1e-10)
        assert len(result.history) == result.iterations + 1
        assert result.history.cost[0] == pytest.approx(WEIGHTS @ start**2)
        assert np.all(np.diff(result.history.cost) < 1e-14)
    assert_same(minimize(quotient(WEIGHTS), start, SPHERE, method, tol).x, result.x)


@pytest.mark.parametrize(("scale", "constant"), [(1e-12, 0), (1e12, 0), (1, 1e20)])
def test_the_scale_of_the_cost_does_not_hide_a_saddle(scale, constant):
    result = minimize(quotient(scale * WEIGHTS, constant), AXES[4], SPHERE)
    assert result.converged
    assert_close(np.abs(array(result.x)), AXES[5], 1e-6)


def test_a_saddle_is_never_reported_as_converged():
    cost, seen = quotient(WEIGHTS), []
    held = minimize(cost, AXES[0], SPHERE, max_iterations=0)
    assert (held.converged, held.cost) == (False, 6)
    assert "max_iterations" in held.message
    result = minimize(cost, STARTS[2], SPHERE, callback=seen.append)
    assert [r.iterations for r in seen] == list(range(1, result.iterations + 1))
    assert [r.converged for r in seen] == [False] * (len(seen) - 1) + [True]
    assert [r.cost for r in seen] == result.history.cost[1:].tolist()
    stopped = minimize(cost, STARTS[2], SPHERE, callback=lambda r: r.grad_norm < 1e-8)
    assert not stopped.converged
    assert stopped.cost == pytest.approx(5)


@slow_to_compile
@beyond_tensorflow_share
def test_a_batch_leaves_its_saddles_as_each_problem_does_alone():
    together = minimize(quotient(WEIGHTS), STARTS, SPHERE, batched=True)
    assert together.converged.all()
    for i, start in enumerate(STARTS):
        alone = minimize(quotient(WEIGHTS), start, SPHERE)
        assert together.iterations[i] == alone.iterations
        assert_close(array(together.x)[i], alone.x, 1e-9)
        assert_close(together.history.cost[: alone.iterations + 1, i], alone.history.cost, 1e-9)


@slow_to_compile
@beyond_share
def test_the_identity_is_left_where_it_is_the_worst_rotation():
    v = tensor([0.0, 0.0, 1.0], "float32")
    start, group = np.eye(3, dtype="float32"), manifolds.SpecialOrthogonal()
    result = minimize(lambda r: ops.sum(ops.square(r[:, 2] + v)), start, group, "cg")
    assert result.converged
    assert result.cost < 1e-9


class OwnSphere(manifolds.Sphere):
    """A user's manifold, whose operations are traced."""


# The cost, a start at a maximum, its manifold, and the least cost.
CURVED = {
    "a user's": (lambda x: x[0], [1.0, 0.0], OwnSphere(), -1),
    "SPD": (
        lambda x: ops.square(ops.square(ops.trace(x) - 2) - 1),
        np.eye(2),
        manifolds.SPDAffineInvariant(),
        0,
    ),
}


@pytest.mark.parametrize("name", share(CURVED, all_slow(["a user's"])))
@beyond_tensorflow_share
def test_a_maximum_is_left_in_any_metric(name):
    cost, start, manifold, least = CURVED[name]
    result = minimize(cost, np.array(start), manifold, "gradient-descent")
    assert result.converged, result.message
    assert result.cost == pytest.approx(least, abs=1e-12)


# The cost, a start with no gradient, and the least cost.
DEGENERATE = {
    "cubic": (lambda x: x[0] ** 3 + x[0] ** 4 + x[1] ** 2, [0, 0], -27 / 256),
    "shifted cubic": (lambda x: (x[0] - 1) ** 3 + (x[0] - 1) ** 4, [1], -27 / 256),
    "quartic": (lambda x: x[0] ** 6 - x[0] ** 4 + x[1] ** 2, [0, 0], -4 / 27),
    "three factors": (lambda x: ops.square(x[0] * x[1] * x[2] - 1), [0, 0, 0], 0),
    "factorisation": (lambda x: ops.sum(ops.square(ops.outer(x[:2], x[2:]) - 3)), [0] * 5, 0),
    "tiny units": (lambda x: ops.sum(ops.square(ops.square(x * 2.0**30) - 1)), [0, 0], 0),
    "huge units": (lambda x: ops.sum(ops.square(ops.square(x / 2.0**20) - 1)), [0, 0], 0),
    "a tiny start": (lambda x: ops.cos((x[0] + 1) - 1), [1e-12], -1),
    "beside a large unknown": (lambda x: (x[0] - 1e4) ** 2 + ops.cos(x[1]), [1e4, 0], -1),
}


@pytest.mark.parametrize("name", share(DEGENERATE, all_slow(["factorisation"])))
@beyond_tensorflow_share
def test_a_degenerate_start_is_left(name):
    cost, start, least = DEGENERATE[name]
    result = minimize(cost, tensor(start, "float32"), FLAT, "cg")
    assert result.converged, result.message
    assert result.cost == pytest.approx(least, abs=1e-6)


NOT_ISOLATED = {
    "constant": (lambda x: ops.sum(x * x), SPHERE),
    "ring": (lambda x: ops.square(ops.sum(x * x) - 1), FLAT),
    "plane": (lambda x: ops.square(x[0] + x[1] + x[2] - 1.72), FLAT),
}


@pytest.mark.parametrize("name", share(NOT_ISOLATED, all_slow(["ring"])))
@beyond_share
def test_a_minimum_that_is_not_isolated_comes_back_unchanged(name):
    (cost, manifold), start = NOT_ISOLATED[name], np.float32([0.48, 0.64, 0.6])
    for tol in (None, 1e-4):
        result = minimize(cost, start, manifold, "gradient-descent", tol)
        assert (result.converged, result.iterations) == (True, 0)
        assert_same(result.x, start)


@only_on("tensorflow", "jax")  # They take thousands of evaluations.
@pytest.mark.slow
@beyond_tensorflow_share
def test_an_ill_conditioned_problem_reaches_its_minimum_or_says_that_it_has_not():
    scales = tensor(np.geomspace(1, 1e6, 20), "float32")
    for most in (1000, 10_000):
        start = np.zeros(20, "float32")
        result = minimize(
            lambda x: ops.sum(scales * (x - 1) ** 2), start, FLAT, max_iterations=most
        )
        assert result.converged or "ill-conditioned" in result.message
        assert not result.converged or np.abs(array(result.x) - 1).max() < 5e-3
    cost, start = quotient(np.geomspace(1, 1e12, 20)), np.full(20, 20**-0.5)
    result = minimize(cost, start, SPHERE, "trust-region")
    assert result.converged
    assert result.cost == pytest.approx(1, rel=1e-6)


@only_on("torch")  # Compiling would take longer.
def test_a_zero_beside_large_unknowns_is_not_called_ill_conditioned():
    design = np.random.default_rng(1).standard_normal((30, 4)) @ (np.eye(4) + 0.5)
    goal = np.array([1.3e5, 0, -2.1e5, 0])
    a, b = tensor(design, "float32"), tensor(design @ goal, "float32")
    result = minimize(lambda x: ops.sum((ops.sum(a * x, -1) - b) ** 2), np.zeros(4, "f"), FLAT)
    assert result.converged, result.message
    assert_close(result.x, goal, 1)


@only_on("torch")  # Only there is each evaluation a call.
def test_an_ordinary_solve_needs_few_more_evaluations_and_no_review(monkeypatch):
    cost, x0, manifold, *_ = problems.pca(np.random.default_rng(0), "float32")
    calls = []
    monkeypatch.delattr(_review, "Neighbourhood")
    result = minimize(lambda x: calls.append(None) or cost(x), x0, manifold)
    assert result.converged
    assert len(calls) < 1.25 * result.iterations + 20
