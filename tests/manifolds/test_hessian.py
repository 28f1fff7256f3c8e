"""`ehess2rhess` against differences of a cost in NumPy, and `has_ambient_metric`."""

import functools

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from riemkit.backend import native
from riemkit.numerics._memoize import prepared, reusing
from tests.budget import beyond_share, dtypes, share
from tests.oracles import BY_NAME, GEOMETRIES, Geometry
from tests.oracles.elementary import Flat, Sphere
from tests.support import (
    BACKEND,
    array,
    assert_close,
    compiled,
    dtype_of,
    eps,
    gradient,
    no_grad,
    only_on,
    tensor,
)

_dtype = dtypes(tensorflow="float32", jax="float64")
COUNT, STEP = 2, 2e-3
STENCIL = STEP * np.arange(-2, 3)
FIRST, SECOND = np.array([1, -8, 0, 8, -1]) / 12, np.array([-1, 16, -30, 16, -1]) / 12


def rows(*names):
    return [BY_NAME[name] for name in names]


def over(geometries):
    return pytest.mark.parametrize("geometry", geometries, ids=repr)


class Cost:
    """`sin(a·z + zᵀb z / 2)` for the entries `z` of a point. On a quotient it is invariant."""

    def __init__(self, geometry, shape, rng):
        manifold, size, self.unit = geometry.manifold, int(np.prod(shape)), geometry.unit
        self.a, b = np.zeros(size), rng.standard_normal((*shape[:1], *shape[:1]))
        if isinstance(manifold, manifolds.FixedRank):
            is_left = np.arange(shape[0]) < manifold.rows
            b = np.kron(b * (is_left[:, None] != is_left), np.eye(shape[1]))
        elif isinstance(manifold, manifolds.Grassmannian | manifolds.PSDFixedRank):
            b = np.kron(b, np.eye(shape[1]))
        elif isinstance(manifold, manifolds.ComplexGrassmannian):
            real, imaginary = (np.kron(m, np.eye(shape[1])) for m in (b, b @ b / 2))
            b = np.kron(real, np.eye(2)) + np.kron(imaginary, [[0, -1], [1, 0]])
        else:
            self.a, b = rng.standard_normal(size) / 2, rng.standard_normal((size, size))
        self.b = (b + b.T) / (2 * size**0.5)

    def _phase(self, x):
        z = np.ravel(x) / self.unit
        return self.a @ z + z @ self.b @ z / 2, (self.a + self.b @ z) / self.unit

    def __call__(self, x):
        return np.sin(self._phase(x)[0])

    def egrad(self, x):
        phase, slope = self._phase(x)
        return (np.cos(phase) * slope).reshape(np.shape(x))

    def ehess(self, x, u):
        (phase, slope), u = self._phase(x), np.ravel(u)
        product = np.cos(phase) * self.b @ u / self.unit**2 - np.sin(phase) * (slope @ u) * slope
        return product.reshape(np.shape(x))


def second_derivative(geometry, cost, x, v):
    """`⟨Hess v, v⟩`: along a geodesic, or by Koszul's formula where there is no `exp`."""
    oracle = geometry.oracle
    if geometry.has("exp"):
        return SECOND @ [cost(oracle.exp(x, t * v)) for t in STENCIL] / STEP**2

    def rgrad(y):
        return oracle.rgrad(y, cost.egrad(y))

    field = [oracle.inner(x, rgrad(x + t * v), v) for t in STENCIL]
    metric = [oracle.inner(x + t * rgrad(x), v, v) for t in STENCIL]
    return FIRST @ np.add(field, np.divide(metric, 2)) / STEP


@functools.cache
def sample(geometry, shape):
    """The arguments of `ehess2rhess` for `u` and for `v`, and the true `⟨Hess u, v⟩`."""
    rng = np.random.default_rng(0)
    cost, x = Cost(geometry, shape, rng), geometry.points(rng, COUNT, shape)
    u, v = (geometry.tangents(rng, x, geometry.unit / 2) for _ in range(2))
    form = functools.partial(second_derivative, geometry, cost)
    expected = [(form(p, a + b) - form(p, a - b)) / 4 for p, a, b in zip(x, u, v, strict=True)]
    egrad = np.array([cost.egrad(point) for point in x])
    return *((x, egrad, np.array(list(map(cost.ehess, x, w))), w) for w in (u, v)), expected


def check(geometry, hessian, dtype, shape=None):
    """`hessian` gives tangents, has the true products with other tangents, and is self-adjoint."""
    first, second, expected = sample(geometry, geometry.shape if shape is None else shape)
    x, u, v = first[0], first[-1], second[-1]
    of_u, of_v = (hessian(*(tensor(a, dtype) for a in args)) for args in (first, second))
    assert dtype_of(of_u) == dtype
    of_u, of_v = array(of_u), array(of_v)
    size = max(np.abs(of_u).max() * geometry.unit, np.abs(of_v).max() * geometry.unit, 1)
    rounding = 100 * eps(dtype) * size
    assert_close(of_u, geometry.each("proju", x, of_u), rounding / geometry.unit)
    assert_close(geometry.each("inner", x, of_u, v), expected, 1e-7 * size + rounding)
    assert_close(geometry.each("inner", x, of_u, v), geometry.each("inner", x, u, of_v), rounding)


def in_a_solver(manifold, hessian):
    """`hessian` as a solver calls it: in a compiled loop, where factorisations are shared."""

    def loop(x, egrad, ehess, u):
        def body(i, _):
            with reusing(prepared(lambda: manifold.norm(x, u))):
                manifold.norm(x, u)
                return i + 1, hessian(x, egrad, ehess, u)

        with no_grad():
            return ops.while_loop(lambda i, _: i < 2, body, (tensor(0, "int32"), u))[1]

    return native.compile_constant(loop)


@over(share(GEOMETRIES, rows("Euclidean0", "Sphere", "Product")))
def test_the_hessian_is_the_second_derivative_along_geodesics(geometry, dtype):
    for shape in share(geometry.shapes, geometry.shapes[:1]):
        check(geometry, geometry.manifold.ehess2rhess, dtype, shape)


@over(share(BY_NAME.values(), rows("Stiefelcanonical-qr", "SPDLogEuclidean", "DoublyStochastic")))
def test_in_a_solvers_loop(geometry):
    manifold = geometry.manifold.unchecked()
    dtype = "float32" if BACKEND == "tensorflow" else "float64"
    check(geometry, in_a_solver(manifold, manifold.ehess2rhess), dtype)


@over(share(BY_NAME.values(), rows("Grassmannian", "SPDAffineInvariant")))
def test_the_default_serves_a_subclass_of_any_geometry(geometry):
    manifold = geometry.manifold.unchecked()
    default = functools.partial(manifolds.Manifold.ehess2rhess, manifold)
    check(geometry, in_a_solver(manifold, default), "float64")


@beyond_share
@over(GEOMETRIES)
def test_batches_broadcast(geometry):
    args = sample(geometry, geometry.shape)[0]
    hessian, one = geometry.manifold.ehess2rhess, [a[0] for a in args]
    expected = array(hessian(*one))
    for place in range(4):
        batched = [np.stack([a] * 3) if i == place else a for i, a in enumerate(one)]
        assert_close(hessian(*batched), np.stack([expected] * 3), 1e-13 * np.abs(expected).max())


@beyond_share
@pytest.mark.parametrize(
    "space", [manifolds.Poincare, manifolds.Hyperboloid, manifolds.Stereographic]
)
def test_a_curvature_for_each_point(space):
    kind, curvatures = "Hyperboloid" if space is manifolds.Hyperboloid else "Poincare", [-1.0, -5.0]
    samples = [sample(row, row.shape)[0] for row in rows(*(f"{kind}{k}" for k in curvatures))]
    expected = [array(space(k).ehess2rhess(*a)) for k, a in zip(curvatures, samples, strict=True)]
    learned = space(tensor(curvatures)[:, None])
    assert_close(learned.ehess2rhess(*map(np.stack, zip(*samples, strict=True))), expected, 1e-12)


@beyond_share
def test_arguments_are_checked_and_may_be_complex():
    geometry = BY_NAME["Unitary"]
    hessian, args = geometry.manifold.ehess2rhess, sample(geometry, geometry.shape)[0]
    result = array(hessian(*(a @ [1, 1j] for a in args)))
    np.testing.assert_allclose(result, array(hessian(*args)) @ [1, 1j], 0, 1e-14)
    with pytest.raises(ValueError, match=r"`x\[0\]` is not on the manifold"):
        hessian(2 * args[0], *args[1:])
    with pytest.raises(ValueError, match="`ehess` has shape"):
        hessian(*args[:2], args[2][:, 1:], args[3])


@beyond_share
@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
def test_skewed_factors_cost_only_their_condition_number(scale):
    geometry, m = BY_NAME["FixedRank4"], np.array([[1, 1], [1, 1.004]])
    manifold, (x, egrad, ehess, u) = geometry.manifold, sample(geometry, geometry.shape)[0]

    def skewed(z, m):
        return np.concatenate([z[:, :4] @ m, z[:, 4:] @ np.linalg.inv(m).T], 1)

    dual = np.linalg.inv(m).T
    args = skewed(x * scale, m), *(skewed(g / scale, dual) for g in (egrad, ehess))
    args = *args, skewed(u * scale, m)
    result = array(manifold.ehess2rhess(*(tensor(a, "float32") for a in args))) * scale**3
    tolerance = 10 * np.linalg.cond(m) * eps("float32")
    assert_close(manifold.ehess2rhess(x, egrad, ehess, u), skewed(result, dual.T), tolerance)


# Manifolds of a user's


def dot(u, v):
    return ops.sum(u * v, axis=-1, keepdims=True)


class Round(manifolds.Manifold):
    ndims = 1

    def projx(self, x):
        return x / ops.sqrt(dot(x, x))

    def proju(self, x, u):
        return u - dot(x, u) * x


class Slanted(Round):
    """Its projection is not orthogonal."""

    def proju(self, x, u):
        return u - dot(x, u) * x**3 / dot(x, x**3)

    def egrad2rgrad(self, x, g):
        return super().proju(x, g)


class ZeroSum(manifolds.Manifold):
    """No formula depends on the point."""

    ndims = 1

    def projx(self, x):
        return x - ops.mean(x, axis=-1, keepdims=True)

    def proju(self, x, u):
        return self.projx(u)


class Plane(Flat):
    def point(self, rng, shape):
        return self.proju(None, rng.standard_normal(shape))

    def proju(self, x, u):
        return u - u.mean()


class Warped(manifolds.Sphere):
    """A built-in parent with another metric, whose formula is symmetric only for tangents."""

    def inner(self, x, u, v, keepdims=False):
        product = ops.exp(x[..., :1]) * dot(u + dot(x, u) * ops.flip(x, -1), v)
        return product if keepdims else product[..., 0]

    def egrad2rgrad(self, x, g):
        return ops.exp(-x[..., :1]) * self.proju(x, g)


class WarpedSphere(Sphere):
    def inner(self, x, u, v):
        return np.exp(x[0]) * (u @ v)

    def rgrad(self, x, g):
        return np.exp(-x[0]) * self.proju(x, g)


class Uniform(ZeroSum):
    """A metric of its own, which is the same at all points."""

    def inner(self, x, u, v, keepdims=False):
        return ops.sum(u * v, axis=-1, keepdims=keepdims)


USERS = [
    Geometry(Round(), Sphere(), ((4,),)),
    Geometry(Warped(), WarpedSphere(), ((4,),), lacks=("exp",)),
    Geometry(Uniform(), Plane(), ((4,),)),
    Geometry(ZeroSum(), Plane(), ((4,),)),
    Geometry(Slanted(), Sphere(), ((4,),)),
    Geometry(manifolds.Product((Warped(), 4)), WarpedSphere(), ((4,),), lacks=("exp",)),
]


@over(share(USERS, USERS[:4]))
def test_a_users_manifold(geometry, dtype):
    manifold = geometry.manifold
    check(geometry, manifold.ehess2rhess, dtype)
    check(geometry, in_a_solver(manifold, manifold.ehess2rhess), dtype)


class Stopped(Round):
    def proju(self, x, u):
        return super().proju(ops.stop_gradient(x), u)


class StoppedMetric(Warped):
    def inner(self, x, u, v, keepdims=False):
        return super().inner(ops.stop_gradient(x), u, v, keepdims)


class InNumPy(Round):
    def proju(self, x, u):
        return super().proju(tensor(np.asarray(x)), u)


@pytest.mark.parametrize("manifold", [Stopped(), StoppedMetric(), InNumPy()], ids=repr)
def test_a_formula_with_no_derivative_is_refused(manifold, dtype):
    args = [tensor(a, dtype) for a in sample(USERS[0], (4,))[0]]
    with pytest.raises(NotImplementedError, match="one of them has no derivative"):
        manifold.ehess2rhess(*args)
    if BACKEND != "torch" and not isinstance(manifold, InNumPy):
        assert np.isnan(array(compiled(manifold.ehess2rhess)(*args))).all()


def test_the_default_has_no_derivative_of_its_own(dtype):
    args = [a.astype(dtype) for a in sample(USERS[0], (4,))[0]]
    with pytest.raises(NotImplementedError, match="no derivative of the default"):
        gradient(Round().ehess2rhess, *args)


@only_on("torch")
@over(USERS[:2])
def test_the_default_runs_in_a_backward_pass(geometry):
    import torch

    def hessian(x, egrad, ehess, u):
        class Product(torch.autograd.Function):
            forward = staticmethod(lambda _, w: w.clone())
            backward = staticmethod(lambda _, w: geometry.manifold.ehess2rhess(x, egrad, ehess, w))

        start = torch.zeros_like(u, requires_grad=True)
        return torch.autograd.grad(Product.apply(start), start, u)[0]

    check(geometry, hessian, "float64")


@over(BY_NAME.values())
def test_has_ambient_metric(geometry):
    rng = np.random.default_rng(0)
    x = geometry.points(rng, 3)
    u, v = geometry.tangents(rng, x), geometry.tangents(rng, x)
    is_ambient = np.allclose(geometry.each("inner", x, u, v), (u * v).reshape(3, -1).sum(1))
    assert geometry.manifold.has_ambient_metric is is_ambient


def test_has_ambient_metric_follows_overrides_and_weights():
    class OwnNorm:
        def norm(self, x, u, keepdims=False):
            return ops.max(ops.abs(u), axis=-1, keepdims=keepdims)

    class Frames(OwnNorm, manifolds.Stiefel):
        pass

    factors = (Round(), 3), (manifolds.ComplexSphere(), (2, 2))
    for manifold in (Slanted(), manifolds.Product(*factors), manifolds.SpecialEuclidean()):
        assert manifold.has_ambient_metric
    for manifold in (Warped(), Frames(), manifolds.Product(*factors, weights=(1, 2))):
        assert not manifold.has_ambient_metric
    assert not manifolds.Reshaped(Warped(), (2, 3)).has_ambient_metric
