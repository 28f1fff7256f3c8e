"""A `Solver` converges at a minimum and nowhere else, by tests of its own that it can compile."""

import numpy as np
import pytest
from keras import ops

from riemkit import Solver
from tests.budget import all_slow, beyond_share, beyond_tensorflow_share, share, slow_to_compile
from tests.solvers.problems import METHODS
from tests.solvers.test_second_order import (
    AXES,
    CURVED,
    DEGENERATE,
    FLAT,
    NOT_ISOLATED,
    SPHERE,
    STARTS,
    WEIGHTS,
    quotient,
)
from tests.support import array, assert_close, assert_same


@pytest.mark.parametrize("method", share(METHODS, ["lbfgs"]))
@pytest.mark.parametrize("tol", share([None, 1e-6], [None]))
@slow_to_compile
@beyond_tensorflow_share
def test_a_batch_leaves_its_maxima_and_saddles(method, tol):
    found = Solver(quotient(WEIGHTS), SPHERE, method, tol, batched=True)(STARTS)
    assert array(found.converged).all()
    assert_close(np.abs(array(found.x)), np.tile(AXES[5], (5, 1)), 1e-6)
    assert array(found.iterations)[3] == 0


@beyond_share
def test_a_saddle_is_never_reported_as_converged():
    found = Solver(quotient(WEIGHTS), SPHERE, max_iterations=0)(AXES[4])
    assert not found.converged
    assert "max_iterations" in found.message


@pytest.mark.parametrize("name", CURVED)
@beyond_share
def test_a_maximum_is_left_in_any_metric(name):
    cost, start, manifold, least = CURVED[name]
    found = Solver(cost, manifold)(np.array(start))
    assert found.converged
    assert_close(found.cost, least, 1e-12)


@pytest.mark.parametrize("name", share(DEGENERATE, all_slow(["tiny units"])))
@beyond_tensorflow_share
def test_a_degenerate_start_is_left(name):
    cost, start, least = DEGENERATE[name]
    found = Solver(cost, FLAT)(np.float32(start))
    assert found.converged, found.message
    assert_close(found.cost, least, 1e-6)


@pytest.mark.parametrize("name", NOT_ISOLATED)
@beyond_share
def test_a_minimum_that_is_not_isolated_comes_back_unchanged(name):
    start = np.float32([0.48, 0.64, 0.6])
    found = Solver(*NOT_ISOLATED[name])(start)
    assert found.converged
    assert_same(found.x, start)


@beyond_share
def test_a_minimum_at_0_comes_back_unchanged():
    found = Solver(lambda x: ops.sum(ops.exp(x) - x), FLAT)(np.zeros(3, "float32"))
    assert found.converged
    assert_same(found.x, np.zeros(3, "float32"))


@beyond_share
def test_a_stiff_unknown_does_not_excuse_the_error_of_a_soft_one():
    def cost(x):
        return 1e5 * (x[0] - x[1]) ** 2 + (x[0] + x[1] - 2) ** 2

    found = Solver(cost, FLAT)(np.float32([1.02, 1.019999]))
    assert found.converged, found.message
    assert_close(found.x, [1, 1], 2e-3)
