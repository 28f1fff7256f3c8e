"""`least_squares` on every geometry, and through the derivative rules of their methods."""

import numpy as np
import pytest
from keras import ops

from riemkit import least_squares, manifolds
from riemkit.solvers import Residuals
from tests.budget import all_slow, share
from tests.oracles import BY_NAME, GEOMETRIES, ONE_OF_EACH
from tests.solvers.lsq.graphs import points
from tests.support import assert_close


def invariants(geometry):
    """A function that tells points apart, and is the same for all representatives of one."""
    manifold, name = geometry.manifold, repr(geometry)
    if hasattr(manifold, "to_matrix"):
        return manifold.to_matrix
    if "ComplexGrassmannian" in name:
        return lambda x: (
            ops.einsum("nikc,njkc->nij", x, x)[..., None] * ops.ones(2, x.dtype)
            + (
                ops.einsum("nik,njk->nij", x[..., 0], x[..., 1])
                - ops.einsum("nik,njk->nij", x[..., 1], x[..., 0])
            )[..., None]
        )
    return (lambda x: x @ ops.swapaxes(x, 1, 2)) if "Grassmannian" in name else lambda x: x


@pytest.mark.parametrize("geometry", share(GEOMETRIES, ONE_OF_EACH[:3]), ids=repr)
def test_points_are_recovered_from_their_differences(geometry, dtype):
    rng, view = np.random.default_rng(0), invariants(geometry)
    truth = geometry.points(rng, 3)
    start = geometry.manifold.retr(truth, geometry.tangents(rng, truth, [0, 0.3, 0.3]))
    seen = np.asarray(view(ops.convert_to_tensor(truth, "float64")))
    i, j = np.array([0, 1, 2]), np.array([1, 2, 0])
    group = Residuals(
        lambda a, b, gap: ops.reshape(view(b) - view(a) - gap, (3, -1)),
        [("x", i), ("x", j)],
        args=(seen[j] - seen[i],),
    )
    x0 = {"x": np.asarray(start, dtype)}
    found = least_squares([group], x0, {"x": geometry.manifold}, fixed={"x": [0]})
    tolerance = 1e-11 if dtype == "float64" else 1e-4
    assert found.converged
    assert found.iterations <= 12
    assert geometry.contains(points(found), 10 * tolerance)
    assert_close(view(found.x["x"]), seen, tolerance * abs(seen).max())


WITH_RULES = ["SPDAffineInvariant", "SpecialOrthogonal", "Stiefeleuclidean-polar", "Poincare-5.0"]


@pytest.mark.parametrize("name", all_slow(share(WITH_RULES, WITH_RULES[:1])))
def test_distances_as_residuals_give_the_midpoint(name):
    """Their Jacobians have rank 1, so most of the curvature is not in JᵀJ."""
    geometry, rng = BY_NAME[name], np.random.default_rng(0)
    manifold, a = geometry.manifold, geometry.points(rng, 1)
    ends = np.concatenate([a, np.asarray(manifold.exp(a, geometry.tangents(rng, a, 0.8)))])
    start = {"mean": np.asarray(manifold.retr(a, geometry.tangents(rng, a, 0.3)))}
    group = Residuals(lambda x, y: manifold.dist(x, y)[:, None], [("mean", [0, 0])], args=ends)
    found = least_squares([group], start, {"mean": manifold})
    assert found.converged
    assert found.cost == pytest.approx(0.4**2, rel=1e-9)
    assert_close(manifold.dist(found.x["mean"], ends), [0.4, 0.4], 1e-5)


def test_a_manifold_of_the_user():
    class ZeroSum(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return x - ops.sum(x, axis=-1, keepdims=True) / 4

        def proju(self, x, u):
            return self.projx(u)

    seen = np.random.default_rng(0).normal(size=(3, 4))
    group = Residuals(lambda x, y: x - y, [("x", [0, 1, 2])], args=seen)
    found = least_squares([group], {"x": np.zeros((3, 4))}, {"x": ZeroSum()})
    assert_close(points(found), seen - seen.mean(axis=1, keepdims=True), 1e-12)


def test_the_dense_form_takes_a_tree_of_arrays():
    goal = np.array([3.0, 0.0, 4.0])
    start = {"unit": np.array([0.0, 1.0, 0.0]), "rest": (np.array(1.0),)}
    spaces = {"unit": manifolds.Sphere(), "rest": (manifolds.Positive(),)}
    found = least_squares(lambda x, y: x["rest"][0] * x["unit"] - y, start, spaces, args=goal)
    assert_close(found.x["unit"], goal / 5, 1e-12)
    assert_close(found.x["rest"][0], 5, 1e-12)
