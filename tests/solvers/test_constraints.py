"""`minimize` with `constraints`, against closed forms and SciPy."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from keras import ops

from riemkit import manifolds, minimize
from riemkit.backend import Native
from tests.budget import beyond_share, dtypes, share, slow_to_compile
from tests.solvers.problems import METHODS
from tests.support import BACKEND, array, assert_close, only_on, tensor

FLAT, SPHERE = manifolds.Euclidean(1), manifolds.Sphere()
ACCURACY = {"float32": 1e-5, "float64": 1e-8}
START = np.array([2.0, 2.0, 1.0]) / 3
dtype = dtypes(tensorflow="float64", jax="float32")


def eq(fun, **keys):
    return {"type": "eq", "fun": fun, **keys}


def ineq(fun, **keys):
    return {"type": "ineq", "fun": fun, **keys}


def on_cap(height, method="lbfgs", dtype="float64", units=(1, 1), start=START, **options):
    """The least x₀ on the sphere with x₂ >= `height`. Most tests here share this one graph."""
    above = ineq(
        lambda x, unit, h: unit * (x[2] - h), args=(np.array(units[1] * 1.0), np.array(height))
    )
    args = (np.array(units[0] * 1.0),)
    options |= {"args": args, "constraints": above}
    return minimize(lambda x, unit: unit * x[0], start.astype(dtype), SPHERE, method, **options)


def assert_on_cap(result, accuracy=1e-8, unit=1):
    """For the height 0.6, where the multiplier is the slope of the least cost, −√(1 − h²)."""
    assert result.converged, result.message
    assert_close(result.x, [-0.8, 0, 0.6], accuracy)
    assert_close(result.multipliers[0], 0.75 * unit, rtol=20 * accuracy)


# Optima


@pytest.mark.parametrize("method", share(METHODS, ["lbfgs", "trust-region"]))
def test_each_method_reaches_the_closed_form(method, dtype):
    result = on_cap(0.6, method, dtype)
    assert_on_cap(result, ACCURACY[dtype])
    assert result.multipliers[0].dtype == dtype
    assert result.grad_norm <= result.tol
    assert_close(result.cost, array(result.x)[0])
    assert_close(result.violation, max(0, np.dtype(dtype).type(0.6) - array(result.x)[2]))


@pytest.mark.parametrize("units", share([(1e9, 1e-9), (1e-9, 1e9), (1e9, 1e9)], [(1e9, 1e-9)]))
def test_units_do_not_matter(units, dtype):
    assert_on_cap(on_cap(0.6, dtype=dtype, units=units), ACCURACY[dtype], units[0] / units[1])


@pytest.mark.parametrize("height", [-0.5, 0.0])
def test_a_constraint_that_does_not_bind_has_no_multiplier(height, dtype):
    result = on_cap(height, dtype=dtype, start=START * [1, 1, -1])
    assert result.converged
    assert_close(result.x, [-1, 0, 0], ACCURACY[dtype])
    assert_close(result.multipliers[0], 0, ACCURACY[dtype] * (height == 0))


def hock_schittkowski_71(total):
    return lambda x: x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2], [
        eq(lambda x: total(x * x) - 40),
        ineq(lambda x: x[0] * x[1] * x[2] * x[3] - 25),
        ineq(lambda x: x - 1),
        ineq(lambda x: 5 - x),
    ]


@beyond_share
def test_it_agrees_with_slsqp(dtype):
    (cost, constraints), x0 = hock_schittkowski_71(np.sum), np.array([1.0, 5, 5, 1])
    options = {"method": "SLSQP", "jac": "3-point", "tol": 1e-13}
    peer = scipy.optimize.minimize(cost, x0, constraints=constraints, **options)
    cost, constraints = hock_schittkowski_71(ops.sum)
    result = minimize(cost, x0.astype(dtype), FLAT, constraints=constraints)
    assert result.converged
    assert [m.shape for m in result.multipliers] == [(), (), (4,), (4,)]
    assert_close(result.x, peer.x, rtol=max(ACCURACY[dtype], 1e-7))
    assert_close(np.hstack(result.multipliers), peer.multipliers, 1e-3 if "32" in dtype else 1e-6)


@beyond_share
@pytest.mark.parametrize("sign", [1, -1])
def test_non_negative_pca_meets_the_kkt_conditions(sign, dtype):
    rng = np.random.default_rng(0)
    spike, noise = rng.random(50) * (rng.random(50) < 0.3), rng.standard_normal((50, 50))
    a, x0 = np.outer(spike, spike) / 4 + (noise + noise.T) / 14, np.full(50, sign / 50**0.5, dtype)
    cost, positive = lambda x, a: -ops.sum(x * ops.matmul(a, x)), ineq(lambda x: x)
    result = minimize(cost, x0, SPHERE, args=a, constraints=positive)
    support, best = array(result.x) > 1e-4, np.zeros(50)
    values, vectors = np.linalg.eigh(a[support][:, support])
    best[support] = abs(vectors[:, -1])
    assert result.converged
    assert 10 < support.sum() < 40
    assert_close(result.x, best, ACCURACY[dtype])
    assert_close(result.multipliers[0], 2 * (values[-1] * best - a @ best), 100 * ACCURACY[dtype])
    assert result.multipliers[0].min() == 0


def norm2(x):
    return ops.sum(x * x)


HARD = {  # The cost, the constraints, the start and the minimiser.
    "no gradient at the start": (
        lambda x: 3 * x[0] + 4 * x[1],
        eq(lambda x: norm2(x) - 25e6),
        [0, 0],
        [-3e3, -4e3],
    ),
    "no curvature either": (norm2, eq(lambda x: x[0] ** 3 - 1), [0, 0], [1, 0]),
    "far away": (norm2, ineq(lambda x: x[0] + x[1] - 2e6), [0, 0], [1e6, 1e6]),
    "a tiny start": (
        lambda x: 3 * x[0] + 4 * x[1],
        ineq(lambda x: 25 - norm2(x)),
        [1e-9, 0],
        [-3, -4],
    ),
    "steeper than the penalty": (
        lambda x: -ops.sum(x**4),
        [ineq(lambda x: 1 - x), ineq(lambda x: 1 + x)],
        [0.5, 0.25],
        [1, 1],
    ),
    "redundant": (
        norm2,
        [eq(lambda x: [x[0] - 1, 3 * x[0] - 3]), ineq(lambda x: x[0] - 1), ineq(lambda x: 0 * x)],
        [5, 5],
        [1, 0],
    ),
    "no cost": (lambda x: 0.0, eq(lambda x: [norm2(x) - 25, x[0] - 3]), [1, 1], [3, 4]),
}


@beyond_share
@pytest.mark.parametrize("name", HARD)
def test_hard_problems(name, dtype):
    cost, constraints, x0, best = HARD[name]
    result = minimize(cost, np.array(x0, dtype), FLAT, constraints=constraints)
    assert result.converged, result.message
    assert_close(result.x, best, ACCURACY[dtype] * np.abs(best).max())


@beyond_share
def test_a_constraint_with_no_multiplier_is_met_all_the_same():
    square = eq(lambda x: (x[0] - 1) ** 2)
    result = minimize(lambda x: x[0] + x[1] ** 2, np.array([2.0, 2.0]), FLAT, constraints=square)
    assert result.converged
    assert result.violation < 1e-10
    assert_close(result.x, [1, 0], 1e-5)


@beyond_share
def test_a_large_unknown_does_not_excuse_the_violation_of_a_small_one(dtype):
    goal, within = np.array([1e6, 3]), ineq(lambda x: 1 - x[1] ** 2)
    cost, x0 = lambda x, goal: norm2(x - goal), np.array([1e6, 0], dtype)
    result = minimize(cost, x0, FLAT, args=goal, constraints=within)
    assert result.converged
    assert_close(result.x, [1e6, 1], rtol=ACCURACY[dtype] * 2)


@beyond_share
def test_a_metric_that_is_far_from_the_ambient_one():
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]
    c, spd = basis * [1, 30, 1000] @ basis.T, manifolds.SPDAffineInvariant()
    budget = ineq(lambda x, c: 3 - ops.sum(x * c), args=[c])

    def minus_log_det(x):
        return -2 * ops.sum(ops.log(ops.diagonal(ops.cholesky(x))))

    result = minimize(minus_log_det, np.eye(3), spd, constraints=budget)
    assert result.converged
    assert_close(array(result.x) @ c, np.eye(3), 1e-7)
    assert_close(result.multipliers[0], 1, 1e-7)


@pytest.mark.parametrize("in_numpy", share([False, True], [True]))
def test_complex_points_in_a_dict(in_numpy):
    def cost(x):
        return (np if in_numpy else ops).real(x["z"][0]) + (x["t"][0] - 1) ** 2

    tied = eq(lambda x: (np if in_numpy else ops).imag(x["z"][1]) - x["t"][0] + 0.775)
    options = {}
    if in_numpy:
        tied["jac"] = lambda x: {"z": np.array([0, 1j]), "t": [-1.0]}
        options["grad"] = lambda x: {"z": np.array([1, 0j]), "t": 2 * (x["t"] - 1)}
    x0 = {"z": np.array([0.6j, 0.8]), "t": np.zeros(1)}
    geometry = {"z": manifolds.ComplexSphere(), "t": FLAT}
    result = minimize(cost, x0, geometry, constraints=tied, **options)
    s = scipy.optimize.brentq(lambda s: s / np.sqrt(1 - s * s) + 2 * (s - 0.225), 0, 0.9)
    assert result.converged
    assert abs(array(result.x["z"]) - [-np.sqrt(1 - s * s), 1j * s]).max() < 1e-7


# NumPy


def nearest(method, constraint, calls, **options):
    """The least of `Σ d x² / 2` where the sum of `x` is 1, which is at `1 / d`, normalised."""
    d = np.array([1.0, 10, 100])

    def logged(name, function):
        return lambda *args: calls.add((name, type(args[0]))) or function(*args)

    options = {name: logged(name, function) for name, function in options.items()}
    result = minimize(
        lambda x, d: (d * x) @ x / 2,
        np.ones(3),
        FLAT,
        method,
        args=(d,),
        grad=lambda x, d: d * x,
        constraints=constraint | {"fun": logged("fun", constraint["fun"])},
        **options,
    )
    assert result.converged
    assert type(result.x) is np.ndarray
    assert_close(result.x, 1 / d / 1.11, 1e-8)
    assert_close(np.ravel(result.multipliers[0]), [1 / 1.11], 1e-7)


JACOBIANS = {
    "differences": None,
    "gradient": lambda x, total: np.ones(3),
    "row": lambda x, total: [[1, 1, 1]],
    "sparse": lambda x, total: scipy.sparse.csr_array(np.ones((1, 3))),
}


@pytest.mark.parametrize("jac", JACOBIANS)
def test_constraints_in_numpy_get_their_own_args(jac):
    calls = set()
    nearest("lbfgs", eq(lambda x, total: x.sum() - total, jac=JACOBIANS[jac], args=(1,)), calls)
    assert calls == {("fun", np.ndarray)}


def test_hessp_and_a_preconditioner_are_used():
    calls, options = (
        set(),
        {"hessp": lambda x, u, d: d * u, "preconditioner": lambda x, u, d: u / d},
    )
    nearest("trust-region", ineq(lambda x: x.sum() - 1), calls, **options)
    assert {name for name, _ in calls} == {"fun", "hessp", "preconditioner"}


@pytest.mark.parametrize("in_numpy", share([True, False], [True]))
def test_a_jac_beside_a_cost_of_tensors(in_numpy):
    axis = np.array([0, 0, 1.0])
    own = axis if in_numpy else tensor(axis)
    constraints = [
        ineq(
            lambda x: (np.asarray(x) @ own if in_numpy else ops.dot(own, x)) - 0.6,
            jac=lambda x: axis,
        ),
        ineq(lambda x: 1 - x[1]),
    ]
    result = minimize(lambda x: x[0], START, SPHERE, constraints=constraints)
    assert ops.is_tensor(result.x)
    assert_on_cap(result, 1e-8 if in_numpy else 1e-7)  # A backend may round 0.6 to float32.


def test_a_method_with_no_gradient():
    above = ineq(lambda x: float(x[2]) - 0.6)
    result = minimize(lambda x: float(x[0]), START, SPHERE, "nelder-mead", constraints=above)
    assert result.converged
    assert result.violation < 1e-8
    assert_close(result.x, [-0.8, 0, 0.6], 1e-6)
    assert_close(result.multipliers[0], 0.75, 1e-4)


# Ends


@pytest.mark.parametrize("height", share([2.0, 1.001], [2.0]))
def test_an_infeasible_problem_says_so(height, dtype):
    result = on_cap(height, dtype=dtype)
    assert not result.converged
    assert result.iterations < 15
    assert_close(result.violation, height - 1, 1e-6)
    assert "infeasible" in result.message
    assert f"{height - 1:.3g}" in result.message


@beyond_share
def test_constraints_that_contradict_each_other():
    apart = [ineq(lambda x: x[0] - 1), ineq(lambda x: -x[0])]
    result = minimize(norm2, np.array([3.0, 1.0]), FLAT, constraints=apart)
    assert "infeasible" in result.message
    assert_close(result.violation, 0.5, 1e-4)


@slow_to_compile
def test_each_problem_of_a_batch_has_its_own_multipliers_and_end():
    heights, units = np.array([0.6, -0.5, 2, 0.8, np.nan]), np.array([1, 1, 1, 1e6, 1])
    above = ineq(lambda x, h: x[:, 2:] - h[:, None], args=(heights,))
    options = {"batched": True, "args": units, "constraints": above}
    result = minimize(lambda x, units: units * x[:, 0], np.tile(START, (5, 1)), SPHERE, **options)
    solved = [0, 1, 3]
    assert np.flatnonzero(result.converged).tolist() == solved
    assert ["infeasible" in message for message in result.message] == [0, 0, 1, 0, 0]
    assert_close(array(result.x)[solved], [[-0.8, 0, 0.6], [-1, 0, 0], [-0.6, 0, 0.8]], 1e-8)
    assert_close(result.multipliers[0][solved], [[0.75], [0], [4e6 / 3]], rtol=1e-7)
    assert_close(result.violation[:4], [0, 0, 1, 0], 1e-8)
    assert result.iterations[1] < result.iterations[0]


def test_the_callback_and_the_history_see_the_cost_itself(capsys):
    seen = []
    result = on_cap(0.6, callback=lambda r: seen.append(r) or r.iterations == 3, verbose=True)
    assert (result.converged, [r.iterations for r in seen]) == (False, [1, 2, 3])
    assert "callback" in result.message
    assert_close(result.history.cost, [START[0], *(array(r.x)[0] for r in seen)])
    assert f"violation {result.violation:.2e}" in capsys.readouterr().out
    for r in seen:
        x, gradient = array(r.x), np.array([1, 0, -r.multipliers[0]])
        assert_close(r.grad_norm, np.linalg.norm(gradient - (gradient @ x) * x), 1e-12)


@pytest.mark.parametrize("limit", [0, 2])
def test_max_iterations(limit):
    result = on_cap(0.6, max_iterations=limit)
    assert (result.converged, result.iterations, len(result.history)) == (False, limit, limit + 1)
    assert "max_iterations" in result.message


def test_a_loose_tol_does_not_excuse_a_violation():
    result = on_cap(0.6, tol=0.1)
    assert (result.converged, result.tol) == (True, 0.1)
    assert result.violation < 1e-9


def test_an_interrupt_keeps_the_result_so_far():
    rounds, calls = [], []

    def grad(x):
        if len(rounds) == 2 and (calls.append(x) or len(calls) == 4):
            raise KeyboardInterrupt
        return np.array([1.0, 0, 0])

    options = {"grad": grad, "callback": rounds.append, "constraints": ineq(lambda x: x[2] - 0.6)}
    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(lambda x: x[0], START, SPHERE, **options)
    result = caught.value.result
    assert "interrupt" in result.message
    assert (result.iterations, result.cost) == (3, result.x[0])
    assert_close(result.multipliers[0], 0.75, 0.2)


def test_a_result_without_constraints_and_an_old_pickle():
    result = minimize(lambda x: x[0], START, SPHERE, grad=lambda x: np.eye(3)[0], constraints=[])
    assert (result.violation, result.multipliers) == (0.0, [])
    del vars(result)["violation"], vars(result)["multipliers"]
    old = pickle.loads(pickle.dumps(result))
    assert (old.violation, old.multipliers, repr(old)[:7]) == (0.0, [], "Result(")


# Compiling


@only_on("tensorflow", "jax")
def test_new_multipliers_and_data_compile_nothing(monkeypatch):
    assert_on_cap(on_cap(0.6))
    monkeypatch.setattr(Native, "compile_for_numpy", lambda *_: pytest.fail("It has compiled."))
    assert_close(on_cap(0.8, units=(2, 3)).x, [-0.6, 0, 0.8], 1e-8)


def test_the_warning_for_a_python_branch_points_at_the_call(recwarn):
    branching = ineq(lambda x: x[2] if x[0] > 0 else 2 * x[2])
    minimize(lambda x: x[0], START, SPHERE, max_iterations=0, constraints=branching)
    warned = [w for w in recwarn if "cannot compile" in str(w.message)]
    assert [w.filename for w in warned] == [__file__] * (BACKEND != "torch")


# Bad input

BAD = [
    ({"type": "leq", "fun": norm2}, ValueError, '"eq" or "ineq"'),
    ({"fun": norm2}, ValueError, '"eq" or "ineq"'),
    ({"type": "eq"}, ValueError, 'no "fun"'),
    (eq(norm2, hess=norm2), ValueError, "unknown key 'hess'"),
    (eq(1.0), TypeError, "must be a function"),
    (eq(norm2, jac="2-point"), TypeError, "must be a function"),
    (norm2, TypeError, "must be a dict"),
    (scipy.optimize.NonlinearConstraint(norm2, 0, 1), TypeError, "SciPy's object"),
    (eq(lambda x: None), TypeError, "NoneType"),
    (ineq(lambda x: x[0] > 0), TypeError, "must return floats"),
    (eq(lambda x: ops.log(-x[0])), ValueError, "not finite at the start"),
    (eq(lambda x: ops.sqrt(x[0] - x[1])), ValueError, "gradient of .* not finite"),
    (eq(lambda x: np.linalg.norm(x[:2])), ValueError, 'Jacobian as "jac"'),
    (eq(lambda x: ops.stop_gradient(x[0])), ValueError, 'Jacobian as "jac"'),
    (eq(lambda x: x[:2], jac=lambda x: np.ones((3, 2))), ValueError, r"\(2, 3\); got \(3, 2\)"),
    (eq(lambda x: x[0] * 1j, jac=lambda x: x), TypeError, "real numbers"),
    (eq(lambda x, missing: x), TypeError, "missing"),
]


@pytest.mark.parametrize(("constraint", "error", "words"), BAD)
def test_a_bad_constraint_is_named(constraint, error, words):
    with pytest.raises(error, match=words) as caught:
        minimize(lambda x: x[0], START, SPHERE, constraints=[ineq(lambda x: x[0]), constraint])
    assert caught.match(r"constraints\[1\]")


def test_differences_in_too_many_unknowns_are_refused():
    with pytest.raises(ValueError, match='needs a "jac"'):
        minimize(np.sum, np.zeros(501), FLAT, grad=np.ones_like, constraints=ineq(lambda x: x))


def test_a_batch_needs_a_value_for_each_problem():
    with pytest.raises(ValueError, match="first axis of 2 problems"):
        minimize(lambda x: x[:, 0], np.eye(3)[:2], SPHERE, batched=True, constraints=eq(norm2))


def test_a_wrong_jac_is_refused():
    wrong = ineq(lambda x: x[2] - 0.6, jac=lambda x: np.array([0, 1.0, 1.0]))
    with pytest.raises(ValueError, match="is wrong") as caught:
        minimize(lambda x: x[0], START, SPHERE, grad=lambda x: np.eye(3)[0], constraints=wrong)
    assert caught.match('"jac"')
