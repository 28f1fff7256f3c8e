"""The group operations and quaternions, against SciPy and mpmath."""

import keras
import mpmath
import numpy as np
import pytest
import scipy.linalg
from keras import ops
from scipy.spatial.transform import RigidTransform, Rotation

from riemkit.manifolds import SpecialEuclidean, SpecialOrthogonal
from tests.budget import beyond_jax_share, beyond_share, dtypes, share, slow_to_compile
from tests.derivatives import along, float64_throughout, gradients
from tests.support import (
    array,
    assert_close,
    assert_raises,
    assert_refused,
    compiled,
    eps,
    only_on,
    tensor,
)

_dtype = dtypes(tensorflow="float32", jax="float64")
so, se, PI = SpecialOrthogonal(), SpecialEuclidean(2.5), np.pi
# On both sides of each place where a formula changes.
ANGLES = np.array([0, 1e-20, 1e-7, 2.4e-3, 5e-3, 0.07, 0.15, 0.99, 1.01, 1.99, 2.1, PI - 1e-4])


def each_group(sizes):
    cases = [(group, n) for n in sizes for group in (so, se)]
    return pytest.mark.parametrize(("group", "n"), share(cases, [(se, 3)]), ids=str)


def hat(w, n):
    """The matrix of one vector of coordinates, which are a twist if there are enough."""
    turns = n * (n - 1) // 2
    a = np.zeros((n + (len(w) > turns),) * 2)
    for z, (i, j) in zip(w, np.transpose(np.triu_indices(n, 1))[::-1], strict=False):
        a[i, j], a[j, i] = (-1) ** (i + j) * z, -((-1) ** (i + j)) * z
    a[: len(w) - turns, -1] = w[turns:]
    return a


def coordinates(group, n, angles, seed=0, distance=1.0):
    """Vectors whose largest angles are given."""
    rng = np.random.default_rng(seed)
    w = rng.standard_normal((len(angles), n * (n - 1) // 2))
    w *= np.array(
        [[a / (np.linalg.norm(hat(z, n), 2) or 1)] for a, z in zip(angles, w, strict=True)]
    )
    return w if group is so else np.hstack([w, distance * rng.uniform(-1, 1, (len(w), n))])


def exact_exp(ws, n):
    with mpmath.workdps(30):
        return np.array([mpmath.expm(mpmath.matrix(hat(w, n))).tolist() for w in ws], float)


def group_exp(ws, n):
    return scipy.linalg.expm(np.array([hat(w, n) for w in ws]))


@each_group([1, 2, 3, 4])
def test_exp_and_log_are_accurate_at_every_angle_and_distance(group, n, dtype):
    angles, turns = np.append(ANGLES, [PI, 4, 2 * PI, 1e3]), n * (n - 1) // 2
    w = coordinates(group, n, angles, distance=1e12).astype(dtype)
    x, tolerance = exact_exp(w, n), 4 * n * eps(dtype)
    size = np.ones_like(x)  # A small turn keeps its relative accuracy.
    size[:, :n, :n] = np.maximum(angles[:, None, None], np.eye(n)) + 1e-30
    size[:, :n, n:] = 1e12 * np.maximum(angles[:, None, None], 1)
    assert_close((array(compiled(group.group_exp)(tensor(w))) - x) / size, 0, tolerance)
    found, short = array(compiled(group.group_log)(tensor(x, dtype))), angles < PI
    size = np.where(np.arange(w.shape[1]) < turns, angles[:, None] + 1e-30, 1e12)
    assert_close(((found - w) / size)[short], 0, tolerance)
    back = exact_exp(found[~short], n) - x[~short]
    assert_close(back / np.where(np.arange(x.shape[1]) < n, 1, 1e12), 0, tolerance)
    assert all(np.linalg.norm(hat(z[:turns], n), 2) <= PI + tolerance for z in found)


@beyond_jax_share
@each_group([2, 3, 4])
def test_first_and_second_derivatives(group, n, dtype):
    w, d = coordinates(group, n, ANGLES), coordinates(group, n, np.ones(len(ANGLES)), seed=1)
    blocks = [
        np.kron(np.eye(3), hat(a, n)) + np.kron(np.eye(3, k=1), hat(b, n))
        for a, b in zip(w, d, strict=True)
    ]
    # The first block row of this exponential is the Taylor series of exp(w + s d).
    flow = np.linalg.matrix_power(scipy.linalg.expm(np.array(blocks) / 4), 4)  # It loses less.
    x = np.split(np.split(flow, 3, axis=1)[0], 3, axis=2)

    def check(function, curve, image):
        weights = np.random.default_rng(2).uniform(-1, 1, image[0].shape)

        def loss(s):
            s = ops.reshape(s, (-1, *[1] * (curve[0].ndim - 1)))
            a, b, c = (tensor(z, dtype) for z in curve)
            return ops.sum(function(a + s * (b + s * c)) * tensor(weights, dtype))

        zero = tensor(np.zeros(len(w)), dtype)
        for order, f in [(1, loss), (2, along(loss, [np.ones(len(w))]))]:
            expected = order * (weights * image[order]).reshape(len(w), -1).sum(axis=1)
            tolerance = 50 * eps(dtype) if order == 1 else 30 * eps(dtype) ** (5 / 6)
            assert_close(gradients(f, [zero])[0], expected, tolerance)

    with float64_throughout():
        check(group.group_exp, [w, d, 0 * d], x)
        check(group.group_log, x, [w, d, 0 * d])


@beyond_share
@pytest.mark.parametrize("n", [2, 3, 4])
def test_a_half_turn_has_a_logarithm_with_finite_derivatives(n, dtype):
    x = np.diag([-1, -1] + [1] * (n - 1)).astype(dtype)
    x[:n, n] = np.arange(1, n + 1)
    assert_close(group_exp([array(se.group_log(x))], n)[0], x, 20 * eps(dtype))
    slope = along(lambda x: ops.sum(se.group_log(x) ** 2), [np.ones_like(x)])
    with float64_throughout():
        assert np.isfinite(array(gradients(slope, [tensor(x)])[0])).all()


@beyond_share
@each_group([2, 3, 4])
def test_any_finite_vector_gives_a_point_and_nan_spoils_only_its_own(group, n):
    w = coordinates(group, n, [1e6, 1e30, 1, 1, 1], distance=1e30).astype("float32")
    w[-1, 0] = np.nan
    x = array(group.group_exp(w))
    assert group.check_point_on_manifold(x[:-1])
    for result in (x, array(group.group_log(x)), array(group.adjoint(x))):
        assert np.isfinite(result).reshape(5, -1).all(axis=1).tolist() == [True] * 4 + [False]


@each_group([1, 2, 3, 5])
def test_adjoint_and_apply(group, n, dtype):
    x, w = group_exp(coordinates(group, n, [0, 1, 3]), n), coordinates(group, n, [1, 2, 3], 1)
    moved = array(compiled(group.adjoint)(tensor(x, dtype))) @ w[..., None]
    assert_close(
        group_exp(moved[..., 0], n), x @ group_exp(w, n) @ np.linalg.inv(x), 40 * eps(dtype)
    )
    v = np.random.default_rng(0).standard_normal((4, 1, n))
    expected = x[:, :n, :n] @ v[..., None] + x[:, :n, n:].sum(axis=-1, keepdims=True)
    assert_close(
        compiled(group.apply)(tensor(x, dtype), tensor(v, dtype)), expected[..., 0], 10 * eps(dtype)
    )


@beyond_share
@each_group([1, 2, 3, 4])
@pytest.mark.parametrize("batch", [(), (0,), (2, 1)], ids=str)
def test_batches(group, n, batch):
    dim = coordinates(group, n, [1]).shape[1]
    x = group.group_exp(np.ones((*batch, dim), "float32"))
    assert tuple(group.group_log(x).shape) == (*batch, dim)
    assert tuple(group.adjoint(x).shape) == (*batch, dim, dim)
    assert tuple(group.apply(x, np.ones(n)).shape) == (*batch, n)


@beyond_share
def test_the_conventions_are_scipys():
    w, v = coordinates(se, 3, ANGLES), np.arange(3.0)
    motions = RigidTransform.from_exp_coords(w)
    assert_close(se.group_exp(w), motions.as_matrix(), 1e-13)
    assert_close(se.group_log(motions.as_matrix()), motions.as_exp_coords(), 1e-13)
    assert_close(se.apply(motions.as_matrix(), v), motions.apply(v), 1e-14)
    assert_close(so.group_exp(w[:, :3]), Rotation.from_rotvec(w[:, :3]).as_matrix(), 1e-15)


def test_quaternions(dtype):
    q = Rotation.from_rotvec(coordinates(so, 3, ANGLES)).as_quat()
    q = np.concatenate([q, -q, np.eye(4), [[1, 1, 0, 0]] / np.sqrt(2)])
    rotations, lengths = Rotation.from_quat(q), np.geomspace(1e-30, 1e30, len(q))[:, None]
    found = compiled(so.from_quaternion)(tensor(q * lengths, dtype))
    assert_close(found, rotations.as_matrix(), 3 * eps(dtype))
    found = compiled(so.to_quaternion)(tensor(rotations.as_matrix(), dtype))
    assert_close(found, rotations.as_quat(canonical=True), 2 * eps(dtype))
    assert_refused(
        so.from_quaternion, tensor([[0, 0, 0, 1], [0] * 4], dtype), match=r"q\[1\].*length 0"
    )


@beyond_share
def test_a_rounded_matrix_stands_for_the_nearest_rotation():
    x = Rotation.random(20, np.random.default_rng(0)).as_matrix().round(4)
    assert_close(so.to_quaternion(x), Rotation.from_matrix(x).as_quat(canonical=True), 1e-8)


@beyond_share
def test_quaternions_have_two_derivatives():
    q = Rotation.from_rotvec(coordinates(so, 3, ANGLES)).as_quat()
    d, weights = np.random.default_rng(0).standard_normal((2, *q.shape))

    def hessian_product(function):
        slope = along(lambda q: ops.sum(function(q) * tensor(weights)), [d])
        return array(gradients(slope, [tensor(q)])[0])

    with float64_throughout():
        found = hessian_product(lambda q: so.to_quaternion(so.from_quaternion(q)))
        assert_close(
            found, hessian_product(lambda q: q / ops.sqrt(ops.sum(q * q, -1, keepdims=True))), 1e-13
        )


@beyond_jax_share
def test_a_matrix_is_not_taken_for_three_vectors():
    for group in (so, se):
        matrices = group.hat(np.float32([[0, 0, 0], [1, 2, 3]]))
        assert_refused(group.group_exp, matrices, match=r"holds matrices.*`vee\(w\)`")
    for w in (np.zeros((3, 3)), np.eye(3), np.eye(3, k=2), array(matrices[1])[:, None]):
        expected = group_exp(w.reshape(3, 3), 2).reshape(*w.shape, 3)
        assert_close(se.group_exp(w.astype("float32")), expected, 1e-6)


@only_on("tensorflow")
@each_group([2, 3, 4])
def test_a_batch_of_unknown_size(group, n):
    import tensorflow as tf

    def run(w):
        x = group.group_exp(w)
        return group.group_log(x), group.adjoint(x), group.apply(x, w[..., -1:] * ops.ones(n))

    w = tensor(coordinates(group, n, [0, 1, 3]), "float32")
    traced = tf.function(run, input_signature=[tf.TensorSpec((None, w.shape[1]))])
    for batch in (w, w[:0]):
        for found, expected in zip(traced(batch), run(batch), strict=True):
            assert_close(found, expected, 1e-5)


@slow_to_compile
def test_in_a_model_that_saves(tmp_path):
    twist, q = keras.Input((6,)), keras.Input((4,))
    x = se.group_exp(twist)
    turn = so.from_quaternion(q)
    v = so.apply(so.adjoint(turn), se.apply(x, so.group_log(turn)))
    model = keras.Model([twist, q], [se.group_log(x), se.adjoint(x), so.to_quaternion(turn), v])
    assert [z.shape for z in model.outputs] == [(None, 6), (None, 6, 6), (None, 4), (None, 3)]
    model.save(tmp_path / "model.keras")
    w, rotations = coordinates(se, 3, [0, 2]), Rotation.from_rotvec([[0, 0, 0], [1, 2, 0]])
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs, _, quaternions, v = loaded.predict([w, rotations.as_quat()], verbose=0)
    assert_close(logs, w, 1e-6)
    assert_close(quaternions, rotations.as_quat(), 1e-6)
    assert_close(
        v, rotations.apply(RigidTransform.from_exp_coords(w).apply(rotations.as_rotvec())), 3e-6
    )


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        (so.group_exp, [np.zeros((2, 2))], r"\(2, 2\).*n\(n - 1\)/2.*`vee`"),
        (se.group_exp, [np.zeros((4, 4))], r"\(4, 4\).*6 in space.*`vee`"),
        (se.group_exp, [np.zeros(0)], "6 in space"),
        (so.group_exp, [1.0], "at least 1 axes"),
        (so.group_log, [np.diag([1, 1, -1])], "determinant"),
        (se.adjoint, [np.ones((3, 3))], "not on the manifold"),
        (so.apply, [np.eye(3), np.ones(1)], r"`v` has shape \(1,\).*last axis of 3"),
        (se.apply, [np.eye(4), np.ones(4)], "last axis of 3"),
        (so.apply, [[np.eye(2)] * 3, np.ones((4, 2))], "must broadcast"),
        (so.from_quaternion, [np.ones(3)], r"last axis of 4: \(x, y, z, w\)"),
        (so.to_quaternion, [np.eye(2)], "only 3 x 3"),
    ],
)
def test_errors_name_the_cause(method, arguments, message):
    arguments = [np.asarray(z, "float32") for z in arguments]
    assert_raises(method, *arguments, match=message, is_off=method in (so.group_log, se.adjoint))
