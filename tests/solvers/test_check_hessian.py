import math

import numpy as np
import pytest
from keras import ops

from riemkit import check_gradient, check_hessian, frechet_mean, manifolds
from tests.budget import beyond_jax_share, beyond_share, dtypes, share
from tests.manifolds.test_hessian import Cost
from tests.oracles import BY_NAME, GEOMETRIES
from tests.support import tensor

SPHERE, FLAT, UNIT = manifolds.Sphere(), manifolds.Euclidean(1), np.array([0.48, 0.64, 0.6])
A = np.array([[2.0, 1, -1], [1, 3, 0.5], [-1, 0.5, 1]])
SKEW = np.array([[0, 1.0, 0], [-1, 0, 2], [0, -2, 0]])
_dtype = dtypes(tensorflow="float64", jax="float64")


def quartic(x, a):
    return (x @ a @ x) ** 2 / 4


def quartic_grad(x, a):
    return (x @ a @ x) * (a @ x)


def quartic_hessp(x, u, a):
    return (x @ a @ x) * (a @ u) + 2 * (u @ a @ x) * (a @ x)


def check_quartic(manifold=SPHERE, hessp=quartic_hessp, grad=quartic_grad):
    return check_hessian(quartic, UNIT, manifold, args=A, grad=grad, hessp=hessp)


@beyond_jax_share
@pytest.mark.parametrize("geometry", share(GEOMETRIES, [BY_NAME["Sphere"]]), ids=repr)
def test_every_geometry_passes_and_a_slightly_wrong_hessian_does_not(geometry, dtype):
    rng = np.random.default_rng(1)
    x, cost = geometry.points(rng, 1)[0].astype(dtype), Cost(geometry, geometry.shape, rng)
    order, passed = check_hessian(cost, x, geometry.manifold, grad=cost.egrad, hessp=cost.ehess)
    assert passed
    if dtype == "float64":  # Float32 shows an order only at steps where the next term counts too.
        assert order == pytest.approx(3, abs=0.1)
    factor = {"float32": 1.5, "float64": 1.01}[dtype]
    wrong = check_hessian(
        cost, x, geometry.manifold, grad=cost.egrad, hessp=lambda x, u: factor * cost.ehess(x, u)
    )
    assert not wrong
    assert wrong.order == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize(
    ("hessp", "order"),
    [
        (lambda x, u, a: (x @ a @ x) * (a @ u), 2),
        (lambda x, u, a: 0 * u, 2),
        (lambda x, u, a: quartic_hessp(x, u, a) * 1.0001, 2),
        (lambda x, u, a: quartic_hessp(x, u, a) + 1e-4 * SKEW @ u, 3),
        (lambda x, u, a: quartic_hessp(x, u, a) - (x @ quartic_grad(x, a)) * u, 2),
    ],
    ids=["lacks a term", "zero", "factor", "not symmetric", "Riemannian"],
)
def test_a_wrong_hessp_fails(hessp, order):
    assert check_quartic(hessp=hessp) == (pytest.approx(order, abs=0.1), False)


def test_a_wrong_grad_fails_both_checks():
    assert check_quartic()
    assert check_gradient(quartic, UNIT, SPHERE, args=A, grad=quartic_grad)

    def grad(x, a):
        return 1.001 * quartic_grad(x, a)

    assert check_quartic(grad=grad) == (pytest.approx(1, abs=0.1), False)
    assert not check_gradient(quartic, UNIT, SPHERE, args=A, grad=grad)


@beyond_jax_share
@pytest.mark.parametrize(
    ("cost", "x", "manifold", "order"),
    [
        (lambda x: 3 * x[0], [1, 2], FLAT, math.inf),
        (lambda x: x[0] * x[1] + x[0], [1, 2], FLAT, math.inf),
        (lambda x: x[0] * x[1], [0, 0], FLAT, math.inf),
        (lambda x: x[0], UNIT, SPHERE, math.inf),
        (lambda x: ops.sum(x * x), UNIT, SPHERE, 4),
        (lambda x: x[0] * x[0] + 2 * x[1] * x[1], [1, 0, 0], SPHERE, 4),
        (lambda x: ops.sum(ops.sin(x * 2**20)), [1e-6, 2e-6], FLAT, 3),
        (lambda x: ops.sum(ops.log(x)), [0.01, 0.02], FLAT, 3),
        (lambda x: ops.square(ops.relu(x[0])) + x[1], [0, 1], FLAT, 2),
    ],
)
def test_the_order_of_special_costs(cost, x, manifold, order, dtype):
    check = check_hessian(cost, tensor(x, dtype), manifold)
    assert check == (pytest.approx(order, abs=0.2), order >= 3)


def test_a_wrong_hessian_does_not_pass_under_a_large_constant():
    x, hessp = UNIT.astype("float32"), lambda x, u: -2 * u
    assert not check_hessian(lambda x: 1e7 + x @ x, x, FLAT, grad=lambda x: 2 * x, hessp=hessp)


def test_a_gradient_that_is_right_to_the_first_order_only():
    def right(x, a):
        return ops.sum(ops.sin(x * a[0]))

    def first_order(x, a):
        fixed = ops.stop_gradient(x)
        return right(fixed, a) + ops.sum(a[0] * ops.cos(fixed * a[0]) * (x - fixed))

    def hessp(x, u, a):
        return -(a[0] ** 2) * np.sin(x * a[0]) * u

    assert check_hessian(right, UNIT, SPHERE, args=A)
    assert check_gradient(first_order, UNIT, SPHERE, args=A)
    assert check_hessian(first_order, UNIT, SPHERE, args=A) == (pytest.approx(2, abs=0.1), False)
    assert check_hessian(first_order, UNIT, SPHERE, args=A, hessp=hessp)


@pytest.mark.parametrize(
    ("convert", "passed"),
    [
        (SPHERE.ehess2rhess, True),
        (lambda x, g, h, u: SPHERE.proju(x, h), False),
        (lambda x, g, h, u: SPHERE.ehess2rhess(x, 1.001 * g, h, u), False),
        (lambda x, g, h, u: SPHERE.ehess2rhess(x, g, h, u) + x, False),
    ],
    ids=["right", "no curvature", "wrong curvature", "not tangent"],
)
def test_a_users_ehess2rhess(convert, passed):
    class Own(manifolds.Sphere):
        def ehess2rhess(self, x, egrad, ehess, u):
            return convert(x, egrad, ehess, u)

    assert check_quartic(Own()) == (pytest.approx(3, abs=0.1), passed)


@beyond_jax_share
def test_a_users_metric_with_a_retraction_of_the_first_order():
    class Warped(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return x

        def proju(self, x, u):
            return u

        def inner(self, x, u, v, keepdims=False):
            return ops.sum(ops.exp(x) * u * v, axis=-1, keepdims=keepdims)

        def egrad2rgrad(self, x, g):
            return g * ops.exp(-x)

        def retr(self, x, u):
            return x + u + 3 * u * u

    assert check_quartic(Warped())


@beyond_share
def test_a_dict_with_a_complex_point():
    def cost(x):
        return ops.real(x["z"][0] * x["z"][1]) * ops.log(x["size"])

    x = {"z": np.array([0.6j, 0.48 + 0.64j]), "size": np.array(2.0)}
    assert check_hessian(cost, x, {"z": manifolds.ComplexSphere(), "size": manifolds.Positive()})


def test_bad_input_says_what_is_needed():
    with pytest.raises(ValueError, match="also needs `hessp`"):
        check_quartic(hessp=None)
    with pytest.raises(ValueError, match="`hessp` must return the shape"):
        check_quartic(hessp=lambda x, u, a: u[:2])
    with pytest.raises(ValueError, match="`hessp` is not finite"):
        check_quartic(hessp=lambda x, u, a: u * np.nan)


@beyond_share
def test_a_cost_that_refuses_a_second_derivative():
    points = np.array([UNIT, [0.6, 0.8, 0], [0, 0.6, 0.8]], "float32")
    with pytest.raises(ValueError, match=r"no finite second derivative.*Pass `hessp`"):
        check_hessian(lambda x: frechet_mean(SPHERE, x)[0], points, SPHERE)
