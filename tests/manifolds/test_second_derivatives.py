"""Second derivatives against finite differences of the values: right, or refused."""

import itertools

import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.numerics import sym_expm, sym_funcm, sym_logm, sym_sqrtm
from riemkit.numerics.linalg._orthonormal import polar_factor, qr_factor
from tests.budget import EVERYTHING, share, slow_except, slow_to_compile
from tests.derivatives import at_zero, finite_difference, float64_throughout, nested
from tests.manifolds.spd.test_spd import with_spectra
from tests.oracles import BY_NAME, DISTINCT_CODE
from tests.support import array, compiled, tensor

REVERSE = ("reverse", "reverse")


@pytest.fixture(autouse=True)
def _float64():
    with float64_throughout():
        yield


def along_a_line(function, x):
    """A generic linear function of `function(x + t dx)`, as a function of the number `t`."""
    dx, weights = map(tensor, np.random.default_rng(1).standard_normal((2, *x.shape)))
    return lambda t: ops.sum(weights * function(tensor(x) + t * dx))


def assert_right(function, modes, run=lambda f: f):
    expected = finite_difference(lambda t: array(function(tensor(t, "float64"))), len(modes))
    tolerance = 1e-6 if len(modes) == 2 else 1e-4
    assert at_zero(run(nested(function, *modes))) == pytest.approx(expected, tolerance, tolerance)


TALL = np.eye(4, 3) + 0.5
FUNCTIONS = {
    "sym_logm": sym_logm,
    "sym_sqrtm": sym_sqrtm,
    "sym_expm": sym_expm,
    "ReEig": lambda x: riemkit.layers.ReEig(0.7, dtype="float64")(x),
    "LogEig": lambda x: riemkit.layers.LogEig(dtype="float64")(x),
    "polar": polar_factor,
    "tall polar": lambda x: tensor(TALL.T) @ polar_factor(tensor(TALL) @ x),
    "qr": qr_factor,
}
REPEATED = np.array(
    [np.eye(3), *with_spectra([[2, 2, 0.5], [1, 1 + 1e-7, 1.2], [0.4, 0.5, 3], [1, 1.1, 1.24]])]
)
WAYS = {
    "eager": (REVERSE, lambda f: f),
    "compiled": (REVERSE, compiled),
    "forward over reverse": (("reverse", "forward"), compiled),
    "reverse over forward": (("forward", "reverse"), lambda f: f),
}
CASES = [(name, "eager") for name in FUNCTIONS] + [
    (name, way) for name in ("sym_logm", "sym_sqrtm", "tall polar") for way in list(WAYS)[1:]
]
QUICK = [("sym_logm", "compiled"), ("sym_sqrtm", "eager"), ("polar", "eager")]


@pytest.mark.parametrize(("name", "way"), slow_except(CASES, QUICK))
def test_matrix_functions_at_repeated_eigenvalues(name, way):
    assert_right(along_a_line(FUNCTIONS[name], REPEATED), *WAYS[way])


def test_the_logarithm_of_a_number(dtype):
    second = nested(lambda t: sym_logm(ops.reshape(t, (1, 1)))[0, 0], *REVERSE)
    assert float(array(second(tensor(2, dtype)))) == pytest.approx(-0.25)


@slow_to_compile
@pytest.mark.parametrize("name", ["sym_sqrtm", "polar"])
def test_rules_that_are_sylvester_equations_have_third_derivatives(name):
    assert_right(along_a_line(FUNCTIONS[name], REPEATED), ["reverse"] * 3)


def test_padding_has_a_finite_second_derivative():
    line = along_a_line(FUNCTIONS["LogEig"], np.array([np.zeros((3, 3)), np.diag([0.0, 0, 1])]))
    assert np.isfinite(at_zero(nested(line, *REVERSE)))


def along_curves(geometry, method):
    """A method as a function of a number that moves all its arguments, from 0 and from far."""
    rng, manifold = np.random.default_rng(0), geometry.manifold
    x = geometry.points(rng, 2)
    u = geometry.tangents(rng, x, [0, 0.2 * geometry.oracle.reach])
    y = geometry.each("retr", x, u)
    dx, du, dy = (tensor(geometry.tangents(rng, z, geometry.unit)) for z in (x, x, y))
    x, u, y, weights = map(tensor, (x, u, y, rng.standard_normal(x.shape)))

    def move(x, step):
        return x + step if repr(geometry).startswith("SPD") else manifold.retr(x, step)

    def function(t):
        start = move(x, t * dx)
        if method in ("retr", "exp"):
            return ops.sum(
                weights * getattr(manifold, method)(start, manifold.proju(start, u + t * du))
            )
        end = move(y, t * dy)
        if method == "mean":
            return ops.sum(weights * riemkit.frechet_mean(manifold, ops.stack([start, end])))
        if method == "dist":
            return manifold.dist(start, end)[1]
        if method == "pairwise_dist":
            return manifold.pairwise_dist(start, end)[1, 1]
        if method in ("transp", "ptransp"):
            v = manifold.proju(start, du)
            return ops.sum(weights * getattr(manifold, method)(start, end, v))
        result = getattr(manifold, method)(start, end)
        return ops.sum(result if method == "dist2" else weights * result)

    return function


# Each method, and the operation that a geometry needs for it.
NEEDS = {m: m for m in ("retr", "transp", "exp", "log", "ptransp")}
NEEDS |= dict.fromkeys(["dist", "dist2", "pairwise_dist", "pairmean"], "log")
STIEFELS = [repr(g) for g in DISTINCT_CODE if repr(g).startswith("Stiefel")]
REFUSED = [
    *itertools.product(STIEFELS, ["log", "pairmean"]),
    *itertools.product(["SpecialOrthogonal"], ["log", "pairmean", "ptransp"]),
    *(("SPDLogEuclidean", method) for method in NEEDS if NEEDS[method] == method),
    ("Grassmannian", "pairwise_dist"),
]
SUPPORTED = [
    (repr(g), method)
    for g in DISTINCT_CODE
    for method in share(NEEDS, ["retr", "exp", "log", "dist2"])
    if g.has(NEEDS[method]) and (repr(g), method) not in REFUSED
    # Vector geometries have no derivative rules, and one backend is enough for them.
    if g.manifold.ndims == 2 or EVERYTHING
]


@pytest.mark.parametrize(("name", "method"), slow_except(SUPPORTED, [("Grassmannian", "dist2")]))
def test_geometries(name, method):
    assert_right(along_curves(BY_NAME[name], method), REVERSE)


@slow_to_compile
@pytest.mark.parametrize(("name", "method"), [*share(REFUSED, REFUSED[::4]), ("Sphere", "mean")])
def test_what_has_no_second_derivative_raises(name, method):
    with pytest.raises(NotImplementedError, match="derivative of"):
        at_zero(nested(along_curves(BY_NAME[name], method), *REVERSE))


@slow_to_compile
def test_bures_wasserstein_coordinates_refuse_a_second_derivative_in_the_point():
    manifold, c = BY_NAME["SPDBuresWasserstein"].manifold, tensor(np.arange(6.0))
    with pytest.raises(NotImplementedError, match="coordinates"):
        at_zero(nested(along_a_line(lambda x: manifold.from_coordinates(x, c), REPEATED), *REVERSE))


def test_matrix_functions_refuse_the_orders_that_they_lack():
    sine = along_a_line(lambda x: sym_funcm(x, ops.sin, ops.cos), REPEATED)
    with pytest.raises(NotImplementedError, match="second derivative of sym_funcm"):
        at_zero(nested(sine, *REVERSE))
    with pytest.raises(NotImplementedError, match="third derivative of a matrix logarithm"):
        at_zero(nested(along_a_line(sym_logm, REPEATED), *["reverse"] * 3))


@slow_to_compile
def test_log_euclidean_steps_are_twice_differentiable_in_the_tangent_and_the_target():
    manifold, x = BY_NAME["SPDLogEuclidean"].manifold, tensor(REPEATED)
    assert_right(along_a_line(lambda u: manifold.exp(x, u), 0 * REPEATED), REVERSE)
    assert_right(along_a_line(lambda y: manifold.log(x, y), REPEATED), REVERSE)


@slow_to_compile
def test_whitening_by_the_inverse_square_root():
    manifold, x = BY_NAME["SPDAffineInvariant"].manifold, tensor(REPEATED[::-1])
    assert_right(
        along_a_line(lambda old: manifold.recenter(x, old, old * 2, None), REPEATED), REVERSE
    )
