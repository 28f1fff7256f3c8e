"""What every method accepts and returns, eagerly and compiled, and what it refuses."""

import copy
import dataclasses
import functools
import pickle

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from riemkit.manifolds import (
    Euclidean,
    Grassmannian,
    Hyperboloid,
    Poincare,
    SpecialEuclidean,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from riemkit.manifolds._mixins import Square
from tests.budget import EVERYTHING, jax_share, share, slow_except
from tests.oracles import (
    BY_NAME,
    DISTINCT_CODE,
    FOR_THIS_BACKEND,
    GEOMETRIES,
    ONE_OF_EACH,
    having,
    low_rank,
)
from tests.support import (
    array,
    assert_close,
    compiled,
    dtype_of,
    eps,
    only_on,
    tensor,
    variable,
)

every_geometry = pytest.mark.parametrize("geometry", FOR_THIS_BACKEND, ids=repr)
ELEMENTARY = [g for g in ONE_OF_EACH if not isinstance(g.manifold, Stiefel)]
# Each new shape is traced or compiled anew.
on_any_shapes = pytest.mark.parametrize(
    "geometry", slow_except(share(DISTINCT_CODE, ONE_OF_EACH), ELEMENTARY), ids=repr
)


def core_table(geometry, x, y, u, v):
    """The methods that the others are made of. `u` and `v` are tangents at the point `x`."""
    m = geometry.manifold
    results = dict(zip(("retr", "transp"), m.retr_transp(x, u, v), strict=True))
    if "cayley" in repr(geometry):  # The rest is that of another row.
        return results
    results |= {"egrad2rgrad": m.egrad2rgrad(x, u), "norm": m.norm(x, u)}
    for name, args in [("exp", (x, u)), ("log", (x, y)), ("ptransp", (x, y, v))]:
        if geometry.has(name):
            results[name] = getattr(m, name)(*args)
    return results


def whole_table(geometry, x, y, u, v):
    m = geometry.manifold
    results = {"proju": m.proju(x, u), "inner": m.inner(x, u, v), "to y": m.transp(x, y, v)}
    if geometry in having("log"):
        results |= {name: getattr(m, name)(x, y) for name in ("dist", "dist2", "pairmean")}
    return core_table(geometry, x, y, u, v) | results


def draw(geometry, dtype, count=3):
    rng = np.random.default_rng(0)
    x = geometry.points(rng, count)
    y = geometry.others(rng, x)
    u, v = (geometry.tangents(rng, x, geometry.unit / 2) for _ in range(2))
    return [a.astype(dtype) for a in (x, y, u, v)]


def assert_tables_close(actual, expected, geometry, dtype):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert dtype_of(actual[name]) == dtype
        assert_close(
            actual[name], values, 50 * eps(dtype) * max(np.abs(array(values)).max(), geometry.unit)
        )


@on_any_shapes
@pytest.mark.parametrize("shared", [(0,), (1, 2, 3)], ids=["one point", "many points"])
def test_batches_broadcast(geometry, shared):
    args = draw(geometry, "float32")
    full = [a[[0, 0, 0]] if i in shared else a for i, a in enumerate(args)]
    lean = [a[0] if i in shared else a for i, a in enumerate(args)]
    assert_tables_close(
        whole_table(geometry, *lean), whole_table(geometry, *full), geometry, "float32"
    )


@pytest.mark.parametrize(
    "geometry",
    # On TensorFlow alone, Keras refuses to take a maximum along an axis of an empty batch.
    slow_except(share(DISTINCT_CODE, ONE_OF_EACH + jax_share(low_rank.ROWS, [])), ELEMENTARY),
    ids=repr,
)
def test_an_empty_batch(geometry):
    args = draw(geometry, "float32")
    empty, full = whole_table(geometry, *(a[:0] for a in args)), whole_table(geometry, *args)
    for name, values in full.items():
        assert tuple(empty[name].shape) == (0, *values.shape[1:])
    manifold, x = geometry.manifold, args[0][:0]
    assert manifold.check_point_on_manifold(x)
    assert (
        tuple(manifold.random(x.shape).shape) == tuple(manifold.random_tangent(x).shape) == x.shape
    )
    if geometry.has("log"):
        assert tuple(manifold.pairwise_dist(x, args[1]).shape) == (0, 3)


@pytest.mark.parametrize(
    "geometry", slow_except(jax_share(DISTINCT_CODE, ONE_OF_EACH), ELEMENTARY), ids=repr
)
def test_a_nan_point_does_not_spread_through_its_batch(geometry):
    args = draw(geometry, "float32")
    clean = {name: array(values)[1:] for name, values in whole_table(geometry, *args).items()}
    for arg in args:
        arg[0] = np.nan
    spoiled = whole_table(geometry, *args)
    assert [name for name, values in spoiled.items() if np.isfinite(array(values)[0]).all()] == []
    assert_tables_close({name: v[1:] for name, v in spoiled.items()}, clean, geometry, "float32")


def compiled_table(geometry, x, y, u, v):
    results = core_table(geometry, x, y, u, v)
    if "log" in results:
        results["pairwise"] = geometry.manifold.pairwise_dist(x, y)
    return results


# Between them, these have each kind of loop and hand-written derivative.
WITH_GRADIENTS = share(
    DISTINCT_CODE,
    [
        BY_NAME[name]
        for name in ("Grassmannian", "Poincare-5.0", "SPDLogEuclidean", "DoublyStochastic")
    ],
)


@only_on("jax")
@pytest.mark.parametrize(
    "geometry", slow_except(WITH_GRADIENTS, [BY_NAME["Poincare-5.0"]]), ids=repr
)
def test_compiled_values_and_gradients_equal_eager_ones(geometry):
    import jax

    def everything(*args):
        table, backward = jax.vjp(functools.partial(compiled_table, geometry), *args)
        return table | dict(zip("xyuv", backward(jax.tree.map(ops.ones_like, table)), strict=True))

    args = [tensor(a) for a in draw(geometry, "float64")]  # Where XLA's approximations show most.
    assert_tables_close(compiled(everything)(*args), everything(*args), geometry, "float64")


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("geometry", "jit_compile"),
    slow_except(
        # The two metrics of Stiefel share the loops of `log`, the slowest of all to compile.
        [(g, True) for g in DISTINCT_CODE if share(True, repr(g) != "Stiefelcanonical-qr")]
        + [(g, False) for g in share(DISTINCT_CODE, WITH_GRADIENTS)],
        [(BY_NAME["Sphere"], True), (BY_NAME["Grassmannian"], False)],
    ),
    ids=str,
)
def test_unknown_batch_size_under_an_outer_tape(geometry, jit_compile):
    import tensorflow as tf

    def everything(x, y, u, v):
        results, manifold = compiled_table(geometry, x, y, u, v), geometry.manifold
        if not jit_compile:
            results["tangent"] = manifold.norm(x, manifold.random_tangent(x, seed=0))
            results["projx"] = manifold.projx(x + u)
        return results

    dtype = "float64" if jit_compile else "float32"  # XLA's approximations show most in float64.
    signature = [tf.TensorSpec((None, *geometry.shape), dtype)] * 4
    traced = tf.function(everything, signature, autograph=False, jit_compile=jit_compile)
    args, tables = [tensor(a) for a in draw(geometry, dtype)], []
    watched = args if EVERYTHING or (jit_compile and geometry in WITH_GRADIENTS) else []
    for run in (traced, everything):
        with tf.GradientTape() as tape:
            tape.watch(watched)
            table = run(*args)
        if watched:
            table |= enumerate(tape.gradient(table, watched, unconnected_gradients="zero"))
            # An unknown size changes the route of `pairwise_dist`. The two routes extend it off the
            # manifold differently, so only their Riemannian gradients are equal.
            table |= {i: geometry.manifold.egrad2rgrad(args[i], table[i]) for i in (0, 1)}
        tables.append(table)
    assert_tables_close(*tables, geometry, dtype)


@pytest.mark.parametrize("geometry", jax_share(FOR_THIS_BACKEND, ONE_OF_EACH), ids=repr)
def test_kinds_of_input(geometry):
    x, _, u, _ = draw(geometry, "float32")
    expected = geometry.each("retr", x, u)
    for point, step in [
        (x.tolist(), u.tolist()),
        (variable(x), u.astype("float64")),
        ([tensor(row) for row in x], tensor(u)),
    ]:
        result = geometry.manifold.retr(u=step, x=point)
        assert ops.is_tensor(result)
        assert dtype_of(result) == "float32"
        assert_close(result, expected, 1e-6 * geometry.unit)


@every_geometry
@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_16_bit_points_stay_on_the_manifold(geometry, narrow):
    x = draw(geometry, "float32")[0]
    projected = geometry.manifold.projx(ops.cast(20 * x, narrow))
    assert dtype_of(projected) == narrow
    assert geometry.manifold.check_point_on_manifold(projected)
    assert geometry.contains(array(ops.cast(projected, "float32")), 0.01)


@only_on("jax")
def test_float64_without_its_mode_says_what_to_set(monkeypatch):
    monkeypatch.setattr(keras.config, "x64_mode", lambda: "off")
    with pytest.raises(ValueError, match=r"`x` is float64.*set_x64_mode\('explicit_x64'\)"):
        Sphere().projx(np.ones(3))
    with pytest.raises(ValueError, match="set_x64_mode"):
        Sphere().random((3,), dtype="float64")


@on_any_shapes
def test_symbolic_tensors_make_a_model_that_saves(geometry, tmp_path):
    x, _, u, _ = draw(geometry, "float32")
    inputs = [keras.Input(geometry.shape), keras.Input(geometry.shape)]
    manifold = geometry.manifold
    end = manifold.geodesic(*inputs, t=1.0) if geometry.has("exp") else manifold.retr(*inputs)
    outputs = [end, manifold.norm(*inputs, keepdims=True)]
    assert outputs[0].shape == (None, *geometry.shape)
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    ends, lengths = keras.saving.load_model(tmp_path / "model.keras")([x, u])
    assert_close(
        ends, geometry.each("exp" if geometry.has("exp") else "retr", x, u), 1e-6 * geometry.unit
    )
    assert_close(lengths, geometry.unit / 2, rtol=1e-6)


def test_a_variable_beside_a_symbolic_tensor_is_refused():
    with pytest.raises(TypeError, match="would not track a variable"):
        Poincare().dist(keras.Input((2,)), variable([0.1, 0.2], dtype="float32"))


@every_geometry
def test_a_manifold_is_a_value(geometry):
    manifold = geometry.manifold
    twins = [
        eval(repr(manifold), vars(manifolds)),
        type(manifold).from_config(manifold.get_config()),
        keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(manifold)),
        pickle.loads(pickle.dumps(manifold)),
        copy.deepcopy(manifold),
    ]
    assert {manifold, *twins} == {manifold}
    assert [other for other in GEOMETRIES if other.manifold == manifold] == [geometry]
    with pytest.raises(dataclasses.FrozenInstanceError):
        manifold.ndims = 3


def test_check_shape():
    assert Grassmannian().check_shape([2, 1])
    assert not Grassmannian().check_shape([1, 2])
    assert Stiefel().check_shape((None, 3, 3))
    assert not Stiefel().check_shape(np.ones(3))
    assert not Stiefel().check_shape([[1.0, 0.0]])
    assert not Sphere().check_shape(())
    assert not Sphere().check_shape((3, 0))
    assert Euclidean().check_shape(())
    assert not Stiefel().check_point_on_manifold(np.eye(2, 3))
    assert not Sphere().check_vector_on_tangent([1.0, 0.0], [0.0, 0.0, 0.0])


@pytest.mark.parametrize("manifold", [Sphere(), Stiefel(), Grassmannian()], ids=repr)
def test_tolerances_follow_the_dtype_unless_given(manifold):
    x = np.eye(3, 1).reshape([3, 1][: manifold.ndims]) * (1 + 1e-6)
    assert manifold.check_point_on_manifold(x.astype("float32"))
    assert not manifold.check_point_on_manifold(x)
    assert manifold.check_point_on_manifold(x, atol=1e-5)
    assert not manifold.check_point_on_manifold(x.astype("float32"), rtol=1e-7)
    assert not manifold.check_point_on_manifold(x.astype("float32") * 1.0001)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Stiefel().projx(np.ones((2, 3))), r"Stiefel.*`x` has shape \(2, 3\).*n >= p"),
        (lambda: Grassmannian().random((1, 2)), r"Grassmannian.*shape \(1, 2\).*n >= p"),
        (lambda: Sphere().exp([1.0, 0.0], 0.0), r"`u` has shape \(\).*at least 1"),
        (lambda: Sphere().dist(np.ones(3), np.ones(1)), r"`y` has shape \(1,\).*must be equal"),
        (lambda: Poincare().log(np.ones((2, 3)), np.ones((4, 3))), "batch axes must broadcast"),
        (lambda: Sphere().pairwise_dist(np.ones(3), np.ones((2, 3))), "`xs`.*at least 2 axes"),
        (lambda: Sphere().geodesic(np.eye(2), np.eye(2), [1, 2, 3]), "`t`.*must broadcast"),
        (lambda: Poincare().mobius_matvec(np.ones((3, 2)), np.zeros(3)), "`m`.*must be equal"),
        (lambda: Sphere().projx(np.ones(2, complex)), "`x` must be of a real float type"),
        (lambda: Sphere().random((2,), dtype="int32"), "`dtype` must be of a real float type"),
        (lambda: Poincare(0.0), "`curvature` must be negative"),
        (lambda: Poincare(1), "`curvature` must be negative"),
        (lambda: Poincare(float("nan")), "`curvature` must be negative"),
        (lambda: Stiefel(metric="flat"), "`metric` must be one of.*canonical.*got 'flat'"),
        (lambda: Stiefel(retraction="svd"), "`retraction` must be one of.*cayley"),
        (lambda: Hyperboloid(2.0), "`curvature` must be negative"),
        (lambda: Hyperboloid().projx([1.0]), r"Hyperboloid.*shape \(1,\).*at least 2"),
        (lambda: Hyperboloid().mobius_matvec(np.eye(3), [1.0, 0, 0]), "3 columns.*2 dimensions"),
        (lambda: SpecialEuclidean(0), "`translation_weight` must be positive"),
        (lambda: SpecialEuclidean().projx([[1.0]]), "SpecialEuclidean.*n >= 2"),
        (lambda: SpecialEuclidean().hat(np.ones(4)), r"`w` has shape \(4,\).*6 in space"),
        (lambda: SpecialOrthogonal().hat(np.ones(2)), r"`w` has shape \(2,\).*1, 3, 6"),
        (lambda: Euclidean(-1), "`ndims` must be a non-negative integer"),
    ],
)
def test_errors_name_the_argument_and_the_rule(call, message):
    with pytest.raises(ValueError, match=message):
        call()


SQUARE = [g for g in GEOMETRIES if isinstance(g.manifold, Square)]


@pytest.mark.parametrize("geometry", SQUARE, ids=repr)
@pytest.mark.parametrize("shape", [(4, 3), (3, 4), (3,)], ids=str)
def test_a_square_geometry_refuses_other_shapes(geometry, shape):
    assert not geometry.manifold.check_shape(shape)
    assert not geometry.manifold.check_point_on_manifold(np.ones(shape))
    with pytest.raises(ValueError, match=type(geometry.manifold).__name__ + r".*needs square"):
        geometry.manifold.projx(np.ones(shape))


@every_geometry
def test_batches_that_do_not_broadcast_name_the_manifold(geometry):
    x, _, u, _ = draw(geometry, "float32")
    with pytest.raises(ValueError, match=type(geometry.manifold).__name__ + ".*must broadcast"):
        geometry.manifold.retr(x, u[:2])
