"""`VonMisesFisher` against SciPy, mpmath, quadrature and finite differences."""

import functools

import keras
import mpmath
import numpy as np
import pytest
from keras import ops
from scipy import integrate, special, stats

from riemkit.distributions import VonMisesFisher
from riemkit.distributions._polar_angle import polar_angle
from tests.budget import beyond_jax_share, beyond_share, dtypes, share, slow_to_compile
from tests.derivatives import float64_throughout
from tests.support import (
    array,
    assert_close,
    assert_refused,
    assert_same,
    compiled,
    dtype_of,
    eps,
    gradient,
    hessian_product,
    tensor,
    variable,
)

dtype = dtypes(tensorflow="float32", jax="float64")
SIZES = share([2, 3, 10, 41, 128, 768], [3])
KAPPAS = np.array([0, 1e-3, 0.125, 1, 6, 40, 300, 768, 2000, 1e5, 1e12], "float32").astype(float)


def unit(*shape, seed=0):
    x = np.random.default_rng(seed).normal(size=shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def log_area(size):
    return np.log(2) + size / 2 * np.log(np.pi) - special.gammaln(size / 2)


@functools.cache
@mpmath.workdps(60)
def exact(size):
    """For each of `KAPPAS`: the cosine's mean and variance, the KL, and the top log density."""
    rows, order = [(0, 1 / size, 0, 0)], mpmath.mpf(size) / 2 - 1
    for kappa in map(mpmath.mpf, KAPPAS[1:]):
        bessel = mpmath.besseli(order, kappa)
        mean = mpmath.besseli(order + 1, kappa) / bessel
        log_m = mpmath.log(bessel * mpmath.gamma(order + 1) * (2 / kappa) ** order)
        variance = 1 - mean**2 - (size - 1) * mean / kappa
        rows.append((mean, variance, kappa * mean - log_m, kappa - log_m))
    mean, variance, kl, top = np.array(rows, float).T
    return mean, variance, kl, top - log_area(size)


@pytest.mark.parametrize("size", share(SIZES, [768]))
def test_the_closed_forms_and_their_derivatives_keep_their_relative_accuracy(size, dtype):
    mean, variance, kl, top = exact(size)
    loc, kappas, tolerance = tensor(np.eye(size)[1], dtype), KAPPAS.astype(dtype), 32 * eps(dtype)
    found = VonMisesFisher(loc, tensor(kappas))
    assert dtype_of(found.kl_to_uniform()) == dtype
    assert_close(found.mean(), mean[:, None] * array(loc), rtol=tolerance)
    assert_close(found.kl_to_uniform(), kl, rtol=8 * tolerance)
    units = 8 * tolerance * (abs(log_area(size)) + kl)
    assert (abs(array(found.entropy()) - (log_area(size) - kl)) < units).all()
    assert (abs(array(found.log_prob(loc)) - top) < units).all()
    (slope,) = gradient(lambda k: VonMisesFisher(loc, k).kl_to_uniform(), kappas)
    assert_close(slope, KAPPAS * variance, rtol=64 * tolerance)
    (slope,) = gradient(lambda k: VonMisesFisher(loc, k).mean(), kappas)
    assert_close(slope, variance, rtol=64 * tolerance)


@pytest.mark.parametrize("size", SIZES)
def test_the_density_is_scipys(size, dtype):
    loc = unit(size)
    # SciPy's Bessel function underflows at a small concentration in many dimensions.
    kappas = [k for k in KAPPAS[1:-2] if special.ive(size / 2 - 1, k) > 1e-300]
    peers = [stats.vonmises_fisher(loc, kappa, seed=0) for kappa in kappas]
    x = np.concatenate([peers[0].rvs(3), peers[-1].rvs(3), [loc, -loc]])
    found = VonMisesFisher(tensor(loc, dtype), kappas).log_prob(tensor(x[:, None], dtype))
    expected = np.transpose([peer.logpdf(x) for peer in peers])
    own = 2 * max(kappas) * eps("float64")  # SciPy's error: it subtracts κ from κ loc·x.
    assert_close(found, expected, atol=eps(dtype) * (300 + 10 * size) + own, rtol=32 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("size", SIZES)
def test_the_density_integrates_to_1(size, dtype):
    nodes, weights = special.roots_legendre(600)
    angles, x = (nodes + 1) * np.pi / 2, np.zeros((600, 1, size))
    x[:, 0, 0], x[:, 0, 1] = np.cos(angles), np.sin(angles)
    found = VonMisesFisher(tensor(np.eye(size)[0], dtype), KAPPAS[:-2]).log_prob(tensor(x, dtype))
    rings = log_area(size - 1) + (size - 2) * np.log(np.sin(angles))
    mass = np.pi / 2 * weights @ np.exp(array(found) + rings[:, None])
    # The normaliser is a difference of logarithms, which reach 50 in a few dimensions.
    assert_close(mass, 1, atol=max(1e-10, eps(dtype) * (100 + 3 * size)))


def quantile_of(angle, kappa, size):
    """The standard normal number whose quantile the angle has, by adaptive quadrature."""

    def density(t):
        fall = 2 * kappa * (np.sin(t / 2) ** 2 - np.sin(angle / 2) ** 2)
        return np.exp((size - 2) * np.log(np.sin(t) / np.sin(angle)) - fall)

    reach = 30 / np.sqrt(kappa + size)
    ends = (max(angle - reach, 0), angle), (angle, min(angle + reach, np.pi))
    below, above = (integrate.quad(density, *end, epsabs=0, epsrel=1e-12)[0] for end in ends)
    return np.sign(above - below) * special.ndtri(min(below, above) / (below + above))


@pytest.mark.parametrize("size", SIZES)
def test_angles_are_the_quantiles_far_into_both_tails(size, dtype):
    z, kappas = np.meshgrid([-6, -2, -0.0625, 0, 1, 3], KAPPAS)
    z[KAPPAS > 10, -1] = 6  # At a smaller concentration that angle rounds to π.
    angles = polar_angle(tensor(z[..., None], dtype), tensor(kappas[..., None], dtype), size)
    found = np.vectorize(quantile_of)(array(angles)[..., 0].astype(float), kappas, size)
    assert_close(found, z, atol={"float32": 3e-5, "float64": 1e-11}[dtype])


@pytest.mark.parametrize("size", SIZES)
def test_the_expected_gradient_in_the_concentration_is_exact(size, dtype):
    """The expectation over the noise is a quadrature, so a bias of 1e-4 would show."""
    z = np.arange(-8, 8, 1 / 16)[:, None, None]
    weights = tensor(stats.norm.pdf(z) / 16, dtype)
    mean, variance, _, _ = exact(size)
    kappas, tolerance = KAPPAS[:, None].astype(dtype), {"float32": 5e-5, "float64": 1e-8}[dtype]

    def slope(function):
        def expectation(k):
            return weights * function(polar_angle(tensor(z, dtype), k, size))

        return gradient(compiled(expectation), kappas)[0][:, 0]

    assert_close(slope(ops.cos), variance, rtol=tolerance)
    # The mean of sin² θ is (d − 1) A / κ, for the mean cosine A. Its slope cancels at a small κ.
    expected = (size - 1) * (variance - mean / np.maximum(KAPPAS, 1)) / np.maximum(KAPPAS, 1)
    assert_close(slope(lambda angle: ops.sin(angle) ** 2)[3:], expected[3:], rtol=20 * tolerance)


@pytest.mark.parametrize(("size", "kappa"), share([(2, 3.0), (3, 0.0), (200, 2000.0)], [(3, 0.0)]))
def test_samples_are_distributed_as_scipys(size, kappa, dtype):
    loc, other = unit(2, size)
    x = array(VonMisesFisher(tensor(loc, dtype), kappa).sample(3000, seed=1))
    assert_close(np.linalg.norm(x, axis=-1), 1, atol=8 * eps(dtype))
    peer = stats.vonmises_fisher(loc, kappa) if kappa else stats.uniform_direction(size)
    y = peer.rvs(3000, random_state=0)
    for axis in (loc, other):
        assert stats.ks_2samp(x @ axis, y @ axis).pvalue > 1e-3


@slow_to_compile
@pytest.mark.parametrize("size", share([2, 3, 10], [3]))
def test_samples_have_unbiased_gradients_at_every_loc(size):
    """For `exp(b·x)`, whose mean is a ratio of normalisers; at ±e₁, and where the basis jumps."""
    locs, b = np.vstack([np.eye(size)[:2], -np.eye(size)[:1], unit(2, size)]), unit(size, seed=1)
    count = 8000

    def log_m(v):
        kappa = np.linalg.norm(v, axis=-1)
        return np.log(special.iv(size / 2 - 1, kappa)) - (size / 2 - 1) * np.log(kappa)

    def expectation(both):
        v = both[:, -1:] * both[:, :-1] / np.linalg.norm(both[:, :-1], axis=-1, keepdims=True)
        return np.exp(log_m(v + b) - log_m(v))

    def estimate(both):
        x = VonMisesFisher(both[..., :-1], both[..., -1]).sample(1, seed=0)
        return ops.exp(ops.sum(x * tensor(b, "float32"), axis=-1))

    both = np.hstack([locs, np.full((5, 1), 2.0)])
    steps = 1e-5 * np.eye(size + 1)
    expected = np.transpose([expectation(both + h) - expectation(both - h) for h in steps]) / 2e-5
    (each,) = gradient(compiled(estimate), np.tile(both, (count, 1, 1)).astype("float32"))
    error = each.std(axis=0) / np.sqrt(count)
    assert error.max() < 0.015
    assert (abs(each.mean(axis=0) - expected) < 4 * error + 1e-6).all()


@beyond_jax_share
@slow_to_compile
@pytest.mark.parametrize("size", share([2, 3, 50], [50]))
def test_second_derivatives_are_the_differences_of_the_first(size):
    x, b = tensor(unit(size, seed=1)), tensor(unit(size, seed=2))

    def function(both):
        found = VonMisesFisher(both[:, :-1], both[:, -1:])
        drawn = ops.sum(ops.exp(found.sample(4, seed=0) * b))
        return drawn + ops.sum(found.log_prob(x) + found.kl_to_uniform())

    both, v = np.hstack([unit(3, size), [[0.01], [3.0], [80.0]]]), unit(3, size + 1, seed=3)
    ahead, behind = (gradient(function, both + h * v)[0] for h in (1e-5, -1e-5))
    with float64_throughout():
        found = hessian_product(function, tensor(both), tensor(v))
    assert_close(found, (ahead - behind) / 2e-5, atol=1e-7, rtol=1e-6)


@beyond_share
@pytest.mark.parametrize(
    ("loc", "kappa", "batch"),
    [
        ((3,), (), ()),
        ((3,), (4,), (4,)),
        ((3,), (1,), (1,)),
        ((3,), (4, 1), (4,)),
        ((4, 3), (4,), (4,)),
        ((4, 3), (4, 1), (4,)),
        ((1, 3), (1,), (1,)),
        ((4, 3), (2, 4), (2, 4)),
        ((2, 4, 3), (2, 1), (2, 4)),
        ((0, 3), (0, 1), (0,)),
    ],
)
def test_shapes(loc, kappa, batch):
    found = VonMisesFisher(unit(*loc), np.full(kappa, 2.0))
    x = found.sample(5, seed=0)
    assert tuple(x.shape) == (5, *batch, 3)
    assert tuple(found.sample(0).shape) == (0, *batch, 3)
    assert tuple(found.log_prob(x).shape) == (5, *batch)
    assert tuple(found.kl_to_uniform().shape) == tuple(found.entropy().shape) == batch
    assert tuple(found.mean().shape) == (*batch, 3)


@beyond_share
def test_variables_are_read_at_each_call():
    loc, kappa = variable([1, 0, 0], dtype="float32"), variable(1, dtype="float32")
    found = VonMisesFisher(loc, kappa)
    loc.assign([0, 1, 0])
    kappa.assign(7)
    fresh = VonMisesFisher([0, 1, 0], 7)
    assert_same(found.sample(3, seed=0), fresh.sample(3, seed=0))
    assert_same(found.log_prob([0, 0, 1]), fresh.log_prob([0, 0, 1]))
    kappa.assign(-1)
    with pytest.raises(ValueError, match="from 0 to"):
        found.kl_to_uniform()


@pytest.mark.parametrize(
    ("loc", "kappa", "x", "match"),
    share(
        [
            ([2, 0], 1, [1, 0], "`loc` is not on the manifold"),
            ([1, 0], 1, [0, 0], "`x` is not on the manifold"),
            ([1, 0], -0.5, [1, 0], "`concentration` must be from 0 to 1e.12; got -0.5"),
            ([1, 0], 1e16, [1, 0], "got 1e.16"),
        ],
        [([1, 0], -0.5, [1, 0], "from 0 to")],
    ),
)
def test_bad_values_are_refused(loc, kappa, x, match):
    arguments = (tensor(value, "float32") for value in (loc, kappa, x))
    assert_refused(lambda a, b, c: VonMisesFisher(a, b).log_prob(c), *arguments, match=match)


def test_bad_shapes_and_types_are_refused():
    two = [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"\(2,\) for `loc`, \(3,\) for `concentration`"):
        VonMisesFisher(two, [1, 2, 3])
    with pytest.raises(ValueError, match="at least 2 coordinates"):
        VonMisesFisher([1], 1)
    with pytest.raises(ValueError, match="`loc` has shape"):
        VonMisesFisher(1, 1)
    with pytest.raises(TypeError, match="`concentration` must be a tensor"):
        VonMisesFisher(two, None)
    with pytest.raises(TypeError, match="in the `call` of a layer"):
        VonMisesFisher(keras.Input((3,)), 1)
    with pytest.raises(ValueError, match=r"`x` has shape \(1,\)"):
        VonMisesFisher(two, 1).log_prob([1])
    for n in (-1, 2.0, (2, 3)):
        with pytest.raises(ValueError, match="whole number of samples"):
            VonMisesFisher(two, 1).sample(n)
