"""A gradient that lacks a part of the cost is refused, and a rough but right one is not."""

import numpy as np
import pytest
import scipy.sparse
from keras import ops

from riemkit import manifolds, minimize
from tests.budget import (
    all_slow,
    beyond_share,
    beyond_tensorflow_share,
    share,
    slow_to_compile,
    tensorflow_share,
)
from tests.solvers.problems import METHODS
from tests.support import BACKEND, tensor

pytestmark = pytest.mark.filterwarnings("ignore:minimize cannot compile", "ignore:Converting a")
FLAT, DIAGONAL = manifolds.Euclidean(1), np.arange(1.0, 21)
REMEDY = "gradient of `cost`.*NumPy.*keras.ops"


def squares(x):
    return ops.sum(ops.square(x))


def lost(value):
    return ops.stop_gradient(value)


@pytest.mark.parametrize("method", share(METHODS, ["lbfgs"]))
def test_a_scipy_matrix_cuts_the_gradient(method):
    matrix, calls = scipy.sparse.diags(DIAGONAL), []

    def cost(x):
        calls.append(None)
        image = matrix @ (x.detach().numpy() if BACKEND == "torch" else x)
        return ops.sum(x * tensor(image)) / 2 - ops.sum(x)

    with pytest.raises(ValueError, match=REMEDY):
        minimize(cost, np.zeros(20), FLAT, method)
    assert len(calls) < 5000  # Not a whole run of failing line searches.


# Each starts at (1, 2).
WRONG = {
    "float": lambda x: squares(x) + float(x[0]),
    "NumPy": lambda x: squares(x) + tensor(np.sin(ops.convert_to_numpy(x)).sum()),
    "0 at the start": lambda x: squares(x) + lost(squares(x - tensor([1.0, 2.0]))),
    "a hidden maximum": lambda x: squares(x - 1) + lost(squares(x - 1) ** 2 - 2 * squares(x - 1)),
    "a small part": lambda x: squares(x - 3) + lost(x[0]) / 1024,
    "beside a constant": lambda x: 2.0**30 + squares(x - 3) + lost(x[0]),
    "in tiny units": lambda x: (squares(x - 3) + lost(x[0])) / 2.0**40,
    "the sign": lambda x: ops.sum(2 * lost(x * x) - x * x),
    "beside a stiff one": lambda x: 1e4 * ops.square(x[0] - 1) + 2 * lost(x[1] ** 2) - x[1] ** 2,
}


@slow_to_compile
@pytest.mark.parametrize(
    "name", share(WRONG, tensorflow_share(["float", "0 at the start"], ["float"]))
)
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_a_lost_part_is_refused(name, tol):
    with pytest.raises(ValueError, match=REMEDY):
        minimize(WRONG[name], np.array([1.0, 2.0]), FLAT, "gradient-descent", tol, 40)


@slow_to_compile
@beyond_tensorflow_share
def test_problems_of_a_batch_that_depend_on_each_other_are_refused():
    def cost(x):
        return ops.sum(ops.square(x - 1), axis=-1) + ops.sum(x)

    with pytest.raises(ValueError, match="its own problem alone"):
        minimize(cost, np.float32([[1, 2], [3, 4]]), FLAT, "gradient-descent", None, 9, None, True)


def _residuals(x):
    rng = np.random.default_rng(0)
    return tensor(rng.standard_normal((50, 2)), "float32") @ x[:, None] - 0.5


ROUGH = {
    "abs": lambda x: ops.sum(ops.abs(_residuals(x))),
    "relu": lambda x: ops.sum(ops.relu(_residuals(x) + 1)) + squares(x),
    "max": lambda x: ops.max(ops.abs(_residuals(x))),
    "cancellation": lambda x: (squares(x - 3) + 4096) - 4096 + ops.sum(x),
    "half precision": lambda x: ops.cast(squares(ops.cast(x, "float16") - 3), "float32") + x[0],
    "ripples": lambda x: squares(x) + ops.sum(ops.sin(4096 * x)) / 64,
    "a harmless stop": lambda x: ops.log(ops.sum(ops.exp(x * x - lost(x[0])))) + lost(x[0]),
}


@pytest.mark.parametrize("name", share(ROUGH, all_slow(["abs"])))
@beyond_share
def test_a_rough_cost_is_not_accused(name):
    for most in (0, 3, 25):
        result = minimize(ROUGH[name], np.float32([1, 2]), FLAT, "gradient-descent", None, most)
    assert result.cost < result.history.cost[0]


@slow_to_compile
@beyond_tensorflow_share
def test_a_tiny_start_that_the_cost_adds_to_one_is_not_accused():
    start = np.float32([1e-10, 2e-10])
    result = minimize(lambda x: ops.sum(ops.exp(x) - 1 - x), start, FLAT, "gradient-descent")
    assert result.converged
    assert np.abs(ops.convert_to_numpy(result.x)).max() < 1e-6
