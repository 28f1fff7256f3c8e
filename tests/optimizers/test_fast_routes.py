"""Large tables, batches of small matrices and many small variables take routes of their own."""

import dataclasses
import functools
import importlib

import numpy as np
import pytest
from keras import ops

from riemkit.manifolds import Hyperboloid, Poincare, SPDAffineInvariant, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD, TangentSlot
from riemkit.updates import _fused, _update
from riemkit.variable._tags import mark_table
from tests import oracles, quick_xla
from tests.budget import share, slow_except, slow_to_compile
from tests.optimizers.table import BY_NAME, CASES, cases, slots_of
from tests.support import (
    assert_close,
    assert_same,
    eps,
    gradient,
    only_on,
    require_fused_kernels,
    run_python,
    sparse,
    variable,
)

EPS = eps("float32")
WITH_KERNELS = [oracles.BY_NAME[name] for name in ("Sphere", "Poincare-5.0", "Hyperboloid-5.0")]
each_row_geometry = pytest.mark.parametrize("geometry", WITH_KERNELS, ids=repr)
one_quick_geometry = pytest.mark.parametrize(
    "geometry", slow_except(WITH_KERNELS, WITH_KERNELS[1:2]), ids=repr
)
LINEAR = [case for case in CASES if case.cls._rule_class.is_linear]
ONE_TANGENT = [
    case for case in LINEAR if list(case.make().slots().values()).count(TangentSlot()) < 2
]
ONE_TANGENT.append(dataclasses.replace(BY_NAME["centered"], arguments={"centered": True}))


@pytest.fixture
def fused(monkeypatch):
    """Every table counts as large."""
    monkeypatch.setattr(_fused, "_LEAST_SIZE", 0)


@pytest.fixture
def fused_only(fused, monkeypatch):
    """A step that falls back moves nothing."""
    require_fused_kernels()
    monkeypatch.setattr(_update.Update, "_guarded", lambda *a: (a[2], ops.ones((), "int32")))


def single(values):
    return np.asarray(values, "float32").astype("float64")


@each_row_geometry
@cases(share(ONE_TANGENT, [BY_NAME["amsgrad"], BY_NAME["adadelta"]]), "amsgrad")
@pytest.mark.usefixtures("fused_only")
def test_the_fused_kernel_equals_the_reference(geometry, case):
    rng, options = np.random.default_rng(0), {"rate": 1 / 64, "max_step_norm": 0.012}
    first = single(geometry.points(rng, 6))
    w, optimizer = variable(first, geometry.manifold, "float32"), case.make(**options)
    mark_table(w)
    history = single(rng.standard_normal((4, *first.shape)))
    history[0, 1] = history[2, 3] = history[:, 5] = 0
    for grad in history:
        optimizer.apply([grad], [w])
    kept = [[row if row.any() else None for row in grad] for grad in history]
    assert_close(w.value, case.reference(geometry.oracle, first, kept, **options), 8 * EPS)
    assert_same(w.numpy()[5], np.float32(first[5]))


def hard_rows(geometry, rng):
    """Points from the origin to the deepest, with short tangents and gradients of every size."""
    oracle, depths = geometry.oracle, [0, 1e-4, 1, 5, 9, 11.5]
    directions = [oracles.BY_NAME["Sphere"].points(rng, 1, (24,))[0] for _ in depths]
    if isinstance(geometry.manifold, Sphere):
        points = directions
    elif isinstance(geometry.manifold, Poincare):
        points = [np.tanh(d / 2) * e / 5**0.5 for d, e in zip(depths, directions, strict=True)]
    else:
        pairs = zip(depths, directions, strict=True)
        points = [oracle.above(np.sinh(d) * e[1:] / 5**0.5) for d, e in pairs]
    points = single(points)
    grads = rng.standard_normal(points.shape)
    sizes = [
        oracle.inner(x, *[oracle.rgrad(x, g)] * 2) ** 0.5
        for x, g in zip(points, grads, strict=True)
    ]
    grads = grads / np.array(sizes)[:, None] * np.array([[1], [1e-12], [1], [1e-6], [1], [1]])
    return points, single(geometry.tangents(rng, points, 0.05)), single(grads)


@each_row_geometry
@pytest.mark.usefixtures("fused_only")
@pytest.mark.rounding
def test_the_fused_kernel_is_right_to_rounding_at_every_depth(geometry):
    oracle = geometry.oracle
    points, tangents, grads = hard_rows(geometry, np.random.default_rng(0))
    w, optimizer = variable(points, geometry.manifold, "float32"), RiemannianSGD(1 / 16, 0.5)
    optimizer.build([w])
    optimizer.variables[-1].assign(np.float32(tangents))
    optimizer.apply([grads], [w])
    for x, v, g, end, carried in zip(
        points, tangents, grads, w.numpy(), *slots_of(optimizer), strict=True
    ):
        if isinstance(geometry.manifold, Hyperboloid):  # The oracle would amplify rounded times.
            x = oracle.above(x[1:])
            v = np.append(x[1:] @ v[1:] / x[0], v[1:])
        step = v / 2 - oracle.rgrad(x, g) / 16
        y = oracle.retr(x, step)
        assert_close(end, y, 4 * EPS * np.abs(y).max())
        # On the ball a tangent is rescaled for the point as it is stored.
        expected = oracle.transp(
            x, single(end) if isinstance(geometry.manifold, Poincare) else y, step
        )
        assert_close(carried, expected, 16 * EPS * max(np.abs(expected).max(), np.abs(v).max()))
    assert geometry.manifold.check_point_on_manifold(w)


@one_quick_geometry
@pytest.mark.usefixtures("fused")
def test_steps_that_the_fused_kernel_cannot_take_fall_back(geometry):
    rng, case = np.random.default_rng(0), BY_NAME["momentum"]
    first = single(geometry.points(rng, 5))
    w, optimizer = variable(first, geometry.manifold, "float32"), case.make()
    small, manifold = single(rng.standard_normal(first.shape)), geometry.manifold
    for skipped, bad in enumerate([np.nan, np.inf, 1e30], 1):
        before = w.numpy()
        optimizer.apply([np.where(np.arange(5)[:, None] == 2, bad, small)], [w])
        assert_same(w.numpy()[2], before[2])
        assert int(optimizer.skipped_points) == skipped
    others = [0, 1, 3, 4]
    expected = case.reference(geometry.oracle, first[others], [small[others]] * 3)
    assert_close(w.numpy()[others], expected, 16 * EPS * np.abs(expected).max())

    for size in (3, 30, 1e4, 1e12):
        w.assign(np.float32(first))
        optimizer.variables[-1].assign(np.zeros(first.shape, "float32"))
        optimizer.apply([size * small], [w])
        x = np.float32(first)
        expected = manifold.retr(x, manifold.egrad2rgrad(x, np.float32(size * small)) / -16)
        assert_close(w.value, expected, 64 * EPS * float(ops.max(ops.abs(expected))))
        assert manifold.check_point_on_manifold(w)


@one_quick_geometry
@pytest.mark.usefixtures("fused_only")
def test_the_fused_kernel_neither_drifts_nor_passes_the_bound(geometry):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    w, optimizer = variable(geometry.points(rng, 8), manifold, "float32"), RiemannianAdam(0.1, 0.5)
    optimizer.beta_2 = 0.5
    pull = rng.standard_normal(w.shape, "float32")
    for _ in range(300):
        optimizer.apply([pull + rng.standard_normal(w.shape, "float32") / 8], [w])
    assert int(optimizer.skipped_points) == 0
    assert manifold.check_point_on_manifold(w)
    assert_close(manifold.retr(w, np.zeros(w.shape)), w.value, rtol=4 * EPS)
    if isinstance(manifold, Poincare):
        assert_close(np.linalg.norm(single(w.numpy()), axis=1) * 5**0.5, 1 - 1e-5, 6 * EPS)


@pytest.mark.usefixtures("fused")
def test_subclasses_keep_their_own_formulas():
    class Still(Sphere):
        def retr(self, x, u):
            return x

    class Signed(RiemannianSGD):
        @functools.wraps(RiemannianSGD.rule)
        def rule(self, grad, state, at):
            return -at.rate * ops.sign(grad), state

    w = variable([[1, 0, 0]], Still(), "float32")
    RiemannianSGD().apply([np.ones((1, 3))], [w])
    assert_close(w.value, [[1, 0, 0]])
    w = variable([[0, 0]], Poincare(), "float32")
    Signed(0.25).apply([np.array([[1e-3, -1.0]])], [w])
    assert_close(w.value, [[-0.25, 0.25]])


def test_a_large_sparse_batch_equals_its_rows_taken_alone():
    rng = np.random.default_rng(0)
    first = rng.standard_normal((9000, 64), "float32") / 16
    ids, values = rng.integers(9000, size=4000), rng.standard_normal((4000, 64), "float32")
    w, optimizer = variable(first, Poincare()), RiemannianSGD(1 / 256)
    optimizer.apply([sparse(ids, values)], [w])
    total = np.zeros(first.shape)
    np.add.at(total, ids, values)
    gaps = 1 - np.square(single(first)).sum(axis=1, keepdims=True)
    assert_close(w.value, first - total * (gaps / 2) ** 2 / 256, EPS)


@pytest.mark.parametrize(
    "geometry",
    share(
        [g for g in oracles.GEOMETRIES if g.manifold.ndims == 2],
        [oracles.BY_NAME[name] for name in ("Stiefeleuclidean-polar", "SPDAffineInvariant")],
    ),
    ids=repr,
)
@slow_to_compile
def test_many_small_matrices_equal_the_reference(geometry):
    rng, case = np.random.default_rng(0), BY_NAME["momentum"]
    few = geometry.points(rng, 3)
    w, optimizer = variable(np.tile(few, (30, 1, 1)), geometry.manifold), case.make()
    history = rng.standard_normal((2, *few.shape)) * np.reshape([1e-6, 0.5], (2, 1, 1, 1))
    for grad in history:
        grad = np.tile(grad, (30, 1, 1))
        grad[0] = np.nan
        optimizer.apply([grad], [w])
    expected = np.tile(case.reference(geometry.oracle, few, history), (30, 1, 1))
    assert_close(w.numpy()[1:], expected[1:], 1e-11)
    assert_same(w.numpy()[0], few[0])


@slow_to_compile
def test_variables_that_are_batched_move_as_if_alone():
    rng, case = np.random.default_rng(0), BY_NAME["amsgrad"]
    sphere, frames = oracles.BY_NAME["Sphere"], oracles.BY_NAME["Stiefeleuclidean-polar"]
    batches = [(sphere, (2,)), (frames, ()), (sphere, ()), (frames, ()), (sphere, (2, 3))]
    batches += [(sphere, (2,))]  # It has a rate of its own.
    starts = [g.points(rng, int(np.prod(batch))) for g, batch in batches]
    variables = [
        variable(start.reshape(*batch, *g.shape), g.manifold)
        for start, (g, batch) in zip(starts, batches, strict=True)
    ]
    slowed = {f"^{variables[-1].path}$": 0.5}
    optimizer = case.make(stabilize=2, clipnorm=1.0, lr_multipliers=slowed)
    history = [[rng.standard_normal(start.shape) for start in starts] for _ in range(3)]
    for grads in history:
        optimizer.apply(
            [g.reshape(v.shape) for g, v in zip(grads, variables, strict=True)], variables
        )
    for i, ((geometry, _), start, w) in enumerate(zip(batches, starts, variables, strict=True)):
        own = [grads[i] / max(1, np.linalg.norm(grads[i])) for grads in history]
        expected = case.reference(geometry.oracle, start, own, 1 / 32 if i == 5 else 1 / 16)
        assert_close(w.value, expected.reshape(w.shape), 1e-13)


def test_stacked_variables_keep_their_own_norms_decay_and_averages():
    rng = np.random.default_rng(0)
    shapes = [(3,)] * 6 + [(), (), (2, 2)]
    starts = [rng.standard_normal(shape) for shape in shapes]
    variables = [variable(start) for start in starts]
    options = {"weight_decay": 0.5, "clipnorm": 1.5, "use_ema": True, "ema_momentum": 0.75}
    optimizer = RiemannianSGD(0.25, **options)
    optimizer.exclude_from_weight_decay([variables[2]])
    history = [[rng.standard_normal(shape) for shape in shapes] for _ in range(2)]
    for grads in history:
        optimizer.apply(grads, variables)
    ends = [w.numpy() for w in variables]
    optimizer.finalize_variable_values(variables)
    for i, w in enumerate(variables):
        path = [starts[i]]
        for grads in history:
            grad = grads[i] / max(1, np.linalg.norm(grads[i]) / 1.5)
            path.append(path[-1] * (1 if i == 2 else 0.875) - grad / 4)
        assert_close(ends[i], path[2], 1e-14)
        assert_close(w.value, 0.75 * path[1] + 0.25 * path[2], 1e-14)


@pytest.mark.usefixtures("fused_only")
def test_the_spheres_kernel_measures_a_gradient_that_is_mostly_normal():
    rng = np.random.default_rng(0)
    x = single(oracles.BY_NAME["Sphere"].points(rng, 4, (1000,)))
    grad = single(1500 * x + rng.standard_normal(x.shape))
    w, optimizer = variable(x, Sphere(), "float32"), RiemannianAdam(beta_2=0.5)
    optimizer.apply([grad], [w])
    tangent = grad - np.sum(x * grad, axis=1, keepdims=True) * x
    assert_close(slots_of(optimizer)[1][:, 0], np.square(tangent).sum(axis=1) / 2, rtol=16 * EPS)
    assert_close(np.linalg.norm(single(w.numpy()), axis=1), 1, 2 * EPS)


def test_a_geometry_is_worked_out_once_for_all_its_small_variables(monkeypatch):
    shapes, retr = [], Stiefel.retr
    monkeypatch.setattr(Stiefel, "retr", lambda m, x, u: shapes.append(x.shape) or retr(m, x, u))
    variables = [variable(np.eye(3, 2), Stiefel(), "float32") for _ in range(5)]
    RiemannianSGD().apply([np.ones((3, 2))] * 5, variables)
    assert list(map(tuple, shapes)) == [(5, 3, 2)]


@pytest.mark.usefixtures("fused")
def test_a_batch_that_is_written_in_place_moves():
    variables = [variable([[1, 0]], Sphere(), "float32") for _ in range(2)]
    RiemannianSGD(0.75).apply([np.array([[0, 1]]), np.array([[0, -1]])], variables)
    assert_close(np.array([w.numpy()[0] for w in variables]), [[0.8, -0.6], [0.8, 0.6]], 2 * EPS)


def test_a_users_geometry_sees_each_variable_alone_and_may_branch():
    shapes = []

    class Branching(Hyperboloid):
        def retr(self, x, u):
            shapes.append(tuple(x.shape))
            return ops.cond(ops.max(u) < 1, lambda: self.exp(x, u), lambda: self.exp(x, u / 2))

    manifold = Branching()
    variables = [variable([[1, 0]], manifold, "float32") for _ in range(2)]
    RiemannianSGD(1.0).apply([np.array([[0, -0.5]]), np.array([[0, -4.0]])], variables)
    assert shapes == [(1, 2)] * 2
    assert_close(np.array([w.numpy()[0, 1] for w in variables]), np.sinh([0.5, 2]), rtol=8 * EPS)


@pytest.mark.usefixtures("fused")
@slow_to_compile
def test_extreme_gradients_on_the_fused_kernel():
    w, optimizer = variable([[0.6, 0.8, 0]], Sphere(), "float32"), RiemannianSGD(1e-3, 0.9)
    optimizer.apply([1e3 * w.numpy() + [[0.3, 0.1, 0.2]]], [w])  # Nearly normal to the sphere.
    [momentum] = slots_of(optimizer)
    assert abs(np.sum(momentum * w.numpy())) < 4 * EPS * np.linalg.norm(momentum)
    w = variable([[0, 0]], Poincare(), "float32")
    RiemannianSGD(100.0, max_step_norm=0.5).apply([np.array([[1e18, 0]])], [w])
    assert_close(w.value, [[-0.25, 0]], EPS)


@only_on("tensorflow")
@slow_to_compile
def test_a_stateless_step_on_many_matrices_has_a_derivative():
    w = variable(np.ones((64, 1, 1)), SPDAffineInvariant(), "float32")
    optimizer = RiemannianSGD(0.25)
    optimizer.build([w])

    def stepped(grad):
        return optimizer.stateless_apply(optimizer.variables, [grad], [w])[0][0]

    assert_close(gradient(stepped, np.zeros(w.shape, "float32"))[0], -0.25, 4 * EPS)


@only_on("jax")
@pytest.mark.slow
def test_float32_under_jax_enable_x64():
    result = run_python("-m", "tests.optimizers.x64", JAX_ENABLE_X64="1", XLA_FLAGS=quick_xla.FLAGS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [1e-12, 1e-18])
@pytest.mark.parametrize(
    "manifold", slow_except([Poincare(), Hyperboloid()], [Poincare()]), ids=repr
)
@pytest.mark.parametrize("route", ["general", "fused_only"])
def test_a_tiny_step_moves_a_tiny_weight(manifold, size, route, request):
    if route != "general":
        request.getfixturevalue(route)
    is_ball = isinstance(manifold, Poincare)
    w = variable([[size if is_ball else 1, size]], manifold, "float32")
    plain = variable([size], dtype="float32")
    optimizer = RiemannianSGD(0.5, 0.5, clipnorm=size, max_step_norm=size * 0.375, stabilize=1)
    optimizer.apply([np.array([[0, 3 * size]])], [w])
    assert_close(w.numpy()[0, 1] / size, 0.875 if is_ball else 0.625, 1e-6)
    if route == "general":
        RiemannianSGD(size, global_clipnorm=0.25).apply([np.ones(1)], [plain])
        assert_close(plain.numpy() / size, 0.75, 1e-6)


@only_on("jax")
@pytest.mark.usefixtures("fused_only")
def test_the_spheres_kernel_has_a_forward_derivative():
    w, optimizer = variable([[1, 0]], Sphere(), "float32"), RiemannianSGD(0.75)
    optimizer.build([w])

    def stepped(grad):
        return optimizer.stateless_apply(optimizer.variables, [grad], [w])[0][0]

    grad = np.float32([[0, 1]])
    _, change = importlib.import_module("jax").jvp(stepped, [grad], [grad])
    assert_close(change, [[-0.288, -0.384]], 4 * EPS)  # Of (1, −0.75 t) / √(1 + 0.5625 t²) at 1.
