"""`SymplecticStiefel` beyond the contract: Williamson's theorem, large points and long runs."""

import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.manifolds import SymplecticStiefel
from tests.budget import (
    beyond_jax_share,
    beyond_share,
    beyond_tensorflow_share,
    share,
    slow_to_compile,
)
from tests.oracles import other_frames
from tests.oracles.other_frames import standard_j
from tests.support import BACKEND, array, assert_close, assert_off_manifold, compiled, eps, tensor

MANIFOLD, ORACLE = SymplecticStiefel(), other_frames.SymplecticStiefel()


def defect(x):
    x = array(x).astype("float64")
    return np.abs(x.mT @ standard_j(x.shape[-2]) @ x - standard_j(x.shape[-1])).max()


@slow_to_compile
@beyond_tensorflow_share
@pytest.mark.parametrize(("p", "dtype"), share([(2, "float32"), (4, "float64")], [(2, "float32")]))
def test_the_least_trace_is_twice_the_sum_of_symplectic_eigenvalues(p, dtype):
    root = np.random.default_rng(0).standard_normal((8, 16))
    a = tensor(root @ root.T, dtype)
    values = np.sort(np.abs(np.linalg.eigvals(standard_j(8) @ root @ root.T)))
    start = MANIFOLD.random((8, 2 * p), dtype, seed=0)
    result = riemkit.minimize(lambda x: ops.sum(x * (a @ x)), start, MANIFOLD)
    assert result.converged
    assert float(result.cost) == pytest.approx(values[: 2 * p].sum(), 1000 * eps(dtype))
    assert ORACLE.is_point(array(result.x).astype("float64"), 10 * eps(dtype))


@beyond_share
def test_exp_follows_a_geodesic_of_the_metric():
    """Three close points of a geodesic make the energy of the path through them stationary."""
    rng, h = np.random.default_rng(0), 1e-3
    x = ORACLE.point(rng, (8, 4))
    u = ORACLE.tangent(rng, x, 2.0)
    before, middle, after = array(MANIFOLD.geodesic(x, u, [1 - h, 1, 1 + h]))
    v = ORACLE.tangent(rng, middle, 1e-5)

    def energy(y):
        return sum(ORACLE.inner((y + z) / 2, y - z, y - z) for z in (before, after)) / h**2

    assert energy(middle) == pytest.approx(8, 1e-5)
    assert abs(energy(ORACLE.retr(middle, v)) - energy(ORACLE.retr(middle, -v))) < 1e-8


@beyond_share
@pytest.mark.parametrize(("dtype", "length"), [("float32", 6), ("float64", 20)])
def test_long_geodesics(dtype, length):
    rng = np.random.default_rng(0)
    x = ORACLE.point(rng, (8, 4), spread=0)
    generic, j = ORACLE.tangent(rng, x, length), standard_j(8)
    turning = 5 * (generic - j @ generic @ standard_j(4))  # It stays among orthonormal frames.
    for u in (generic, turning):
        expected = ORACLE.exp(x, u)
        end = MANIFOLD.exp(x.astype(dtype), u.astype(dtype))
        assert_close(end, expected, 3000 * eps(dtype) * np.abs(expected).max())


@beyond_share
@pytest.mark.parametrize(("dtype", "length"), [("float32", 7), ("float64", 22)])
def test_a_large_end_keeps_its_digits(dtype, length):
    rng = np.random.default_rng(0)
    x = ORACLE.point(rng, (6, 6))
    steps = np.array([ORACLE.tangent(rng, x, length) for _ in range(8)])
    ends = array(MANIFOLD.exp(x.astype(dtype), steps.astype(dtype)))
    for end, u in zip(ends, steps, strict=True):
        expected = ORACLE.exp(x, u)
        assert_close(end, expected, 3000 * eps(dtype) * np.abs(expected).max())
        assert ORACLE.is_point(end.astype("float64"), 10 * eps(dtype))


@beyond_share
def test_a_step_through_a_pole_of_the_cayley_transform():
    steps = np.float32([t * np.diag([1, -1]) for t in (1, 2, 3, 1e6, 1e37)])
    ends = array(MANIFOLD.retr(np.eye(2, dtype="float32"), steps))
    assert defect(ends) < 1e-6
    assert (np.diff(ends[:, 0, 0]) > -1e-6).all()


@slow_to_compile
@beyond_jax_share
def test_rounding_does_not_add_up():
    rng = np.random.default_rng(0)
    x = target = tensor([ORACLE.point(rng, (10, 4), spread=1) for _ in range(8)], "float32")
    m = MANIFOLD.unchecked()
    step = compiled(lambda x, noise: m.retr(x, m.proju(x, noise + (target - x) / 8)))
    for _ in range(200 if BACKEND == "torch" else 3000):
        x = step(x, tensor(rng.standard_normal(x.shape) / 20, "float32"))
    assert all(ORACLE.is_point(z, 5 * eps("float32")) for z in array(x).astype("float64"))


@beyond_share
@pytest.mark.parametrize("method", ["retr", "exp"])
def test_a_point_that_runs_away_stops_where_it_can_still_come_back(method):
    rng = np.random.default_rng(0)
    x = tensor([ORACLE.point(rng, (6, 4)) for _ in range(3)], "float32")
    for _ in range(45 if method == "retr" else 8):
        x = getattr(MANIFOLD, method)(x, 1e3 * MANIFOLD.egrad2rgrad(x, x / ops.max(ops.abs(x))))
        assert MANIFOLD.check_point_on_manifold(x)
    far = np.linalg.norm(array(x), axis=(1, 2))
    back = MANIFOLD.retr(x, -MANIFOLD.egrad2rgrad(x, x / ops.max(ops.abs(x))))
    assert (far > 20).all()
    assert (np.linalg.norm(array(back), axis=(1, 2)) < far).all()


@beyond_share
def test_large_points_and_columns_in_any_units():
    rng = np.random.default_rng(0)
    x = ORACLE.point(rng, (8, 4))
    u, units = ORACLE.tangent(rng, x), np.array([1e8, 1e-3, 1e-8, 1e3])
    scaled = np.float32([x * units, u * units])
    assert_close(MANIFOLD.norm(*scaled), 1, 1e-5)
    assert_close(array(MANIFOLD.retr(*scaled)) / units, ORACLE.retr(x, u), 1e-5)
    assert MANIFOLD.check_vector_on_tangent(*scaled)
    for point in (scaled[0], np.float32(ORACLE.point(rng, (8, 4), spread=6))):
        assert np.abs(point).max() > 20
        assert_close(MANIFOLD.projx(point), point)
        assert MANIFOLD.check_point_on_manifold(point)
        assert_off_manifold(MANIFOLD.norm, 2 * point, point, match="`x` is not on the manifold")


@beyond_share
def test_the_metric_at_a_point_whose_gram_matrix_is_singular_to_rounding():
    rng = np.random.default_rng(0)
    x, mix = ORACLE.point(rng, (8, 4)), ORACLE.point(rng, (4, 4), spread=0)
    u, factor = ORACLE.tangent(rng, x), np.diag([150, 1, 1 / 150, 1]) @ mix
    far, tangent = np.float32([x @ factor, u @ factor])  # The metric is right-invariant.
    assert_close(MANIFOLD.norm(far, tangent), 1, 0.01)
    assert_close(MANIFOLD.retr(far, tangent), ORACLE.retr(x, u) @ factor, 1.5)


@beyond_share
@pytest.mark.parametrize("shape", [(2, 2), (8, 2), (6, 6), (40, 20)], ids=str)
def test_projx(shape):
    rng = np.random.default_rng(0)
    x, noise = ORACLE.point(rng, shape), rng.standard_normal((8, *shape))
    for multiple in (1e-20, 0.7, 3, 1e20):
        assert_close(MANIFOLD.projx(np.float32(multiple * x)), x, 1e-5)
    assert_close(MANIFOLD.projx(x + 0.01 * noise[0]), x, 0.1)
    noise[0], noise[1] = np.outer(noise[0, :, 0], noise[0, 0]), standard_j(shape[0]) @ x
    noise[2], noise[3, shape[0] // 2 :] = x[:, ::-1], 0
    for size in (1e-30, 1e-3, 0.3, 1, 1e4, 1e30):
        assert defect(MANIFOLD.projx(np.float32(size * noise))) < 3e-5
    assert not MANIFOLD.check_point_on_manifold(np.full(shape, 1e6, "float32"))


@beyond_share
def test_a_tall_point():
    x = MANIFOLD.random((100_000, 4), seed=0)  # A square matrix of its size would take 40 GB.
    u = MANIFOLD.random_tangent(x, seed=1)
    assert MANIFOLD.check_point_on_manifold(ops.stack([MANIFOLD.retr(x, u), MANIFOLD.exp(x, u)]))
    assert_close(MANIFOLD.from_coordinates(x, MANIFOLD.to_coordinates(x, u)), u, 1e-6)


@pytest.mark.parametrize("shape", [(5, 2), (4, 3), (2, 4), (4,)], ids=str)
def test_wrong_shapes_are_refused_with_the_rule(shape):
    with pytest.raises(ValueError, match=r"\[..., 2n, 2p\] with n >= p >= 1: even sizes"):
        MANIFOLD.projx(np.ones(shape, "float32"))
