import numpy as np
import pytest

from riemkit.manifolds import Hyperboloid, Poincare
from tests import oracles
from tests.budget import dtypes
from tests.support import array, assert_close, compiled, eps, gradient, tensor

_dtype = dtypes(jax="float32")
curvatures = pytest.mark.parametrize("curvature", oracles.CURVATURES)


def setting(curvature):
    geometry = oracles.BY_NAME[f"Hyperboloid{curvature}"]
    return geometry, geometry.manifold, np.random.default_rng(0)


def at_depth(geometry, rng, radii, count=6):
    origins = np.array([geometry.oracle.above(np.zeros(4))] * count)
    return geometry.each("exp", origins, geometry.tangents(rng, origins, radii * geometry.unit))


@curvatures
def test_the_isometries_carry_every_operation_to_the_ball(curvature, dtype):
    geometry, space, rng = setting(curvature)
    ball, m, r = (
        Poincare(curvature),
        rng.standard_normal((2, 4)).astype(dtype) / 2,
        [0.5, -2.0, 0.0],
    )
    x, y = (geometry.points(rng, 3).astype(dtype) for _ in range(2))
    p, q, tolerance = space.to_poincare(x), space.to_poincare(y), 30 * eps(dtype) * geometry.unit
    assert_close(ball.to_hyperboloid(p), x, tolerance)
    assert_close(ball.dist(p, q), geometry.each("dist", x, y), tolerance)
    for here, there in [
        (space.mobius_add(x, y), ball.mobius_add(p, q)),
        (space.mobius_scalar_mul(r, x), ball.mobius_scalar_mul(r, p)),
        (space.mobius_matvec(m, x), ball.mobius_matvec(m, p)),
        (space.pairmean(x, y), ball.pairmean(p, q)),
    ]:
        assert space.check_point_on_manifold(here)
        assert_close(space.to_poincare(here), there, tolerance)


@curvatures
def test_operations_at_the_origin(curvature, dtype):
    geometry, space, rng = setting(curvature)
    origin, tolerance = at_depth(geometry, rng, 0, 3), 100 * eps(dtype) * geometry.unit
    u, v = (geometry.tangents(rng, origin, np.array([0, 1e-4, 2]) * geometry.unit) for _ in "uv")
    y = geometry.each("exp", origin, u)
    assert_close(space.exp0(u.astype(dtype)), y, tolerance)
    assert_close(space.log0(y.astype(dtype)), u, tolerance)
    moved = space.ptransp0(y.astype(dtype), v.astype(dtype))
    assert_close(moved, geometry.each("ptransp", origin, u, v), tolerance)
    for method, at in [(space.exp0, 0 * origin), (space.log0, origin)]:
        assert_close(gradient(method, at.astype(dtype))[0][:, 1:], 1, eps(dtype))
    grads = gradient(space.dist, origin[2].astype(dtype), y[2].astype(dtype))
    assert_close(grads[0][1:], -u[2, 1:] / (2 * geometry.unit), 10 * eps(dtype))


@curvatures
@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.rounding
def test_distances_far_from_the_origin(curvature, run):
    """Coordinates are 11,000 radii here, so a plain Minkowski product is off by 10."""
    geometry, space, rng = setting(curvature)
    x = at_depth(geometry, rng, 10)
    y = geometry.each(
        "exp", x, geometry.tangents(rng, x, np.geomspace(1e-2, 25, 6) * geometry.unit)
    )
    x, y = (
        np.float32([*x, x[0], x[0]]),
        np.float32([*y, at_depth(geometry, rng, 0.5)[0], x[0] * [1, -1, -1, -1, -1]]),
    )
    distance = geometry.each("dist", x, y)
    for pair in [(x, y), (y, x)]:
        assert_close(run(space.dist)(*map(tensor, pair)), distance, rtol=100 * eps("float32"))
    assert_close(np.diag(array(space.pairwise_dist(x, y))), distance, 4e-3 * geometry.unit)


@curvatures
def test_far_tangents_are_left_alone_and_keep_their_length(curvature):
    geometry, space, rng = setting(curvature)
    x = at_depth(geometry, rng, 8)
    x, u = np.float32(x), np.float32(geometry.tangents(rng, x, geometry.unit))
    assert space.check_vector_on_tangent(x, u)
    assert_close(space.proju(x, u), u, rtol=10 * eps("float32"))
    assert_close(space.norm(x, u) ** 2, geometry.each("inner", x, u, u), rtol=30 * eps("float32"))


def test_a_long_way_back_to_the_origin(dtype):
    space, x = Hyperboloid(), np.array([np.cosh(7), np.sinh(7), 0], dtype)
    origin = np.eye(3, dtype=dtype)[0]
    assert_close(space.exp(x, space.log(x, origin)), origin, 3 * np.cosh(7) * eps(dtype))
    assert_close(space.mobius_add(x * np.array([1, -1, -1], dtype), x), origin)


@curvatures
def test_results_saturate_at_the_documented_bounds(curvature, dtype):
    geometry, space, rng = setting(curvature)
    farthest, deepest = {"float32": (1e12, 1e5), "float64": (1e80, 1e14)}[dtype]
    x = geometry.points(rng, 3)
    x, u = x.astype(dtype), geometry.tangents(rng, x, 1e3 * geometry.unit).astype(dtype)
    far = space.projx(x * (1e3 * farthest))
    for point, bound in [(far, farthest), (space.exp(x, u), farthest), (space.retr(x, u), deepest)]:
        assert space.check_point_on_manifold(point)
        assert_close(array(point)[:, 0], bound * geometry.unit, rtol=10 * eps(dtype))
    assert_close(space.retr(far, 0 * far), far, rtol=4 * eps(dtype))
    assert Poincare(curvature).check_point_on_manifold(space.to_poincare(far))
    assert all(
        np.isfinite(grad).all() for grad in gradient(space.dist, array(far), array(far)[::-1])
    )


def test_the_lower_sheet_is_outside():
    assert not Hyperboloid().check_point_on_manifold([-1.0, 0.0])
    assert_close(Hyperboloid().projx([-1.0, 0.0]), [1.0, 0.0])


def test_the_gradient_where_the_two_formulas_for_the_distance_meet(dtype):
    x, y = np.array([[2**0.5, 1, 0], [2**0.5, -1, 0]], dtype)
    assert_close(gradient(Hyperboloid().dist, x, y)[0], [0, 0.5**0.5, 0], 4 * eps(dtype))


def test_random_tangents_favour_no_direction():
    x = np.tile(np.float32([np.cosh(5), np.sinh(5), 0, 0]), (2000, 1))
    assert_close(
        np.square(array(Hyperboloid().random_tangent(x, seed=0))[:, 2:]).mean(0), 1 / 3, 0.03
    )
