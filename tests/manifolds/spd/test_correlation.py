"""What is particular to correlation matrices."""

import numpy as np
import scipy.optimize
from keras import ops

from riemkit.manifolds import Correlation
from riemkit.solvers import minimize
from tests.budget import beyond_share, dtypes
from tests.oracles import correlation
from tests.oracles.correlation import standardized
from tests.support import array, assert_close, assert_off_manifold, assert_same, eps, tensor

_dtype = dtypes(tensorflow="float32", jax="float32")
MANIFOLD, ORACLE = Correlation(), correlation.Correlation()


def test_projx_of_a_covariance_is_its_correlation_in_any_units(dtype):
    data = np.random.default_rng(0).standard_normal((4, 9))
    units = np.array([[1, 1, 1, 1], [1e-17, 1e-13, 1, 1e17], [1, 0, 1, 1]])
    projected = array(MANIFOLD.projx(np.array([np.cov(data * u[:, None]) for u in units], dtype)))
    expected = np.array([np.corrcoef(data)] * 3)
    expected[2, 1], expected[2, :, 1] = np.eye(4)[1], np.eye(4)[1]
    assert_close(tensor(projected), expected, 4 * eps(dtype))
    assert (np.diagonal(projected, axis1=1, axis2=2) == 1).all()


@beyond_share
def test_a_covariance_is_refused_with_the_remedy():
    assert_off_manifold(
        MANIFOLD.dist, 2 * np.eye(2), np.eye(2), match=r"ones on the diagonal.*projx"
    )
    assert not MANIFOLD.check_point_on_manifold(np.diag([1, 1.001]))


@beyond_share
def test_large_nearly_singular_matrices_stay_inside(dtype):
    rng = np.random.default_rng(0)
    covariances = [np.cov(rng.standard_normal((100, count))) for count in (2, 30, 110)]
    x = MANIFOLD.projx(np.array(covariances, dtype))
    u = MANIFOLD.random_tangent(x, seed=0)
    ends = [x, MANIFOLD.retr(x, u), MANIFOLD.exp(x, 1e6 * u), MANIFOLD.pairmean(x, x[:1])]
    ends = np.float64([array(batch) for batch in ends])
    assert (np.diagonal(ends, axis1=-2, axis2=-1) == 1).all()
    np.linalg.cholesky(ends - 10 * eps(dtype) * np.eye(100))  # It raises unless all are definite.
    assert_close(x[2], standardized(covariances[2]), 4 * eps(dtype))


@beyond_share
def test_one_variable_has_one_correlation_matrix():
    one = np.ones((1, 1), "float32")
    assert MANIFOLD.dim(one.shape) == len(MANIFOLD.to_coordinates(one, 0 * one)) == 0
    assert_same(MANIFOLD.exp(one, MANIFOLD.from_coordinates(one, np.zeros(0, "float32"))), one)


def by_scipy(cost, n):
    """The minimum over the entries below the diagonal, by a method that knows no geometry."""

    def matrix(entries):
        lower = np.zeros((n, n))
        lower[np.tril_indices(n, -1)] = entries
        return np.eye(n) + lower + lower.T

    inside = {"type": "ineq", "fun": lambda entries: np.linalg.eigvalsh(matrix(entries))[0]}
    start, options = np.zeros(n * (n - 1) // 2), {"ftol": 1e-15, "maxiter": 500}
    found = scipy.optimize.minimize(
        lambda entries: cost(matrix(entries)), start, constraints=inside, options=options
    )
    return matrix(found.x)


@beyond_share
def test_maximum_likelihood_with_known_variances(dtype):
    rng = np.random.default_rng(0)
    data = rng.multivariate_normal(np.zeros(4), ORACLE.point(rng, (4, 4)), 40)
    scatter = data.T @ data / 40  # Its diagonal is not 1, so the answer has no closed form.

    def cost(x):
        return ops.logdet(x) + ops.trace(ops.solve(x, tensor(scatter, dtype)))

    def in_numpy(x):
        values, basis = np.linalg.eigh(x)
        values = np.maximum(values, 1e-9)
        return np.sum(np.log(values) + np.diag(basis.T @ scatter @ basis) / values)

    result = minimize(cost, np.eye(4, dtype=dtype), MANIFOLD)
    assert result.converged
    assert_close(result.x, by_scipy(in_numpy, 4), 1e-6 + 100 * eps(dtype))


@beyond_share
def test_least_squares_is_not_caught_among_singular_matrices():
    """With `exp` for its steps, the solver stays 0.1 away, at a least eigenvalue of 1e-10."""
    loadings = np.random.default_rng(0).standard_normal((12, 3))
    target = standardized(loadings @ loadings.T + 0.3 * np.eye(12))

    def cost(x):
        return ops.sum((x - tensor(target)) ** 2)

    assert_close(minimize(cost, np.eye(12), MANIFOLD, max_iterations=40).x, target, 0.01)


@beyond_share
def test_the_nearest_correlation_matrix_which_is_singular():
    given = np.array([[1.0, 0.9, 0.7], [0.9, 1, -0.4], [0.7, -0.4, 1]])

    def cost(x):
        return ops.sum((x - tensor(given)) ** 2)

    # It is infinitely far away, so it is only approached.
    result = minimize(cost, np.eye(3), MANIFOLD, method="trust-region", max_iterations=120)
    assert ORACLE.is_point(array(result.x), 0)
    assert_close(result.x, by_scipy(lambda x: np.sum((x - given) ** 2), 3), 1e-4)
