"""The geometry contract's part on higher derivatives: each is right, or refused.

Every row of `GEOMETRIES` must have second derivatives of all its methods, but for `REFUSED`.
"""

import contextlib
import itertools

import numpy as np
import pytest
import scipy.linalg
from keras import ops

import riemkit
from riemkit.manifolds import Hyperboloid, Poincare, Sphere
from riemkit.numerics import sym_expm, sym_funcm, sym_logm, sym_sqrtm
from riemkit.numerics.linalg._orthonormal import polar_factor, qr_factor
from tests.budget import all_slow, share, slow_except, slow_to_compile
from tests.derivatives import (
    assert_hessian_is_right,
    at_zero,
    curved_loss,
    finite_difference,
    float64_throughout,
    nested,
)
from tests.manifolds.spd.test_spd import with_spectra
from tests.oracles import BY_NAME, DISTINCT_CODE, GEOMETRIES
from tests.support import array, assert_close, compiled, only_on, tensor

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
    "sym_funcm": lambda x: sym_funcm(x, ops.sin, ops.cos),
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
    (name, way)
    for name in ("sym_logm", "sym_sqrtm", "sym_funcm", "tall polar")
    for way in list(WAYS)[1:]
]
QUICK = [("sym_logm", "compiled"), ("sym_sqrtm", "eager"), ("polar", "eager")]


@pytest.mark.parametrize(("name", "way"), slow_except(CASES, QUICK))
def test_matrix_functions_at_repeated_eigenvalues(name, way):
    assert_right(along_a_line(FUNCTIONS[name], REPEATED), *WAYS[way])


def test_the_logarithm_of_a_number(dtype):
    second = nested(lambda t: sym_logm(ops.reshape(t, (1, 1)))[0, 0], *REVERSE)
    assert float(array(second(tensor(2, dtype)))) == pytest.approx(-0.25)


@slow_to_compile
@pytest.mark.parametrize("name", ["sym_logm", "sym_sqrtm", "polar"])
def test_third_derivatives_of_matrix_functions(name):
    assert_right(along_a_line(FUNCTIONS[name], REPEATED), ["reverse"] * 3)


def test_padding_has_a_finite_second_derivative():
    def padded(x):
        return riemkit.layers.LogEig(dtype="float64")(x, mask=tensor([True, False]))

    line = along_a_line(padded, np.array([np.zeros((3, 3)), np.diag([0.0, 0, 1])]))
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
STIEFELS = [repr(g) for g in DISTINCT_CODE if "Stiefel" in repr(g) and g.has("log")]
REFUSED = list(itertools.product(STIEFELS, ["log", "pairmean", "ptransp"]))
SUPPORTED = [
    (repr(g), method)
    for g in DISTINCT_CODE
    for method in NEEDS
    if g.has(NEEDS[method]) and (repr(g), method) not in REFUSED
]
# The other geometries are plain formulas, or are made of these, and one backend is enough for them.
WITH_RULES = [
    ("Grassmannian", "dist2"),
    ("Grassmannian", "log"),
    ("Stiefeleuclidean-polar", "retr"),
    ("Stiefeleuclidean-polar", "exp"),
    ("SpecialOrthogonal", "exp"),
    ("SpecialOrthogonal", "log"),
    *itertools.product(["SPDAffineInvariant", "SPDBuresWasserstein"], ["exp", "log", "dist2"]),
    ("SPDLogEuclidean", "log"),
    ("SPDLogCholesky", "log"),
    ("DoublyStochastic", "retr"),
]


@pytest.mark.parametrize(
    ("name", "method"), slow_except(share(SUPPORTED, WITH_RULES), WITH_RULES[:1])
)
def test_geometries(name, method):
    assert_right(along_curves(BY_NAME[name], method), REVERSE)


@slow_to_compile
@pytest.mark.parametrize(("name", "method"), [*share(REFUSED, REFUSED[:1]), ("Sphere", "mean")])
def test_what_has_no_second_derivative_raises(name, method):
    with pytest.raises(NotImplementedError, match="derivative of"):
        at_zero(nested(along_curves(BY_NAME[name], method), *REVERSE))


def arguments_of(geometry, method, shape):
    """A batch of arguments, whose steps go from none to long, at a generic point and the origin."""
    rng, manifold = np.random.default_rng(0), geometry.manifold
    fractions = np.array([0.3, 0.5] if method == "dist" else [0, 1e-6, 1e-3, 0.05, 0.5, 0])
    x = geometry.points(rng, len(fractions), shape)
    x[-1] = array(manifold.origin_like(tensor(x)))[-1]
    u = geometry.tangents(rng, x, fractions * min(geometry.oracle.reach, 2 * geometry.unit))
    y, v = geometry.each("retr", x, u), geometry.tangents(rng, x, geometry.unit)
    y[fractions == 0] = x[fractions == 0]
    c = rng.standard_normal((len(x), manifold.dim(shape)))
    values = {"x": x, "y": y, "u": u, "v": v, "c": c}
    arguments = [values[name] for name in SIGNATURES[method]]
    # In every direction, as a derivative also moves a point off its manifold.
    directions = [rng.standard_normal(a.shape) * np.abs(a).max() / 4 for a in arguments]
    if repr(geometry) in ("Simplex", "DoublyStochastic"):
        directions[0] *= x
    return arguments, directions


SIGNATURES = {"projx": "x", "retr": "xu", "exp": "xu", "inner": "xuv", "from_coordinates": "xc"}
SIGNATURES |= dict.fromkeys(["proju", "egrad2rgrad", "to_coordinates"], "xv")
SIGNATURES |= dict.fromkeys(["transp", "ptransp"], "xyv")
SIGNATURES |= dict.fromkeys(["log", "dist", "dist2", "pairmean"], "xy")
# The backends that compile take one method for each derivative rule.
OWN_RULES = [
    ("Grassmannian", "dist2"),
    ("SpecialOrthogonal", "log"),
    ("SPDLogEuclidean", "inner"),
    ("SPDBuresWasserstein", "from_coordinates"),
    ("DoublyStochastic", "retr"),
]
HESSIANS = [
    (repr(g), method)
    for g in GEOMETRIES
    for method in SIGNATURES
    if g.has(NEEDS.get(method, method)) and (repr(g), method) not in REFUSED
]


@slow_to_compile
@pytest.mark.parametrize(("name", "method"), share(HESSIANS, OWN_RULES))
def test_hessians_in_all_arguments(name, method):
    geometry = BY_NAME[name]

    def loss(*arguments):
        result = getattr(geometry.manifold, method)(*arguments)
        return curved_loss(result / geometry.unit)

    for shape in geometry.shapes[: share(2, 1) if "Special" in name else 1]:
        arguments, directions = arguments_of(geometry, method, shape)
        dtypes = share(["float64", "float32"], ["float64"])
        assert_hessian_is_right(loss, arguments, directions, 1e-5, dtypes)


@only_on("torch")  # The same rules serve the other backends, where each order is slow to trace.
@pytest.mark.parametrize("method", ["retr", "exp", "log", "dist2"])
@pytest.mark.parametrize("geometry", DISTINCT_CODE, ids=repr)
def test_third_derivatives_are_right_or_refused(geometry, method):
    if geometry.has(NEEDS[method]):
        with contextlib.suppress(NotImplementedError):
            assert_right(along_curves(geometry, method), ["reverse"] * 3)


@pytest.mark.parametrize(
    "manifold", [Poincare(-2.0), *share([Sphere(), Hyperboloid(-2.0)], [])], ids=repr
)
@slow_to_compile
def test_the_fourth_derivative_of_a_geodesic_at_its_start(manifold):
    x = manifold.origin_like(tensor(np.ones(3)))
    u = manifold.proju(x, tensor([0.3, 0.5, -0.4]))

    def function(t):
        return curved_loss(manifold.exp(x, t * u))

    expected = finite_difference(lambda t: array(function(tensor(t, "float64"))), 4, step=2e-2)
    assert at_zero(nested(function, *["reverse"] * 4)) == pytest.approx(expected, 1e-4, 1e-6)


@slow_to_compile
@pytest.mark.parametrize("kind", share([Poincare, Hyperboloid], [Poincare]))
@pytest.mark.parametrize("method", share(["exp", "log", "dist2"], ["exp"]))
def test_a_learned_curvature(kind, method):
    arguments, directions = arguments_of(BY_NAME[f"{kind.__name__}-5.0"], method, (5,))

    def loss(curvature, *arguments):
        return curved_loss(getattr(kind(curvature), method)(*arguments))

    assert_hessian_is_right(loss, [np.array(-5.0), *arguments], [np.array(1.0), *directions], 1e-6)


MODES = list(itertools.product(["reverse", "forward"], repeat=2))


@pytest.mark.parametrize("modes", all_slow([(m,) for m in share(MODES, MODES[1:2])]), ids="-".join)
@pytest.mark.parametrize("name", ["rotation", "SPDLogEuclidean", "SPDBuresWasserstein"])
def test_rules_of_second_derivatives_at_repeated_angles_and_eigenvalues(name, modes):
    if name == "rotation":
        turns = [[0, 0], [1, 1], [1, 1 + 1e-7], [0.5, 0], [3, 3], [3, 0.2]]
        skews = [np.kron(np.diag(turn), [[0, -1], [1, 0]]) for turn in turns]
        x, manifold = scipy.linalg.expm(np.array(skews)), BY_NAME["SpecialOrthogonal"].manifold
        line = along_a_line(lambda y: manifold.log(tensor(np.eye(4)), manifold.projx(y)), x)
        function = lambda t: line(t / 4)  # noqa: E731
    else:
        manifold = BY_NAME[name].manifold

        def there_and_elsewhere(x):
            return manifold.from_coordinates(
                x, manifold.to_coordinates(x @ ops.swapaxes(x, -1, -2), x) ** 2
            )

        function = along_a_line(there_and_elsewhere, REPEATED)
    assert_right(function, modes)


@slow_to_compile
@pytest.mark.parametrize("power", share([1.0, 0.0, 0.5], [1.0]))
def test_sym_funcm_in_a_parameter_that_it_closes_over(power):
    def loss(p, x):
        return curved_loss(sym_funcm(x, lambda t: t**p, lambda t: p * t ** (p - 1)))

    directions = [np.array(1.0), np.random.default_rng(0).standard_normal(REPEATED.shape)]
    assert_hessian_is_right(loss, [np.array(power), REPEATED], directions, 1e-5)


@slow_to_compile
def test_matrix_functions_refuse_the_orders_that_they_lack():
    sine = along_a_line(FUNCTIONS["sym_funcm"], REPEATED)
    with pytest.raises(NotImplementedError, match="third derivative of sym_funcm"):
        at_zero(nested(sine, *["reverse"] * 3))
    with pytest.raises(NotImplementedError, match="third derivative of a matrix exponential"):
        at_zero(nested(along_a_line(sym_expm, REPEATED), *["reverse"] * 3))
    with pytest.raises(NotImplementedError, match="fourth derivative of a matrix logarithm"):
        at_zero(nested(along_a_line(sym_logm, REPEATED), *["reverse"] * 4))


@only_on("torch")
@pytest.mark.parametrize("name", ["Grassmannian", "SpecialOrthogonal", "SPDAffineInvariant"])
def test_pytorchs_routes_to_a_hessian_agree(name):
    import torch
    from torch.autograd.functional import hessian, jacobian

    geometry, rng = BY_NAME[name], np.random.default_rng(0)
    x, y = tensor(geometry.points(rng, 2))

    def loss(x):
        return geometry.manifold.dist2(x, y)

    expected = hessian(loss, x).detach()
    assert_close(hessian(loss, x, vectorize=True), expected, 1e-10)
    for outer, inner in itertools.product([torch.func.jacrev, torch.func.jacfwd], repeat=2):
        assert_close(outer(inner(loss))(x), expected, 1e-10)
    with pytest.raises(NotImplementedError, match="vectorize=True"):
        jacobian(lambda x: geometry.manifold.log(x, y), x, create_graph=True, vectorize=True)


def test_sym_funcm_refuses_a_second_derivative_that_numpy_hides():
    line = along_a_line(lambda x: sym_funcm(x, np.sin, np.cos), REPEATED)
    expected = at_zero(nested(along_a_line(FUNCTIONS["sym_funcm"], REPEATED), "reverse"))
    assert at_zero(nested(line, "reverse")) == pytest.approx(expected)
    with pytest.raises(NotImplementedError, match="`df` that has no derivative"):
        at_zero(nested(line, *REVERSE))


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
