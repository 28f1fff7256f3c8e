import numpy as np
import pytest

from riemkit.manifolds import Poincare
from tests import oracles
from tests.budget import dtypes
from tests.support import array, assert_close, assert_same, compiled, eps, gradient, tensor

_dtype = dtypes(jax="float32")
curvatures = pytest.mark.parametrize("curvature", [-1.0, -5.0, -1e-6])
MARGIN = {"float32": 1e-5, "float64": 1e-14}


def setting(curvature, seed=0):
    geometry = next(g for g in oracles.GEOMETRIES if g.manifold == Poincare(curvature))
    return geometry, geometry.manifold, np.random.default_rng(seed)


def at_the_rim(geometry, rng, dtype, count=4):
    directions = np.array([oracles.Sphere().point(rng, 5) for _ in range(count)])
    return (directions * geometry.unit * (1 - 3 * MARGIN["float32"])).astype(dtype)


def test_no_clamp_hides_the_distance_at_the_rim():
    x, y = (1 - 1e-5) * np.eye(2)
    assert_close(Poincare().dist(x, y), 23.719, 5e-4)


def test_zero_vectors(dtype):
    x = np.array([0.1, 0.2, 0.3], dtype)
    assert_same(Poincare().exp(x, 0 * x), x)
    assert_same(Poincare().log(x, x), 0 * x)


@curvatures
def test_far_points_saturate_at_the_documented_bound(curvature, dtype):
    geometry, ball, rng = setting(curvature)
    far = (1e6 * geometry.points(rng, 100)).astype(dtype)
    for saturated in (ball.projx(far), ball.exp0(far), ball.retr(0 * far, far)):
        assert ball.check_point_on_manifold(saturated)
        radii = np.linalg.norm(array(saturated).astype("float64"), axis=1) / geometry.unit
        assert_close(radii, 1 - MARGIN[dtype], 4 * eps(dtype))
        assert_same(ball.projx(saturated), saturated)
    assert not ball.check_point_on_manifold(far)


def test_the_rim_is_outside_but_gives_no_nan(dtype):
    x, y = np.eye(2, dtype=dtype)
    assert not Poincare().check_point_on_manifold(x)
    for method in (Poincare().dist, Poincare().log, Poincare().exp, Poincare().mobius_add):
        assert np.isfinite(array(method(x, y))).all()
        assert all(np.isfinite(grad).all() for grad in gradient(method, x, y))


@curvatures
@pytest.mark.parametrize("separation", [0.05, 2.0, None], ids=["close", "near", "far"])
def test_accuracy_at_the_rim(curvature, dtype, separation):
    geometry, ball, rng = setting(curvature)
    x, y = (at_the_rim(geometry, rng, dtype, count=32) for _ in range(2))
    if separation:
        y = geometry.each("exp", x, geometry.tangents(rng, x, separation * geometry.unit))
        y = y.astype(dtype)
    # 1 - |x|^2 is 6e-5 here, so its plain sum would be off by 10,000 epsilon.
    distance, rtol = geometry.each("dist", x, y), 100 * eps(dtype)
    assert_close(ball.dist(x, y), distance, rtol=rtol)
    assert_close(ball.dist2(x, y), distance**2, rtol=2 * rtol)
    assert_close(ball.norm(x, ball.log(x, y)), distance, rtol=rtol)
    assert_close(np.diag(array(ball.pairwise_dist(x, y))), distance, 1e-3 * geometry.unit)
    # The velocity of a geodesic is parallel along it.
    mismatch = ball.ptransp(x, y, ball.log(x, y)) + ball.log(y, x)
    assert_close(array(ball.norm(y, mismatch)) / distance, 0, 3 * rtol)
    assert all(np.isfinite(grad).all() for grad in gradient(ball.dist, x, y))


@curvatures
@pytest.mark.rounding
def test_compilers_keep_the_accuracy_at_the_rim(curvature):
    geometry, ball, rng = setting(curvature)
    x = at_the_rim(geometry, rng, "float32", count=2000)
    factor = 2 / (1 + curvature * np.square(x.astype("float64")).sum(axis=1))
    unit = tensor(np.eye(5)[0], "float32")
    assert_close(compiled(lambda x: ball.norm(x, unit))(tensor(x)), factor, rtol=2e-5)


@curvatures
def test_exp_from_the_rim(curvature, dtype):
    geometry, ball, rng = setting(curvature)
    x = at_the_rim(geometry, rng, dtype)
    u = geometry.tangents(rng, x, 0.5 * geometry.unit).astype(dtype)
    assert_close(ball.exp(x, u), geometry.each("exp", x, u), eps(dtype) * geometry.unit)


@curvatures
def test_operations_at_the_origin(curvature, dtype):
    geometry, ball, rng = setting(curvature)
    origin, tolerance = np.zeros((3, 5)), 30 * eps(dtype) * geometry.unit
    u, v = (geometry.tangents(rng, origin, 2 * geometry.unit) for _ in range(2))
    u[0] = 0
    y = geometry.each("exp", origin, u)
    assert_close(ball.exp0(u.astype(dtype)), y, tolerance)
    assert_close(ball.log0(y.astype(dtype)), u, tolerance)
    moved = ball.ptransp0(y.astype(dtype), v.astype(dtype))
    assert_close(moved, geometry.each("ptransp", origin, u, v), tolerance)
    for method in (ball.exp0, ball.log0):
        assert_close(gradient(method, origin.astype(dtype))[0], 1)


@curvatures
def test_mobius_operations_equal_their_definitions(curvature, dtype):
    geometry, ball, rng = setting(curvature)
    x, y = geometry.points(rng, 3), geometry.points(rng, 3)
    c, m, r = -curvature, rng.standard_normal((2, 5)), np.array([0.5, -2.0, 0.0])
    xy, xx, yy = (c * np.sum(a * b, axis=1, keepdims=True) for a, b in [(x, y), (x, x), (y, y)])
    total = ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)
    scaled = np.tanh(r[:, None] * np.arctanh(xx**0.5)) * x / xx**0.5
    size = c**0.5 * np.linalg.norm(x @ m.T, axis=1, keepdims=True)
    mapped = np.tanh(size / xx**0.5 * np.arctanh(xx**0.5)) * (x @ m.T) / size
    x, y, m, tolerance = x.astype(dtype), y.astype(dtype), m.astype(dtype), 30 * eps(dtype) / c**0.5
    assert_close(ball.mobius_add(x, y), total, tolerance)
    assert_close(ball.mobius_add(-x, x), 0, tolerance)
    assert_close(ball.mobius_scalar_mul(r, x), scaled, tolerance)
    assert_close(ball.mobius_matvec(m, x), mapped, tolerance)
    assert_close(ball.mobius_matvec(0 * m, x), 0)


@curvatures
def test_to_hyperboloid_is_an_isometry(curvature):
    geometry, ball, rng = setting(curvature)
    x, y = geometry.points(rng, 3), geometry.points(rng, 3)
    a, b = array(ball.to_hyperboloid(x)).T, array(ball.to_hyperboloid(y)).T
    assert (a[0] > 0).all()
    assert_close(np.sum(a[1:] ** 2, axis=0) - a[0] ** 2, 1 / curvature, rtol=1e-13)
    cosh = curvature * (np.sum(a[1:] * b[1:], axis=0) - a[0] * b[0])
    assert_close(np.arccosh(cosh) * geometry.unit, geometry.each("dist", x, y), rtol=1e-12)
