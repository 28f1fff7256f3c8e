"""`Stereographic` through curvature 0, at antipodes and at infinity."""

import functools

import keras
import mpmath
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit import layers
from riemkit.manifolds import Poincare, Sphere, Stereographic
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from riemkit.updates import _fused, _update
from tests.budget import beyond_jax_share, beyond_share, dtypes, share, slow_to_compile
from tests.optimizers.table import slots_of
from tests.oracles.precise import exact
from tests.oracles.stereographic import Mobius, even
from tests.support import (
    array,
    assert_close,
    assert_refused,
    assert_same,
    compiled,
    eps,
    gradient,
    hessian_product,
    only_on,
    require_fused_kernels,
    tensor,
    variable,
)

_dtype = dtypes(tensorflow="float32", jax="float32")
# The arguments of each method: the points `x` and `y`, and the tangent `u`.
METHODS = {"dist": "xy", "exp": "xu", "log": "xy", "ptransp": "xyu", "dist2": "xy", "exp0": "u"}
METHODS |= {"log0": "y", "mobius_add": "xy", "pairmean": "xy", "retr": "xu", "transp": "xyu"}
TINY = [0, 1e-30, -1e-30, 1e-12, -1e-12, 1e-6, -1e-6]


def directions(count, dim=3, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, dim))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def reference(k, name, *batches):
    rows = zip(*batches, strict=True)
    return np.array([getattr(Mobius(k), name)(*map(exact, row)) for row in rows], float)


def apart(k, x, y):
    return reference(k, "dist", array(x), array(y))


def unit_sphere(k, x):
    x = np.float64(x) * k**0.5
    x2 = np.sum(x * x, axis=-1, keepdims=True)
    return np.concatenate([1 - x2, 2 * x], axis=-1) / (1 + x2)


def derivatives(function, at):
    """The value and two derivatives, by differences at 80 digits."""
    step = mpmath.mpf(10) ** -20
    low, middle, high = (function(mpmath.mpf(float(at)) + h) for h in (-step, 0, step))
    return middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2


# Through 0


@pytest.mark.parametrize("name", share(list(METHODS), ["dist"]))
@beyond_jax_share
@slow_to_compile
def test_two_derivatives_in_curvatures_of_mixed_signs(name, dtype):
    given = {"x": [0.5, -0.25, 0.125], "y": [-0.25, 0.5, 0.375], "u": [0.375, 0.5, -0.25]}
    if name == "retr":  # Short of where the ball saturates.
        given["u"] = [0.125, 0.25, -0.25]
    args, w = [np.array(given[key]) for key in METHODS[name]], np.array([1.0, -2.0, 0.5])
    # Dense enough to come close to each change of formula, from both sides.
    sweep = [*-np.geomspace(0.02, 1.5, 24), *np.geomspace(0.02, 9, 40)]
    k = np.array([*TINY, *sweep], dtype)

    def expected(k):
        return np.sum(getattr(Mobius(k), name)(*map(exact, args)) * w)

    def value(k):
        result = getattr(Stereographic(k), name)(*(tensor(a, dtype) for a in args))
        return ops.sum(ops.reshape(result, (k.shape[0], -1)) * tensor(w, dtype), axis=1)

    actual = value(tensor(k)), gradient(value, k)[0]
    actual += (hessian_product(lambda k: ops.sum(value(k)), tensor(k), tensor(0 * k + 1)),)
    wanted = np.array([derivatives(expected, z) for z in k], float).T
    for result, truth in zip(actual, wanted, strict=True):
        assert_close(result, truth, 100 * eps(dtype), 100 * eps(dtype))


@pytest.mark.parametrize("k", share([*TINY, 1e-300, -1e-300], [0, -1e-300]))
def test_a_number_as_the_curvature_near_zero(k, dtype):
    space, given = Stereographic(k), dict(zip("xyu", directions(3)[:, None], strict=True))
    for name in share(METHODS, ["dist", "exp"]):
        args = [given[key].astype(dtype) for key in METHODS[name]]
        assert_close(getattr(space, name)(*args), reference(k, name, *args), 8 * eps(dtype))


@beyond_share
def test_flat_space_has_no_bound(dtype):
    space, (x, u) = Stereographic(), (1e30 * directions(2)).astype(dtype)
    assert_same(space.projx(x), x)
    for step in (space.exp, space.retr, space.mobius_add):
        assert_close(step(x, u), x + u, rtol=2 * eps(dtype))
    assert_close(space.dist(x, u), 2 * np.linalg.norm(np.float64(x) - u), rtol=4 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("given", [float, tensor], ids=["number", "tensor"])
def test_a_negative_curvature_is_the_ball_up_to_its_rim(given, dtype):
    x, y, u = directions(12).reshape(3, 4, 3) * np.array([[0.3], [0.9], [0.999], [0.99998]]) / 2
    space, ball = Stereographic(given(-4.0)), Poincare(given(-4.0))
    x, y, u = x.astype(dtype), y.astype(dtype), u.astype(dtype)
    calls = METHODS | {"projx": "z", "to_hyperboloid": "x", "norm": "xu", "ptransp0": "yu"}
    for name, keys in calls.items():
        args = [{"x": x, "y": y, "u": u, "z": 5 * x}[key] for key in keys]
        assert_same(getattr(space, name)(*args), getattr(ball, name)(*args))
    assert not space.check_point_on_manifold(2 * x)
    assert_refused(
        space.dist,
        tensor(2 * x),
        tensor(y),
        match=r"Stereographic.*`x\[1\]` is not on",
        is_off=True,
    )


def test_what_has_no_meaning_is_refused():
    for k in (0, 1, np.array([-1.0, 0.0])):
        with pytest.raises(ValueError, match="`to_hyperboloid` needs a negative curvature"):
            Stereographic(k).to_hyperboloid([0.1])
    with pytest.raises(ValueError, match="`to_sphere` needs a positive curvature"):
        Stereographic().to_sphere([0.1])
    with pytest.raises(ValueError, match="`curvature` must be finite"):
        Stereographic(np.inf)


@only_on("torch")
@pytest.mark.parametrize("k", [-0.7, 0.0, 0.7])
def test_conventions_are_geoopts(k):
    geoopt = pytest.importorskip("geoopt")
    ours, theirs = Stereographic(k), geoopt.Stereographic(tensor(k))
    x, y, u, *m = tensor(directions(12).reshape(6, 2, 3) * 0.7)
    m, r = ops.concatenate(m), tensor(1.7)
    for mine, name, args in [
        *((n, n, (x, y)) for n in ("dist", "mobius_add", "egrad2rgrad", "norm")),
        ("exp", "expmap", (x, u)),
        ("retr", "retr", (x, u / 4)),
        ("log", "logmap", (x, y)),
        ("ptransp", "transp", (x, y, u)),
        ("exp0", "expmap0", (u,)),
        ("log0", "logmap0", (y,)),
        ("ptransp0", "transp0", (y, u)),
        ("mobius_scalar_mul", "mobius_scalar_mul", (r, x)),
        ("mobius_matvec", "mobius_matvec", (m, x / 2)),
    ]:
        assert_close(getattr(ours, mine)(*args), getattr(theirs, name)(*args), 1e-9)
    planes = theirs.dist2plane(x[:, None], y, u, signed=True, scaled=True)
    assert_close(ours.hyperplane_logits(x, y, u), 2 * planes, 1e-9)


@only_on("torch")
def test_torch_compiles_and_maps_a_learned_curvature():
    import torch

    def log0(k, y):
        return Stereographic(k).log0(y)

    k, y = tensor([-1.0, 0.0, 3.0]), tensor(directions(3) * 0.7)
    assert_close(torch.compile(log0, backend="eager", fullgraph=True)(k, y), log0(k, y), 1e-15)
    assert_close(torch.vmap(log0)(k, y), log0(k, y), 1e-15)


# The sphere


def spread(k, dtype, seed=0):
    """Points from the origin to next to infinity."""
    radii = np.array([0, 1e-3, 0.7, 1, 1.7, 2.1, 30, 1e4, 1e8])[:, None]
    return (directions(len(radii), seed=seed) * radii / k**0.5).astype(dtype)


@pytest.mark.parametrize("k", share([3.0, 1e-8], [3.0]))
@slow_to_compile
def test_all_pairs_from_the_origin_to_infinity(k, dtype):
    space, tolerance = Stereographic(k), 12 * eps(dtype)
    x, y = np.repeat(spread(k, dtype), 9, axis=0)[1:], np.tile(spread(k, dtype, 1), (9, 1))[1:]
    unit = reference(k, "gap", x)[:, None] / 2
    u = (directions(80) * unit * np.resize([1e-3, 1, 3, 5], 80)[:, None] / k**0.5).astype(dtype)
    distance, log = apart(k, x, y), reference(k, "log", x, y)

    @compiled
    def run(x, y, u):
        steps = space.exp(x, u), space.retr(x, u / 8), space.mobius_add(x, y)
        slope = space.egrad2rgrad(x, ops.grad(lambda x: ops.sum(space.dist2(x, y)))(x))
        return space.dist(x, y), space.log(x, y), slope, space.transp(x, y, u), *steps

    results = [array(z) for z in run(tensor(x), tensor(y), tensor(u))]
    assert_close(results[0], distance, rtol=tolerance)
    for result in (results[1], results[2] / -2):
        assert_close((result - log) / unit / distance[:, None], 0, tolerance)
    lengths = np.linalg.norm(np.float64(results[3]), axis=1) / reference(k, "gap", y) * 2
    assert_close(lengths, np.linalg.norm(u / unit, axis=1), rtol=tolerance)
    for end, name, other in zip(
        results[4:], ["exp", "retr", "mobius_add"], [u, u / 8, y], strict=True
    ):
        assert_close(apart(k, end, reference(k, name, x, other)) * k**0.5, 0, tolerance)


@beyond_share
def test_close_points_keep_their_relative_accuracy_at_any_size(dtype):
    space, x = Stereographic(3.0), np.concatenate([spread(3, dtype)[1:], 1e30 * directions(1)])
    x, y = x.astype(dtype), (x * (1 + eps(dtype) ** 0.7 * directions(9))).astype(dtype)
    assert_close(space.dist(x, y), apart(3, x, y), rtol=8 * eps(dtype))
    assert_close(space.log(x, y), reference(3, "log", x, y), rtol=8 * eps(dtype))
    assert_close(space.dist(0 * x[-1], x[-1]), np.pi / 3**0.5, rtol=2 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("offset", [0, 1e-7, 1e-3])
def test_at_and_near_antipodes(offset, dtype):
    space, x = Stereographic(4.0), np.concatenate([spread(4, dtype)[1:], [[0.5, 0, 0]]])
    y = -x / (4 * np.sum(x * x, axis=1, keepdims=True)) * (1 + offset * directions(9))
    x, y, tolerance = x.astype(dtype), y.astype(dtype), 12 * eps(dtype)
    chord = np.linalg.norm(unit_sphere(4, x) + unit_sphere(4, y), axis=1)
    distance, u = np.pi / 2 - np.arcsin(chord / 2), space.log(x, y)
    assert_close(space.dist(x, y), distance, tolerance)
    assert_close(space.norm(x, u), distance, tolerance)
    assert_close(space.dist(space.exp(x, u), y), 0, tolerance)
    assert_close(space.dist(space.pairmean(x, y), y), distance / 2, tolerance)
    # Transport keeps lengths, and the velocity of the geodesic.
    v = space.random_tangent(x, seed=0)
    assert_close(space.norm(y, space.ptransp(x, y, v)), 1, tolerance)
    onward = space.exp(y, space.ptransp(x, y, u) / 2)
    assert_close(space.dist(onward, space.exp(x, 1.5 * u)), 0, tolerance)
    for method in (space.dist, space.dist2, space.pairmean):
        assert all(np.isfinite(grad).all() for grad in gradient(method, x, y))


@beyond_share
def test_a_step_onto_infinity_saturates(dtype):
    space, far = Stereographic(1.0), {"float32": 1e9, "float64": 1e75}[dtype]
    x, pole = np.array([[1, 0], [0, -4]], dtype), np.array([far, 0], dtype)
    beyond = x[0] * np.finfo(dtype).max ** 0.8
    cases = (space.mobius_add, x[0], x[0]), (space.retr, x[1], x[1]), (space.exp, beyond, x[0])
    for step, *args in cases:
        assert_close(np.linalg.norm(np.float64(array(step(*args)))), far, rtol=4 * eps(dtype))
        assert all(np.isfinite(grad).all() for grad in gradient(step, *args))
    assert_close(space.dist(space.exp0(x[0] * np.pi / 2), pole), 0, 4 * eps(dtype))
    assert_close(space.exp(pole, space.log(pole, x)), x, 40 * eps(dtype))
    assert np.isfinite(array(space.retr(*tensor(x[[1, 1]], "float16")))).all()


@slow_to_compile
@beyond_jax_share
@pytest.mark.parametrize("k", share([2.0, 1e-9, 0.0, -2.0, None], [2.0]), ids=str)
def test_a_large_table_of_distances(k, dtype):
    k = np.array([2.0, 0.0, -1e-9, -2.0], dtype) if k is None else k
    x = directions(48, 16) * np.linspace(0.01, 0.6, 48)[:, None]
    y = x * (1 + np.resize([0, 1e-5, 0.1], 48))[:, None]
    if np.all(k == 2):
        x[40:] *= np.geomspace(1e2, 1e8, 8)[:, None]
        y[20:] = -y[20:] / (2 * np.sum(x * x, axis=1, keepdims=True)[20:])
    space, x, y = Stereographic(k), x.astype(dtype), y.astype(dtype)
    direct = Stereographic(k[:, None, None, None]) if np.ndim(k) else space
    expected = direct.dist(x[:, None], y)
    assert_close(compiled(space.pairwise_dist)(tensor(x), tensor(y)), expected, 0, 300 * eps(dtype))
    # As on every manifold, a table's gradient is coarse for pairs that are close or opposite.
    w = tensor((1 - np.eye(48)) * (array(expected) < 2), dtype)
    [actual] = gradient(lambda x: w * space.pairwise_dist(x, y), x)
    [wanted] = gradient(lambda x: w * direct.dist(x[:, None], y), x)
    size = np.abs(wanted).max(axis=1, keepdims=True)
    assert_close(actual / size, wanted / size, 300 * eps(dtype))


# Means


@slow_to_compile
@beyond_share
def test_the_mean_leaves_a_saddle_and_may_be_at_infinity(dtype):
    space, angles = Stereographic(4.0), np.arange(3) * 2 * np.pi / 3
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(dtype)
    for radius, angle in [(1, np.pi / 2), (3, 2 * np.arctan(1 / 3)), (1e6, 2e-6)]:
        mean = riemkit.frechet_mean(space, ring * radius / 2)
        assert_close(
            space.dist(mean, ring * radius / 2), angle / 2, 4 * eps(dtype), 40 * eps(dtype)
        )
    for dim in (1, 3):
        x = np.random.default_rng(dim).standard_normal((7, 8, dim)).astype(dtype) + 0.2
        expected = riemkit.frechet_mean(Sphere(), unit_sphere(4, x))
        assert_close(space.to_sphere(riemkit.frechet_mean(space, x)), expected, 300 * eps(dtype))


@slow_to_compile
@beyond_share
def test_the_mean_has_a_derivative_in_curvatures_of_mixed_signs(dtype):
    k, x = np.array([*TINY, -2, 2], dtype), directions(4) * 0.6
    points = np.repeat(x[:, None], len(k), axis=1).astype(dtype)

    def mean(k):
        return riemkit.frechet_mean(Stereographic(k), points)

    def expected(shift):
        means = [riemkit.frechet_mean(Stereographic(float(z) + shift), x) for z in k[[0, -2, -1]]]
        return np.array([array(m) for m in means])[[0] * len(TINY) + [1, 2]]

    assert_close(mean(tensor(k)), expected(0), max(1e-6, 20 * eps(dtype)))
    assert_close(gradient(mean, k)[0], (expected(1e-4) - expected(-1e-4)).sum(1) / 2e-4, 1e-6)


# Training


@pytest.mark.parametrize("k", share([3.0, 0.0, -3.0], [3.0]))
@pytest.mark.rounding
def test_the_fused_kernel(k, monkeypatch):
    require_fused_kernels()
    monkeypatch.setattr(_fused, "_LEAST_SIZE", 0)
    monkeypatch.setattr(_update.Update, "_guarded", lambda *a: (a[2], ops.ones((), "int32")))
    x = spread(3, "float32")[: 3 if k < 0 else 7]
    unit = reference(k, "gap", x)[:, None] / 2
    v, g = np.float32([directions(len(x), seed=1) * unit / 100, directions(len(x), seed=2) / unit])
    w, optimizer = variable(x, Stereographic(k)), RiemannianSGD(1 / 256, 0.5)
    optimizer.build([w])
    optimizer.variables[-1].assign(v)
    optimizer.apply([g], [w])
    step = v / 2 - unit**2 * g / 256
    y = reference(k, "retr", x, step)
    carried = reference(k, "transp", x, y, step)
    for actual, expected in [(w.numpy(), y), (slots_of(optimizer)[0], carried)]:
        size = np.abs(expected).max(axis=1, keepdims=True)
        assert_close(actual / size, expected / size, 8 * eps("float32"))


@slow_to_compile
def test_adam_crosses_infinity_and_settles_there():
    space = Stereographic(1.0)
    w = variable([[3, 0], [3, 0.1], [1, 1], [1e9, 0]], space, "float32")
    target = tensor([[-3, 0], [-3, 0], [1e20, 0], [0, 1]], "float32")
    optimizer = RiemannianAdam(0.03, beta_1=0.7)
    slope = compiled(ops.grad(lambda x: ops.sum(space.dist2(x, target))))
    for _ in range(200):
        optimizer.apply([slope(ops.copy(w.value))], [w])
    assert_close(space.dist(w, target), 0, 1e-3)
    assert int(optimizer.skipped_points) == 0


@slow_to_compile
@beyond_share
@pytest.mark.parametrize("method", ["lbfgs", "trust-region"])
def test_solvers_cross_infinity_and_leave_it(method):
    space, dtype = Stereographic(1.0), "float32"
    for start, target in [([3, 0.1], [-3, 0]), ([1, 1], [100, 0]), ([1e4, 0], [0, 1])]:
        cost = functools.partial(space.dist2, tensor(target, dtype))
        result = riemkit.minimize(
            cost, tensor(start, dtype), space, method=method, max_iterations=50
        )
        assert result.converged
        assert_close(cost(result.x), 0, 100 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("k", [2.0, 0.0, -2.0])
def test_hyperplanes_also_next_to_their_poles(k, dtype):
    offsets, normals = directions(2) / 2, 3 * directions(2, seed=1)
    along = np.outer([1, 0.9999, 0.7, -0.2], normals[0]) * np.pi / 12 / 2**0.5
    x = np.concatenate([array(Stereographic(k).exp0(along)), directions(3, seed=2) / 3])
    x = array(Stereographic(k).mobius_add(offsets[0], x))
    x, offsets, normals = x.astype(dtype), offsets.astype(dtype), normals.astype(dtype)

    def logit(x, p, a):
        z, size = Mobius(k).mobius_add(-p, x), mpmath.sqrt(a @ a)
        sine = 2 * (z @ a) / size / Mobius(k).gap(z)
        return float(2 * size * sine * even(mpmath.asin, k * sine**2))

    planes = list(zip(exact(offsets), exact(normals), strict=True))
    expected = [[logit(z, *plane) for plane in planes] for z in exact(x)]
    logits = Stereographic(k).hyperplane_logits
    assert_close(logits(*map(tensor, (x, offsets, normals))), expected, 40 * eps(dtype))
    assert all(np.isfinite(grad).all() for grad in gradient(logits, x, offsets, normals))


@slow_to_compile
@beyond_share
@pytest.mark.parametrize("k", [1.0, 0.0])
def test_a_network_trains_and_is_saved(k, tmp_path):
    keras.utils.set_random_seed(0)
    space, x = Stereographic(k), np.float32(directions(32)) / 2
    hidden = layers.HyperbolicDense(3, space, "tanh"), layers.ManifoldBatchNorm(space)
    model = keras.Sequential(
        [keras.Input((3,)), layers.ExpMap0(space), *hidden, layers.HyperbolicMLR(2, space)]
    )
    model.compile(RiemannianAdam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(x, 1 * (x[:, 0] > 0), epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    assert_same(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))
