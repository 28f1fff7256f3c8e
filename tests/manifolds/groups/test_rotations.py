"""What is particular to rotations and rigid motions."""

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.transform import Rotation

from riemkit.manifolds import SpecialEuclidean, SpecialOrthogonal
from tests import oracles
from tests.budget import dtypes, jax_share, share
from tests.support import array, assert_close, assert_off_manifold, compiled, eps, gradient, tensor

_dtype = dtypes(tensorflow="float32", jax="float64")
so, oracle, PI = SpecialOrthogonal(), oracles.Rotations(), np.pi


def generator(angles, n, basis):
    turn = np.zeros((n, n))
    for i, angle in enumerate(angles):
        turn[2 * i + 1, 2 * i] = angle
    return basis @ (turn - turn.T) @ basis.T


ANGLES = {
    2: [[PI], [PI - 1e-6], [0.0], [PI / 2]],
    3: [[PI], [PI - 1e-6], [0.0], [2 * PI / 3], [1e-9]],
    5: [
        [PI, PI],
        [PI, 0],
        [PI, 1],
        [PI, PI - 1e-4],
        [PI - 1e-7, PI - 1e-6],
        [PI / 2, PI / 2],
        [0, 0],
    ],
    8: [[PI] * 4, [PI, PI, 2, 0], [2.3, 2.3, 0.8, 0.8], [PI - 1e-3, PI / 2, PI / 2 + 1e-6, 1e-5]],
}


@pytest.mark.parametrize("n", share(ANGLES, jax_share([3, 5], [5])))
def test_half_turns_and_repeated_angles_in_one_batch(n, dtype):
    rng, tolerance = np.random.default_rng(0), 10 * n * eps(dtype)
    bases = [np.eye(n), oracle.point(rng, (n, n))]
    turns = np.array([generator(angles, n, basis) for basis in bases for angles in ANGLES[n]])
    x = np.repeat(bases, len(ANGLES[n]), axis=0)
    x, y = x.astype(dtype), (x @ scipy.linalg.expm(turns)).round(15).astype(dtype)
    u, distance = array(so.log(x, y)), np.linalg.norm(turns, axis=(1, 2))
    assert_close(so.dist(x, y), distance, tolerance)
    assert_close(np.linalg.norm(u, axis=(1, 2)), distance, tolerance)
    assert_close(x @ scipy.linalg.expm(x.mT @ u.astype("float64")), y, tolerance)
    assert_close(np.diag(array(so.pairwise_dist(x, y))) ** 2, distance**2, 10 * tolerance)
    assert_close(so.norm(y, so.ptransp(x, y, so.random_tangent(x, seed=0))), 1, tolerance)
    # The distance falls at unit rate along a shortest path, also where there are several.
    grad = gradient(so.dist, x, y)[1]
    assert_close(array(so.norm(y, so.proju(y, grad)))[distance > 1e-3], 1, tolerance)
    assert all(np.isfinite(grad).all() for grad in gradient(so.log, x, y))


def test_the_log_of_a_half_turn_leads_back_to_it(dtype):
    eye, half_turn = np.eye(3, dtype=dtype), np.diag([-1, -1, 1]).astype(dtype)
    assert_close(so.exp(eye, so.log(eye, half_turn)), half_turn, 4 * eps(dtype))


@pytest.mark.parametrize("n", [2, 3, 5])
def test_nearly_a_half_turn_keeps_its_sign(n):
    turns = np.array([generator([sign * (PI - 1e-9)], n, np.eye(n)) for sign in (1, -1)])
    assert_close(so.log(np.eye(n), scipy.linalg.expm(turns)), turns, 1e-14)


@pytest.mark.parametrize("angles", [[0, 0], [1, 1], [2, 0], [PI - 1e-3, 1], [2.9, 2.9]], ids=str)
def test_the_derivative_of_log_at_repeated_angles(angles, dtype):
    rng = np.random.default_rng(0)
    turn, (a, w) = generator(angles, 5, oracle.point(rng, (5, 5))), rng.standard_normal((2, 5, 5))
    y, dy = scipy.linalg.expm_frechet(turn, a - a.T)
    [grad] = gradient(
        lambda y: so.log(tensor(np.eye(5), dtype), y) * tensor(w, dtype), y.astype(dtype)
    )
    assert_close(np.sum(grad * dy), np.sum(w * (a - a.T)), 1000 * eps(dtype))


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_projx_is_the_nearest_rotation_even_to_a_reflection(run, dtype):
    a = np.random.default_rng(0).standard_normal((12, 3, 3))
    expected = [Rotation.align_vectors(b.T, np.eye(3))[0].as_matrix() for b in a]
    assert_close(run(so.projx)(tensor(a, dtype)), expected, 300 * eps(dtype))
    mirror = np.diag([1, 1, -1]).astype(dtype)
    assert not so.check_point_on_manifold(mirror)
    assert oracle.is_point(array(so.projx(mirror)), 10 * eps(dtype))


def test_the_derivative_of_projx_at_a_reflection():
    a, da, w = np.random.default_rng(0).standard_normal((3, 3, 3))
    a[0] *= -np.sign(np.linalg.det(a))
    ends = [Rotation.align_vectors((a + t * da).T, np.eye(3))[0].as_matrix() for t in (1e-6, -1e-6)]
    [grad] = gradient(lambda a: so.projx(a) * tensor(w), a)
    assert_close(np.sum(grad * da), np.sum(w * (ends[0] - ends[1])) / 2e-6, 1e-7)


def test_random_rotations_are_uniform():
    x = array(so.random((20_000, 3, 3), seed=0))
    angles = np.sort(Rotation.from_matrix(x).magnitude())
    assert_close((angles - np.sin(angles)) / PI, np.linspace(0, 1, len(x)), 0.02)


def test_hat_and_vee():
    w, a = np.random.default_rng(0).standard_normal((2, 4, 3))
    assert_close(array(so.hat(w)) @ a[..., None], np.cross(w, a)[..., None], 1e-15)
    assert_close(so.exp(np.eye(3), so.hat(w)), Rotation.from_rotvec(w).as_matrix(), 1e-15)
    assert_close(so.hat([2.0]), [[0, -2], [2, 0]])
    se = SpecialEuclidean()
    assert_close(se.hat([1.0, 2.0, 3.0]), [[0, -1, 2], [1, 0, 3], [0, 0, 0]])
    for group, size in [(so, 10), (se, 1), (se, 6), (se, 10)]:
        w = np.arange(2.0 * size).reshape(2, size)
        assert_close(group.vee(group.hat(w)), w)


@pytest.mark.parametrize("name", ["SpecialOrthogonal", "SpecialEuclidean2.5"])
def test_the_group(name, dtype):
    geometry, rng = oracles.BY_NAME[name], np.random.default_rng(0)
    x, y, z = (geometry.points(rng, 3).astype(dtype) for _ in range(3))
    group, tolerance = geometry.manifold, 30 * eps(dtype)
    assert_close(group.compose(x, y[0]), x @ y[0], tolerance)
    assert_close(group.inverse(x), np.linalg.inv(x), tolerance)
    assert_close(group.dist(group.compose(z, x), group.compose(z, y)), group.dist(x, y), tolerance)
    for _ in range(20):  # A plain product would double its rounding each time.
        x = group.compose(x, x)
    assert geometry.contains(array(x), 4 * eps(dtype))


def test_a_far_translation_hides_no_wrong_last_row():
    x = np.float32([[1, 0, 1e7], [0, 1, 0], [0, 0.1, 1]])
    assert not SpecialEuclidean().check_point_on_manifold(x)
    assert SpecialEuclidean().check_point_on_manifold(SpecialEuclidean().projx(x))


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_no_path_leads_to_a_reflection(n):
    x, mirror = oracle.point(np.random.default_rng(0), (n, n)), np.append(np.ones(n - 1), -1)
    ys = np.array([x * mirror, x])
    assert_off_manifold(so.dist, x, ys, match=r"`y\[0\]` is not on the manifold.*determinant")
    assert np.isnan(array(so.unchecked().dist(tensor(x), tensor(ys)))).tolist() == [True, False]
