"""The derivatives of a `Solver`, against closed forms and differences of other solutions."""

import functools

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from keras import ops
from scipy.spatial.transform import Rotation

from riemkit import Solver
from riemkit.backend import native
from riemkit.manifolds import (
    ComplexSphere,
    Euclidean,
    FixedRank,
    Grassmannian,
    Poincare,
    Product,
    PSDFixedRank,
    SPDAffineInvariant,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from riemkit.numerics import as_complex, as_real
from tests import budget
from tests.budget import beyond_share, beyond_tensorflow_share, share, slow_to_compile
from tests.support import BACKEND, array, assert_close, compiled, gradient, hessian_product, tensor

pytestmark = beyond_tensorflow_share  # `test_solver.py` has what is its own.
dtype = budget.dtypes(tensorflow="float32", jax="float32")
ACCURACY = {"float32": 3e-4, "float64": 1e-6}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def differences(function, a, step=1e-5):
    """The gradient of a NumPy function, by central differences."""
    a = np.array(a, "float64")
    moves = step * np.eye(a.size).reshape(a.size, *a.shape)
    return np.reshape([(function(a + m) - function(a - m)) / (2 * step) for m in moves], a.shape)


def assert_relative(actual, expected, dtype, factor=1):
    assert_close(actual, expected, atol=factor * ACCURACY[dtype] * abs(expected).max())


def assert_no_derivative(loss, a, match):
    """An eager backward pass raises, and a compiled one gives NaN."""
    with pytest.raises(ValueError, match=match):
        gradient(loss, a)
    if BACKEND != "torch":
        assert np.isnan(array(compiled(ops.grad(loss))(tensor(a)))).any()


def with_spectrum(values, seed=0):
    q = np.linalg.qr(normal(len(values), len(values), seed=seed))[0]
    return (q * values) @ q.T


def rayleigh(x, a):
    return ops.sum(x * ops.matmul(a, x))


def outer(x):
    return ops.matmul(x, ops.transpose(x))


def projector(a, count):
    basis = np.linalg.eigh((a + a.T) / 2)[1][:, :count]
    return basis @ basis.T


@functools.cache
def eigenvectors(manifold, **options):
    """One solver for all tests, which then share its compiled code."""
    return Solver(rayleigh, manifold, **options)


@pytest.mark.parametrize(
    "method", share(["lbfgs", "cg", "trust-region", "gradient-descent"], ["lbfgs"])
)
@slow_to_compile
def test_an_eigenvector_and_its_eigenvalue_follow_perturbation_theory(method, dtype):
    a, c, x0 = with_spectrum([1, 2, 3, 5, 7]), normal(5, seed=1), np.eye(5, dtype=dtype)[0]
    solve, (values, vectors) = eigenvectors(Sphere(), method=method), np.linalg.eigh(a)
    x, rest, weights = vectors[:, 0], vectors[:, 1:], tensor(c, dtype)
    z = rest @ (rest.T @ (2 * (c @ x) * c) / (values[1:] - values[0]))
    (found,) = gradient(lambda a: ops.sum(solve(x0, a).x * weights) ** 2, a.astype(dtype))
    assert_relative(found, -(np.outer(z, x) + np.outer(x, z)) / 2, dtype)
    (found,) = gradient(lambda a: solve(x0, a).cost, a.astype(dtype))
    assert_relative(found, np.outer(x, x), dtype)


@beyond_share
def test_a_batch_of_procrustes_problems_follows_the_svd(dtype):
    targets, sources, c = normal(3, 6, 3), normal(6, 3, seed=1), normal(3, 3, 3, seed=2)

    def cost(r, sources, targets):
        return ops.sum((ops.matmul(sources, r) - targets) ** 2, axis=(1, 2))

    def exact(sources, targets):
        u, _, vt = np.linalg.svd(sources.T @ targets)
        u[..., -1] *= np.linalg.det(u @ vt)[:, None]
        return np.sum(u @ vt * c)

    solve, x0 = Solver(cost, SpecialOrthogonal(), batched=True), np.tile(np.eye(3), (3, 1, 1))
    shared, own = gradient(
        lambda s, t: solve(x0.astype(dtype), s, t).x * tensor(c, dtype),
        sources.astype(dtype),
        targets.astype(dtype),
    )
    assert_relative(shared, differences(lambda s: exact(s, targets), sources), dtype)
    assert_relative(own, differences(lambda t: exact(sources, t), targets), dtype)


@beyond_share
def test_ridge_regression_with_arguments_of_every_kind(dtype):
    a, y, c, rows = normal(8, 3), normal(8, seed=1), normal(3, seed=2), np.array([0, 2, 3, 5, 7])

    def cost(w, data, penalty, rows, mask, power, name, nothing, unused):
        assert (power, name, nothing) == (2, "ridge", None)
        errors = ops.take(ops.matmul(data["a"], w) - data["y"][0], rows, axis=0) ** power
        return ops.sum(ops.where(mask, errors, 0 * errors)) + penalty * ops.sum(w * w)

    def exact(a, y, penalty):
        a, y = a[rows[1:]], y[rows[1:]]
        return c @ np.linalg.solve(a.T @ a + penalty * np.eye(3), a.T @ y)

    def loss(a, y, penalty, unused):
        args = {"a": a, "y": [y]}, penalty, rows, rows > 0, 2, "ridge", None, unused
        return solve(np.zeros(3, dtype), *args).x * tensor(c, dtype)

    solve = Solver(cost, Euclidean())
    found = gradient(loss, *(np.array(each, dtype) for each in (a, y, 0.3, [1, 2])))
    assert_relative(found[0], differences(lambda a: exact(a, y, 0.3), a), dtype)
    assert_relative(found[1], differences(lambda y: exact(a, y, 0.3), y), dtype)
    assert_relative(found[2], differences(lambda p: exact(a, y, p), 0.3), dtype)
    assert_close(found[3], np.zeros(2))


@beyond_share
@pytest.mark.parametrize("loss", ["cauchy", "huber"])
def test_a_robust_pose_follows_differences_of_scipy_solutions(loss, dtype):
    p, c, weights = normal(9, 3), normal(3, 3, seed=1), np.linspace(0.5, 2, 9)
    q = Rotation.from_rotvec([0.3, -0.2, 0.4]).apply(p) + 0.5 * normal(9, 3, seed=2) + 20

    def rho(xp, s):
        if loss == "cauchy":
            return xp.log(1 + s)
        return xp.where(s < 1, s, 2 * xp.sqrt(xp.maximum(s, xp.ones_like(s))) - 1)

    def cost(x, w, p, q):
        errors = ops.matmul(p, ops.transpose(x["turn"])) + x["shift"] - q
        return ops.sum(w * rho(ops, ops.sum(errors * errors, axis=1)))

    def exact(w):
        def total(v):
            errors = Rotation.from_rotvec(v[:3]).apply(p) + v[3:] - q
            return np.sum(w * rho(np, np.sum(errors**2, axis=1)))

        v = scipy.optimize.minimize(total, [0, 0, 0, 20, 20, 20]).x
        v = scipy.optimize.root(lambda v: differences(total, v, 1e-4), v, tol=1e-12).x
        return np.sum(Rotation.from_rotvec(v[:3]).as_matrix() * c) + v[3]

    def through(w):
        x = solve({"turn": np.eye(3, dtype=dtype), "shift": np.full(3, 20, dtype)}, w, p, q).x
        return ops.sum(x["turn"] * tensor(c, dtype)) + x["shift"][0]

    solve = Solver(cost, {"turn": SpecialOrthogonal(), "shift": Euclidean()})
    (found,) = gradient(through, weights.astype(dtype))
    assert_relative(found, differences(exact, weights, 1e-3), dtype, factor=5)


@beyond_share
def test_a_metric_that_is_not_the_ambient_one(dtype):
    """The mean of two matrices is `a^½ (a^−½ b a^−½)^½ a^½`; in the ball a point is its own."""
    a, b, c = with_spectrum([1, 2, 4]), with_spectrum([0.5, 1, 6], seed=1), normal(3, 3, seed=2)
    spd, ball, root = SPDAffineInvariant(), Poincare(), scipy.linalg.sqrtm(a)

    def exact(b):
        middle = np.linalg.solve(root, np.linalg.solve(root, (b + b.T) / 2).T)
        return np.sum(root @ scipy.linalg.sqrtm(middle) @ root * c)

    def cost(x, a, b, point):
        return spd.dist2(x[0], a) + spd.dist2(x[0], b) + ball.dist2(x[1], point)

    def loss(b, point):
        x = solve((np.eye(3, dtype=dtype), np.zeros(2, dtype)), a, b, point).x
        return ops.sum(x[0] * tensor(c, dtype)) + x[1][0]

    solve = Solver(cost, (spd, ball))
    in_b, in_point = gradient(loss, b.astype(dtype), np.array([0.6, -0.7], dtype))
    assert_relative((in_b + in_b.T) / 2, differences(exact, b), dtype)
    assert_relative(in_point, np.array([1.0, 0.0]), dtype)


@beyond_share
def test_a_complex_eigenvector_whose_phase_is_free(dtype):
    pairs, x0 = normal(4, 4, 2), np.eye(4)[0].astype(np.result_type(dtype, 1j))

    def cost(x, a):
        return as_real(ops.sum(ops.conj(x) * ops.sum(a * x, axis=1)))[0]

    def exact(pairs):
        a = pairs @ [1, 1j]
        return abs(np.linalg.eigh(a + a.conj().T)[1][1, 0]) ** 2

    solve = Solver(cost, ComplexSphere())
    entry = lambda pairs: as_real(solve(x0, as_complex(pairs)).x)[1]  # noqa: E731
    (found,) = gradient(lambda pairs: entry(pairs) ** 2, pairs.astype(dtype))
    assert_relative(found, differences(exact, pairs), dtype)
    assert_no_derivative(lambda pairs: entry(pairs)[0], pairs.astype(dtype), "not isolated")


# Minima that are not isolated


@pytest.mark.parametrize(
    ("manifold", "reason"),
    [
        pytest.param(Stiefel(), "not isolated", marks=slow_to_compile),
        pytest.param(Grassmannian(), "stand for a point", marks=beyond_share),
    ],
)
def test_a_basis_has_the_derivative_of_its_projector_and_no_other(manifold, reason, dtype):
    solve, x0 = eigenvectors(manifold), np.eye(7, 3, dtype=dtype)
    for seed in range(3):
        a, c = with_spectrum([1, 2, 3, 3.2, 5, 9, 20], seed), normal(7, 7, seed=seed + 10)
        (found,) = gradient(
            lambda a, c=c: outer(solve(x0, a).x) * tensor(c, dtype), a.astype(dtype)
        )
        expected = differences(lambda a, c=c: np.sum(projector(a, 3) * c), a)
        assert_relative(found, expected, dtype, factor=3)
    assert_no_derivative(lambda a: solve(x0, a).x[0, 0], a.astype(dtype), reason)


@beyond_share
@pytest.mark.parametrize("tol", [1e-2, 1e-3, 0.0])
def test_a_loose_or_unreachable_tolerance_leaves_a_derivative_as_accurate_as_the_point(tol):
    a, c = with_spectrum([1, 2, 3, 4, 5, 9, 20]), normal(7, 7, seed=1)
    solve, x0 = eigenvectors(Stiefel(), tol=tol), np.eye(7, 3, dtype="float32")
    assert bool(solve(x0, a).converged) == (tol > 0)
    (found,) = gradient(lambda a: outer(solve(x0, a).x) * tensor(c, "float32"), a.astype("float32"))
    expected = differences(lambda a: np.sum(projector(a, 3) * c), a)
    assert_close(found, expected, atol=(tol + 1e-4) * abs(expected).max())
    assert_no_derivative(lambda a: solve(x0, a).x[0, 0], a.astype("float32"), "not isolated")


@beyond_share
def test_synchronisation_has_the_derivative_of_relative_rotations(dtype):
    i, j = np.array([[0, 1, 2, 3, 0, 1], [1, 2, 3, 4, 4, 3]])
    truth, c = Rotation.from_rotvec(0.4 * normal(5, 3)).as_matrix(), normal(3, 3, seed=1)
    measured = truth[i].mT @ truth[j] + 0.1 * normal(6, 3, 3, seed=2)

    def cost(r, measured, i, j):
        between = ops.einsum("eki,ekj->eij", ops.take(r, i, axis=0), ops.take(r, j, axis=0))
        return ops.sum((between - measured) ** 2)

    def exact(measured):  # With the first rotation held fixed.
        def turns(v):
            return Rotation.from_rotvec(np.append(np.zeros(3), v).reshape(5, 3)).as_matrix()

        def total(v):
            return np.sum((turns(v)[i].mT @ turns(v)[j] - measured) ** 2)

        v = scipy.optimize.root(lambda v: differences(total, v, 1e-4), np.zeros(12), tol=1e-12).x
        return np.sum(turns(v)[2] * c)

    def relative(measured):
        r = solve(x0, measured, i, j).x
        return ops.matmul(ops.transpose(r[0]), r[2]) * tensor(c, dtype)

    solve, x0 = Solver(cost, SpecialOrthogonal()), np.tile(np.eye(3, dtype=dtype), (5, 1, 1))
    (found,), move = gradient(relative, measured.astype(dtype)), normal(6, 3, 3, seed=3)
    expected = differences(lambda t: exact(measured + t * move), 0.0, 1e-3)
    assert_relative(np.sum(found * move), expected, dtype, factor=10)
    absolute = lambda measured: solve(x0, measured, i, j).x[2, 0, 1]  # noqa: E731
    assert_no_derivative(absolute, measured.astype(dtype), "not isolated")


@beyond_share
@pytest.mark.parametrize("kind", ["FixedRank", "PSDFixedRank", "Product", "Euclidean"])
def test_factors_have_the_derivative_of_a_truncated_svd(kind, dtype):
    a, c, fixed = with_spectrum([0.2, 0.5, 2, 4]), normal(4, 4, seed=1), FixedRank(4)
    manifold, shape, matrix = {
        "FixedRank": (fixed, (8, 2), fixed.to_matrix),
        "PSDFixedRank": (PSDFixedRank(), (4, 2), outer),
        "Product": (Product((PSDFixedRank(), (4, 2))), 8, lambda x: outer(ops.reshape(x, (4, 2)))),
        "Euclidean": (Euclidean(), (8, 2), lambda x: ops.matmul(x[:4], ops.transpose(x[4:]))),
    }[kind]

    def exact(a):
        u, s, vt = np.linalg.svd(a if shape == (8, 2) else (a + a.T) / 2)
        return np.sum((u[:, :2] * s[:2]) @ vt[:2] * c)

    solve = Solver(lambda x, a: ops.sum((matrix(x) - a) ** 2), manifold)
    x0 = np.random.default_rng(3).normal(size=shape).astype(dtype)
    (found,) = gradient(lambda a: matrix(solve(x0, a).x) * tensor(c, dtype), a.astype(dtype))
    assert_relative(found, differences(exact, a), dtype)
    reason = "not isolated" if kind == "Euclidean" else "stand for a point"
    assert_no_derivative(lambda a: ops.sum(solve(x0, a).x), a.astype(dtype), reason)


@beyond_share
def test_an_ill_conditioned_minimum_gets_its_derivative_or_a_refusal(dtype):
    def cost(x, a, centre):
        return ops.sum((x - centre) * ops.matmul(a, x - centre))

    solve, c, solved = Solver(cost, Euclidean(), "trust-region"), normal(6, seed=1), []
    refusals = []
    for digits in {"float32": [2, 4, 5, 6, 7, 9], "float64": [4, 9, 12, 16]}[dtype]:
        a = with_spectrum(np.logspace(-digits, 0, 6), digits)
        loss = lambda m, a=a: solve(np.zeros(6, dtype), a, m).x * tensor(c, dtype)  # noqa: E731
        try:
            (found,) = gradient(loss, normal(6, seed=2).astype(dtype))
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert_close(found, c, atol=0.02 * abs(c).max())
            solved.append(digits)
    assert all("ill-conditioned" in text or "not converged" in text for text in refusals)
    assert solved[:2] == {"float32": [2, 4], "float64": [4, 9]}[dtype]


# Problems that have not converged


def weighted_distance(x, targets, weights):
    return ops.sum(weights * (x - targets) ** 2, axis=-1)


@slow_to_compile
def test_a_failed_problem_can_be_masked_and_is_refused_alone():
    solve = Solver(weighted_distance, Sphere(), batched=True)
    x0, targets = np.tile(np.eye(3, dtype="float32")[0], (4, 1)), normal(4, 3).astype("float32")
    weights = np.array([1, 2, 3], "float32")
    x0[1], targets[2, 0] = np.nan, np.nan

    def masked(x0, targets, weights):
        found = solve(x0, targets, weights)
        return ops.where(found.converged, found.x[:, 1] + found.cost, 0.0)

    assert array(solve(x0, targets, weights).converged).tolist() == [True, False, False, True]
    own, shared = gradient(functools.partial(masked, x0), targets, weights)
    assert_close(own[1:3], 0.0)

    def exact(targets, weights):  # The stationary point of the Lagrangian, for each sound problem.
        def one(t):
            at = lambda m: weights * t / (weights + m)  # noqa: E731
            x = at(scipy.optimize.brentq(lambda m: at(m) @ at(m) - 1, 1e-9 - weights.min(), 99))
            return x[1] + weights @ (x - t) ** 2

        return one(targets[0]) + one(targets[3])

    assert_relative(
        shared, differences(lambda w: exact(targets.astype(float), w), weights), "float32"
    )
    assert_relative(own, differences(lambda t: exact(t, weights.astype(float)), targets), "float32")
    for field in ("x", "cost"):
        loss = lambda t, w, f=field: ops.sum(getattr(solve(x0, t, w), f))  # noqa: E731
        with pytest.raises(ValueError, match="for problem 1: the run has not converged"):
            gradient(loss, targets, weights)
        if BACKEND != "torch":
            found, _ = compiled(ops.grad(loss, (0, 1)))(tensor(targets), tensor(weights))
            assert np.isnan(array(found)).all(axis=1).tolist() == [False, True, True, False]


@beyond_share
@pytest.mark.parametrize(("size", "bad"), [(2, -1.0), (3, np.nan)])
def test_data_that_has_no_finite_cost_can_be_masked(size, bad):
    """With 3 unknowns, the shared `scale` has as many rows as there are problems."""
    solve = Solver(
        lambda x, a, scale: ops.sum((x - scale * ops.sqrt(a)) ** 2, axis=1),
        Euclidean(),
        batched=True,
    )

    def masked(a, scale):
        found = solve(np.ones((3, size), "float32"), a, scale)
        return ops.where(found.converged[:, None], found.x, 0.0)

    a, scale = np.array([[4], [bad], [9]], "float32"), np.arange(1, size + 1, dtype="float32")
    own, shared = gradient(masked, a, scale)
    assert_close(own, np.array([[1 / 4], [0], [1 / 6]]) * scale.sum(), rtol=1e-4)
    assert_close(shared, 5.0, rtol=1e-4)


@beyond_share
def test_an_empty_batch():
    solve, empty = Solver(weighted_distance, Sphere(), batched=True), np.zeros((0, 3), "float32")
    (found,) = gradient(lambda w: solve(empty, empty, w).x, np.ones(3, "float32"))
    assert_close(found, 0.0)


@beyond_share
def test_a_run_that_is_cut_short_has_no_derivative_but_for_a_zero_cotangent():
    solve, x0 = eigenvectors(Sphere(), max_iterations=2), np.eye(5, dtype="float32")[0]
    a = with_spectrum([1, 2, 3, 5, 7]).astype("float32")
    assert "max_iterations" in solve(x0, a).message
    assert_no_derivative(lambda a: solve(x0, a).x[0], a, "not converged")
    assert_no_derivative(lambda a: solve(x0, a).cost, a, "not converged")
    assert_close(gradient(lambda a: 0 * solve(x0, a).x, a)[0], 0.0)


@beyond_share
def test_a_kink_has_no_derivative():
    solve = Solver(lambda x, a: ops.sum(ops.abs(x - a) + x * x / 8), Euclidean())
    a = np.array([0.3, -0.7], "float32")
    assert_no_derivative(lambda a: solve([1.0, 1.0], a).x[0], a, "no derivative")


# Second derivatives


def first_order(value, *pairs):
    """`value`, with a gradient in each array that is a constant to a second derivative."""
    stop = ops.stop_gradient
    return stop(value) + sum(ops.sum(stop(slope) * (x - stop(x))) for x, slope in pairs)


@beyond_share
@pytest.mark.parametrize("part", ["hessian", "mixed"])
def test_a_wrong_second_derivative_of_the_cost_is_refused_but_not_needed_for_the_cost(part, dtype):
    def cost(x, a):
        square, product = ops.sum(x * x), ops.sum(x * a)
        if part == "hessian":
            return square + first_order(square, (x, 2 * x)) - 4 * product
        return 2 * square - 4 * first_order(product, (x, a), (a, x))

    solve, x0, a = Solver(cost, Euclidean()), np.ones(2, dtype), np.array([0.3, -0.7], dtype)
    assert_no_derivative(lambda a: solve(x0, a).x[0], a, "second derivatives of `cost`")
    assert_relative(gradient(lambda a: solve(x0, a).cost, a)[0], -4 * a, dtype)


@beyond_share
@pytest.mark.parametrize("scale", [1, 1e3])
def test_the_mean_of_centred_data_has_its_derivative(scale, dtype):
    points = scale * normal(20, 6, 3)
    points = (points - points.mean(1, keepdims=True)).astype(dtype)
    solve = Solver(lambda x, a: ops.sum((x[:, None] - a) ** 2, (1, 2)), Euclidean(1), batched=True)
    (found,) = gradient(lambda a: ops.sum(solve(np.zeros((20, 3), dtype), a).x), points)
    assert_relative(found, np.full(points.shape, 1 / 6), dtype)


@beyond_share
def test_a_minimum_near_0_of_a_cost_in_units_of_1_has_its_derivative():
    def cost(x, a):
        return ops.sum(ops.exp(x) - 1 - x * ops.exp(a), axis=-1)

    solve, a = Solver(cost, Euclidean(1), batched=True), np.float32(1e-4 * normal(20, 3))
    (found,) = gradient(lambda a: ops.sum(solve(np.zeros((20, 3), "float32"), a).x), a)
    assert_relative(found, np.ones(a.shape), "float32")


@beyond_share
def test_a_minimum_near_the_edge_of_the_ball_has_its_derivative():
    a, ball = normal(20, 3), Poincare()
    a = np.float32(0.999 * a / np.linalg.norm(a, axis=-1, keepdims=True))
    solve = Solver(ball.dist2, ball, batched=True)
    (found,) = gradient(lambda a: ops.sum(solve(np.zeros((20, 3), "float32"), a).x), a)
    assert_relative(found, np.ones(a.shape), "float32", 10)


@beyond_share
def test_a_missing_second_derivative_of_the_cost_is_refused():
    def cost(x, a):
        return ops.sum(once(x - a))

    refuse = lambda change, _, d: native.refuse_derivative(2 * d * change, d, "It has none")  # noqa: E731
    once, a = native.with_derivative(ops.square, refuse), np.array([0.3, -0.7], "float32")
    solve = Solver(cost, Euclidean())
    assert_close(solve([1.0, 1.0], a).x, a, atol=1e-5)
    with pytest.raises(NotImplementedError, match="It has none"):
        gradient(lambda a: solve([1.0, 1.0], a).x, a)


@slow_to_compile
@pytest.mark.parametrize("field", ["x", "cost"])
def test_a_second_derivative_of_the_result_is_refused(field):
    solve, x0 = eigenvectors(Sphere(), method="lbfgs"), np.eye(5, dtype="float32")[0]
    a = tensor(with_spectrum([1, 2, 3, 5, 7]), "float32")
    with pytest.raises(NotImplementedError, match="first derivatives"):
        hessian_product(lambda a: ops.sum(getattr(solve(x0, a), field)), a, a)


@beyond_share
def test_the_start_has_the_derivative_zero():
    solve, a = eigenvectors(Sphere(), method="lbfgs"), with_spectrum([1, 2, 3, 5, 7])
    assert_close(gradient(lambda x0: solve(x0, a).x, np.eye(5, dtype="float32")[0])[0], 0.0)
