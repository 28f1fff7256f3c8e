"""Parallel transport in the Bures–Wasserstein metric, between far and ill-conditioned matrices."""

import numpy as np
import pytest
import scipy.integrate
from keras import ops

from riemkit.manifolds import SPDBuresWasserstein
from riemkit.manifolds.spd._horizontal_transport import transport_lift
from tests.budget import beyond_share, dtypes, slow_to_compile
from tests.derivatives import at_zero, float64_throughout, nested
from tests.manifolds.spd.test_spd import with_spectra
from tests.oracles import spd
from tests.oracles.precise import funcm, sym
from tests.support import array, assert_close, compiled, eps, only_on, tensor

_dtype = dtypes(tensorflow="float32", jax="float64")
BURES, ORACLE = SPDBuresWasserstein(), spd.BuresWasserstein()


def aligned(start, other):
    left, _, right = np.linalg.svd(other.T @ start)
    return other @ left @ right


def by_scipy(start, end, lift):
    """The horizontal lift at `end`, by an adaptive Runge–Kutta method in the logit of the time."""

    def change(logit, w):
        done, left, w = 1 / (1 + np.exp(-logit)), 1 / (1 + np.exp(logit)), w.reshape(lift.shape)
        u, s, vt = np.linalg.svd(left * start + done * end, full_matrices=False)
        twist = vt @ (w.T @ (end - start) - (end - start).T @ w) @ vt.T
        return (done * left * u * s @ (twist / (s**2 + s[:, None] ** 2)) @ vt).ravel()

    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-13, "max_step": 1}
    ends = scipy.integrate.solve_ivp(change, (-50, 50), lift.ravel(), **options).y
    return ends[:, -1].reshape(lift.shape)


@slow_to_compile
def test_unrelated_ill_conditioned_matrices(dtype):
    worst = {"float32": 1e-5, "float64": 1e-12}[dtype]
    spectra = [np.geomspace(1, least, 5) for least in (0.1, worst**0.5, worst)]
    x, y = (with_spectra(spectra, seed).astype(dtype) for seed in (0, 1))
    rates = with_spectra([[1, -2, 0.5, 1, -1]] * 3, 2)
    v = np.array([2 * sym(a @ b) for a, b in zip(rates, x, strict=True)], dtype)
    moved = array(compiled(BURES.ptransp)(tensor(x), tensor(y), tensor(v)))
    for i, spectrum in enumerate(spectra):
        start = funcm(np.float64(x[i]), "sqrt")
        end = aligned(start, funcm(np.float64(y[i]), "sqrt"))
        expected = 2 * sym(by_scipy(start, end, rates[i] @ start) @ end.T)
        assert_close(tensor(moved[i]), expected, 1e-12 + 30 * eps(dtype) / spectrum[-1] ** 0.5)
    assert_close(BURES.norm(y, moved), BURES.norm(x, v), rtol=eps(dtype) / worst)


@beyond_share
def test_it_is_an_isometry_that_the_way_back_undoes_and_that_keeps_the_velocity(dtype):
    x, y = with_spectra([[1, 2, 9, 30], [0.1, 0.2, 5, 5]]).astype(dtype)
    moved = BURES.ptransp(x, y, basis := BURES.tangent_basis(x))
    assert_close(BURES.inner(y, moved[:, None], moved), np.eye(10), 100 * eps(dtype))
    assert_close(BURES.ptransp(y, x, moved), basis, 1000 * eps(dtype))
    assert_close(BURES.ptransp(x, y, BURES.log(x, y)), -BURES.log(y, x), 1000 * eps(dtype))


@beyond_share
def test_commuting_matrices_in_any_units(dtype):
    a, b = np.array([1.0, 4, 4]), np.array([9.0, 0.01, 2])
    v, units = with_spectra([[1, -2, 3]])[0], np.array([[1, 1], [1e-26, 1e-26], [1e-12, 1e12]])
    x, y = (units[:, i, None, None] * np.diag(z) for i, z in enumerate([a, b]))
    moved = BURES.ptransp(*(tensor(z, dtype) for z in (x, y, units[:, :1, None] * v)))
    expected = v * np.sqrt((b + b[:, None]) / (a + a[:, None]))
    sizes = np.sqrt(units.prod(axis=1))[:, None, None]
    assert_close(tensor(array(moved) / sizes), [expected] * 3, 50 * eps(dtype))


@only_on("tensorflow")
@slow_to_compile
def test_a_tape_around_a_compiled_call_does_not_differentiate_the_series():
    import tensorflow as tf

    start, other, noise = np.random.default_rng(0).standard_normal((3, 4, 2))
    end, lift = aligned(start, other), sym(noise @ other.T) @ start
    transport = compiled(lambda *args: transport_lift(*args, "a test"))
    args = [tensor(a) for a in (start, end, lift)]
    with tf.GradientTape() as tape:
        tape.watch(args)
        moved = transport(*args)
    expected = by_scipy(start, end, lift)
    assert_close(moved, expected, 1e-11)
    assert np.isclose(np.sum(array(tape.gradient(moved, args[2])) * lift), expected.sum(), 1e-9)


@beyond_share
def test_tall_factors():
    start, other, noise = np.random.default_rng(0).standard_normal((3, 6, 2)) * [1, 1e-3]
    end, lift = aligned(start, other), sym(noise @ other.T) @ start
    moved = transport_lift(*map(tensor, (start, end, lift)), "a test")
    assert_close(moved, by_scipy(start, end, lift), 1e-11)


@beyond_share
def test_a_nan_spares_its_batch_and_a_third_derivative_is_refused():
    x, y, v = with_spectra([[1, 2, 3], [0.5, 1, 4], [1, -1, 0]])
    moved = array(BURES.ptransp(np.stack([x, x * np.nan]), y, v))
    assert np.isnan(moved[1]).all()
    assert_close(BURES.ptransp(x, y, v), moved[0], 1e-14)

    def entry(t):
        return ops.sum(BURES.ptransp(tensor(x) + t * tensor(v), y, v))

    with float64_throughout(), pytest.raises(NotImplementedError, match="third derivative"):
        at_zero(nested(entry, "reverse", "reverse", "reverse"))
