"""`args`, and a cost, gradient, Hessian and preconditioner in NumPy and SciPy."""

import traceback

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from keras import ops

from riemkit import manifolds, minimize
from riemkit.solvers import TrustRegion
from tests.solvers.problems import METHODS, frame
from tests.support import array, assert_close, assert_same, dtype_of, tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
FLAT, SPHERE = manifolds.Euclidean(1), manifolds.Sphere()
DIAGONAL = scipy.sparse.diags_array(np.arange(1.0, 21)).tocsr()
START = np.full(20, 20**-0.5)


def quadratic(x, a):
    assert type(x) is np.ndarray
    return np.sum(x * (a @ x)) / 2


def gradient(x, a):
    return a @ x


def hessian(x, u, a):
    return a @ u


def solve(method="trust-region", x0=START, manifold=SPHERE, cost=quadratic, **options):
    return minimize(cost, x0, manifold, method, **{"args": (DIAGONAL,), "grad": gradient} | options)


def laplacian(n):
    """That of a path with fixed ends, and its eigenvalues."""
    matrix = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)).tocsc()
    return matrix, 4 * np.sin(np.arange(1, n + 1) * np.pi / (2 * n + 2)) ** 2


@pytest.mark.parametrize("method", METHODS)
def test_a_sparse_system_is_solved(method, dtype):
    result = solve(
        method,
        np.zeros(20, dtype),
        FLAT,
        lambda x, a: quadratic(x, a) - x.sum(),
        grad=lambda x, a: a @ x - 1,
    )
    assert result.converged
    assert (type(result.x), result.x.dtype) == (np.ndarray, dtype)
    assert_close(result.x, 1 / DIAGONAL.diagonal(), {"float32": 2e-5, "float64": 1e-8}[dtype])


def test_the_curvature_term_is_added_to_hessp():
    """Newton's method then converges cubically here. Without the term it would be linear."""
    gradients = []
    start = np.eye(20)[0] + START / 64
    result = solve(
        x0=start / np.linalg.norm(start),
        tol=1e-13,
        grad=lambda x, a: gradients.append(x) or a @ x,
        hessp=hessian,
    )
    assert result.converged
    assert result.iterations <= 4
    assert len(gradients) < 30  # Most are those of the test for a minimum.


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tol", [None, 1e-10])
def test_a_preconditioner_saves_most_iterations(method, tol):
    matrix, values = laplacian(1000)
    factors, x0 = scipy.sparse.linalg.splu(matrix), frame(np.random.default_rng(0), 1000, 3)
    result = solve(
        method,
        x0,
        manifolds.Grassmannian(),
        tol=tol,
        args=matrix,
        hessp=hessian,
        preconditioner=lambda x, u, a: factors.solve(u),
    )
    assert result.converged, result.message
    assert result.iterations < 60  # Without it, thousands.
    assert result.cost == pytest.approx(values[:3].sum() / 2, rel=1e-9)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize("method", METHODS)
def test_a_preconditioner_has_any_scale_and_serves_a_cost_of_tensors(method, scale):
    def preconditioner(x, u, weights):
        assert {type(x), type(u), type(weights)} == {np.ndarray}
        return scale * u / weights

    def cost(x, weights):
        return ops.sum(weights * ops.cosh(x - 1))

    weights = np.geomspace(1, 1e8, 20)
    result = minimize(cost, np.zeros(20), FLAT, method, args=weights, preconditioner=preconditioner)
    assert result.converged, result.message
    assert result.iterations < 25
    assert_close(result.x, np.ones(20), 1e-7)


def test_each_function_has_the_form_of_the_point():
    noise = np.random.default_rng(0).normal(size=(2, 4, 4))
    matrix = (z := noise[0] + 1j * noise[1]) + z.conj().T

    def cost(x):
        return np.vdot(x["axis"], matrix @ x["axis"]).real + (x["rest"][0] - 3) ** 2

    result = minimize(
        cost,
        {"axis": np.full(4, 0.5 + 0j), "rest": (np.float64(1),)},
        {"axis": manifolds.ComplexSphere(), "rest": (manifolds.Positive(),)},
        "trust-region",
        grad=lambda x: {"rest": [2 * (x["rest"][0] - 3)], "axis": 2 * matrix @ x["axis"]},
        hessp=lambda x, u: {"rest": [2 * u["rest"][0]], "axis": 2 * matrix @ u["axis"]},
    )
    assert result.converged
    assert result.cost == pytest.approx(np.linalg.eigvalsh(matrix)[0], rel=1e-12)
    assert (result.x["axis"].dtype, result.x["rest"][0]) == (complex, pytest.approx(3))


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_with_one_problem_that_fails(method):
    weights = np.random.default_rng(0).uniform(1, 100, (20, 5))
    weights[7] = np.nan
    result = minimize(
        lambda x: np.sum(weights * (x - 1) ** 4 + weights * x**2, axis=1),
        np.zeros((20, 5)),
        FLAT,
        method,
        batched=True,
        grad=lambda x: 4 * weights * (x - 1) ** 3 + 2 * weights * x,
        hessp=lambda x, u: (12 * weights * (x - 1) ** 2 + 2 * weights) * u,
        preconditioner=lambda x, u: u / weights,
    )
    assert result.converged.tolist() == [i != 7 for i in range(20)]
    root = np.roots([4, -12, 14, -4]).real.min()
    assert_close(np.delete(result.x, 7, axis=0), np.full((19, 5), root), 1e-8)


def test_the_functions_may_overwrite_their_arguments_and_reuse_their_results():
    buffer, x0 = np.empty(20), START.copy()

    def overwriting(function):
        def call(*arguments):
            buffer[:] = result = function(*arguments)
            for vector in arguments[:-1]:
                vector[:] = np.nan
            return buffer if np.ndim(result) else result

        return call

    functions = {"cost": quadratic, "grad": gradient, "hessp": hessian}
    found = solve(x0=x0, **{name: overwriting(f) for name, f in functions.items()})
    assert_same(found.x, solve(**functions).x)
    assert_same(x0, START)


@pytest.mark.parametrize("method", ["lbfgs", "trust-region"])
def test_a_large_problem_leaves_a_saddle_and_ends_at_a_minimum_that_is_not_isolated(method):
    values = np.r_[1, 2, np.linspace(3, 4, 2498)]
    options = {
        "args": scipy.sparse.diags_array(values),
        "hessp": hessian if method[0] == "t" else None,
    }
    result = solve(method, np.eye(2500)[:, 1:3].copy(), manifolds.Stiefel(), **options)
    assert result.converged, result.message
    assert result.cost == pytest.approx(3 / 2, rel=1e-12)


@pytest.mark.parametrize("size", [5, 5000])
def test_a_hessp_that_is_always_positive_hides_no_saddle(size):
    weights = np.r_[-0.1, np.linspace(1, 4, size - 1)]
    result = minimize(
        lambda x: weights @ x**2 / 2 + x[0] ** 4 / 4,
        np.zeros(size),
        FLAT,
        "trust-region",
        grad=lambda x: weights * x + np.eye(1, size)[0] * x[0] ** 3,
        hessp=lambda x, u: abs(weights) * u,
    )
    assert result.converged, result.message
    assert result.cost == pytest.approx(-0.0025, rel=1e-9)


def test_a_large_problem_leaves_a_shallow_saddle_in_float32():
    weights = np.geomspace(1, 100, 5000, dtype="float32")
    weights[0] = 0.5
    result = solve(
        "lbfgs", np.eye(1, 5000, 1, "float32")[0], args=scipy.sparse.diags_array(weights)
    )
    assert result.converged, result.message
    assert result.cost == pytest.approx(0.25, rel=1e-5)


def test_args_reach_a_cost_of_tensors_in_the_precision_of_the_start():
    def cost(x, data, name, power, missing):
        assert [dtype_of(data[key]) for key in ("goal", "order")] == ["float32", "int32"]
        assert (name, power, missing) == ("fit", 2, None)
        return ops.sum((ops.take(x, data["order"]) - data["goal"] - data["shift"]) ** power)

    data = {"goal": np.array([1.0, 2.0]), "order": np.int32([1, 0]), "shift": tensor(1, "float32")}
    result = minimize(cost, np.float32([0, 0]), FLAT, args=(data, "fit", 2, None))
    assert_close(result.x, [3, 2], 1e-5)


def indefinite(x, u, a):
    return u * np.where(np.arange(20) == 11, -1, 1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"grad": 3}, TypeError, "`grad` must be a function"),
        ({"grad": lambda x, a: x[:, None]}, ValueError, r"`grad`.*shape.*\(20,\); got \(20, 1\)"),
        ({"grad": lambda x, a: None}, TypeError, "`grad` must return.*got NoneType"),
        ({"grad": lambda x, a: a}, TypeError, "`grad` must return a number or a dense array"),
        ({"grad": lambda x, a: x + 0j}, TypeError, "`grad` must be real"),
        ({"grad": lambda x, a: x / 0}, ValueError, "gradient of the cost is not finite"),
        ({"cost": lambda x, a: a @ x}, ValueError, r"must return a scalar; got the shape \(20,\)"),
        ({"cost": lambda x, a: 1j}, TypeError, "must return a real number"),
        ({"cost": lambda x, a: "1"}, TypeError, "`cost` must return a number"),
        ({"hessp": lambda x, u, a: u[1:]}, ValueError, r"`hessp`.*shape.*got \(19,\)"),
        ({"hessp": lambda x, u, a: u / 0}, ValueError, "`hessp` is not finite"),
        ({"preconditioner": lambda x, u, a: 1.0}, ValueError, "`preconditioner`.*shape"),
        ({"preconditioner": lambda x, u, a: -u}, ValueError, "positive definite.* is -1"),
        ({"preconditioner": lambda x, u, a: 0 * u}, ValueError, "positive definite"),
        ({"preconditioner": lambda x, u, a: u * np.nan}, ValueError, "positive definite"),
        ({"preconditioner": indefinite}, ValueError, "positive definite"),
        (
            {"x0": (START, START), "manifold": (SPHERE,) * 2, "cost": lambda *_: 0.0}
            | {"grad": lambda x, a: x[0]},
            ValueError,
            "`grad` must return the form of the point, a tuple of 2; got ndarray",
        ),
    ],
)
def test_bad_input_is_refused_before_any_iteration(options, error, cause):
    with pytest.raises(error, match=cause):
        solve(callback=pytest.fail, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrong", [lambda x, a: 2 * (a @ x) + 1, lambda x, a: -(a @ x)])
def test_a_wrong_grad_is_refused(method, wrong):
    with pytest.raises(ValueError, match=r"gradient of `cost` is wrong.*check_gradient"):
        solve(method, grad=wrong)


def failing_at(count, function, error):
    calls = []

    def users_function(*arguments):
        calls.append(None)
        if len(calls) == count:
            raise error
        return function(*arguments)

    return users_function


FUNCTIONS = {"cost": quadratic, "grad": gradient, "hessp": hessian}
FUNCTIONS["preconditioner"] = lambda x, u, a: u


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("count", [1, 4])
def test_an_exception_arrives_with_its_traceback(name, count):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        solve(**FUNCTIONS | {name: failing_at(count, FUNCTIONS[name], error)})
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "users_function"


def test_an_interrupt_carries_the_result_so_far():
    whole = solve("cg")
    with pytest.raises(KeyboardInterrupt) as caught:
        solve("cg", cost=failing_at(20, quadratic, KeyboardInterrupt()))
    part = caught.value.result
    assert (part.converged, part.message) == (False, "Stopped by an interrupt.")
    assert 5 < part.iterations < 20
    assert np.array_equal(part.history, whole.history[: part.iterations + 1])
    assert quadratic(part.x, DIAGONAL) == part.cost
    assert solve("cg", part.x).cost == pytest.approx(whole.cost, rel=1e-14)


def test_the_trust_region_differentiates_a_cost_twice_unless_that_is_wrong():
    """With one product in an iteration, a step is that to the Cauchy point."""
    scales, start = np.array([1.0, 9.0]), np.array([1.5, 1.25])

    def exact(x):
        return ops.sum(tensor(scales) * ops.cosh(x - 1))

    def linearised(x):  # Its value and gradient are right, and its second derivative is 0.
        at = ops.stop_gradient(x)
        return exact(at) + ops.sum(tensor(scales) * ops.sinh(at - 1) * (x - at))

    g, h = scales * np.sinh(start - 1), scales * np.cosh(start - 1)
    method = TrustRegion(initial_radius=9, max_inner_iterations=1)
    for cost, accuracy in ((exact, 1e-14), (linearised, 1e-6)):
        found = minimize(cost, start, FLAT, method, max_iterations=1).x
        assert_close(array(found), start - g * (g @ g) / (g @ (h * g)), accuracy)
