import functools

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import frechet_mean, manifolds
from tests.budget import beyond_jax_share, beyond_share, dtypes, jax_share, share, slow_to_compile
from tests.oracles import BY_NAME, having
from tests.support import (
    BACKEND,
    array,
    assert_close,
    compiled,
    dtype_of,
    eps,
    gradient,
    only_on,
    tensor,
    without_numpy_route,  # noqa: F401
)

dtype = dtypes(tensorflow="float32", jax="float64")
BALL, SHEET, SPD = manifolds.Poincare(), manifolds.Hyperboloid(), manifolds.SPDAffineInvariant()
# The two other ways to a Hessian are in the tests of layers.
OF_NOTE = [BY_NAME[name] for name in ("Grassmannian", "SPDLogEuclidean", "Product")]


def pull(manifold, mean, points, weights):
    """|Σ w log(mean, x)|, in float64. `log` has tests of its own."""
    mean, points = (manifold.projx(array(z).astype("float64")) for z in (mean, points))
    logs = array(manifold.log(mean, points))
    return float(manifold.norm(mean, np.tensordot(weights / weights.sum(), logs, 1)))


@pytest.mark.parametrize(
    "geometry", share(having("log"), jax_share(OF_NOTE, [BY_NAME["Sphere"]])), ids=repr
)
def test_the_mean_is_stationary_and_its_gradient_equals_finite_differences(geometry, dtype):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    x = geometry.points(rng, 1)
    points = np.concatenate([x, geometry.others(rng, np.repeat(x, 4, axis=0))])
    if "Stiefel" in repr(geometry):  # Its `log` is local.
        points = geometry.each("exp", x.repeat(5, 0), geometry.tangents(rng, x.repeat(5, 0), 0.6))
    weights, cotangent = rng.uniform(0.5, 2, 5), rng.standard_normal(geometry.shape)
    mean = frechet_mean(manifold, tensor(points, dtype), weights)
    assert dtype_of(mean) == dtype
    assert manifold.check_point_on_manifold(mean)
    assert pull(manifold, mean, points, weights) < 40 * eps(dtype) * geometry.unit

    def loss(points, weights):
        mean = frechet_mean(manifold, points, weights)
        return ops.sum(mean * tensor(cotangent, dtype_of(mean)))

    grads = gradient(loss, points.astype(dtype), weights.astype(dtype))
    u, w = geometry.tangents(rng, points, geometry.unit), rng.standard_normal(5)
    ahead, behind = (
        float(loss(geometry.each("exp", points, t * u), weights + t * w)) for t in (1e-6, -1e-6)
    )
    tolerance = {"float32": 2e-5, "float64": 1e-7}[dtype] * geometry.unit
    assert_close(np.sum(grads[0] * u) + grads[1] @ w, (ahead - behind) / 2e-6, tolerance)


@slow_to_compile
@pytest.mark.parametrize(
    "geometry", share(having("log"), [BY_NAME["Sphere"], *jax_share(OF_NOTE[1:], [])]), ids=repr
)
def test_equal_points_are_their_own_mean_and_share_its_gradient(geometry, dtype):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    x = geometry.points(rng, 1)
    points, tolerance = x.repeat(4, axis=0).astype(dtype), 60 * eps(dtype)
    assert_close(frechet_mean(manifold, points), x[0], tolerance * geometry.unit)
    u, cotangent = geometry.tangents(rng, x)[0], rng.standard_normal(geometry.shape)
    (grad,) = gradient(lambda x: frechet_mean(manifold, x) * tensor(cotangent, dtype), points)
    assert_close(np.sum(grad[1] * u), np.sum(cotangent * u) / 4, tolerance)


@beyond_jax_share
@pytest.mark.parametrize("scale", [1, 1e-24, 1e20])
def test_commuting_matrices_have_the_geometric_mean_in_any_units(scale):
    points = scale * np.array([np.diag([np.e**2, 1]), np.eye(2)], "float32")
    assert_close(frechet_mean(SPD, points) / scale, np.diag([np.e, 1]), 2e-6)


@pytest.mark.parametrize("manifold", share([BALL, SHEET, SPD], [BALL]), ids=repr)
@beyond_jax_share
def test_it_converges_where_a_unit_step_diverges(manifold, dtype):
    rng = np.random.default_rng(0)
    if manifold == SPD:
        turns = np.linalg.qr(rng.standard_normal((8, 3, 3)))[0]
        points = turns * [1e-2, 1, 1e2] @ turns.mT
    else:
        steps = rng.standard_normal((8, 3))
        points = BALL.exp0(steps / np.linalg.norm(steps, axis=-1, keepdims=True) * 5.5)
        points = array(points if manifold == BALL else BALL.to_hyperboloid(points))
    points, weights = points.astype(dtype), rng.uniform(0.1, 1, 8)
    mean = frechet_mean(manifold, points, weights)
    assert pull(manifold, mean, points, weights) < (2000 if manifold == SPD else 100) * eps(dtype)


@beyond_jax_share
def test_weights_lie_along_an_axis_or_over_the_batch_and_padding_is_ignored():
    rng = np.random.default_rng(0)
    points = BY_NAME["Poincare-1.0"].points(rng, 6).reshape(3, 2, 5)
    shares = np.array([0.25, 0.0, 0.9])[:, None]
    expected = BALL.exp(points[:, 0], shares * array(BALL.log(points[:, 0], points[:, 1])))
    assert_close(frechet_mean(BALL, points, [3e300, 1e300], axis=-2)[0], expected[0], 1e-14)
    points[1, 1] = np.nan
    assert_close(frechet_mean(BALL, points, np.hstack([1 - shares, shares]), 1), expected, 1e-14)
    with pytest.raises(ValueError, match=r"`points\[1, 1\]` holds NaN"):
        frechet_mean(BALL, points, axis=1)
    if BACKEND != "torch":
        plain = array(compiled(lambda x: frechet_mean(BALL, x, axis=1))(tensor(points)))
        assert_close(plain[::2], BALL.pairmean(points[::2, 0], points[::2, 1]), 1e-14)
        assert np.isnan(plain[1]).all()


@beyond_jax_share
def test_a_weight_of_zero_and_a_curvature_have_gradients():
    points = np.array([[0.0, 0.0], [0.3, 0.4]])
    (grad,) = gradient(lambda w: frechet_mean(BALL, points, w), np.array([1.0, 0.0]))
    assert_close(grad, [0, np.sum(array(BALL.log0(points[1])))], 1e-14)

    def total(k):
        return ops.sum(frechet_mean(manifolds.Poincare(k), points))

    difference = float(total(-2 + 1e-6) - total(-2 - 1e-6)) / 2e-6
    assert_close(gradient(total, np.array(-2.0))[0], difference, 1e-8)


@beyond_share
@slow_to_compile
def test_the_mean_of_subspaces_ignores_their_bases():
    rng, grassmannian = np.random.default_rng(0), BY_NAME["Grassmannian"]
    points, turns = grassmannian.points(rng, 5), np.linalg.qr(rng.standard_normal((5, 3, 3)))[0]
    a, b = (array(frechet_mean(grassmannian.manifold, z)) for z in (points, points @ turns))
    assert_close(a @ turns[0], b, 1e-12)


@beyond_jax_share
def test_a_users_geometry_needs_only_log():
    class Cylinder(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return x

        def proju(self, x, u):
            return u

        def log(self, x, y):
            return ops.arctan2(ops.sin(y - x), ops.cos(y - x))

    mean = frechet_mean(Cylinder(), [[0.25], [0.5], [0.75 + 2 * np.pi], [0.5 - 2 * np.pi]])
    assert_close(mean, [0.5], 1e-6)


@only_on("tensorflow", "jax")
def test_a_bad_weight_gives_nan_in_a_trace():
    mean = compiled(lambda w: frechet_mean(manifolds.Euclidean(), [1.0, 2.0], w))
    assert np.isnan(array(mean(tensor([2.0, -1.0], "float32"))))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((BALL, np.zeros((3, 2)), None, 1), ValueError, "`axis`"),
        ((BALL, np.zeros((3, 2)), None, -3), ValueError, "`axis`"),
        ((BALL, np.zeros((0, 2))), ValueError, "not empty"),
        ((SPD, np.ones((3, 2, 1))), ValueError, "square"),
        ((BALL, np.zeros((3, 2)), [1, 1]), ValueError, r"`weights` has shape \(2,\)"),
        ((BALL, np.zeros((3, 2)), [1, -1, 1]), ValueError, "non-negative"),
        ((BALL, np.zeros((3, 2)), [1, np.nan, 1]), ValueError, "finite"),
        ((BALL, np.zeros((3, 2)), [0, 0, 0]), ValueError, "not all 0"),
        ((manifolds.DoublyStochastic(), np.ones((3, 1, 1))), NotImplementedError, "log"),
        ((BALL, keras.KerasTensor((3, 2))), TypeError, "FrechetPooling"),
        (("ball", np.zeros((3, 2))), TypeError, "Manifold object"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        frechet_mean(*arguments)


@beyond_jax_share
def test_float32_is_right_far_out_on_the_hyperboloid():
    """The mean of two points is their midpoint, which `pairmean` has in closed form."""
    rng = np.random.default_rng(0)
    steps = np.concatenate([np.zeros((2, 100, 1)), rng.standard_normal((2, 100, 2))], axis=-1)
    steps /= np.linalg.norm(steps, axis=-1, keepdims=True)
    apart = array(SHEET.exp0(14 * steps)).astype("float32")
    exact = SHEET.pairmean(*apart.astype("float64"))
    assert ops.max(SHEET.dist(array(frechet_mean(SHEET, apart)).astype("float64"), exact)) < 1e-3

    close = 6 * steps[0] + 0.03 * steps
    (actual,) = gradient(lambda u: frechet_mean(SHEET, SHEET.exp0(u)), close.astype("float32"))
    (expected,) = gradient(lambda u: SHEET.pairmean(SHEET.exp0(u[0]), SHEET.exp0(u[1])), close)
    errors, sizes = (np.abs(z).max(axis=(0, 2)) for z in (actual - expected, expected))
    assert (errors < 0.01 * sizes).all()


@beyond_jax_share
def test_antipodes_have_a_mean_between_them_and_a_bounded_gradient(dtype):
    x, sphere = BY_NAME["Sphere"].points(np.random.default_rng(0), 50), manifolds.Sphere()
    points = np.array([x, x, -x], dtype)
    assert_close(sphere.dist(frechet_mean(sphere, points), points[0]), np.pi / 3, 100 * eps(dtype))
    for some in (points, points[1:]):
        assert np.abs(gradient(lambda x: frechet_mean(sphere, x), some)[0]).max() < 1 / eps(dtype)


@pytest.mark.parametrize("name", share(["Poincare-5.0", "Sphere"], ["Sphere"]))
@beyond_jax_share
@slow_to_compile
def test_forward_mode_agrees_with_reverse_mode(name):
    rng, geometry = np.random.default_rng(0), BY_NAME[name]
    x = geometry.points(rng, 3)
    u, mean = geometry.tangents(rng, x), functools.partial(frechet_mean, geometry.manifold)
    _, change = ops.jvp(mean, (tensor(x),), (tensor(u),))
    assert_close(ops.sum(change), np.sum(gradient(mean, x)[0] * u), 1e-12)
