"""What the loop does for any method that uses no gradient, shown with a user's own."""

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from riemkit.solvers import Method, Step, select
from tests.support import BACKEND, array, assert_close, tensor

SPHERE, START, GOAL = manifolds.Sphere(), np.array([0.48, 0.64, 0.6]), np.array([2, -1, 2]) / 3


class Compass(Method):
    """Try a step along each axis, and halve its length if none is lower."""

    uses_gradient = False

    def init(self, objective, point):
        return objective.scale.size / 2

    def step(self, objective, point, length):
        best, axes = point, objective.space.tangent_basis(point.x)
        for axis in [*axes, *-axes]:
            end = objective.trial(point, length * axis).point
            best = select(end.cost < best.cost, end, best)
        length = select(best.cost < point.cost, length, length / 2)
        return Step(best, length, has_converged=length <= objective.scale.tol)


def test_a_cost_in_numpy_is_only_called():
    kinds = set()

    def cost(x, goal):
        kinds.update([type(x), type(goal)])
        x -= goal
        return float(np.linalg.norm(x))

    result = minimize(cost, START, SPHERE, Compass(), args=tensor(GOAL, "float64"))
    assert kinds == {np.ndarray}
    assert result.converged
    assert "No gradient was tested" in result.message
    assert "gradient norm" not in repr(result)
    assert_close(result.x, GOAL, 1e-8)
    assert np.isnan([result.grad_norm, *result.history.grad_norm]).all()
    assert (np.diff(result.history.cost) <= 0).all()


def native_cost(x):
    if BACKEND == "torch":
        import torch

        return torch.linalg.norm(x - torch.tensor(GOAL))
    if BACKEND == "jax":
        return ops.norm(x.at[:].add(-tensor(GOAL, "float64")))
    import tensorflow as tf

    return tf.norm(x - tf.constant(GOAL))


@pytest.mark.parametrize(
    "cost",
    [
        lambda x: ops.norm(ops.subtract(ops.sin(x), tensor(np.sin(GOAL), "float64"))),
        lambda x: ops.norm(x - tensor(GOAL, "float64")),
        lambda x: ops.norm(np.eye(3) @ x - GOAL),
        lambda x: float(ops.norm(ops.sin(x) - tensor(np.sin(GOAL), "float64"))),
        native_cost,
    ],
)
def test_a_cost_in_the_backend_keeps_its_precision(cost):
    result = minimize(cost, START, SPHERE, Compass())
    assert result.converged
    assert_close(array(result.x), GOAL, 1e-8)


def test_a_mistake_in_the_cost_is_raised_as_it_is():
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        minimize(lambda x: np.asarray(x)[3], START, SPHERE, Compass())
    with pytest.raises(ValueError, match="must return a scalar"):
        minimize(lambda x: x, START, SPHERE, Compass())
    with pytest.raises(ValueError, match="The cost is not finite at the start"):
        minimize(lambda x: np.nan, START, SPHERE, Compass())
    with pytest.raises(ValueError, match="`x0` is not on the manifold"):
        minimize(lambda x: x[0], 2 * START, SPHERE, Compass())


def test_derivatives_are_ignored():
    unused = dict.fromkeys(["grad", "hessp", "preconditioner"], lambda *_: pytest.fail("called"))
    assert minimize(lambda x: x[0], START, SPHERE, Compass(), tol=1e-3, **unused).tol == 1e-3


@pytest.mark.parametrize("limit", [0, 3])
def test_the_limit_on_iterations(limit):
    result = minimize(lambda x: x[0], START, SPHERE, Compass(), max_iterations=limit)
    assert (result.iterations, len(result.history), result.converged) == (limit, limit + 1, False)
    assert "max_iterations" in result.message


def test_a_method_that_fails_twice_has_stalled():
    starts = []

    class Stuck(Method):
        uses_gradient = False

        def init(self, objective, point):
            starts.append(point.x)
            return ()

        def step(self, objective, point, state):
            return Step(point, has_failed=True)

    assert minimize(lambda x: x[0], START, SPHERE, Stuck()).message.startswith("Stalled")
    assert len(starts) > 1
