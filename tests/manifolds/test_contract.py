"""The geometry contract: every property, on every manifold, in both dtypes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.budget import beyond_jax_share, dtypes, share, slow_except
from tests.oracles import FOR_THIS_BACKEND, having
from tests.support import array, assert_close, dtype_of, eps

_dtype = dtypes(tensorflow="float32", jax="float64")
every_geometry = pytest.mark.parametrize("geometry", FOR_THIS_BACKEND, ids=repr)
# The exact operations of these iterate, or take several eigendecompositions.
COSTLY = ("Stiefel", "SpecialEuclidean", "SPDLogEuclidean", "SPDBuresWasserstein")
QUICK = [geometry for geometry in FOR_THIS_BACKEND if not repr(geometry).startswith(COSTLY)]
with_exp, with_log, with_ptransp = (
    pytest.mark.parametrize("geometry", slow_except(having(name), QUICK), ids=repr)
    for name in ("exp", "log", "ptransp")
)
COUNT = 6


class Sample:
    """A batch of unrelated points `x` and `y`, and tangents `u` and `v` at `x`, in a dtype.

    The steps `u` go from none to all of the way to where geodesics stop being shortest.
    """

    def __init__(self, geometry, dtype, shape, seed):
        self.rng = rng = np.random.default_rng(seed)
        x = geometry.points(rng, COUNT, shape)
        fractions = np.array([0, 1e-6, 1e-3, *rng.uniform(0.05, 1, 2), 1])
        u = geometry.tangents(rng, x, fractions * geometry.oracle.reach)
        y, v = geometry.others(rng, x), geometry.tangents(rng, x, geometry.unit)
        noise = rng.standard_normal(x.shape) * geometry.unit
        self.x, self.y, self.u, self.v, self.noise = (a.astype(dtype) for a in (x, y, u, v, noise))
        self.dtype, self.eps, self.unit = dtype, eps(dtype), geometry.unit
        self.atol = 30 * eps(dtype) * geometry.unit
        self.largest = float(np.finfo(dtype).max)

    def assert_close(self, actual, expected, roundings=30):
        """To some roundings of the size of a point, or of the largest expected entry."""
        size = max(self.unit, np.abs(array(expected)).max())
        assert_close(actual, expected, roundings * self.eps * size)


def times(numbers, batch):
    return (batch.T * np.asarray(numbers)).T.astype(batch.dtype)


def on_samples(test):
    """Run `test(geometry, s)` on samples of each shape. A sample is a batch, so fewer serve."""

    @settings(max_examples=max(2, settings().max_examples // 4))
    @given(seed=st.integers(0, 2**31 - 1))
    def run(geometry, dtype, seed):
        for shape in share(geometry.shapes, geometry.shapes[:1]):
            test(geometry, Sample(geometry, dtype, shape, seed))

    return run


@every_geometry
@on_samples
def test_projx_leaves_points_where_they_are(geometry, s):
    projected = geometry.manifold.projx(s.x)
    assert dtype_of(projected) == s.dtype
    s.assert_close(projected, s.x, 4)
    assert geometry.manifold.check_point_on_manifold(s.x)


@every_geometry
@on_samples
def test_projx_brings_any_finite_input_onto_the_manifold(geometry, s):
    noise = s.noise / np.abs(s.noise).max()
    noise[1], noise[2], noise[3] = 0, 1, -1
    for exponent in (-1.1, -1.0, 0.0, s.rng.uniform(-1, 1), 1.0):
        projected = array(geometry.manifold.projx(noise * s.largest**exponent))
        assert geometry.contains(projected, 10 * s.eps)
        assert geometry.manifold.check_point_on_manifold(projected)
        again = geometry.manifold.projx(projected)
        assert_close(again, projected, 10 * s.eps * s.unit, 4 * s.eps)


@every_geometry
@on_samples
def test_proju_is_the_projection_on_the_tangent_space(geometry, s):
    manifold = geometry.manifold
    tangent = manifold.proju(s.x, s.noise)
    s.assert_close(tangent, geometry.each("proju", s.x, s.noise))
    s.assert_close(manifold.proju(s.x, tangent), tangent)
    assert manifold.check_vector_on_tangent(s.x, tangent)
    is_tangent = np.allclose(array(tangent), s.noise, atol=s.atol)
    assert bool(manifold.check_vector_on_tangent(s.x, s.noise)) == is_tangent


@every_geometry
@on_samples
def test_metric(geometry, s):
    manifold, length = geometry.manifold, np.sqrt(geometry.each("inner", s.x, s.u, s.u))
    assert_close(manifold.norm(s.x, s.u), length, rtol=10 * s.eps)
    errors = array(manifold.inner(s.x, s.u, s.v)) - geometry.each("inner", s.x, s.u, s.v)
    assert (np.abs(errors) <= s.atol * length).all()
    kept = (COUNT,) + (1,) * manifold.ndims
    assert tuple(manifold.inner(s.x, s.u, s.v, keepdims=True).shape) == kept
    assert tuple(manifold.norm(s.x, s.u, keepdims=True).shape) == kept


@every_geometry
@on_samples
def test_norm_holds_where_its_square_is_out_of_range(geometry, s):
    scales = s.largest ** np.resize([-0.7, 0.7], COUNT)
    assert_close(geometry.manifold.norm(s.x, times(scales, s.v)), scales * s.unit, rtol=20 * s.eps)


@every_geometry
@on_samples
def test_egrad2rgrad_represents_the_derivative(geometry, s):
    rgrad = array(geometry.manifold.egrad2rgrad(s.x, s.noise))
    s.assert_close(rgrad, geometry.each("rgrad", s.x, s.noise))
    derivative = (s.noise * s.v).reshape(COUNT, -1).sum(axis=1)
    assert_close(geometry.each("inner", s.x, rgrad, s.v), derivative, s.atol * s.unit)


@every_geometry
@on_samples
def test_retraction_and_transport(geometry, s):
    manifold, u = geometry.manifold, s.u / 4  # Short of where the ball saturates.
    y = geometry.each("retr", s.x, u)
    v = geometry.each("transp", s.x, y, s.v)
    s.assert_close(manifold.retr(s.x, u), y)
    s.assert_close(manifold.transp(s.x, y.astype(s.dtype), s.v), v)
    for actual, expected in zip(manifold.retr_transp(s.x, u, s.v), (y, v), strict=True):
        s.assert_close(actual, expected)
    s.assert_close(manifold.transp(s.x, s.x, s.v), s.v)
    assert_close(manifold.transp(s.x, s.y, 0 * s.v), 0)


def steps(geometry):
    return [geometry.manifold.retr] + [geometry.manifold.exp] * geometry.has("exp")


@every_geometry
@on_samples
def test_a_step_of_any_length_ends_on_the_manifold(geometry, s):
    if s.v.ndim == 3:
        s.v[1] = geometry.oracle.proju(s.x[1], np.outer(s.noise[1, :, 0], s.noise[1, 0]))  # Rank 1.
    exponents = [0.85, 0.85, 0.03, 0.1, *s.rng.uniform(0, 0.85, 2)]
    for step in steps(geometry):
        end = step(s.x, times(s.largest ** np.array(exponents), s.v))
        assert geometry.contains(array(end), 10 * s.eps)
        assert geometry.manifold.check_point_on_manifold(end)


@every_geometry
@on_samples
def test_a_zero_step_among_others_stays_put(geometry, s):
    for step in steps(geometry):
        s.assert_close(step(s.x, s.u)[0], s.x[0], 4)


@with_exp
@on_samples
def test_exp_and_geodesic(geometry, s):
    manifold, t = geometry.manifold, np.array([1.0, 2.0, 0.3, 0.0, 0.3, -2.1])
    s.assert_close(manifold.exp(s.x, s.u), geometry.each("exp", s.x, s.u))
    expected = geometry.each("exp", s.x, (t * s.u.T).T)
    s.assert_close(manifold.geodesic(s.x, s.u, t), expected, 90)
    s.assert_close(manifold.geodesic(s.x, s.u, 0.3)[4], expected[4])


@with_log
@on_samples
def test_log_inverts_exp(geometry, s):
    y = geometry.each("exp", s.x, 0.95 * s.u).astype(s.dtype)
    assert_close(geometry.manifold.log(s.x, y), 0.95 * s.u, 3 * s.atol)


@with_log
@on_samples
def test_unrelated_points(geometry, s):
    manifold, distance = geometry.manifold, geometry.each("dist", s.x, s.y)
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
@on_samples
def test_small_distances_keep_their_relative_accuracy(geometry, s):
    manifold, lengths = geometry.manifold, s.eps ** np.linspace(0.3, 0.9, COUNT)
    y = geometry.each("exp", s.x, times(lengths, s.v)).astype(s.dtype)
    distance = geometry.each("dist", s.x, y)
    assert_close(manifold.dist(s.x, y), distance, 1e-29, 50 * s.eps)
    assert_close(manifold.dist2(s.x, y), distance**2, 1e-58, 100 * s.eps)
    assert_close(manifold.norm(s.x, manifold.log(s.x, y)), distance, 1e-29, 50 * s.eps)


@with_log
@on_samples
def test_coincident_points(geometry, s):
    manifold = geometry.manifold
    assert_close(manifold.dist(s.x, s.x), 0)
    assert_close(manifold.log(s.x, s.x), 0)
    s.assert_close(manifold.pairmean(s.x, s.x), s.x)


@with_ptransp
@on_samples
def test_parallel_transport(geometry, s):
    manifold, u = geometry.manifold, 0.95 * s.u
    y = geometry.each("exp", s.x, u).astype(s.dtype)
    s.assert_close(manifold.ptransp(s.x, y, s.v), geometry.each("ptransp", s.x, u, s.v))
    s.assert_close(manifold.ptransp(s.x, s.x, s.v), s.v)
    assert_close(manifold.ptransp(s.x, s.y, 0 * s.v), 0)


@beyond_jax_share
@with_log
@on_samples
def test_pairwise_dist(geometry, s):
    x = s.x[0]
    xs, ys = np.stack([x, s.y[0]]), geometry.others(s.rng, [x.astype(float)] * 3).astype(s.dtype)
    ys[-1] = x
    expected = np.array([geometry.each("dist", [x] * 3, ys) for x in xs]) ** 2
    cases = [(np.stack([xs, xs[::-1]]), np.stack([expected, expected[::-1]])), (xs, expected)]
    for points, table in share(cases, cases[:1]):
        squares = array(geometry.manifold.pairwise_dist(points, ys)) ** 2
        assert_close(squares, table, s.atol * s.unit, 100 * s.eps)


@every_geometry
@on_samples
def test_random_points_and_tangents(geometry, s):
    manifold, seed = geometry.manifold, int(s.rng.integers(2**31))
    x = manifold.random(s.x.shape, dtype=s.dtype, seed=seed)
    assert (tuple(x.shape), dtype_of(x)) == (s.x.shape, s.dtype)
    assert geometry.contains(array(x), 10 * s.eps)
    assert_close(manifold.random(s.x.shape, dtype=s.dtype, seed=seed), x)
    u = array(manifold.random_tangent(x, seed=seed))
    assert_close(geometry.each("proju", array(x), u), u, 10 * s.eps * max(1, np.abs(u).max()))
    assert_close(geometry.each("inner", array(x), u, u), 1, 10 * s.eps)


@every_geometry
@on_samples
def test_checks_reject_what_is_not_finite(geometry, s):
    for bad in (np.nan, np.inf):
        broken = s.x.copy()
        broken.flat[-1] = bad
        assert not geometry.manifold.check_point_on_manifold(broken)
        assert not geometry.manifold.check_vector_on_tangent(s.x, broken)


@pytest.mark.parametrize("geometry", [g for g in FOR_THIS_BACKEND if g.lacks], ids=repr)
def test_a_missing_operation_names_its_manifold_and_an_alternative(geometry):
    needs = {"exp": ["exp"], "log": ["log", "dist", "dist2", "pairmean", "pairwise_dist"]}
    x, message = geometry.points(np.random.default_rng(0), 2), type(geometry.manifold).__name__
    for lack in geometry.lacks:
        for method in needs.get(lack, [lack]):
            with pytest.raises(NotImplementedError, match=message + r"\(.*no algorithm.*Use "):
                getattr(geometry.manifold, method)(*[x] * (3 if method == "ptransp" else 2))
