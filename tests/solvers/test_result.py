"""A result tells the truth, however the run ends."""

import collections
import re

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from tests.budget import beyond_tensorflow_share, share, slow_to_compile
from tests.solvers.problems import METHODS, frame
from tests.support import array, assert_close, assert_same, dtype_of, tensor

SPHERE, FLAT = manifolds.Sphere(), manifolds.Euclidean(1)
BASIS = frame(np.random.default_rng(0), 6, 6)
MATRIX, START = BASIS * np.arange(1.0, 7) @ BASIS.T, BASIS @ np.full(6, 6**-0.5)
each_method = pytest.mark.parametrize("method", share(METHODS, ["cg"]))


def rayleigh(x):
    return ops.sum(x * ops.sum(tensor(MATRIX) * x, axis=-1))


def assert_truthful(result):
    x = array(result.x)
    assert_close(np.linalg.norm(x), 1, 1e-15)
    assert_close(result.cost, x @ MATRIX @ x, 1e-14)
    assert_close(result.grad_norm, 2 * np.linalg.norm(MATRIX @ x - result.cost * x), 1e-14)
    assert result.converged == (result.grad_norm <= result.tol)
    assert len(result.history) == result.iterations + 1
    assert result.history[-1].item() == (result.cost, result.grad_norm)
    assert np.all(np.diff(result.history.cost) < 1e-14)


@each_method
def test_it_stops_at_the_first_iteration_within_tol_or_at_the_limit(method):
    whole = minimize(rayleigh, START, SPHERE, method, tol=1e-5)
    assert_truthful(whole)
    assert (whole.converged, whole.tol) == (True, 1e-5)
    assert whole.history.grad_norm[:-1].min() > 1e-5
    for most in (0, 2):
        part = minimize(rayleigh, START, SPHERE, method, tol=1e-5, max_iterations=most)
        assert_truthful(part)
        assert (part.converged, part.iterations) == (False, most)
        assert "max_iterations" in part.message
        assert np.array_equal(part.history, whole.history[: most + 1])
    assert minimize(rayleigh, START, SPHERE, method, 1e-5, whole.iterations).converged


@each_method
def test_a_start_at_the_optimum_is_returned_as_it_is(method):
    result = minimize(rayleigh, BASIS[:, 0], SPHERE, method)
    assert (result.converged, result.iterations) == (True, 0)
    assert_same(result.x, BASIS[:, 0])


@each_method
@pytest.mark.parametrize("start", [START, BASIS[:, 0]])
def test_past_what_the_dtype_resolves_it_stalls_at_the_optimum(method, start):
    result = minimize(rayleigh, start, SPHERE, method, tol=1e-30)
    assert_truthful(result)
    assert result.message.startswith("Stalled: no step")
    assert result.grad_norm < 1e-13
    assert result.iterations < 200


@each_method
def test_a_callback_sees_each_iteration_and_may_stop_the_run(method):
    seen, plain = [], minimize(rayleigh, START, SPHERE, method)
    watched = minimize(rayleigh, START, SPHERE, method, callback=seen.append)
    assert_same(watched.x, plain.x)
    assert [result.iterations for result in seen] == list(range(1, plain.iterations + 1))
    assert [result.cost for result in seen] == plain.history.cost[1:].tolist()
    assert (seen[0].message, seen[-1].converged) == ("Running.", True)
    assert_truthful(seen[1])

    def by_raising(result):
        if result.iterations == 2:
            raise StopIteration

    for callback in (by_raising, lambda result: result.iterations == 2):
        stopped = minimize(rayleigh, START, SPHERE, method, callback=callback)
        assert (stopped.converged, stopped.message) == (False, "Stopped by the callback.")
        assert_same(stopped.x, seen[1].x)
    assert minimize(rayleigh, START, SPHERE, method, callback=lambda r: r.cost).converged
    with pytest.raises(ZeroDivisionError):
        minimize(rayleigh, START, SPHERE, method, callback=lambda _: 1 / 0)
    assert_same(minimize(rayleigh, START, SPHERE, method).x, plain.x)


def test_it_prints_only_when_asked(capsys):
    minimize(rayleigh, START, SPHERE, "cg")
    assert not capsys.readouterr().out
    result = minimize(rayleigh, START, SPHERE, "cg", verbose=True)
    *_, progress, message = capsys.readouterr().out.splitlines()
    assert progress.startswith(f"cg: iteration {result.iterations}, cost 1, gradient norm")
    assert message == result.message
    assert message in repr(result)


HOPELESS = {
    "NaN downhill": (lambda x: ops.sum(ops.square(x + 1)) + 0 * ops.sqrt(x[0]), "not finite"),
    "kinks": (lambda x: ops.sum(ops.abs(x - 0.25)) + ops.abs(ops.sum(x)) / 3, "smooth|max_it"),
    "no minimum": (lambda x: -ops.sum(ops.exp(x)), "Stalled"),
}


@pytest.mark.parametrize("method", share(METHODS, ["lbfgs"]))
@pytest.mark.parametrize("name", share(HOPELESS, ["NaN downhill"]))
@beyond_tensorflow_share
def test_a_hopeless_cost_gives_its_best_point_and_the_reason(name, method):
    cost, reason = HOPELESS[name]
    result = minimize(cost, [1.0, 2.0], FLAT, method, max_iterations=120)
    assert not result.converged
    assert re.search(reason, result.message)
    assert np.isfinite([*array(result.x), result.cost, result.grad_norm]).all()
    assert result.cost == pytest.approx(float(cost(result.x)), rel=1e-5)
    assert result.cost == pytest.approx(result.history.cost.min(), rel=1e-3)
    assert result.cost < result.history.cost[0] - 1


@slow_to_compile
def test_the_point_keeps_its_form_and_takes_the_widest_dtype():
    Pair = collections.namedtuple("Pair", "axis rest")

    def cost(x):
        assert (type(x["pair"]), type(x["pair"].rest)) == (Pair, list)
        return (
            ops.square(x["scale"] - 3) - x["pair"].axis[1] + ops.sum(ops.square(x["pair"].rest[0]))
        )

    pair = Pair(tensor([0.6, 0.8], "float32"), [tensor([1.0, 2.0], "float64")])
    x0 = {"scale": 1.0, "pair": pair, "unused": [5.0]}
    geometry = {"pair": (SPHERE, [FLAT]), "unused": FLAT, "scale": manifolds.Positive()}
    x = minimize(cost, x0, geometry, "gradient-descent").x
    assert list(x) == list(x0)
    assert dtype_of(x["pair"].axis) == "float64"
    found = [x["scale"], x["pair"].axis, x["pair"].rest[0], x["unused"]]
    for part, expected in zip(found, [3, [0, 1], [0, 0], [5]], strict=True):
        assert_close(part, expected, 1e-7)
