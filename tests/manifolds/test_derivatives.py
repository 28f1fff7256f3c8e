"""First derivatives on every manifold, against finite differences of the oracles."""

import numpy as np
import pytest
from keras import ops

from tests.budget import beyond_jax_share, dtypes, jax_share, share, slow_except
from tests.oracles import BY_NAME, FOR_THIS_BACKEND, having
from tests.support import BACKEND, array, assert_close, eps, gradient, hessian_product, tensor

_dtype = dtypes(tensorflow="float32", jax="float64")
# Matrix geometries are slow to trace, so `make test` takes one of them and one retraction.
QUICK = [g for g in FOR_THIS_BACKEND if g.manifold.ndims < 2 or repr(g) == "SPDAffineInvariant"]
QUICK_STEPS = [(g, m) for g in QUICK for m in ("retr", "exp")]
QUICK_STEPS += [(BY_NAME["Stiefeleuclidean-polar"], "retr")]
STEPS = [(g, "retr") for g in FOR_THIS_BACKEND] + [(g, "exp") for g in having("exp")]
every_geometry = pytest.mark.parametrize("geometry", slow_except(FOR_THIS_BACKEND, QUICK), ids=repr)
with_log = pytest.mark.parametrize("geometry", slow_except(having("log"), QUICK), ids=repr)
# On JAX the other geometries meet their derivative rules in the steps, `projx` and `log`.
FEW = [
    BY_NAME[name] for name in ("Sphere", "Poincare-5.0", "Hyperboloid-5.0", "SPDAffineInvariant")
]
few_on_jax, few_with_log, few_with_ptransp = (
    pytest.mark.parametrize("geometry", slow_except(jax_share(whole, FEW), QUICK), ids=repr)
    for whole in (FOR_THIS_BACKEND, having("log"), having("ptransp"))
)


def tolerance(dtype):
    return {"float32": 3e-5, "float64": 1e-9}[dtype]


def slope(function, step=3e-4):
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


@pytest.mark.parametrize(("geometry", "method"), slow_except(STEPS, QUICK_STEPS), ids=str)
def test_steps_in_the_tangent(geometry, dtype, method):
    _, x, u, du, w = draw(geometry)
    u = u / 3 if method == "retr" else u
    step = getattr(geometry.manifold, method)
    [grad] = gradient(lambda u: step(tensor(x, dtype), u) * tensor(w, dtype), u.astype(dtype))
    expected = slope(lambda t: geometry.each(method, x, u + t * du))
    assert_close(expected[0], du[0], 1e-9 * geometry.unit)  # The oracle is sound.
    assert_close(per_point(grad, du), per_point(w, expected), tolerance(dtype) * geometry.unit)
    forward = ops.jvp(
        lambda u: step(tensor(x, dtype), u), (tensor(u, dtype),), (tensor(du, dtype),)
    )
    assert_close(forward[1], expected, tolerance(dtype) * geometry.unit)
    # At a zero step the derivative is the identity, in both modes.
    assert_close(forward[1][0], du[0], tolerance(dtype) * geometry.unit)
    assert_close(per_point(grad, du)[0], per_point(w, du)[0], tolerance(dtype) * geometry.unit)


@beyond_jax_share
@pytest.mark.parametrize(
    ("geometry", "method"), share(STEPS, [s for s in STEPS if s in QUICK_STEPS]), ids=str
)
def test_steps_in_the_point(geometry, dtype, method):
    _, x, u, dx, w = draw(geometry)
    u, manifold = u / 3, geometry.manifold

    def along(t):
        moved = geometry.each("retr", x, t * dx)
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
    assert_close(geometry.each("rgrad", x, grad), geometry.each("rgrad", x, w), tolerance(dtype))


@few_on_jax
def test_projx_has_a_finite_derivative_at_degenerate_input(geometry, dtype):
    _, x, _, _, w = draw(geometry)
    x[0], x[1] = 0, 1
    [grad] = gradient(lambda x: geometry.manifold.projx(x) * tensor(w, dtype), x.astype(dtype))
    assert np.isfinite(grad).all()


@few_on_jax
def test_norm(geometry, dtype):
    _, x, u, du, _ = draw(geometry)
    x_grad, u_grad = gradient(geometry.manifold.norm, x.astype(dtype), u.astype(dtype))
    assert_close(x_grad[0], 0)
    assert_close(u_grad[0], 0)
    x, u, du = x[1:], u[1:], du[1:]
    expected = geometry.each("inner", x, u, du) / np.sqrt(geometry.each("inner", x, u, u))
    assert_close(per_point(u_grad[1:], du), expected, tolerance(dtype) * geometry.unit)


@few_on_jax
def test_the_metric_and_the_gradient_in_the_point(geometry, dtype):
    rng, x, _, dx, w = draw(geometry)
    a, b = rng.standard_normal((2, *x.shape))

    def along(t):
        moved = geometry.each("retr", x, t * dx)
        u, v = geometry.each("proju", moved, a), geometry.each("rgrad", moved, b)
        return geometry.each("inner", moved, u, u + v) + per_point(w, v)

    def value(x):
        m = geometry.manifold
        u, v = m.proju(x, tensor(a, dtype)), m.egrad2rgrad(x, tensor(b, dtype))
        return ops.sum(m.inner(x, u, u + v)) + ops.sum(tensor(w, dtype) * v)

    [grad], expected = gradient(value, x.astype(dtype)), slope(along)
    assert_close(per_point(grad, dx), expected, tolerance(dtype) * max(1, np.abs(expected).max()))


@few_with_log
def test_distances_vanish_with_zero_gradient(geometry, dtype):
    x = draw(geometry)[1].astype(dtype)
    for method in (geometry.manifold.dist, geometry.manifold.dist2):
        for grad in gradient(method, x, x):
            assert_close(grad, 0)
    rng = np.random.default_rng(0)
    x = geometry.others(rng, [x[0].astype(float)] * share(40, 3)).astype(dtype)
    for grad in gradient(lambda x, y: ops.diagonal(geometry.manifold.pairwise_dist(x, y)), x, x):
        assert_close(grad, 0)


@few_with_log
def test_distances_of_unrelated_points(geometry, dtype):
    rng, x, _, dx, _ = draw(geometry)
    y, manifold = geometry.others(rng, x), geometry.manifold
    dy, distance = geometry.tangents(rng, y, geometry.unit), geometry.each("dist", x, y)

    def along(t):
        return geometry.each(
            "dist", geometry.each("exp", x, t * dx), geometry.each("exp", y, t * dy)
        )

    def diagonal(x, y):
        return ops.diagonal(manifold.pairwise_dist(x, y))

    expected = slope(along)
    for method, factor in [(manifold.dist, 1), (manifold.dist2, 2 * distance), (diagonal, 1)]:
        x_grad, y_grad = gradient(method, x.astype(dtype), y.astype(dtype))
        actual = (per_point(x_grad, dx) + per_point(y_grad, dy)) / factor
        assert_close(actual, expected, tolerance(dtype) * geometry.unit)


@with_log
def test_log_undoes_the_derivative_of_exp(geometry, dtype):
    rng, x, u, du, w = draw(geometry)
    dx = geometry.tangents(rng, x, geometry.unit)

    def start(t):
        return geometry.each("exp", x, t * dx)

    def step(t):
        return geometry.each("proju", start(t), u + t * du)

    y, dy = geometry.each("exp", x, u), slope(lambda t: geometry.each("exp", start(t), step(t)))
    x, y, log, expected = x.astype(dtype), y.astype(dtype), geometry.manifold.log, slope(step)
    x_grad, y_grad = gradient(lambda x, y: log(x, y) * tensor(w, dtype), x, y)
    actual = per_point(x_grad, dx) + per_point(y_grad, dy)
    assert_close(actual, per_point(w, expected), tolerance(dtype) * geometry.unit)
    forward = ops.jvp(log, (tensor(x), tensor(y)), (tensor(dx, dtype), tensor(dy, dtype)))
    assert_close(forward[1], expected, tolerance(dtype) * geometry.unit)


@few_with_ptransp
def test_parallel_transport_in_its_target(geometry, dtype):
    rng, x, u, du, w = draw(geometry)
    v, y = geometry.tangents(rng, x, geometry.unit), geometry.each("exp", x, u)
    dy = slope(lambda t: geometry.each("exp", x, u + t * du))
    expected = slope(lambda t: per_point(w, geometry.each("ptransp", x, u + t * du, v)))

    def transport(y):
        return geometry.manifold.ptransp(tensor(x, dtype), y, tensor(v, dtype)) * tensor(w, dtype)

    [grad] = gradient(transport, y.astype(dtype))
    assert_close(per_point(grad, dy), expected, tolerance(dtype) * geometry.unit)


@beyond_jax_share
@pytest.mark.parametrize("geometry", share(having("log"), FEW), ids=repr)
def test_dist2_is_smooth_at_coincident_points(geometry, dtype):
    if BACKEND == "jax":  # In Keras's float64 mode, JAX cannot differentiate a slice twice.
        dtype = "float32"
    _, x, _, v, _ = draw(geometry)
    x, v = tensor(x, dtype), tensor(v, dtype)
    second = hessian_product(lambda y: ops.sum(geometry.manifold.dist2(x, y)), x + 0, v)
    assert_close(per_point(second, array(v)), 2 * geometry.unit**2, rtol=100 * eps(dtype))
