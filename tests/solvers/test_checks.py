import math

import numpy as np
import pytest
from keras import ops

from riemkit import check_gradient, check_retraction, manifolds
from tests.budget import beyond_jax_share, dtypes, share
from tests.oracles import BY_NAME, GEOMETRIES
from tests.support import tensor

SPHERE, FLAT, UNIT = manifolds.Sphere(), manifolds.Euclidean(1), [0.48, 0.64, 0.6]
_dtype = dtypes(tensorflow="float32", jax="float64")
pytestmark = beyond_jax_share


def skewed(value, factor):
    """`value`, with its gradient times `factor`."""
    return value + (factor - 1) * (value - ops.stop_gradient(value))


@pytest.mark.parametrize("geometry", share(GEOMETRIES, [BY_NAME["Sphere"]]), ids=repr)
def test_every_geometry_passes_and_a_slightly_wrong_gradient_does_not(geometry, dtype):
    x, goal = geometry.points(np.random.default_rng(0), 2).astype(dtype)

    def cost(x):
        return ops.sum(ops.square((x - tensor(goal)) / geometry.unit))

    assert check_retraction(geometry.manifold, x)
    order, passed = check_gradient(cost, x, geometry.manifold)
    assert passed
    assert order == pytest.approx(2, abs=0.2)
    factor = {"float32": 1.2, "float64": 1.0001}[dtype]
    wrong = check_gradient(lambda x: skewed(cost(x), factor), x, geometry.manifold)
    assert not wrong
    assert 0.9 < wrong.order < 1.5


@pytest.mark.parametrize(
    ("cost", "x", "order"),
    [
        (lambda x: 3 * x[0], [1, 2], math.inf),
        (lambda x: x[0] ** 3, [0, 0], 3),
        (lambda x: ops.sum(ops.sin(x * 2**20)), [1e-6, 2e-6], 2),
        (lambda x: ops.sum(ops.square(x)) + 100 - 105, [1, 2], 2),
        (lambda x: ops.sum(ops.log(x)), [0.01, 0.02], 2),
        (lambda x: ops.abs(x[0]) + x[1], [0, 1], 1),
        (lambda x: x[0] + ops.stop_gradient(x[1]), [1, 1], 1),
    ],
)
def test_the_order_of_special_costs(cost, x, order, dtype):
    check = check_gradient(cost, tensor(x, dtype), FLAT)
    assert check.order == pytest.approx(order, abs=0.1)
    assert check.passed is (order >= 2)


@pytest.mark.parametrize(
    ("manifold", "x"),
    (
        [
            (manifolds.Poincare(), [0.999, 0, 0]),
            (manifolds.Hyperboloid(), [math.cosh(6), math.sinh(6), 0]),
            (manifolds.Simplex(), [1e-6, 0.5, 0.5 - 1e-6]),
            (manifolds.SPDLogCholesky(), [[200, 100], [100, 300]]),
            (manifolds.SPDAffineInvariant(), [[2e-8, 1e-8], [1e-8, 3e-8]]),
            (SPHERE, np.full(10_000, 0.01)),
        ][: share(None, 1)]
    ),
)
def test_the_checks_are_right_at_awkward_points(manifold, x, dtype):
    x, weights = tensor(x, dtype), tensor(np.random.default_rng(0).normal(size=np.shape(x)), dtype)

    def cost(x):
        return ops.sum(weights * x)

    assert check_retraction(manifold, x)
    assert check_gradient(cost, x, manifold)
    assert not check_gradient(lambda x: skewed(cost(x), 1.25), x, manifold)


def test_a_wrong_gradient_does_not_pass_under_a_large_constant():
    for seed in range(4):
        assert not check_gradient(lambda x: 1e5 + skewed(x[0] * x[1], -1), UNIT, SPHERE, seed=seed)
    assert check_gradient(lambda x: ops.sum(x * x), UNIT, SPHERE)  # It is constant.


def test_a_metric_that_does_not_fit_the_gradient_fails():
    class Stretched(manifolds.Sphere):
        def inner(self, x, u, v, keepdims=False):
            return 2 * super().inner(x, u, v, keepdims)

    def cost(x):
        return x["axis"][0] * x["size"]

    x, size = {"axis": UNIT, "size": 2.0}, manifolds.Positive()
    assert check_gradient(cost, x, {"axis": SPHERE, "size": size})
    assert not check_gradient(cost, x, {"axis": Stretched(), "size": size})


@pytest.mark.parametrize(
    ("retraction", "order", "passed"),
    [
        (lambda x, u: SPHERE.projx(x + u), 2, True),
        (lambda x, u: SPHERE.projx(x + 2 * u), 1, False),
        (lambda x, u: -SPHERE.projx(x + u), 0, False),
        (lambda x, u: x + u, math.inf, False),
        (lambda x, u: x + u * math.nan, math.nan, False),
    ],
)
def test_the_order_of_a_users_retraction(retraction, order, passed, dtype):
    class Own(manifolds.Sphere):
        def retr(self, x, u):
            return retraction(x, u)

    check = check_retraction(Own(), tensor(UNIT, dtype))
    assert check.order == pytest.approx(order, abs=0.1, nan_ok=True)
    assert check.passed is passed


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="`x` is not on the manifold"):
        check_retraction(SPHERE, [1.0, 1.0])
    with pytest.raises(ValueError, match="not finite"):
        check_gradient(lambda x: ops.log(-x[0]), UNIT, SPHERE)
    with pytest.raises(ValueError, match="scalar"):
        check_gradient(lambda x: x, UNIT, SPHERE)
