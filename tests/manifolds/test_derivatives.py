"""First derivatives on every manifold, against finite differences of the oracles."""

import numpy as np
import pytest
from keras import ops

from tests.oracles import GEOMETRIES, WITH_LOG
from tests.support import array, assert_close, eps, gradient, hessian_product, tensor

every_geometry = pytest.mark.parametrize("geometry", GEOMETRIES, ids=repr)
with_log = pytest.mark.parametrize("geometry", WITH_LOG, ids=repr)


def tolerance(dtype):
    return {"float32": 3e-5, "float64": 1e-9}[dtype]


def slope(function, step=1e-3):
    """The derivative at 0, to fourth order."""
    near, far = (function(h) - function(-h) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def per_point(a, b):
    return (a * b).reshape(len(a), -1).sum(axis=1)


def draw(geometry):
    """Three points; steps from them that are zero, tiny and long; unit directions; weights."""
    rng = np.random.default_rng(0)
    x = geometry.points(rng, 3)
    u = (geometry.tangents(rng, x).T * [0, 1e-5, 0.6 * geometry.oracle.reach]).T
    return rng, x, u, geometry.tangents(rng, x, geometry.unit), rng.standard_normal(x.shape)


@every_geometry
@pytest.mark.parametrize("method", ["exp", "retr"])
def test_steps_in_the_tangent(geometry, dtype, method):
    _, x, u, du, w = draw(geometry)
    u = u / 3 if method == "retr" else u
    step = getattr(geometry.manifold, method)
    [grad] = gradient(lambda u: step(tensor(x, dtype), u) * tensor(w, dtype), u.astype(dtype))
    expected = slope(lambda t: geometry.each(method, x, u + t * du))
    assert_close(expected[0], du[0], 1e-9 * geometry.unit)  # The identity at 0.
    assert_close(per_point(grad, du), per_point(w, expected), tolerance(dtype) * geometry.unit)
    forward = ops.jvp(
        lambda u: step(tensor(x, dtype), u), (tensor(u, dtype),), (tensor(du, dtype),)
    )
    assert_close(forward[1], expected, tolerance(dtype) * geometry.unit)


@every_geometry
@pytest.mark.parametrize("method", ["exp", "retr"])
def test_steps_in_the_point(geometry, dtype, method):
    _, x, u, dx, w = draw(geometry)
    u, manifold = u / 3, geometry.manifold

    def along(t):
        moved = geometry.each("exp", x, t * dx)
        return per_point(w, geometry.each(method, moved, geometry.each("proju", moved, u)))

    def step(x):
        return getattr(manifold, method)(x, manifold.proju(x, tensor(u, dtype))) * tensor(w, dtype)

    [grad] = gradient(step, x.astype(dtype))
    assert_close(per_point(grad, dx), slope(along), tolerance(dtype) * geometry.unit)


@every_geometry
def test_projx_on_the_manifold_has_the_derivative_proju(geometry, dtype):
    _, x, _, _, w = draw(geometry)
    [grad] = gradient(lambda x: geometry.manifold.projx(x) * tensor(w, dtype), x.astype(dtype))
    assert np.isfinite(grad).all()
    assert_close(geometry.each("proju", x, grad), geometry.each("proju", x, w), tolerance(dtype))


@every_geometry
def test_projx_has_a_finite_derivative_at_degenerate_input(geometry, dtype):
    _, x, _, _, w = draw(geometry)
    x[0], x[1] = 0, 1
    [grad] = gradient(lambda x: geometry.manifold.projx(x) * tensor(w, dtype), x.astype(dtype))
    assert np.isfinite(grad).all()


@every_geometry
def test_norm(geometry, dtype):
    _, x, u, du, _ = draw(geometry)
    x_grad, u_grad = gradient(geometry.manifold.norm, x.astype(dtype), u.astype(dtype))
    assert_close(x_grad[0], 0)
    assert_close(u_grad[0], 0)
    x, u, du = x[1:], u[1:], du[1:]
    expected = geometry.each("inner", x, u, du) / np.sqrt(geometry.each("inner", x, u, u))
    assert_close(per_point(u_grad[1:], du), expected, tolerance(dtype) * geometry.unit)


@with_log
def test_distances_vanish_with_zero_gradient(geometry, dtype):
    x = draw(geometry)[1].astype(dtype)
    for method in (geometry.manifold.dist, geometry.manifold.dist2):
        for grad in gradient(method, x, x):
            assert_close(grad, 0)
    x, diagonal = geometry.points(np.random.default_rng(0), 40), tensor(np.eye(40), dtype)
    for grad in gradient(
        lambda x, y: geometry.manifold.pairwise_dist(x, y) * diagonal, *[x.astype(dtype)] * 2
    ):
        assert_close(grad, 0)


@with_log
@pytest.mark.parametrize("method", ["dist", "dist2", "pairwise_dist"])
def test_distances_of_unrelated_points(geometry, dtype, method):
    rng, x, _, dx, _ = draw(geometry)
    y = geometry.points(rng, 3)
    dy, power = geometry.tangents(rng, y, geometry.unit), 2 if method == "dist2" else 1

    def along(t):
        ends = geometry.each("exp", x, t * dx), geometry.each("exp", y, t * dy)
        return geometry.each("dist", *ends) ** power

    def distances(x, y):
        values = getattr(geometry.manifold, method)(x, y)
        return values * tensor(np.eye(3), dtype) if method == "pairwise_dist" else values

    x_grad, y_grad = gradient(distances, x.astype(dtype), y.astype(dtype))
    actual = per_point(x_grad, dx) + per_point(y_grad, dy)
    assert_close(actual, slope(along, 3e-4), tolerance(dtype) * geometry.unit**power)


@with_log
def test_log_undoes_the_derivative_of_exp(geometry, dtype):
    _, x, u, du, w = draw(geometry)
    y = geometry.each("exp", x, u)
    dy = slope(lambda t: geometry.each("exp", x, u + t * du))
    log = geometry.manifold.log
    [grad] = gradient(lambda y: log(tensor(x, dtype), y) * tensor(w, dtype), y.astype(dtype))
    assert_close(per_point(grad, dy), per_point(w, du), tolerance(dtype) * geometry.unit)


@with_log
def test_parallel_transport_in_its_target(geometry, dtype):
    rng, x, u, du, w = draw(geometry)
    v, y = geometry.tangents(rng, x, geometry.unit), geometry.each("exp", x, u)
    dy = slope(lambda t: geometry.each("exp", x, u + t * du))
    expected = slope(lambda t: per_point(w, geometry.each("ptransp", x, u + t * du, v)))

    def transport(y):
        return geometry.manifold.ptransp(tensor(x, dtype), y, tensor(v, dtype)) * tensor(w, dtype)

    [grad] = gradient(transport, y.astype(dtype))
    assert_close(per_point(grad, dy), expected, tolerance(dtype) * geometry.unit)


@with_log
def test_dist2_is_smooth_at_coincident_points(geometry, dtype):
    _, x, _, v, _ = draw(geometry)
    x, v = tensor(x, dtype), tensor(v, dtype)
    second = hessian_product(lambda y: ops.sum(geometry.manifold.dist2(x, y)), x + 0, v)
    assert_close(per_point(second, array(v)), 2 * geometry.unit**2, rtol=100 * eps(dtype))
