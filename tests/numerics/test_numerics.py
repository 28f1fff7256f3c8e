import mpmath
import numpy as np
import pytest
import scipy.linalg
from scipy.stats import ortho_group

from riemkit.numerics import _scalar
from riemkit.numerics._divided_differences import log_second_divided_difference
from riemkit.numerics._matrix import expm
from riemkit.numerics.linalg._orthonormal import polar_factor, qr_factor
from tests.budget import share, slow_to_compile
from tests.oracles.precise import entrywise, exact
from tests.support import array, assert_close, compiled, eps, gradient, tensor

EVEN_FUNCTIONS = {
    "cos_sqrt": mpmath.cos,
    "sinc_sqrt": mpmath.sinc,
    "atanc_sqrt": lambda r: mpmath.atan(r) / r,
    "tanhc_sqrt": lambda r: mpmath.tanh(r) / r,
    "asinhc_sqrt": lambda r: mpmath.asinh(r) / r,
    "sech2_sqrt": lambda r: mpmath.sech(r) ** 2,
    "sinhc_sqrt": lambda r: mpmath.sinh(r) / r,
}


@pytest.mark.parametrize("name", EVEN_FUNCTIONS)
def test_even_functions_on_both_sides_of_their_series(name, dtype):
    function, exact = getattr(_scalar, name), EVEN_FUNCTIONS[name]
    r = np.geomspace(1e-12, 1.2, 60).astype(dtype)
    with mpmath.workdps(50):
        values = [float(exact(mpmath.mpf(float(x)))) for x in r]
        slopes = [float(mpmath.diff(exact, mpmath.mpf(float(x)))) for x in r]
    assert_close(function(tensor(r * r)), values, 4 * eps(dtype))
    assert_close(gradient(lambda r: function(r * r), r)[0], slopes, 4 * eps(dtype) ** 0.75)
    assert_close(function(tensor(0, dtype)), 1)


def test_log_ratio_keeps_its_relative_accuracy(dtype):
    a, b = np.linspace(1, 6, 500).astype(dtype), np.array(3, dtype)
    with mpmath.workdps(50):
        expected = [float(mpmath.log(mpmath.mpf(float(x)) / 3)) for x in a]
    ratios = compiled(_scalar.log_ratio)(tensor(a), tensor(b), tensor(a - b))
    assert_close(ratios, expected, rtol=8 * eps(dtype))


def test_second_divided_differences_of_log(dtype):
    points = 1 + np.geomspace(1e-5, 3, 60) * np.random.default_rng(0).uniform(
        [[0], [1], [2]], [[1], [2], [3]], (3, 60)
    )
    points = points.astype(dtype)
    with mpmath.workdps(50):
        a, b, c = exact(points)
        slopes = [entrywise("log", p / q) / (p - q) for p, q in [(a, b), (b, c)]]
        expected = ((slopes[0] - slopes[1]) / (a - c)).astype(float)
    assert_close(
        log_second_divided_difference(*map(tensor, points)), expected, rtol=100 * eps(dtype)
    )


def test_expm_of_a_batch_of_mixed_sizes(dtype):
    a = np.random.default_rng(0).standard_normal((4, 5, 5))
    a = ((a - a.mT + np.eye(5) / 100).T * [0, 1e-4, 1, 20]).T.astype(dtype)
    assert_close(expm(tensor(a)), scipy.linalg.expm(a.astype("float64")), 300 * eps(dtype))


def with_singular_values(values, n):
    left, right = (ortho_group.rvs(size, random_state=0) for size in (n, len(values)))
    return left[:, : len(values)] * values @ right


@pytest.mark.parametrize("shape", [(6, 4), (4, 4), (300, 130)], ids=str)
@pytest.mark.parametrize("condition", [1, 1.5, 1e2, 1e4])
def test_polar_factor_equals_scipy(shape, condition, dtype):
    a = with_singular_values(np.geomspace(1, condition, shape[1]), shape[0]).astype(dtype)
    expected = scipy.linalg.polar(a.astype("float64"))[0]
    assert_close(polar_factor(tensor(a)), expected, 10 * eps(dtype) * condition)


@pytest.mark.parametrize("factor", [polar_factor, qr_factor])
@pytest.mark.parametrize("n", [3, 6])
@pytest.mark.parametrize(
    "run",
    [*share([pytest.param(lambda f: f, id="eager")], []), pytest.param(compiled, id="compiled")],
)
@slow_to_compile
def test_rank_deficient_matrices_get_orthonormal_factors(factor, n, dtype, run):
    spectra = [[1, 1, 0], [1, 0, 0], [1, 1e-7, 1e-16], [1e10, 1, 1e-10]]
    a = [np.zeros((n, 3)), np.ones((n, 3)), np.eye(n, 3) * [1, 0, 1], np.eye(n, 3)[:, [0, 0, 1]]]
    a = np.array(a + [with_singular_values(values, n) for values in spectra], dtype)
    q = array(run(factor)(tensor(a))).astype("float64")
    assert_close(q.mT @ q - np.eye(3), 0, 10 * eps(dtype))
    a = a / np.maximum(np.abs(a).max(axis=(1, 2), keepdims=True), 1)
    h = q.mT @ a
    assert_close(q @ h, a, 30 * eps(dtype))
    assert_close(h - h.mT if factor is polar_factor else np.tril(h, -1), 0, 30 * eps(dtype))


@pytest.mark.parametrize("values", [[2, 2, 2], [3, 1, 1], [5, 1, 0.2]], ids=str)
def test_polar_derivative_at_repeated_singular_values(values):
    a = with_singular_values(values, 5)
    w, da = np.random.default_rng(0).standard_normal((2, 5, 3))
    [grad] = gradient(lambda a: polar_factor(a) * tensor(w), a)
    change = scipy.linalg.polar(a + 1e-6 * da)[0] - scipy.linalg.polar(a - 1e-6 * da)[0]
    assert_close(np.sum(grad * da), np.sum(w * change) / 2e-6, 1e-7)
