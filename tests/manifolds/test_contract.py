"""The geometry contract: every property, on every manifold, in both dtypes."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.oracles import GEOMETRIES, WITH_LOG
from tests.support import array, assert_close, dtype_of, eps

every_geometry = pytest.mark.parametrize("geometry", GEOMETRIES, ids=repr)
with_log = pytest.mark.parametrize("geometry", WITH_LOG, ids=repr)
seeds = st.integers(0, 2**32)
fractions = st.sampled_from([1e-6, 1e-3]) | st.floats(0.05, 1.0)


class Sample:
    """Three unrelated points `x` and `y`, and tangents `u` and `v` at `x`, rounded to a dtype.

    `u` goes the given fraction of the way to where geodesics stop being shortest.
    """

    def __init__(self, geometry, dtype, seed, fraction=0.5):
        self.rng = rng = np.random.default_rng(seed)
        shape = geometry.shapes[rng.integers(len(geometry.shapes)) if seed else 0]
        x, y = (geometry.points(rng, 3, shape) for _ in range(2))
        u = geometry.tangents(rng, x, fraction * geometry.oracle.reach)
        v = geometry.tangents(rng, x, geometry.unit)
        noise = rng.standard_normal(x.shape) * geometry.unit
        self.x, self.y, self.u, self.v, self.noise = (a.astype(dtype) for a in (x, y, u, v, noise))
        self.eps = eps(dtype)
        self.atol = 30 * eps(dtype) * geometry.unit


@every_geometry
@given(seed=seeds)
def test_projx_leaves_points_where_they_are(geometry, dtype, seed):
    s = Sample(geometry, dtype, seed)
    projected = geometry.manifold.projx(s.x)
    assert dtype_of(projected) == dtype
    assert_close(projected, s.x, 4 * s.eps * geometry.unit)
    assert geometry.manifold.check_point_on_manifold(s.x)


@every_geometry
@given(seed=seeds, exponent=st.floats(-1.1, 1.0))
@example(seed=0, exponent=1.0)
@example(seed=0, exponent=-1.0)
def test_projx_brings_any_finite_input_onto_the_manifold(geometry, dtype, seed, exponent):
    s = Sample(geometry, dtype, seed)
    noise = s.noise / np.abs(s.noise).max()
    noise[1], noise[2] = 0, 1
    scaled = (noise * (float(np.finfo(dtype).max) / 2) ** exponent).astype(dtype)
    projected = geometry.manifold.projx(scaled)
    assert geometry.contains(array(projected), 10 * s.eps)
    assert geometry.manifold.check_point_on_manifold(projected)
    assert_close(geometry.manifold.projx(projected), projected, 10 * s.eps * geometry.unit)


@every_geometry
@given(seed=seeds)
def test_proju_is_the_projection_on_the_tangent_space(geometry, dtype, seed):
    s, manifold = Sample(geometry, dtype, seed), geometry.manifold
    tangent = manifold.proju(s.x, s.noise)
    assert_close(tangent, geometry.each("proju", s.x, s.noise), s.atol)
    assert_close(manifold.proju(s.x, tangent), tangent, s.atol)
    assert manifold.check_vector_on_tangent(s.x, tangent)
    is_tangent = np.allclose(array(tangent), s.noise, atol=s.atol)
    assert bool(manifold.check_vector_on_tangent(s.x, s.noise)) == is_tangent


@every_geometry
@given(seed=seeds, fraction=fractions)
def test_metric(geometry, dtype, seed, fraction):
    s, manifold = Sample(geometry, dtype, seed, fraction), geometry.manifold
    length = np.sqrt(geometry.each("inner", s.x, s.u, s.u))
    assert_close(manifold.norm(s.x, s.u), length, rtol=10 * s.eps)
    expected = geometry.each("inner", s.x, s.u, s.v)
    assert_close(manifold.inner(s.x, s.u, s.v), expected, s.atol * length.max())
    kept = (3,) + (1,) * manifold.ndims
    assert tuple(manifold.inner(s.x, s.u, s.v, keepdims=True).shape) == kept
    assert tuple(manifold.norm(s.x, s.u, keepdims=True).shape) == kept


@every_geometry
@pytest.mark.parametrize("exponent", [-0.7, 0.7])
def test_norm_holds_where_its_square_is_out_of_range(geometry, dtype, exponent):
    s = Sample(geometry, dtype, 0)
    scale = float(np.finfo(dtype).max) ** exponent
    assert_close(geometry.manifold.norm(s.x, s.v * scale), scale * geometry.unit, rtol=20 * s.eps)


@every_geometry
@given(seed=seeds)
def test_egrad2rgrad_represents_the_derivative(geometry, dtype, seed):
    s = Sample(geometry, dtype, seed)
    rgrad = array(geometry.manifold.egrad2rgrad(s.x, s.noise))
    assert_close(rgrad, geometry.each("rgrad", s.x, s.noise), s.atol)
    derivative = (s.noise * s.v).reshape(3, -1).sum(axis=1)
    assert_close(geometry.each("inner", s.x, rgrad, s.v), derivative, s.atol * geometry.unit)


@every_geometry
@given(seed=seeds, fraction=fractions)
def test_retraction_and_transport(geometry, dtype, seed, fraction):
    s, manifold = Sample(geometry, dtype, seed, fraction), geometry.manifold
    u = s.u / 4  # Short of where the ball saturates.
    y = geometry.each("retr", s.x, u)
    v = geometry.each("transp", s.x, y, s.v)
    assert_close(manifold.retr(s.x, u), y, s.atol)
    assert_close(manifold.transp(s.x, y.astype(dtype), s.v), v, s.atol)
    for actual, expected in zip(manifold.retr_transp(s.x, u, s.v), (y, v), strict=True):
        assert_close(actual, expected, s.atol)


@every_geometry
@pytest.mark.parametrize("method", ["retr", "exp"])
@given(seed=seeds, exponent=st.floats(0, 0.85))
@example(seed=0, exponent=0.85)
def test_a_step_of_any_length_ends_on_the_manifold(geometry, dtype, method, seed, exponent):
    s = Sample(geometry, dtype, seed)
    if s.v.ndim == 3:
        s.v[1] = geometry.oracle.proju(s.x[1], np.outer(s.noise[1, :, 0], s.noise[1, 0]))  # Rank 1.
    end = getattr(geometry.manifold, method)(s.x, s.v * float(np.finfo(dtype).max) ** exponent)
    assert geometry.contains(array(end), 10 * s.eps)
    assert geometry.manifold.check_point_on_manifold(end)


@every_geometry
@given(seed=seeds, fraction=fractions)
def test_exp_and_geodesic(geometry, dtype, seed, fraction):
    s, manifold = Sample(geometry, dtype, seed, fraction), geometry.manifold
    assert_close(manifold.exp(s.x, s.u), geometry.each("exp", s.x, s.u), s.atol)
    times = np.array([0.3, -2.1, 0.0])
    expected = geometry.each("exp", s.x, (times * s.u.T).T)
    assert_close(manifold.geodesic(s.x, s.u, times), expected, 3 * s.atol)
    assert_close(manifold.geodesic(s.x, s.u, 0.3)[0], expected[0], s.atol)


@every_geometry
@pytest.mark.parametrize("method", ["retr", "exp"])
def test_zero_steps_stay_put_and_do_not_disturb_their_batch(geometry, dtype, method):
    s, step = Sample(geometry, dtype, 0, 0.25), getattr(geometry.manifold, method)
    s.u[1] = 0
    ends = array(step(s.x, s.u))
    assert_close(ends[1], s.x[1], 4 * s.eps * geometry.unit)
    assert_close(ends, geometry.each(method, s.x, s.u), s.atol)


@with_log
@given(seed=seeds, fraction=fractions)
def test_log_inverts_exp(geometry, dtype, seed, fraction):
    s = Sample(geometry, dtype, seed, 0.95 * fraction)
    y = geometry.each("exp", s.x, s.u).astype(dtype)
    assert_close(geometry.manifold.log(s.x, y), s.u, 3 * s.atol)


@with_log
@given(seed=seeds)
def test_unrelated_points(geometry, dtype, seed):
    s, manifold = Sample(geometry, dtype, seed), geometry.manifold
    distance = geometry.each("dist", s.x, s.y)
    assert_close(manifold.dist(s.x, s.y), distance, s.atol / 10, 10 * s.eps)
    assert_close(manifold.dist2(s.x, s.y), distance**2, s.atol * distance.max(), 20 * s.eps)
    u = array(manifold.log(s.x, s.y))
    assert manifold.check_vector_on_tangent(s.x, u)
    assert_close(np.sqrt(geometry.each("inner", s.x, u, u)), distance, s.atol)
    assert_close(geometry.each("dist", geometry.each("exp", s.x, u), s.y), 0, 10 * s.atol)
    middle = array(manifold.pairmean(s.x, s.y))
    for end in (s.x, s.y):
        assert_close(geometry.each("dist", middle, end), distance / 2, s.atol)


@with_log
@given(seed=seeds, exponent=st.floats(0.3, 0.9))
def test_small_distances_keep_their_relative_accuracy(geometry, dtype, seed, exponent):
    s, manifold = Sample(geometry, dtype, seed, eps(dtype) ** exponent), geometry.manifold
    y = geometry.each("exp", s.x, s.u).astype(dtype)
    distance = geometry.each("dist", s.x, y)
    assert_close(manifold.dist(s.x, y), distance, 1e-29, 50 * s.eps)
    assert_close(manifold.dist2(s.x, y), distance**2, 1e-58, 100 * s.eps)
    assert_close(manifold.norm(s.x, manifold.log(s.x, y)), distance, 1e-29, 50 * s.eps)


@with_log
def test_coincident_points(geometry, dtype):
    s, manifold = Sample(geometry, dtype, 0), geometry.manifold
    assert_close(manifold.dist(s.x, s.x), 0)
    assert_close(manifold.log(s.x, s.x), 0)
    assert_close(manifold.pairmean(s.x, s.x), s.x, s.atol)
    assert_close(manifold.ptransp(s.x, s.x, s.v), s.v, s.atol)
    assert_close(manifold.transp(s.x, s.x, s.v), s.v, s.atol)


@with_log
@given(seed=seeds, fraction=fractions)
def test_parallel_transport(geometry, dtype, seed, fraction):
    s, manifold = Sample(geometry, dtype, seed, 0.95 * fraction), geometry.manifold
    y = geometry.each("exp", s.x, s.u).astype(dtype)
    assert_close(manifold.ptransp(s.x, y, s.v), geometry.each("ptransp", s.x, s.u, s.v), s.atol)
    for transport in (manifold.ptransp, manifold.transp):
        assert_close(transport(s.x, s.y, 0 * s.v), 0)


@with_log
@given(seed=seeds)
def test_pairwise_dist(geometry, dtype, seed):
    s, manifold = Sample(geometry, dtype, seed), geometry.manifold
    ys = np.concatenate([s.y, s.x[:1]])
    expected = np.array([geometry.each("dist", [x] * 4, ys) for x in s.x])
    table = array(manifold.pairwise_dist(s.x, ys))
    assert_close(table**2, expected**2, s.atol * geometry.unit, 100 * s.eps)
    stacked = array(manifold.pairwise_dist(np.stack([s.x, s.x[::-1]]), ys))
    assert_close(
        stacked**2, np.stack([table, table[::-1]]) ** 2, s.atol * geometry.unit, 100 * s.eps
    )


@every_geometry
@given(seed=st.integers(0, 2**31 - 1), index=st.integers(0, 2))
def test_random_points_and_tangents(geometry, dtype, seed, index):
    manifold, shape = geometry.manifold, (3, *geometry.shapes[index % len(geometry.shapes)])
    x = manifold.random(shape, dtype=dtype, seed=seed)
    assert (tuple(x.shape), dtype_of(x)) == (shape, dtype)
    assert geometry.contains(array(x), 10 * eps(dtype))
    assert_close(manifold.random(shape, dtype=dtype, seed=seed), x)
    u = array(manifold.random_tangent(x, seed=seed))
    assert_close(geometry.each("proju", array(x), u), u, 10 * eps(dtype))
    assert_close(geometry.each("inner", array(x), u, u), 1, 10 * eps(dtype))


@every_geometry
def test_checks_reject_what_is_not_finite(geometry, dtype):
    s, manifold = Sample(geometry, dtype, 0), geometry.manifold
    for bad in (np.nan, np.inf):
        broken = s.x.copy()
        broken.flat[-1] = bad
        assert not manifold.check_point_on_manifold(broken)
        assert not manifold.check_vector_on_tangent(s.x, broken)
