"""Steps on manifolds: the NumPy reference, the guard, `stabilize`, and long runs."""

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.backend import native
from riemkit.manifolds import Grassmannian, Manifold, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests import oracles
from tests.optimizers.table import CASES, each_class, every_optimizer, slots_of
from tests.oracles import GEOMETRIES, ONE_OF_EACH
from tests.support import array, assert_close, assert_same, eps, tensor, variable


def start(rng, dtype="float32", geometries=GEOMETRIES):
    """A variable on each manifold, so that one compiled step serves them all."""
    return [variable(g.points(rng, 4), g.manifold, dtype) for g in geometries]


def noise(rng, variables):
    return [rng.standard_normal(v.shape).astype(v.dtype) for v in variables]


def assert_on_manifolds(variables, tolerance=2e-6):
    for geometry, v in zip(GEOMETRIES, variables, strict=True):
        assert geometry.manifold.check_point_on_manifold(v), geometry
        assert geometry.contains(v.numpy(), tolerance), geometry


@every_optimizer
def test_equals_the_numpy_reference(case, dtype):
    rng = np.random.default_rng(0)
    variables, optimizer = start(rng, dtype), case.make()
    first = [v.numpy() for v in variables]
    history = [[g / 4 for g in noise(rng, variables)] for _ in range(8)]
    for grads in history:
        optimizer.apply(grads, variables)
    for i, geometry in enumerate(GEOMETRIES):
        expected = case.reference(geometry.oracle, first[i], [grads[i] for grads in history])
        assert_close(variables[i].value, expected, 100 * eps(dtype) * geometry.unit)


def test_second_moments_are_one_number_for_each_point():
    optimizer = RiemannianAdam(amsgrad=True)
    optimizer.build([variable(np.zeros((9, 5, 2)), m, "float32") for m in (Poincare(), Stiefel())])
    shapes = [slot.shape for slot in slots_of(optimizer)]
    assert shapes == [(9, 5, 2), (9, 5, 1), (9, 5, 1), (9, 5, 2), (9, 1, 1), (9, 1, 1)]


@each_class
@pytest.mark.parametrize("options", [{}, {"clipvalue": 0.5}, {"global_clipnorm": 1.0}], ids=str)
def test_a_bad_gradient_skips_its_point_only(case, options):
    rng = np.random.default_rng(0)
    variables = start(rng, geometries=ONE_OF_EACH if options else GEOMETRIES)
    optimizer = case.make(**options)
    optimizer.apply(noise(rng, variables), variables)
    everything, grads, ends = variables + optimizer.variables, noise(rng, variables), []
    before = [v.numpy() for v in everything]
    for fill, skipped in [([np.nan, -np.inf], 2 * len(variables)), ([0, 0], 0)]:
        for v, value in zip(everything, before, strict=True):
            v.assign(value)
        for grad in grads:
            grad[:2] = 0
            grad.reshape(4, -1)[:2, -1] = fill
        optimizer.apply(grads, variables)
        assert int(optimizer.skipped_points) == skipped
        ends.append([v.numpy() for v in everything])
    for old, new, undisturbed in zip(before, *ends, strict=True):
        if old.ndim:
            assert_same(new[:2], old[:2])
            assert_close(new[2:], undisturbed[2:], 1e-7, 1e-5)


@every_optimizer
def test_huge_gradients_leave_points_and_state_sound(case):
    rng = np.random.default_rng(0)
    variables, optimizer = start(rng), case.make()
    for size in (1e3, 1e15, 1e30, 1.0):
        optimizer.apply([size * g for g in noise(rng, variables)], variables)
        assert_on_manifolds(variables)
        assert all(np.isfinite(slot).all() for slot in slots_of(optimizer))


def test_a_new_value_that_is_not_finite_is_skipped():
    w, optimizer = variable([1.0, 2.0], GEOMETRIES[0].manifold, "float32"), RiemannianSGD(1e30)
    optimizer.apply([np.array([1e10, 0.0])], [w])
    assert_close(w.value, [1.0, 2.0])
    assert int(optimizer.skipped_points) == 1


@each_class
def test_stabilize_projects_everything_on_every_nth_step(case):
    rng = np.random.default_rng(0)
    w, optimizer = (
        variable(rng.standard_normal((4, 3)), Sphere(), "float32"),
        case.make(stabilize=3),
    )
    optimizer.build([w])
    momentum = next(v for v in optimizer.variables if v.path.endswith("momentum"))
    for step in range(1, 7):
        w.assign(w.numpy() * [[1], [1], [1], [2]])
        momentum.assign(momentum.numpy() + [[0], [0], [0], [1]] * w.numpy())
        optimizer.apply([riemkit.SparseRows([0], np.ones((1, 3)))], [w])
        assert bool(Sphere().check_point_on_manifold(w)) == (step % 3 == 0)
        if step % 3 == 0:
            assert_close(np.sum(w.numpy() * momentum.numpy(), axis=1), 0, 1e-5)


@each_class
def test_keras_options_keep_points_on_their_manifolds(case):
    rng = np.random.default_rng(0)
    variables = start(rng)
    optimizer = case.make(
        use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2, gradient_accumulation_steps=2
    )
    for _ in range(7):
        optimizer.apply(noise(rng, variables), variables)
        assert_on_manifolds(variables)
    optimizer.finalize_variable_values(variables)
    assert_on_manifolds(variables)


def test_weight_decay_spares_manifold_variables():
    on_ball, plain = (variable([0.5, 0.0], m, "float32") for m in (Poincare(), None))
    RiemannianSGD(0.5, weight_decay=1.0).apply([np.zeros(2)] * 2, [on_ball, plain])
    assert_close([on_ball.numpy(), plain.numpy()], [[0.5, 0], [0.25, 0]])


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_16_bit_variables_are_updated_in_float32(narrow):
    w = keras.Variable(ops.cast(tensor([[0.5, 0.0], [0.0, 0.9]], "float32"), narrow))
    riemkit.assign_to_manifold(w, Poincare())
    optimizer = RiemannianAdam(0.5)
    for _ in range(40):
        optimizer.apply([-1e-4 * np.eye(2)], [w])  # Its square is below the range of float16.
    assert {slot.dtype.name for slot in slots_of(optimizer)} == {"float32"}
    assert Poincare().check_point_on_manifold(w)
    assert_close(ops.cast(w.value, "float32"), np.eye(2), 0.02)


@each_class
@pytest.mark.parametrize("name", ["Poincare-5.0", "Stiefeleuclidean-polar"])
def test_a_table_updated_in_blocks_equals_the_reference(case, name, monkeypatch):
    monkeypatch.setattr(type(native), "block_size", lambda self: 64)
    geometry, rng = oracles.BY_NAME[name], np.random.default_rng(0)
    first = geometry.points(rng, 53)
    w, optimizer = variable(first, geometry.manifold), case.make()
    history = rng.standard_normal((3, *first.shape)) / 4
    history[1, -4] = np.nan  # In the rows that the last two blocks share, on the ball.
    history[1, -7] = np.nan
    for grad in history:
        optimizer.apply([grad], [w])
    kept = [[None if np.isnan(row).any() else row for row in grad] for grad in history]
    assert_close(w.value, case.reference(geometry.oracle, first, kept), 1e-13)
    assert int(optimizer.skipped_points) == 2


@pytest.mark.parametrize("case", [CASES[1], CASES[3]], ids=lambda case: case.name)
def test_ten_thousand_float32_steps_without_stabilize(case):
    rng = np.random.default_rng(0)
    variables, optimizer = start(rng), case.make()
    drift = noise(rng, variables)
    # A steady pull drives the ball's points to the rim, and keeps the compact ones turning.
    pool = [
        [tensor(a + b) for a, b in zip(drift, noise(rng, variables), strict=True)]
        for _ in range(37)
    ]
    for step in range(10_000):
        optimizer.apply(pool[step % len(pool)], variables)
    assert_on_manifolds(variables)
    assert int(optimizer.skipped_points) == 0


@each_class
@pytest.mark.parametrize("manifold", [Stiefel(), Grassmannian()], ids=repr)
def test_converges_to_the_leading_eigenspace(case, manifold):
    basis = oracles.Frames().point(np.random.default_rng(0), (8, 8))
    matrix = basis * [3, 2.5, 1, 0.8, 0.6, 0.4, 0.2, 0] @ basis.T
    w = variable(np.eye(8, 2), manifold, "float32")
    optimizer = case.make(keras.optimizers.schedules.CosineDecay(0.1, 300))
    for _ in range(300):
        optimizer.apply([-matrix @ w.numpy()], [w])
    assert_close(w.numpy() @ w.numpy().T, basis[:, :2] @ basis[:, :2].T, 1e-3)


@each_class
def test_a_users_manifold_needs_three_members(case):
    class Plane(Manifold):
        ndims = 1

        def __init__(self, total):
            self.total = total

        def projx(self, x):
            return x + (self.total - ops.sum(x, axis=-1, keepdims=True)) / x.shape[-1]

        def proju(self, x, u):
            return u - ops.mean(u, axis=-1, keepdims=True)

    assert Plane(3) == Plane(3) != Plane(1)
    w, target = variable(np.zeros(3), Plane(3), "float32"), np.array([1.0, 2.0, 6.0])
    optimizer = case.make(keras.optimizers.schedules.CosineDecay(0.2, 200))
    for _ in range(200):
        optimizer.apply([array(w.value) - target], [w])
    assert_close(w.value, target - 2, 1e-2)
    with pytest.raises(NotImplementedError, match=r"Plane\(total=3\) has no algorithm for exp"):
        Plane(3).exp(w, w)
