import functools

import keras
import numpy as np
import pytest
from keras import ops
from scipy import optimize

from riemkit import frechet_median, manifolds
from riemkit.backend import native
from tests.budget import beyond_jax_share, beyond_share, dtypes, share, slow_to_compile
from tests.oracles import BY_NAME, having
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
    only_on,
    tensor,
)

dtype = dtypes(tensorflow="float32", jax="float64")
FLAT, BALL, SPHERE = manifolds.Euclidean(1), manifolds.Poincare(), manifolds.Sphere()
TRIANGLE = np.array([[0.0, 0.0], [4.0, 0.0], [1.0, 3.0]])


def fermat_point(corners):
    """Of a triangle with no angle above 120°, from its trilinear coordinates."""
    sides = np.linalg.norm(np.roll(corners, 1, 0) - np.roll(corners, 2, 0), axis=-1)
    b, c = np.roll(sides, 1), np.roll(sides, 2)
    weights = sides / np.sin(np.arccos((b * b + c * c - sides * sides) / (2 * b * c)) + np.pi / 3)
    return weights @ corners / weights.sum()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def planted(rng, geometry):
    """A median, and points and weights: the oracle's geodesics leave it in balanced directions."""
    places = geometry.points(rng, 1).repeat(5, axis=0)
    pulls = geometry.tangents(rng, places)
    pulls -= pulls.mean(axis=0)
    weights = array(geometry.manifold.norm(places, pulls))
    steps = (pulls.T / weights * rng.uniform(0.2, 0.5, 5)).T
    if geometry.manifold.dim(geometry.shape) == 1:  # There the median is a point.
        steps[0], weights[0] = 0, weights[0] * 2.1
    return places[0], geometry.each("exp", places, steps), weights


@beyond_share
@pytest.mark.parametrize("geometry", having("log"), ids=repr)
def test_it_finds_a_planted_median_in_float32(geometry):
    manifold, (median, points, weights) = (
        geometry.manifold,
        planted(np.random.default_rng(0), geometry),
    )
    found = frechet_median(manifold, tensor(points, "float32"), weights)
    assert dtype_of(found) == "float32"
    assert manifold.check_point_on_manifold(found)
    found = manifold.projx(array(found).astype("float64"))
    assert float(manifold.dist(found, median)) < 2e-5 * geometry.unit


# The logarithm of frames is an iteration, whose derivative takes seconds.
@pytest.mark.parametrize(
    "geometry",
    share([g for g in having("log") if "Stiefel" not in repr(g)], [BY_NAME["Sphere"]]),
    ids=repr,
)
def test_it_finds_a_planted_median_and_its_gradient_equals_finite_differences(geometry):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    median, points, weights = planted(rng, geometry)
    u, w = geometry.tangents(rng, points), rng.standard_normal(5)
    shifts, cotangent = np.array([0, 1e-6, -1e-6]), rng.standard_normal(geometry.shape)
    points = np.stack([geometry.each("exp", points, t * u) for t in shifts], axis=1)
    found, pullback = native.vjp(
        functools.partial(frechet_median, manifold),
        tensor(points),
        tensor(weights[:, None] + w[:, None] * shifts),
    )
    middle, ahead, behind = array(found)
    assert_close(manifold.dist(middle, median), 0, 1e-11 * geometry.unit)
    by_points, by_weights = map(array, pullback(tensor([cotangent] * 3), 0, 1))
    change = np.sum(by_points[:, 0] * u) + by_weights[:, 0] @ w
    assert_close(change, np.sum((ahead - behind) * cotangent) / 2e-6, 1e-6 * geometry.unit)


@slow_to_compile
def test_the_hard_cases_of_the_plane_have_their_closed_forms(dtype):
    fermat, centre = fermat_point(TRIANGLE), np.array([0.3, 0.7])
    line = np.array([0.6, 0.8]) * np.array([[-3], [0], [0.5], [1], [40]])
    fork = centre + np.array([[0, 0], [1, 1], [1, -1]])
    near = 1e-3  # The pull of the fork on its handle exceeds the weight there by so little.
    barely = 2 * (1 - near) / np.hypot(1 - near, 1)
    crowd = centre + eps(dtype) * np.array([[0, 0], [3, 1], [-1, 4]])
    cases = [
        (TRIANGLE, [1, 1, 1], fermat),
        *((scale * TRIANGLE, [1, 1, 1], scale * fermat) for scale in (1e-10, 1e10, 1e-25)),
        ([[0, 0], [5, 1], [-5, 1]], [1, 1, 1], [0, 0]),  # An angle above 120°.
        (TRIANGLE, [1, 2.01, 1], TRIANGLE[1]),
        (TRIANGLE[[0, 1, 2, 2, 2]], [1] * 5, TRIANGLE[2]),
        (TRIANGLE[[1, 1]], [1, 3], TRIANGLE[1]),
        ([[0, 0], [1, 0], [1, 1], [1, -1], [-3, 0]], [0.1, 1, 1, 1, 1], [1 - 399**-0.5, 0]),
        (line, [1] * 5, line[2]),
        (fork, [barely, 1, 1], centre + np.array([near, 0])),
        (fork, [2**0.5 + near, 1, 1], centre),
        ([*crowd, *fork[1:]], [0.6 / np.hypot(0.9, 1)] * 3 + [1, 1], centre + np.array([0.1, 0])),
        ([[0, 0], [2, 0], [0, 2], [1e20, 1e20]], [1] * 4, [1, 1]),  # The diagonals' crossing.
    ]
    points, weights = np.full((len(cases), 5, 2), np.nan, dtype), np.zeros((len(cases), 5))
    for i, (given, shares, _) in enumerate(cases):
        points[i, : len(shares)], weights[i, : len(shares)] = given, shares
    medians = array(frechet_median(FLAT, points, weights, axis=1))
    for (given, _, expected), median in zip(cases, medians, strict=True):
        assert_close(median, expected, 60 * eps(dtype) * np.abs(np.array(given)[:3]).max())
        if (np.array(given) == expected).all(axis=1).any():
            assert_same(median, np.array(expected, dtype))


@beyond_share
def test_an_even_number_of_collinear_points_gives_one_of_the_middle_two(dtype):
    rng = np.random.default_rng(0)
    for count in (2, 6):
        places = np.sort(rng.uniform(-0.9, 0.9, (count, 20, 1)), axis=0)
        points = (places * unit(rng.standard_normal((20, 3)))).astype(dtype)
        for manifold in (FLAT, BALL):
            middle = points[count // 2 - 1 : count // 2 + 1]
            assert (array(frechet_median(manifold, points)) == middle).all(-1).any(0).all()


@beyond_share
@pytest.mark.parametrize(
    "name", ["Euclidean2", "Poincare-1.0", "Hyperboloid-1.0", "Sphere", "Product"]
)
def test_it_agrees_with_scipy_on_spread_points(name):
    rng, geometry = np.random.default_rng(0), BY_NAME[name]
    places = geometry.points(rng, 1).repeat(6, axis=0)
    lengths = [0.3, 0.5, 0.9, 1.0, 1.2, 1.4] * np.array(1 if name in ("Sphere", "Product") else 4)
    points, weights = (
        geometry.each("exp", places, geometry.tangents(rng, places, lengths)),
        rng.uniform(1, 2, 6),
    )
    basis = array(geometry.manifold.tangent_basis(places[0]))

    def place(c):
        return geometry.oracle.exp(places[0], np.tensordot(c, basis, 1))

    def cost(x):
        return weights @ array(geometry.manifold.dist(x, points))

    best = optimize.minimize(
        lambda c: cost(place(c)), np.full(len(basis), 0.01), method="SLSQP", tol=1e-12
    )
    median = array(frechet_median(geometry.manifold, points, weights))
    assert cost(median) <= best.fun * (1 + 1e-13)
    assert float(geometry.manifold.dist(median, place(best.x))) < 1e-4


@slow_to_compile
def test_on_a_line_it_is_numpys_whatever_the_outliers(dtype):
    rng = np.random.default_rng(0)
    points = (1e-10 * rng.standard_normal((21, 30))).astype(dtype)
    points[:3] *= np.array([[1e30], [1e20], [1e10]], dtype)
    assert_same(frechet_median(manifolds.Euclidean(), points), np.median(points, axis=0))


@beyond_jax_share
@slow_to_compile
def test_on_a_circle_it_is_the_global_minimum(dtype):
    rng = np.random.default_rng(0)
    angles, weights = rng.uniform(-np.pi, np.pi, (9, 200)), rng.uniform(0, 1, (9, 200))
    apart = np.abs(np.angle(np.exp(1j * (angles[:, None] - angles))))
    best = np.einsum("ijb,jb->ib", apart, weights).argmin(axis=0)
    phases = np.exp(1j * angles).astype(np.result_type(dtype, "complex64"))
    assert_same(
        frechet_median(manifolds.ComplexCircle(), phases, weights), phases[best, range(200)]
    )


@beyond_share
def test_it_ends_neither_at_a_saddle_nor_opposite_a_point(dtype):
    rng = np.random.default_rng(0)
    x, y = unit(rng.standard_normal((2, 50, 3))).astype(dtype)
    assert_same(frechet_median(SPHERE, np.array([x, -x, y])), y)
    # By symmetry the pole is critical, and the descent starts there. Towards ±x the cost falls.
    points = unit(np.array([[1, 0, 0.9], [-1, 0, 0.9], [0, 1, -0.5], [0, -1, -0.5]])).astype(dtype)
    grid = unit(rng.standard_normal((20_000, 3)))
    median = array(frechet_median(SPHERE, points))
    costs = np.arccos(np.clip(np.vstack([median, grid]) @ points.T, -1, 1)).sum(axis=1)
    assert costs[0] <= costs[1:].min()


@beyond_share
@pytest.mark.parametrize("scale", [1e-10, 1e10, 1e20])
def test_commuting_matrices_have_the_fermat_point_of_their_logarithms_in_any_units(scale):
    points = (scale * np.exp(TRIANGLE)[:, None] * np.eye(2)).astype("float32")
    median = frechet_median(manifolds.SPDAffineInvariant(), points)
    assert_close(median / scale, np.diag(np.exp(fermat_point(TRIANGLE))), 1e-4)


@beyond_share
def test_it_leaves_the_edge_of_the_simplex():
    counts = np.array([[2, 1, 2], [0, 1, 4], [1, 2, 2], [1, 3, 1], [0, 2, 3], [0, 2, 3], [0, 1, 4]])
    simplex = manifolds.Simplex()
    expected = array(frechet_median(SPHERE, np.sqrt(counts / 5))) ** 2
    for points in (counts / 5, simplex.projx(counts / 5)):
        assert_close(frechet_median(simplex, points), expected, 1e-12)


@beyond_share
def test_a_median_at_a_point_moves_with_it_and_its_copies():
    points = np.array([[0.1, 0.2], [0.5, 0.0], [0.1, 0.2], [-0.3, 0.4]])
    by_points, by_weights = gradient(
        lambda x, w: frechet_median(BALL, x, w), points, np.array([3.0, 1, 1, 1])
    )
    assert_close(by_points, np.outer([0.75, 0, 0.25, 0], [1, 1]), 1e-14)
    assert_close(by_weights, 0, 1e-14)


@beyond_share
@pytest.mark.parametrize(
    "make",
    [
        manifolds.Poincare,
        manifolds.Stereographic,
        lambda k: manifolds.Product((manifolds.Poincare(k), 2)),
    ],
    ids=["ball", "stereographic", "product"],
)
def test_a_curvature_has_a_gradient(make):
    def total(k):
        return ops.sum(frechet_median(make(k), TRIANGLE / 8))

    difference = float(total(-2 + 1e-6) - total(-2 - 1e-6)) / 2e-6
    assert_close(gradient(total, np.array(-2.0))[0], difference, 1e-8)


@beyond_share
def test_a_derivative_that_cannot_be_had_is_refused():
    def total(x):
        return ops.sum(frechet_median(FLAT, x))

    with pytest.raises(NotImplementedError, match="second derivative of a Fréchet median"):
        hessian_product(total, tensor(TRIANGLE), tensor(TRIANGLE))
    # The median is the centre, but a rounding would move it along the line.
    thin = np.array([[1, 1e-4], [1, -1e-4], [-1, 1e-4], [-1, -1e-4]])
    assert_close(gradient(total, thin)[0][0, 0], 0.25, 1e-3)
    assert np.isnan(gradient(total, thin.astype("float32"))[0]).all()


@beyond_share
def test_a_users_geometry_needs_only_log():
    class Plane(manifolds.Manifold):
        ndims = 1

        def projx(self, x):
            return x

        def proju(self, x, u):
            return u

        def log(self, x, y):
            return y - x

    assert_close(frechet_median(Plane(), TRIANGLE), fermat_point(TRIANGLE), 1e-13)


@only_on("tensorflow", "jax")
@slow_to_compile
def test_in_compiled_code_a_bad_sample_spoils_only_its_own_median():
    points, weights = np.stack([TRIANGLE] * 3, axis=1), np.ones((3, 3))
    points[0, 1], weights[0, 2] = np.nan, -1
    medians = array(
        compiled(lambda x, w: frechet_median(FLAT, x, w))(tensor(points), tensor(weights))
    )
    assert_close(medians[0], fermat_point(TRIANGLE), 1e-13)
    assert np.isnan(medians[1:]).all()


@beyond_share
@pytest.mark.parametrize("size", [1, 2])
def test_a_point_off_the_manifold_is_refused(size):
    points = tensor(TRIANGLE[:, :size] / 3)
    assert_refused(lambda x: frechet_median(BALL, x), points, match=r"`points\[1\]` is not on")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((FLAT, TRIANGLE, None, 1), ValueError, "frechet_median: `axis`"),
        ((FLAT, TRIANGLE, [1, -1, 1]), ValueError, "frechet_median: `weights`"),
        ((FLAT, TRIANGLE * np.nan), ValueError, r"frechet_median: `points\[0\]` holds NaN"),
        ((manifolds.DoublyStochastic(), np.ones((3, 1, 1))), NotImplementedError, "frechet_median"),
        ((FLAT, keras.KerasTensor((3, 2))), TypeError, "frechet_median cannot be a node"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        frechet_median(*arguments)
