"""Complex matrix geometries where their real twins would choose freely, and on known optima."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from keras import ops

import riemkit
from riemkit.manifolds import HermitianPositiveDefinite, SpecialUnitary, Unitary
from tests.budget import beyond_share, dtypes, slow_to_compile
from tests.derivatives import assert_hessian_is_right, curved_loss, float64_throughout
from tests.optimizers.table import BY_NAME as CASES
from tests.oracles import BY_NAME
from tests.oracles.complex_matrices import adjoint, gaussian, hermitian
from tests.oracles.complex_vectors import to_complex, to_pairs
from tests.support import (
    array,
    assert_close,
    assert_off_manifold,
    compiled,
    eps,
    gradient,
    only_on,
    tensor,
    variable,
)

_dtype = dtypes(tensorflow="float32", jax="float64")
PI = np.pi
FRAMES = ["ComplexStiefel", "ComplexGrassmannian", "Unitary", "SpecialUnitary"]


def pairs(z, dtype="float64"):
    return to_pairs(np.asarray(z)).astype(dtype)


def unitary(rng, n):
    q = scipy.linalg.polar(gaussian(rng, (n, n)))[0]
    return q / np.linalg.det(q) ** (1 / n)


def turned(angles):
    """Points whose quotients have these angles: diagonal ones, and then the same in any basis."""
    rng, n = np.random.default_rng(0), len(angles[0])
    x, basis, turns = unitary(rng, n), unitary(rng, n), np.exp(1j * np.array(angles))[:, None]
    ends = [*(np.eye(n) * turns), *(x @ (basis * turns) @ adjoint(basis))]
    return np.repeat([np.eye(n), x], len(angles), axis=0), np.array(ends)


def assert_shortest(name, x, y, distances, dtype, roundings=30):
    """`log` is a tangent of the right length that leads to `y`, and `ptransp` follows it."""
    geometry, atol = BY_NAME[name], roundings * eps(dtype)
    manifold, each, x, y = geometry.manifold, geometry.each, pairs(x, dtype), pairs(y, dtype)
    v = geometry.tangents(np.random.default_rng(1), x.astype(float)).astype(dtype)
    methods = compiled(lambda x, y, v: (manifold.log(x, y), manifold.ptransp(x, y, v)))
    u, moved = map(array, methods(*map(tensor, (x, y, v))))
    assert_close(each("proju", x, u), u, atol)
    assert_close(np.sqrt(each("inner", x, u, u)), distances, atol)
    ends, y = to_complex(each("exp", x, u)), to_complex(y)
    rebase = ends.conj().swapaxes(1, 2) @ y  # I, but for another basis of a subspace.
    assert np.abs((ends @ rebase if "Grassmannian" in name else ends) - y).max() <= atol
    expected = to_complex(each("ptransp", x, u, v)) @ rebase
    assert_close(moved, to_pairs(expected), 2 * atol)


@slow_to_compile
def test_unitary_logarithms_at_and_near_the_eigenvalue_minus_one(dtype):
    near = [[PI - d, d - PI, PI - 2 * d, 0.3] for d in eps(dtype) * np.array([0.5, 4, 100, 1e4])]
    angles = [[PI] * 4, [PI, 0, 0, 0], [PI, PI, 1, -1], [2, 2, -2, -2], *near]
    assert_shortest("Unitary", *turned(angles), np.tile(np.linalg.norm(angles, axis=1), 2), dtype)


@slow_to_compile
def test_special_unitary_logarithms_have_trace_zero(dtype):
    """Each row is within a turn, and so the shortest. Most are not the principal logarithm."""
    angles = [[PI, PI, -PI, -PI], [1, 1, 1.5, -3.5], [-1, -1.2, -1.3, 3.5], [0, 0, PI, -PI]]
    angles += [[-3 * PI / 2, *[PI / 2] * 3], [3 * PI / 2, *[-PI / 2] * 3], [0.1, 0.2, -0.3, 0]]
    distances = np.tile(np.linalg.norm(angles, axis=1), 2)
    assert_shortest("SpecialUnitary", *turned(angles), distances, dtype, 60)


@slow_to_compile
def test_subspaces_at_and_near_right_angles(dtype):
    rng = np.random.default_rng(0)
    angles = PI / 2 - np.array([[0, 0], [0, 1], [eps(dtype), 3 * eps(dtype)], [1e-4, 1e-4]])
    ends = np.array([np.vstack([np.diag(np.cos(a)), np.diag(np.sin(a))]) for a in angles])
    ends[0], space = np.eye(4)[:, 2:], unitary(rng, 4)
    x = np.repeat([np.eye(4, 2), space[:, :2]], len(ends), axis=0)
    y = [*ends, *(space @ ends @ unitary(rng, 2))]
    assert_shortest("ComplexGrassmannian", x, y, np.tile(np.linalg.norm(angles, axis=1), 2), dtype)


@beyond_share
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 2), (3, 2), (5, 2)])
def test_frames_whose_columns_change_phase(shape, dtype):
    """No path is shorter, as each column must cover its own angle on the sphere."""
    angles = np.array([[PI, PI], [PI, 0], [2, -1], [0.5, 0]])[:, : shape[1]]
    starts = np.eye(*shape), unitary(np.random.default_rng(0), shape[0])[:, : shape[1]]
    x, angles = np.repeat(starts, len(angles), axis=0), np.tile(angles, (2, 1))
    y = x * np.exp(1j * angles)[:, None]
    assert_shortest("ComplexStiefel", x, y, np.linalg.norm(angles, axis=1), dtype, 100)


@beyond_share
def test_opposite_frames_with_one_row_to_spare(dtype):
    for name, shape in [("ComplexStiefel", (3, 2, 2)), ("Stiefeleuclidean-polar", (3, 2))]:
        x = BY_NAME[name].points(np.random.default_rng(0), 8, shape).astype(dtype)
        assert_close(BY_NAME[name].manifold.dist(x, -x), PI * 2**0.5, rtol=100 * eps(dtype))


@beyond_share
def test_one_column_reaches_up_to_its_antipode(dtype):
    geometry, rng = BY_NAME["ComplexStiefel"], np.random.default_rng(0)
    x, lengths = geometry.points(rng, 4, (3, 1, 2)), PI - np.array([1e-1, 1e-2, 1e-3, 1e-5])
    y = geometry.each("exp", x, geometry.tangents(rng, x, lengths)).astype(dtype)
    assert_close(geometry.manifold.dist(x.astype(dtype), y), lengths, 10 * eps(dtype))
    table = array(geometry.manifold.pairwise_dist(np.tile(x, (64, 1, 1, 1)).astype(dtype), y))
    assert_close(np.diag(table), lengths, 10 * eps(dtype))


@beyond_share
@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("ComplexStiefel", "Stiefeleuclidean-polar"),
        ("ComplexGrassmannian", "Grassmannian"),
        ("Unitary", "SpecialOrthogonal"),
        ("SpecialUnitary", "SpecialOrthogonal"),
        ("HermitianPositiveDefinite", "SPDAffineInvariant"),
    ],
)
def test_real_points_are_as_far_apart_as_on_the_twin(name, twin):
    rng, real = np.random.default_rng(0), BY_NAME[twin]
    x = real.points(rng, 2)
    y = real.others(rng, x)
    assert_close(BY_NAME[name].manifold.dist(pairs(x), pairs(y)), real.each("dist", x, y), 1e-13)


@beyond_share
@pytest.mark.parametrize("name", FRAMES)
def test_projx_of_a_matrix_that_lacks_rank(name, dtype):
    geometry, rng = BY_NAME[name], np.random.default_rng(0)
    n, p = (6, 6) if "Unitary" in name else (9, 6)
    z = np.array([gaussian(rng, (n, k)) @ gaussian(rng, (k, p)) for k in (0, 1, 3, 5, 6)])
    q = array(geometry.manifold.projx(pairs(z, dtype)))
    assert geometry.contains(q, 20 * eps(dtype))
    nuclear = np.linalg.svd(z, compute_uv=False).sum(axis=1)
    assert_close(np.abs(np.sum(to_complex(q).conj() * z, (1, 2))), nuclear, rtol=10 * eps(dtype))


@beyond_share
def test_determinants_of_matrices_with_zero_pivots_and_of_large_ones(dtype):
    rng = np.random.default_rng(0)
    for q in (
        np.eye(5)[::-1] * 1j,
        np.roll(np.eye(4), 1, 0) * 1j**0.3,
        unitary(rng, 40) * 1j**0.71,
    ):
        projected = SpecialUnitary().projx(pairs(q, dtype))
        assert_close(projected, pairs(q / np.linalg.det(q) ** (1 / len(q))), 10 * eps(dtype))
        assert SpecialUnitary().check_point_on_manifold(projected)
        assert not SpecialUnitary().check_point_on_manifold(pairs(q, dtype))
        assert_off_manifold(
            SpecialUnitary().inverse, pairs(q, dtype), match="unitary matrices of determinant 1"
        )


@beyond_share
def test_random_points_have_the_moments_of_the_haar_measure():
    """The mean of trᵏ counts invariants: the determinant is one only on the special group."""
    for manifold, cube in [(Unitary(), 0), (SpecialUnitary(), 1)]:
        trace = np.trace(to_complex(array(manifold.random((4000, 3, 3, 2), seed=0))), 0, 1, 2)
        moments = np.mean([trace, trace**2, abs(trace) ** 2, trace**3], axis=1)
        assert np.abs(moments - [0, 0, 1, cube]).max() < 0.15


@beyond_share
def test_groups_of_one_number():
    x, y = pairs([[np.exp(3j)]]), pairs([[np.exp(-3j)]])
    assert_close(Unitary().dist(x, y), 2 * PI - 6, 1e-15)
    angles = np.array([0.0, 2.0, 2.2, 4.4])  # Their sum points away from the mean.
    mean = riemkit.frechet_mean(Unitary(), pairs(np.exp(1j * angles)[:, None, None]))
    assert_close(mean, pairs([[np.exp(1j * angles.mean())]]), 1e-14)
    special, one = SpecialUnitary(), pairs([[1]])
    assert special.dim(one.shape) == 0
    assert_close(special.projx(x), one, 1e-15)
    assert_close(special.exp(one, pairs([[4j]])), one)
    assert_close(special.dist(one, one), 0)
    assert_close(special.random_tangent(one, seed=0), 0)
    assert_close(special.from_coordinates(one, special.to_coordinates(one, x)), 0)
    assert_close(riemkit.frechet_mean(special, np.stack([one, one])), one)


@beyond_share
@pytest.mark.parametrize("manifold", [Unitary(), SpecialUnitary()], ids=repr)
def test_compose_and_inverse(manifold):
    rng = np.random.default_rng(0)
    x, y = unitary(rng, 3), np.array([unitary(rng, 3), np.eye(3)])
    assert np.abs(array(manifold.compose(manifold.inverse(x), y)) - adjoint(x) @ y).max() < 1e-14


@beyond_share
@pytest.mark.parametrize(
    ("name", "angles"),
    [
        ("Unitary", [[1, 1, 1], [1, -1, 0], [3, 3, 0.2], [PI - 1e-2, 0, 0]]),
        ("SpecialUnitary", [[1, 1, -2], [1.7, 1.7, -3.4], [-1.5, -1.8, 3.3], [PI, -1, 1 - PI]]),
    ],
)
def test_derivatives_of_logarithms_at_equal_angles_and_beyond_a_half_turn(name, angles):
    manifold, rng = BY_NAME[name].manifold, np.random.default_rng(0)
    x, y = map(pairs, turned(angles))
    directions = list(rng.standard_normal((2, *x.shape)) / 8)
    with float64_throughout():
        for method in (manifold.log, manifold.dist2):
            assert_hessian_is_right(
                lambda x, y, f=method: curved_loss(f(x, y) / 4), [x, y], directions, 1e-5
            )
    [in_x] = gradient(lambda x: manifold.dist2(x, tensor(y)), x)
    assert_close(manifold.egrad2rgrad(x, in_x), -2 * array(manifold.log(x, y)), 1e-13)


@beyond_share
@pytest.mark.parametrize("name", [*FRAMES, "HermitianPositiveDefinite"])
def test_wrong_shapes_are_named(name):
    for shape in [(3, 3), (3, 3, 3), (2, 3, 2), (0, 0, 2)]:
        with pytest.raises(ValueError, match=name + r".*needs.*\[\.\.\., n, [np], 2\]"):
            BY_NAME[name].manifold.projx(np.ones(shape))


@beyond_share
def test_hermitian_distances_ignore_units_and_congruence(dtype):
    geometry, rng = BY_NAME["HermitianPositiveDefinite"], np.random.default_rng(0)
    x, y = to_complex(geometry.points(rng, 2))
    a = np.array([1e-13, 1, 1e13])[:, None, None] * (unitary(rng, 3) * [1, 2, 3j])
    moved = (pairs(a @ z @ a.conj().swapaxes(1, 2), dtype) for z in (x, y))
    expected = np.linalg.norm(np.log(scipy.linalg.eigvalsh(x, y)))
    assert_close(geometry.manifold.dist(*moved), expected, rtol=50 * eps(dtype))
    assert_off_manifold(
        geometry.manifold.log,
        pairs([[1, 2j], [-2j, 1]]),
        pairs(np.eye(2)),
        match="Hermitian positive definite",
    )


@only_on("torch")
@pytest.mark.parametrize("name", [*FRAMES, "HermitianPositiveDefinite"])
def test_many_small_matrices_take_the_steps_of_a_few(name):
    geometry, rng = BY_NAME[name], np.random.default_rng(0)
    start = geometry.points(rng, 2)
    grads = rng.standard_normal((3, *start.shape))
    w, optimizer = variable(np.tile(start, (512, 1, 1, 1)), geometry.manifold), CASES["adam"].make()
    for grad in grads:
        optimizer.apply([tensor(np.tile(grad, (512, 1, 1, 1)))], [w])
    assert_close(w.value[-2:], CASES["adam"].reference(geometry.oracle, start, grads), 1e-12)


def problem(name):
    """A cost of pairs, a start, and the least cost."""
    rng = np.random.default_rng(0)
    a, start = gaussian(rng, (4, 4)), unitary(rng, 4)
    if name == "HermitianPositiveDefinite":
        x, y = to_complex(BY_NAME[name].points(rng, 2))
        ends, dist2 = tensor(pairs([x, y])), HermitianPositiveDefinite().dist2
        least = np.sum(np.log(scipy.linalg.eigvalsh(x, y)) ** 2) / 2  # At their geometric mean.
        return lambda z: ops.sum(dist2(z, ends)), np.eye(3), least
    if "Unitary" in name:
        left, sizes, right = np.linalg.svd(a)
        angle = np.angle(np.linalg.det(left @ right)) if name == "SpecialUnitary" else 0
        # The singular directions share the phase that the determinant must lose.
        shares = scipy.optimize.minimize(
            lambda t: -sizes @ np.cos([*t, angle - sum(t)]), np.zeros(3), tol=1e-10
        )
        least, target = np.sum(sizes**2) + 4 + 2 * shares.fun, tensor(pairs(a))
        return lambda z: ops.sum(ops.square(z - target)), start, least
    weights = np.array([2.0, 1.0] if name == "ComplexStiefel" else [1.0, 1.0])  # Brockett's.
    h, scales = tensor(pairs(hermitian(a))), tensor(weights[:, None])

    def cost(z):
        (p, q), (re, im) = (h[..., 0], h[..., 1]), (z[..., 0], z[..., 1])
        return -ops.sum(scales * z * ops.stack([p @ re - q @ im, p @ im + q @ re], -1))

    return cost, start[:, :2], -weights @ np.linalg.eigvalsh(hermitian(a))[:1:-1]


@beyond_share
@pytest.mark.parametrize("name", [*FRAMES, "HermitianPositiveDefinite"])
def test_known_optima(name):
    (cost, start, least), geometry = problem(name), BY_NAME[name]
    result = riemkit.minimize(cost, pairs(start), geometry.manifold)
    assert result.converged
    assert_close(cost(result.x), least, 1e-9)
    w = variable(pairs(start), geometry.manifold)
    optimizer = riemkit.optimizers.RiemannianSGD(0.1, momentum=0.5)
    for _ in range(60):
        optimizer.apply([tensor(gradient(cost, array(w))[0])], [w])
    assert_close(cost(w.value), least, 1e-4)
    assert geometry.contains([array(result.x), array(w)], 1e-14)


@beyond_share
def test_the_mean_of_two_hermitian_matrices_is_their_geometric_mean():
    points = BY_NAME["HermitianPositiveDefinite"].points(np.random.default_rng(0), 2)
    x, y = to_complex(points)
    expected = pairs(x @ scipy.linalg.sqrtm(np.linalg.solve(x, y)))
    assert_close(riemkit.frechet_mean(HermitianPositiveDefinite(), points), expected, 1e-13)
