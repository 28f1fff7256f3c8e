import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import rosen

from riemkit import manifolds, minimize
from riemkit.solvers import NelderMead
from tests.budget import beyond_share, share
from tests.oracles import GEOMETRIES
from tests.support import assert_close

SPHERE, FLAT = manifolds.Sphere(), manifolds.Euclidean(1)


def solved(cost, x0, manifold=FLAT, method="nelder-mead", **options):
    x0 = np.array(x0, float) if isinstance(x0, list) else x0
    result = minimize(cost, x0, manifold, method, **options)
    assert np.all(result.converged), result.message
    return result


def unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("size", "dtype", "error"),
    [(5, "float64", 2e-7), (3, "float32", 2e-3), (10, "float64", 2e-7)][: share(None, 1)],
)
def test_a_rayleigh_quotient(size, dtype, error):
    rng = np.random.default_rng(0)
    a = (b := rng.standard_normal((size, size))) + b.T
    x = solved(lambda x: x @ a @ x, unit(rng.standard_normal(size)).astype(dtype), SPHERE).x
    vector = np.linalg.eigh(a)[1][:, 0]
    assert x.dtype == dtype
    assert_close(x * np.sign(x @ vector), vector, error)


@beyond_share
def test_a_rotation_half_a_turn_away():
    a, noise = np.random.default_rng(0).standard_normal((2, 20, 3))
    b = a * [1, -1, -1] + noise / 10
    u, _, vt = np.linalg.svd(a.T @ b)
    result = solved(lambda x: np.sum((a @ x - b) ** 2), np.eye(3), manifolds.SpecialOrthogonal())
    assert_close(result.x, u @ vt, 1e-7)


def test_a_geometric_median_at_a_kink():
    points = unit(np.array([[0, 0, 1], [1, 0, 1], [-1, 2, 3], [-1, -2, 2]]))

    def cost(x):
        return np.arctan2(np.linalg.norm(np.cross(points, x), axis=1), points @ x).sum()

    # The directions to the others sum to less than 1, so the first point is the median.
    assert np.linalg.norm(unit(points[1:, :2]).sum(axis=0)) < 1
    assert_close(solved(cost, [1, 0, 0], SPHERE).x, points[0], 1e-8)


@beyond_share
def test_an_l1_fit_whose_first_simplex_collapses_on_a_ridge():
    rng = np.random.default_rng(5)
    a = rng.standard_normal((40, 5))
    b = a @ rng.standard_normal(5) + 0.3 * rng.standard_t(2, 40)
    best = -scipy.optimize.linprog(-b, A_eq=a.T, b_eq=np.zeros(5), bounds=(-1, 1)).eqlin.marginals
    assert_close(solved(lambda x: abs(a @ x - b).sum(), np.zeros(5)).x, best, 1e-7)


def test_mckinnons_function_from_his_false_minimum():
    result = solved(lambda x: (360 if x[0] <= 0 else 6) * x[0] ** 2 + x[1] + x[1] ** 2, [0, 0])
    assert_close(result.x, [0, -0.5], 1e-7)


@beyond_share
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=repr)
def test_every_geometry(geometry):
    """A few iterations move towards a point nearby, and the cost sees only the manifold."""
    rng, seen = np.random.default_rng(0), []
    x0 = geometry.points(rng, 1, geometry.shapes[-1])
    goal = x0[0] + geometry.tangents(rng, x0, 0.1 * geometry.unit)[0]

    def cost(x):
        seen.append(x)
        return np.sum((x - goal) ** 2)

    result = minimize(cost, x0[0], geometry.manifold, "nelder-mead", max_iterations=3)
    assert geometry.contains(seen[::4], 1e-9)
    assert result.cost == min(np.sum((x - goal) ** 2) for x in seen)
    assert result.cost < result.history.cost[0] or not geometry.manifold.dim(x0.shape[1:])


@pytest.mark.parametrize(
    ("x0", "units"),
    [
        ([-1.2, 1], 1e-12),
        ([-1.2, 0.5], [1e6, 1e-6]),
        ([1e-20, 1e-20], 1),
        ([2, 1e-17], 1),
    ][: share(None, 2)],
)
def test_the_units_of_x_are_followed(x0, units):
    result = solved(lambda x: rosen(x / units), np.multiply(x0, units))
    assert_close(result.x / units, [1, 1], 1e-7)


@beyond_share
@pytest.mark.parametrize(("start", "end"), [(1, 1e6), (1e9, 1), (1, 0)])
def test_a_minimum_of_another_size_than_the_start(start, end):
    assert_close(solved(lambda x: abs(x[0] - end), [start]).x, [end], 1e-8, 1e-8)


def test_the_units_of_the_cost_change_nothing():
    small, large = (solved(lambda x, k: k * rosen(x), [0, 0], args=2.0**k) for k in (-200, 200))
    assert (small.iterations, *small.x) == (large.iterations, *large.x)


@beyond_share
def test_a_dict_with_a_complex_point_and_a_tiny_matrix():
    goal, matrix = np.array([0.6j, 0.8]), np.array([[3e-9]])

    def cost(x):
        return np.linalg.norm(x["z"] - goal) ** 2 + np.log(x["s"] / matrix).item() ** 2

    x0 = {"z": np.array([1, 0j]), "s": matrix / 7}
    both = {"z": manifolds.ComplexSphere(), "s": manifolds.SPDAffineInvariant()}
    x = solved(cost, x0, both, tol=1e-5).x
    assert abs(x["z"] - goal).max() < 1e-4
    assert_close(x["s"], matrix, rtol=1e-4)


@beyond_share
def test_a_users_manifold():
    class Circle(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return SPHERE.projx(x)

        def proju(self, x, u):
            return SPHERE.proju(x, u)

    assert_close(solved(lambda x: 3 * x[0] + 4 * x[1], [1, 0], Circle()).x, [-0.6, -0.8], 1e-7)
    with pytest.raises(ValueError, match="1000000 unknowns"):
        minimize(np.sum, np.full(10**6, 1e-3), Circle(), "nelder-mead")


def test_steps_and_places_without_a_value():
    assert solved(lambda x: np.floor(10 * abs(x - 3)).sum(), [0, 0]).cost == 0
    assert_close(solved(lambda x: np.sum(x - np.log(x) / 100), [1, 2]).x, [0.01, 0.01], 1e-8)
    assert_close(solved(lambda x: 1.0, [1, 2]).x, [1, 2])


def test_wide_steps_need_a_large_simplex():
    def cost(x):
        return np.floor(abs(x - 30) / 10).sum()

    assert solved(cost, [1, 1]).cost == 4
    assert solved(cost, [1, 1], method=NelderMead(initial_size=30)).cost == 0


@pytest.mark.parametrize("beyond", [np.inf, np.nan, -np.inf][: share(None, 1)])
def test_a_run_that_ends_at_a_wall_has_not_converged(beyond):
    result = minimize(lambda x: x.sum() if x @ x <= 1 else beyond, np.zeros(2), FLAT, NelderMead())
    assert not result.converged
    assert "not finite" in result.message
    assert -(2**0.5) <= result.cost < -1.3


@beyond_share
def test_a_cost_with_no_lower_bound_does_not_converge():
    result = minimize(lambda x: -np.log(abs(x)).sum(), np.ones(2, "float32"), FLAT, "nelder-mead")
    assert not result.converged
    assert np.isfinite([*result.x, result.cost]).all()


def test_tol_sets_the_accuracy_and_the_work():
    rough, fine = (solved(lambda x: abs(x - 0.3).sum(), [1, 2], tol=tol) for tol in (1e-3, 1e-12))
    assert 1e-9 < abs(rough.x - 0.3).max() < 1e-3
    assert_close(fine.x, [0.3, 0.3], 1e-11)
    assert rough.iterations < fine.iterations / 2


def test_each_problem_of_a_batch_goes_its_own_way():
    goals, starts = unit(np.random.default_rng(0).standard_normal((2, 3, 3)))
    goals[2] = np.nan

    def cost(x, goal):
        return np.sum((x - goal) ** 2, axis=-1)

    batch = minimize(cost, starts, SPHERE, "nelder-mead", 1e-6, batched=True, args=goals)
    assert batch.converged.tolist() == [True, True, False]
    assert_close(batch.x[:2], goals[:2], 1e-6)
    alone = solved(cost, starts[1], SPHERE, tol=1e-6, args=goals[1])
    assert batch.iterations[1] == alone.iterations
    assert_close(batch.x[1], alone.x, 1e-12)


def test_a_high_dimension_is_refused():
    with pytest.raises(ValueError, match="up to 100; this one has the dimension 101"):
        minimize(np.sum, np.zeros(101), FLAT, "nelder-mead")


@pytest.mark.parametrize("option", [{"initial_size": 0}, {"restarts": 0}, {"max_dimension": 1.5}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"NelderMead: `{next(iter(option))}`"):
        NelderMead(**option)
