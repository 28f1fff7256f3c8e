"""What is particular to Siegel space."""

import numpy as np
import pytest

from riemkit import frechet_mean
from riemkit.backend import Native
from riemkit.layers import FrechetPooling
from riemkit.manifolds import Siegel, SPDAffineInvariant
from tests.budget import beyond_share, dtypes, slow_to_compile
from tests.oracles import siegel
from tests.oracles.precise import exact
from tests.support import (
    array,
    assert_close,
    assert_raises,
    compiled,
    eps,
    gradient,
    only_on,
    tensor,
)

_dtype = dtypes(tensorflow="float32", jax="float32")
SIEGEL, ORACLE = Siegel(), siegel.Siegel()


def points(count, n=3):
    rng = np.random.default_rng(0)
    return np.array([ORACLE.point(rng, (n, n, 2)) for _ in range(count)])


def pairs(z, dtype="float64"):
    return np.stack([np.real(z), np.imag(z)], -1).astype(dtype)


@slow_to_compile
@pytest.mark.rounding
def test_the_upper_half_plane_from_close_to_very_far(dtype):
    ends = [(1j, 1e-20 + 1j), (1j, 1e20 + 1j), (1e-30j, 1e30j), (1e7 + 1e-3j, 1e7 + 1 + 1e-3j)]
    a, b = np.array(ends).T
    expected = 2 * np.arcsinh(abs(a - b) / (2 * np.sqrt(a.imag * b.imag)))
    x, y = (tensor(pairs(z[:, None, None], dtype)) for z in (a, b))
    assert_close(compiled(SIEGEL.dist)(x, y), expected, rtol=10 * eps(dtype))


@only_on("torch")
def test_distances_equal_geoopts_in_both_its_models():
    geoopt, torch = map(pytest.importorskip, ("geoopt", "torch"))
    z, eye = points(2) @ [1, 1j], np.eye(3)
    disc = (z - 1j * eye) @ np.linalg.inv(z + 1j * eye)
    assert_close(SIEGEL.dist(*z), geoopt.UpperHalf().dist(*torch.tensor(z)), 1e-12)
    assert_close(SIEGEL.dist(*z), geoopt.BoundedDomain().dist(*torch.tensor(disc)), 1e-12)


@beyond_share
def test_inversion_is_an_isometry_that_commutes_with_the_mean():
    z = points(3) @ [1, 1j]
    inverted = -np.linalg.inv(z)
    assert_close(SIEGEL.dist(*inverted[:2]), SIEGEL.dist(*z[:2]), 1e-13)
    mean, other = (array(frechet_mean(SIEGEL, a)) for a in (z, inverted))
    assert_close(tensor(pairs(mean @ other)), pairs(-np.eye(3)), 1e-12)


@beyond_share
def test_imaginary_points_are_the_affine_invariant_cone(dtype):
    x, u = pairs(1j * np.eye(2), dtype), pairs(1j * np.diag([20, -20]), dtype)
    end = SIEGEL.exp(x, u)
    assert_close(end, pairs(1j * np.diag(np.exp([20, -20]))), rtol=30 * eps(dtype))
    assert_close(SIEGEL.log(x, end), u, 100 * eps(dtype))
    x, y, v = (points(3) * [0, 1]).astype(dtype)
    moved = SPDAffineInvariant().ptransp(x[..., 1], y[..., 1], v[..., 1])
    assert_close(SIEGEL.ptransp(x, y, v), pairs(1j * array(moved)), 30 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("length", [4, 8, 12])
def test_long_steps_miss_by_little_more_than_rounding_their_end_does(length):
    x = np.float32(points(1)[0])
    u = np.float32(ORACLE.tangent(np.random.default_rng(1), np.float64(x), length))
    end = np.float32(ORACLE.exp(exact(x), exact(u)))
    rounding = eps("float32") * np.exp(length)
    assert ORACLE.dist(array(SIEGEL.exp(x, u)), end) < 3 * rounding
    assert_close(SIEGEL.dist(x, end), ORACLE.dist(x, end), rounding)


@beyond_share
def test_any_units_and_a_large_real_part():
    units = np.array([1, 1e-30, 1e-13, 1e24])[:, None, None, None]
    x, y = (np.float32(units * z) for z in points(2))
    for values in (
        array(SIEGEL.dist(x, y)),
        array(SIEGEL.pairmean(x, y)) / units,
        array(SIEGEL.retr(x, y)) / units,
        array(SIEGEL.ptransp(x, y, y)) / units,
        array(frechet_mean(SIEGEL, np.stack([x, y]))) / units,
        gradient(SIEGEL.dist, x, y)[0] * units,
    ):
        assert_close(tensor(values), np.broadcast_to(values[0], values.shape), 1e-5)
    x, y = np.float32(np.round(points(2) * 64) / 64)
    shift = np.float32([2**17, 0])
    assert_close(SIEGEL.log(x + shift, y + shift), SIEGEL.log(x, y))


@beyond_share
def test_the_mean_of_points_of_very_different_sizes():
    sample = points(3, 1) * np.array([1e-10, 1, 1e10])[:, None, None, None]
    mean = array(frechet_mean(SIEGEL, np.float32(sample)))
    assert_close(SIEGEL.norm(np.float64(mean), array(SIEGEL.log(mean, sample)).mean(0)), 0, 1e-3)


@beyond_share
@pytest.mark.parametrize(
    ("z", "message", "is_off"),
    [
        ([[-1j]], "positive definite imaginary part", True),
        ([[1j, 1], [0, 1j]], "complex symmetric", True),
        ([[1j, 0]], "square", False),
        ([[1e30 + 1e-30j]], "too far apart for float32", False),
    ],
)
def test_refusals(z, message, is_off):
    points = np.complex64(z), np.complex64(1j * np.eye(len(z)))
    assert_raises(SIEGEL.dist, *points, match=message, is_off=is_off)


@only_on("torch")
def test_a_point_that_is_off_does_not_pass_for_a_far_one_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(Native, "is_cheap_to_read", lambda *_: False)
    lengths = SIEGEL.dist(np.complex64([[[-1j]], [[1j]]]), np.complex64([[1j]]))
    assert np.isnan(array(lengths)).tolist() == [True, False]


@beyond_share
@pytest.mark.parametrize("z", [1e-37j, 1e33j])
def test_a_layer_refuses_a_point_that_it_would_have_to_move_into_range(z):
    with pytest.raises(ValueError, match=r"Siegel\(\): .* outside the range"):
        FrechetPooling(SIEGEL)(pairs(np.full((1, 2, 1, 1), z), "float32"))
