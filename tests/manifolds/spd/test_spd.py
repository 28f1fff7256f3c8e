"""What is particular to positive definite matrices."""

import numpy as np
import pytest
import scipy.linalg
from keras import ops

from riemkit.manifolds import (
    Cholesky,
    SPDAffineInvariant,
    SPDBuresWasserstein,
    SPDLogCholesky,
    SPDLogEuclidean,
)
from tests import oracles
from tests.accuracy import CONDITION
from tests.budget import dtypes, jax_share, slow_to_compile
from tests.manifolds.test_derivatives import per_point, slope, tolerance
from tests.support import array, assert_close, assert_same, compiled, eps, gradient, only_on, tensor

_dtype = dtypes(tensorflow="float64", jax="float32")
SPD = [g for g in oracles.GEOMETRIES if repr(g).startswith("SPD")]
every_geometry = pytest.mark.parametrize("geometry", jax_share(SPD, SPD[:2]), ids=repr)


def with_spectra(spectra, seed=0):
    rng = np.random.default_rng(seed)
    return np.array([oracles.spd.SPD().with_eigenvalues(rng, np.array(s)) for s in spectra])


@pytest.mark.parametrize("manifold", [SPDAffineInvariant(), SPDLogEuclidean()], ids=repr)
def test_the_gradient_of_log_at_the_identity_is_the_incoming_one(manifold, dtype):
    eye, w = np.eye(3, dtype=dtype), with_spectra([[1, -2, 3]])[0].astype(dtype)
    [grad] = gradient(lambda y: tensor(w) * manifold.log(tensor(eye), y), eye)
    assert_close(grad, w, 10 * eps(dtype))


@every_geometry
def test_the_gradient_of_norm_at_zero_is_zero(geometry, dtype):
    for grad in gradient(geometry.manifold.norm, np.eye(3, dtype=dtype), np.zeros((3, 3), dtype)):
        assert_close(grad, 0)


@every_geometry
def test_derivatives_at_repeated_and_nearly_repeated_eigenvalues(geometry, dtype):
    spectra = [[1, 1, 1], [2, 2, 0.5], [1, 1 + 1e-7, 1 + 1e-4], [1, 1.003, 1.006]]
    manifold, rng, x = geometry.manifold, np.random.default_rng(0), with_spectra(spectra)
    x[0] = np.eye(3)
    y, u, dx, w = 1.5 * x, x / 2, geometry.tangents(rng, x), rng.standard_normal(x.shape)

    def along(t):
        moved = x + t * dx
        ends = geometry.each("exp", moved, u) + geometry.each("rgrad", moved, w)
        return (
            per_point(w, ends)
            + geometry.each("dist", moved, y)
            + geometry.each("inner", moved, dx, u)
        )

    def value(x):
        y_, u_, dx_, w_ = (tensor(a, dtype) for a in (y, u, dx, w))
        numbers = manifold.dist(x, y_, keepdims=True) + manifold.inner(x, dx_, u_, keepdims=True)
        return w_ * (manifold.exp(x, u_) + manifold.egrad2rgrad(x, w_)) + numbers / 9

    [grad] = gradient(value, x.astype(dtype))
    assert_close(per_point(grad, dx), slope(along), tolerance(dtype), tolerance(dtype))


@every_geometry
def test_projx_ends_strictly_inside_and_near(geometry, dtype):
    manifold, a = (
        geometry.manifold,
        np.array([np.diag([1, -1]), [[1, 1], [1, 1]], [[0, 3], [1, 0]]], dtype),
    )
    assert not any(manifold.check_point_on_manifold(x) for x in a[[0, 2]])
    x = array(manifold.projx(a))
    assert_close(x, [np.diag([1, 0]), np.ones((2, 2)), np.ones((2, 2))], 50 * eps(dtype))
    assert (np.linalg.eigvalsh(x) > 0).all()
    assert np.isfinite(array(manifold.log(x, x[::-1].copy()))).all()


@every_geometry
def test_a_large_covariance_of_rank_one_is_a_point_after_projx(geometry, dtype):
    a = np.cov(np.random.default_rng(0).standard_normal((100, 2))).astype(dtype)
    x = geometry.manifold.projx(a)
    assert geometry.manifold.check_point_on_manifold(x)
    assert np.isfinite(array(geometry.manifold.dist(x, np.eye(100, dtype=dtype))))
    assert_close(x, a, 1e-3 * np.abs(a).max())


@every_geometry
def test_projx_leaves_ill_conditioned_and_graded_matrices_alone(geometry, dtype):
    x = with_spectra([[1, 1, 1 / CONDITION[dtype]], [1, 2, 3]])
    x[1] *= np.outer([1e-6, 1, 1e6], [1e-6, 1, 1e6])
    x = x.astype(dtype)
    assert_same(geometry.manifold.projx(x), x)
    assert_same(geometry.manifold.retr(x[0], 0 * x[0]), x[0])


@every_geometry
@pytest.mark.parametrize("scale", [1e-24, 1e24])
def test_the_units_of_the_data_do_not_matter(geometry, scale):
    x, y = np.float32(with_spectra([[1, 2, 5], [0.5, 1, 3]]) * scale)
    manifold = geometry.manifold
    assert manifold.check_point_on_manifold(x)
    assert_close(manifold.dist(x, y), geometry.oracle.dist(x, y), rtol=1e-5)
    assert_close(manifold.exp(x, manifold.log(x, y)), y, 1e-5 * scale)


@every_geometry
def test_a_matrix_that_is_not_definite_gives_nan_and_spares_its_batch(geometry):
    x, y = np.float32(with_spectra([[1, -1, 2], [1, 2, 3]])), np.eye(3, dtype="float32")
    dist, points = geometry.manifold.unchecked().dist, (tensor(x), tensor(y))
    for distance in (dist(*points), dist(*points[::-1])):
        assert np.isnan(array(distance)[0])
        assert_close(distance[1], geometry.oracle.dist(x[1], y), 1e-6)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("geometry", SPD[:2], ids=repr)
@slow_to_compile
@pytest.mark.rounding
def test_compilers_resolve_the_smallest_eigenvalues(geometry):
    x, y = with_spectra([[1, 0.5, 1e-8, 3e-9, 1e-10], [1e-10, 2e-10, 1e-7, 1e-3, 1]])
    distance = compiled(geometry.manifold.dist)(tensor(x), tensor(y))
    assert_close(distance, geometry.oracle.dist(x, y), rtol=1e-6)


def test_the_affine_invariant_mean_is_not_the_flat_one(dtype):
    mean = SPDAffineInvariant().pairmean(
        np.diag([np.e**2, 1]).astype(dtype), np.eye(2, dtype=dtype)
    )
    assert_close(mean, np.diag([np.e, 1]), 10 * eps(dtype))


def test_distances_equal_scipys():
    x, y = with_spectra([np.geomspace(1, 100, 12), np.geomspace(0.1, 3, 12)])
    root = scipy.linalg.sqrtm(x)
    for manifold, expected in [
        (SPDAffineInvariant(), np.linalg.norm(np.log(scipy.linalg.eigvalsh(y, x)))),
        (SPDLogEuclidean(), np.linalg.norm(scipy.linalg.logm(x) - scipy.linalg.logm(y))),
        (SPDLogCholesky(), Cholesky().dist(np.linalg.cholesky(x), np.linalg.cholesky(y))),
        (SPDBuresWasserstein(), np.trace(x + y - 2 * scipy.linalg.sqrtm(root @ y @ root)) ** 0.5),
    ]:
        assert_close(manifold.dist(x, y), expected, rtol=1e-12)


def test_exp_goes_beyond_the_working_range_where_the_result_is_exact(dtype):
    end = SPDAffineInvariant().exp(np.eye(2, dtype=dtype), np.diag([20, -20]).astype(dtype))
    assert_close(end, np.diag(np.exp([20, -20])), rtol=30 * eps(dtype))


def test_bures_wasserstein_at_its_boundary(dtype):
    bures, eye = SPDBuresWasserstein(), np.eye(2, dtype=dtype)
    assert_close(bures.dist(np.diag([4, 0]).astype(dtype), eye), 2**0.5, 10 * eps(dtype))
    assert_close(bures.dist(0 * eye, eye), 2**0.5, 10 * eps(dtype))
    assert bures.check_point_on_manifold(bures.retr(eye, np.diag([-2, 0]).astype(dtype)))


def test_a_repair_keeps_the_scale_of_each_variable():
    manifold, x = (
        SPDAffineInvariant(),
        np.float32([[1, 1 - 5e-7, 0], [1 - 5e-7, 1, 0], [0, 0, 1e8]]),
    )
    assert_close(manifold.projx(x), x, rtol=5e-6)
    assert_close(manifold.retr(x, 0 * x), x, rtol=5e-6)
    assert_close(manifold.projx(np.float32([[1, 0], [0, -1e6]])), np.diag([1, 0]), 5e-6)
    narrow = ops.cast(np.float32(with_spectra([np.geomspace(1, 100, 32)])), "bfloat16")
    assert_same(*(ops.cast(a, "float32") for a in (manifold.projx(narrow), narrow)))


def test_a_longer_step_down_never_ends_higher(dtype):
    steps = -np.geomspace(0.1, 300, 12)[:, None, None] * np.diag([1, 0])
    ends = array(SPDAffineInvariant().retr(np.eye(2, dtype=dtype), steps.astype(dtype)))[:, 0, 0]
    assert (np.diff(ends) <= 10 * eps(dtype)).all()


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
@slow_to_compile
@pytest.mark.rounding
def test_a_compiled_result_survives_its_rounding_to_16_bits(narrow):
    step = ops.cast(np.float32(with_spectra([[-7, 0, 1]] * 20)), narrow)
    ends = compiled(SPDAffineInvariant().retr)(ops.eye(3, dtype=narrow), step)
    assert (np.linalg.eigvalsh(array(ops.cast(ends, "float32"))) > 0).all()
