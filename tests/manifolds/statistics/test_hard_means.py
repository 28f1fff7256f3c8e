"""Means that a plain descent gets wrong: local minima, saddles, and points that it cannot reach."""

import numpy as np
import pytest

from riemkit import frechet_mean, layers, manifolds
from riemkit.manifolds.statistics import _karcher
from tests.budget import (
    beyond_jax_share,
    beyond_share,
    dtypes,
    share,
    slow_to_compile,
    tensorflow_share,
)
from tests.support import (
    array,
    assert_close,
    assert_refused,
    assert_same,
    compiled,
    eps,
    tensor,
    without_numpy_route,  # noqa: F401
)

dtype = dtypes(tensorflow="float32", jax="float32")
SPHERE, BALL, SHEET = manifolds.Sphere(), manifolds.Poincare(), manifolds.Hyperboloid()


def on_circle(angles):
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def turn(angles):
    return np.stack([on_circle(angles), on_circle(angles + np.pi / 2)], axis=-1)


def motion(angles):
    matrices = np.zeros((*angles.shape, 3, 3)) + np.eye(3)
    matrices[..., :2, :2] = turn(angles)
    return matrices


# A manifold, and its point at an angle.
CIRCLES = [
    (SPHERE, on_circle),
    (manifolds.SpecialOrthogonal(), turn),
    (manifolds.SpecialEuclidean(), motion),
    (manifolds.Stiefel("canonical"), lambda angles: on_circle(angles)[..., None]),
    (manifolds.Stiefel(), lambda angles: turn(angles) * [1, -1]),
    (manifolds.Grassmannian(), lambda angles: on_circle(angles / 2)[..., None]),
    (
        manifolds.Product((SPHERE, (2, 2))),
        lambda a: np.concatenate([on_circle(a), on_circle(-a)], -1),
    ),
]


@pytest.mark.parametrize(("manifold", "point"), share(CIRCLES, CIRCLES[:1]))
@pytest.mark.parametrize("dtype", tensorflow_share(["float32", "float64"], ["float32"]))
def test_the_mean_on_a_circle_is_the_global_one(manifold, point, dtype):
    rng = np.random.default_rng(0)
    angles, weights = rng.uniform(-np.pi, np.pi, (7, 100)), rng.uniform(0.1, 1, (7, 100))
    weights[:, :50], weights[0, 75:] = 1, 0
    grid = np.linspace(-np.pi, np.pi, 4001)[:, None, None]
    costs = np.sum(weights * np.angle(np.exp(1j * (angles - grid))) ** 2, axis=1)
    expected = point(grid[costs.argmin(axis=0), 0, 0]).astype(dtype)
    mean = compiled(lambda x: frechet_mean(manifold, x, weights))(tensor(point(angles), dtype))
    assert_close(manifold.dist(mean, expected), 0, 2e-3)


def equator(size, count=3):
    return np.pad(on_circle(2 * np.pi * np.arange(count) / count), [(0, 0), (0, size - 2)])


def half_turns():
    return np.array([2 * np.outer(axis, axis) - np.eye(3) for axis in equator(3)])


@pytest.mark.parametrize("size", share([3, 200], [3]))
def test_the_mean_of_a_triangle_on_the_equator_is_a_pole(size, dtype):
    points = tensor(np.stack([equator(size)] * 2, axis=1), dtype)
    means = array(frechet_mean(SPHERE, points))
    assert_close(means[:, :2], 0, 100 * eps(dtype))
    assert_close(means[0], means[1], 100 * eps(dtype))


SYMMETRIC = [
    (manifolds.Grassmannian(), np.eye(3)[:2, :, None].repeat(2, axis=0)),
    (manifolds.Grassmannian(), np.pad(equator(2), [(0, 0), (0, 1)])[..., None]),
    (manifolds.Stiefel(), equator(3)[..., None]),
    (manifolds.Stiefel(), np.stack([equator(5), np.eye(5)[[4] * 3]], axis=-1)),
    (manifolds.SpecialOrthogonal(), half_turns()),
    (manifolds.SpecialOrthogonal(), motion(2 * np.pi * np.arange(3) / 3)),
    (manifolds.Product((SPHERE, 3), (BALL, 1)), equator(4)),
    (SPHERE, equator(3, 8)),
    (SPHERE, np.concatenate([np.eye(4), -np.eye(4)])),
    (SPHERE, on_circle(np.array([-1.7, 0, 1.7]) * 1.19) @ np.eye(2, 3)),
]


@slow_to_compile
@beyond_share
@pytest.mark.parametrize(("manifold", "points"), share(SYMMETRIC, SYMMETRIC[4:5]))
def test_no_short_step_lowers_the_cost_of_symmetric_points(manifold, points, dtype):
    mean = manifold.projx(array(frechet_mean(manifold, tensor(points, dtype))).astype("float64"))
    basis = array(manifold.tangent_basis(mean))
    directions = np.concatenate(
        [np.eye(len(basis)), np.random.default_rng(0).normal(size=(20, len(basis)))]
    )
    near = array(manifold.exp(mean, 0.02 * np.tensordot(directions, basis, 1)))
    costs = array(manifold.dist2(near[:, None], points)).sum(axis=1)
    assert costs.min() > array(manifold.dist2(mean, points)).sum() - 1e-6


def far_out(depth, angle):
    return [np.cosh(depth), *(np.sinh(depth) * on_circle(angle))]


@slow_to_compile
@beyond_jax_share
@pytest.mark.parametrize(
    ("manifold", "point"), [(SHEET, far_out(20, 0.7)), (BALL, (1 - 3e-7) * on_circle(0.7))]
)
def test_a_point_far_out_is_its_own_mean(manifold, point):
    x = tensor([point, point], "float32")
    assert_same(frechet_mean(manifold, x), x[0])
    assert_close(layers.FrechetPooling(manifold)(x[None]), x[:1], 0, 1e-6)


@slow_to_compile
@beyond_jax_share
@pytest.mark.parametrize(
    ("manifold", "points"),
    [
        (SHEET, [far_out(20, 0.7), far_out(19, 0.7)]),
        (BALL, [[1 - 2e-7, 0], [1 - 1e-6, 0]]),
    ],
)
def test_a_mean_that_the_dtype_cannot_find_is_refused(manifold, points):
    x = tensor(points, "float32")
    assert_refused(lambda x: frechet_mean(manifold, x), x, match="did not converge.*float64")
    with pytest.raises(ValueError, match="did not converge"):
        layers.FrechetPooling(manifold)(x[None])


@beyond_jax_share
def test_a_search_that_runs_out_of_rounds_is_refused(monkeypatch):
    class Ball(manifolds.Poincare):  # The solver of a built-in class is traced only once.
        pass

    monkeypatch.setattr(_karcher, "_MAX_ITERATIONS", 2)
    with pytest.raises(ValueError, match="did not converge"):
        frechet_mean(Ball(), [[0.9, 0.0], [0.0, 0.9], [0.1, 0.1]])


OFF = [
    (manifolds.SPDLogEuclidean(), np.eye(2), np.diag([1, 0])),
    (manifolds.SPDAffineInvariant(), np.eye(2), np.diag([1, 0])),
    (manifolds.SPDBuresWasserstein(), np.eye(2), np.diag([1, -1])),
    (manifolds.SpecialOrthogonal(), np.eye(2), np.diag([1, -1])),
    (manifolds.Positive(), 1, 0),
    (manifolds.Simplex(), [0.5, 0.5], [1, 1]),
    (SPHERE, [1, 0, 0], [0, 2, 0]),
    (BALL, [0, 0], [1.5, 0]),
    (manifolds.Euclidean(), 0, np.inf),
]


@pytest.mark.parametrize(("manifold", "good", "bad"), share(OFF, OFF[:1]))
def test_a_point_off_the_manifold_is_named_unless_it_has_no_weight(manifold, good, bad):
    points = tensor([good, bad], "float32")
    assert_refused(lambda x: frechet_mean(manifold, x), points, match=r"`points\[1\]`")
    assert_close(frechet_mean(manifold, points, [1, 0]), good, 1e-6)


@beyond_jax_share
@slow_to_compile
def test_matrices_of_very_different_sizes():
    points = np.array([1e-26 * np.diag([1, 4]), np.diag([9, 1])], "float32")
    mean = frechet_mean(manifolds.SPDAffineInvariant(), points)
    assert_close(mean * 1e13, np.diag([3, 2]), 2e-5)
