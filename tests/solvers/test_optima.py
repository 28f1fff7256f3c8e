"""Every method reaches minima that are known by other means."""

import itertools

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from riemkit.numerics._complex import real_form
from tests.budget import (
    all_slow,
    beyond_share,
    beyond_tensorflow_share,
    share,
    tensorflow_share,
)
from tests.oracles import DISTINCT_CODE
from tests.solvers import problems
from tests.solvers.problems import METHODS, PROBLEMS
from tests.support import array, assert_close, dtype_of, tensor

FLAT = manifolds.Euclidean(1)
COMPILED = [
    (problems.affine_subspace, "trust-region", "float64"),
    (problems.pca, "lbfgs", "float32"),
    (problems.spd_mean, "gradient-descent", "float64"),
    (problems.synchronisation, "cg", "float64"),
]


EVERY_CASE = list(itertools.product(PROBLEMS, METHODS, ["float32", "float64"]))


@pytest.mark.parametrize(("make", "method", "dtype"), share(EVERY_CASE, COMPILED))
def test_known_minimum(make, method, dtype):
    assert_finds_the_minimum(make, method, dtype)


@pytest.mark.parametrize(
    ("make", "method", "dtype"),
    share(EVERY_CASE[1::2], all_slow(tensorflow_share(COMPILED, COMPILED[:3]))),
)
def test_known_minimum_by_the_loop_on_tensors(make, method, dtype, whole_loop):
    assert_finds_the_minimum(make, method, dtype)


def assert_finds_the_minimum(make, method, dtype):
    cost, x0, manifold, least, error = make(np.random.default_rng(0), dtype)
    result = minimize(cost, x0, manifold, method)
    assert result.converged, result.message
    assert result.grad_norm <= result.tol
    rtol, atol, distance = {"float32": (5e-6, 1e-8, 1e-3), "float64": (1e-9, 1e-15, 1e-6)}[dtype]
    assert result.cost == pytest.approx(least, rel=rtol, abs=atol)
    assert error(result.x) < distance
    assert result.iterations <= (15 if method == "trust-region" else 250)


@pytest.mark.parametrize("method", share(METHODS, all_slow(["trust-region"])))
@pytest.mark.parametrize("geometry", DISTINCT_CODE, ids=repr)
@beyond_tensorflow_share
def test_every_geometry_finds_a_given_point(geometry, method):
    rng, dtype = np.random.default_rng(0), "float32" if method == "cg" else "float64"
    x0, goal = geometry.points(rng, 2).astype(dtype)[:, None]
    is_subspace = isinstance(geometry.manifold, manifolds.Grassmannian)

    def seen(x):
        if isinstance(geometry.manifold, manifolds.ComplexGrassmannian):
            return real_form(x) @ ops.swapaxes(real_form(x), -1, -2)
        if hasattr(geometry.manifold, "to_matrix"):
            return geometry.manifold.to_matrix(x)
        return x @ ops.swapaxes(x, -1, -2) if is_subspace else x

    def cost(x):
        return ops.sum(ops.square(seen(x) - seen(tensor(goal))))

    result = minimize(cost, x0, geometry.manifold, method, tol=1e-4)
    assert result.converged, result.message
    assert dtype_of(result.x) == dtype
    assert geometry.contains(array(result.x), 1e-5)
    assert_close(seen(result.x), seen(tensor(goal)), 5e-4)


def rosenbrock(x):
    return 100 * ops.square(x[1] - x[0] * x[0]) + ops.square(1 - x[0])


# The cost, start, manifold and minimiser.
AWKWARD = {
    "tiny x": (lambda x: rosenbrock(x * 2**20), [0, 0], FLAT, [2**-20] * 2),
    "huge x": (lambda x: ops.sum(ops.square(x / 2**30 - 1)), [0, 0], FLAT, [2**30] * 2),
    "tiny cost": (lambda x: x[0] * 2.0**-40, [0.6, 0.8], manifolds.Sphere(), [-1, 0]),
    "huge cost": (lambda x: x[0] * 2.0**40, [0.6, 0.8], manifolds.Sphere(), [-1, 0]),
    "steep start": (lambda x: ops.sum(ops.cosh(x - 1)), [15, 2], FLAT, [1, 1]),
    "offset": (lambda x: 1e6 + ops.sum(ops.cosh(x - 1)), [2, 3], FLAT, [1, 1]),
    "tiny start": (lambda x: ops.sum(ops.square(x - 1)), [1e-20, 1e-20], FLAT, [1, 1]),
    "stiff": (lambda x: 1e6 * ops.square(x[0] - 1) + ops.square(x[1] - 2), [1, 1.5], FLAT, [1, 2]),
    "NaN nearby": (lambda x: ops.sum(4 * x - ops.log(x)), [9, 3], FLAT, [0.25] * 2),
    "by the rim": (
        lambda x: ops.square(x[0] - 0.875) + ops.square(x[1]),
        [0, 0.999],
        manifolds.Poincare(),
        [0.875, 0],
    ),
    "on the edge": (
        lambda x: x[1] + 2 * x[2] + x[0] / 2,
        [0.2, 0.3, 0.5],
        manifolds.Simplex(),
        [1, 0, 0],
    ),
}


@pytest.mark.parametrize("method", share(METHODS, all_slow(["lbfgs"])))
@pytest.mark.parametrize("name", share(AWKWARD, ["tiny cost", "huge x"]))
@beyond_tensorflow_share
def test_the_default_tolerance_suits_any_units_in_float32(name, method):
    cost, x0, manifold, expected = AWKWARD[name]
    result = minimize(cost, tensor(x0, "float32"), manifold, method)
    assert result.converged, result.message
    # Rosenbrock's valley has a condition number of 2,500.
    assert_close(result.x, expected, (1e-2 if name == "tiny x" else 1e-4) * np.abs(expected).max())


@pytest.mark.parametrize("method", share(METHODS, all_slow(["gradient-descent"])))
@beyond_share
def test_a_large_factor_does_not_excuse_the_gradient_of_a_small_one(method):
    def cost(x):
        return ops.square(x[0][0] - 1e4) + x[1][2] / 128

    result = minimize(cost, ([1e4], [1.0, 0.0, 0.0]), (FLAT, manifolds.Sphere()), method)
    assert result.converged
    assert_close(result.x[1], [0, 0, -1], 1e-5)


POINTS = [manifolds.Sphere(), manifolds.Grassmannian()]


@pytest.mark.parametrize("manifold", share(POINTS, all_slow(POINTS[:1])))
@beyond_tensorflow_share
def test_a_manifold_of_dimension_zero_has_converged(manifold):
    x0 = problems.frame(np.random.default_rng(0), *[3 if manifold.ndims == 2 else 1] * 2)
    result = minimize(lambda x: 7 * ops.sum(x * x), x0, manifold)
    assert (result.converged, result.iterations) == (True, 0)


@pytest.mark.parametrize("method", share(METHODS, all_slow(["trust-region"])))
@beyond_share
def test_a_users_manifold_needs_only_its_projections(method):
    class ZeroSum(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return x - ops.mean(x, axis=-1, keepdims=True)

        def proju(self, x, u):
            return self.projx(u)

    goal = tensor([1.0, 2.0, 6.0])
    result = minimize(lambda x: ops.sum(ops.square(x - goal)), np.zeros(3), ZeroSum(), method)
    assert_close(result.x, [-2, -1, 3], 1e-7)
