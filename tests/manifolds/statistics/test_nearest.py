import tracemalloc

import keras
import mpmath
import numpy as np
import pytest
from scipy.spatial import KDTree

from riemkit import manifolds, nearest
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds.statistics import _search
from tests.oracles import BASIC, BY_NAME, FURTHER
from tests.support import (
    array,
    assert_close,
    assert_same,
    compiled,
    dtype_of,
    only_on,
    tensor,
    variable,
)

BALL, SHEET, FLAT = manifolds.Poincare(), manifolds.Hyperboloid(), manifolds.Euclidean(1)
# TensorFlow and JAX run the search in NumPy, so they can afford every geometry.
WITH_DIST = [g for g in BASIC + FURTHER if g.has("log") and "cayley" not in repr(g)]


@pytest.fixture
def small_chunks(monkeypatch):
    for name, size in (("_CHUNK", 400), ("_TABLE", 200), ("_PAIRS", 2000), ("_BLOCK", 3)):
        monkeypatch.setattr(_search, name, size)


def assert_best(found, table, rtol):
    """`found` is the start of each row of the true distances, sorted with ties by index."""
    distances, indices = map(array, found)
    expected = np.argsort(table, axis=-1, stable=True)[..., : indices.shape[-1]]
    assert_same(indices, expected.astype("int32"))
    assert_close(distances, np.take_along_axis(table, expected, -1), rtol=rtol)


def stereographic_table(curvature, xs, ys):
    """Distances from their definition, in 50 digits."""

    def dist(x, y):
        gaps = [1 + curvature * mpmath.fdot(z, z) for z in (x, y)]
        offset = [mpmath.mpf(a) - b for a, b in zip(x, y, strict=True)]
        chord, root = mpmath.norm(offset) / mpmath.sqrt(gaps[0] * gaps[1]), mpmath.sqrt(curvature)
        return float(mpmath.re(2 * mpmath.asin(root * chord) / root if curvature else 2 * chord))

    with mpmath.workdps(50):
        return np.array([[dist(x, y) for y in ys.tolist()] for x in xs.tolist()])


def sheet_table(curvature, xs, ys):
    def dist(s, z):
        taus = [mpmath.sqrt(1 - curvature * mpmath.fdot(w, w)) for w in (s, z)]
        cosh = 1 if s == z else taus[0] * taus[1] + curvature * mpmath.fdot(s, z)
        return float(mpmath.acosh(cosh) / mpmath.sqrt(-curvature))

    with mpmath.workdps(90):
        return np.array([[dist(s, z) for z in ys[:, 1:].tolist()] for s in xs[:, 1:].tolist()])


def cluster(rng, count, size, spread):
    """Unit vectors near one direction."""
    x = rng.standard_normal(size) + spread * rng.standard_normal((count, size))
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("geometry", WITH_DIST, ids=repr)
def test_every_geometry_finds_the_points_that_were_put_nearest(geometry, dtype, monkeypatch):
    monkeypatch.setattr("riemkit.numerics._pairwise._FEW", 0)  # As for a large table.
    rng, manifold = np.random.default_rng(0), geometry.manifold
    query, lengths = geometry.points(rng, 1), rng.permutation(np.linspace(0.1, 0.3, 10))
    starts = query.repeat(10, axis=0)
    points = geometry.each("exp", starts, geometry.tangents(rng, starts, lengths))
    distances, indices = nearest(manifold, query.astype(dtype), points.astype(dtype), k=2)
    assert dtype_of(distances) == dtype
    rtol = {"float32": 1e-3 * max(1, geometry.unit / 30), "float64": 1e-9}[dtype]
    assert_best((distances, indices), lengths[None], rtol)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (7, 10), (4, 300)])
@pytest.mark.parametrize("order", ["random", "approaching"])
def test_it_agrees_with_a_kd_tree_over_many_chunks(small_chunks, count, k, order):
    rng = np.random.default_rng(0)
    queries, points = rng.standard_normal((count, 3)), rng.standard_normal((300, 3))
    if order == "approaching":
        points = points[np.argsort(-np.linalg.norm(points - queries[0], axis=-1))]
    distances, indices = KDTree(points).query(queries, list(range(1, k + 1)))
    found = nearest(FLAT, queries, points, k)
    assert_same(found[1], indices.astype("int32"))
    assert_close(found[0], distances, rtol=1e-14)


@pytest.mark.parametrize(
    ("manifold", "radius"),
    [
        *((manifolds.Poincare(k), (1 - 1e-5) / (-k) ** 0.5) for k in (-1.0, -0.3, -1e-6)),
        (manifolds.Stereographic(-7.0), (1 - 1e-6) / 7**0.5),
        (manifolds.Stereographic(0.0), 1e6),
        (manifolds.Stereographic(2.0), 0.7),
        (manifolds.Stereographic(2.0), 1e5),
    ],
    ids=repr,
)
def test_it_is_exact_for_close_points_at_the_rim(small_chunks, manifold, radius, dtype):
    spread = {"float32": 3e-6, "float64": 1e-13}[dtype]
    points = (radius * cluster(np.random.default_rng(0), 120, 5, spread)).astype(dtype)
    table = stereographic_table(manifold.curvature, points[:4], points)
    assert_best(nearest(manifold, points[:4], points, 6), table, 2 * np.finfo(dtype).eps + 1e-13)


@pytest.mark.parametrize(("curvature", "depth"), [(-1.0, 1e3), (-4.0, 1e5), (-1.0, 1e9)])
def test_it_is_exact_far_out_on_the_hyperboloid(small_chunks, curvature, depth, dtype):
    spread = {"float32": 3e-6, "float64": 1e-13}[dtype]
    s = depth * cluster(np.random.default_rng(0), 120, 4, spread)
    points = np.column_stack([np.sqrt(np.sum(s * s, -1) - 1 / curvature), s]).astype(dtype)
    found = nearest(manifolds.Hyperboloid(curvature), points[:4], points, 6)
    assert_best(found, sheet_table(curvature, points[:4], points), 2e-7)


@pytest.mark.parametrize(("offset", "unit"), [(1e12, 1), (0, 1e-200), (0, 1e200)])
def test_flat_points_may_have_any_offset_and_unit(small_chunks, offset, unit):
    points = offset + np.random.default_rng(0).standard_normal((200, 3))
    table = unit * np.linalg.norm(points[:5, None] - points, axis=-1)
    assert_best(nearest(FLAT, unit * points[:5], unit * points, 4), table, 1e-13)


def test_close_and_opposite_points_of_a_sphere_are_in_order(small_chunks):
    half = cluster(np.random.default_rng(0), 60, 20, 1e-5).astype("float32")
    points = np.concatenate([-half, half])
    unit = points / np.linalg.norm(points.astype("float64"), axis=-1, keepdims=True)
    sides = (np.linalg.norm(unit[60:64, None] + s * unit, axis=-1) for s in (-1, 1))
    found = nearest(manifolds.Sphere(), half[:4], points, 70)
    assert_best(found, 2 * np.arctan2(*sides), 1e-6)


@pytest.mark.parametrize("name", ["Poincare-1.0", "Sphere", "Product", "SPDLogCholesky"])
def test_duplicates_come_in_the_order_of_their_indices(small_chunks, name):
    rng, geometry = np.random.default_rng(0), BY_NAME[name]
    distinct, kinds = geometry.points(rng, 4).astype("float32"), rng.integers(3, size=150)
    wide = distinct.astype("float64")
    table = np.array([[geometry.oracle.exact_dist(x, y) for y in wide[:3]] for x in wide], float)
    np.fill_diagonal(table, 0)
    for k in (5, 70):
        assert_best(nearest(geometry.manifold, distinct, distinct[kinds], k), table[:, kinds], 1e-5)


def test_points_that_are_off_by_rounding_have_the_distances_of_dist():
    points = np.array([[1, 0], [0.6, 0.5], [0, 1 + 2**-23], [0, 0]], "float32")
    table = array(BALL.dist(points[:, None], points))
    assert_best(nearest(BALL, points, points, 4), table.astype("float64"), 1e-6)


def test_it_takes_tables_tensors_lists_and_any_batch_of_queries():
    layer = ManifoldEmbedding(50, 3, BALL)
    layer.build()
    points = layer.embeddings.numpy()
    table = stereographic_table(-1.0, points[:6], points)
    for given in (layer.embeddings, layer.embeddings.value, tensor(points), points.tolist()):
        assert_best(nearest(BALL, points[0], given), table[0], 1e-6)
    batch = tensor(points[:6].reshape(2, 3, 3))
    assert_best(nearest(BALL, batch, points, 2), table.reshape(2, 3, 50), 1e-6)
    assert [tuple(z.shape) for z in nearest(BALL, points[:0], points)] == [(0, 10)] * 2
    halves = keras.ops.cast(tensor([[0.0], [0.5], [0.25]], "float32"), "bfloat16")
    distances, indices = nearest(BALL, halves[0], halves, 3)
    assert (dtype_of(distances), array(indices).tolist()) == ("bfloat16", [0, 2, 1])
    assert array(nearest(manifolds.Euclidean(), 4, np.arange(9), 3)[1]).tolist() == [4, 3, 5]
    phases = np.exp(1j * np.array([0.5, 3.0, -0.1]))
    assert_best(nearest(manifolds.ComplexCircle(), phases[0], phases, 3), np.r_[0, 2.5, 0.6], 1e-14)


def test_a_tensor_curvature_counts_with_its_present_value():
    points, curvature = np.random.default_rng(0).uniform(-0.3, 0.3, (30, 2)), variable([-1.0])
    ball = manifolds.Poincare(curvature)
    curvature.assign(tensor([-4.0]))
    table = stereographic_table(-4.0, points[:2], points)
    for manifold in (ball, manifolds.Product((ball, 2))):
        assert_best(nearest(manifold, points[:2], points), table, 1e-13)


def test_a_subclass_is_searched_by_its_own_dist():
    class Taxicab(manifolds.Euclidean):
        def dist(self, x, y, keepdims=False):
            return keras.ops.sum(keras.ops.abs(x - y), axis=-1, keepdims=keepdims)

    points = np.random.default_rng(0).standard_normal((60, 4))
    table = np.abs(points[:3, None] - points).sum(axis=-1)
    assert_best(nearest(Taxicab(1), points[:3], points), table, 1e-14)


@pytest.mark.parametrize(("count", "rows"), [(8, 1_000_000), (20_000, 1000)])
def test_memory_stays_far_below_that_of_the_table(count, rows):
    points = np.random.default_rng(0).random((max(count, rows), 8), "float32") / 3
    tracemalloc.start()
    indices = nearest(BALL, points[:count], points[:rows], 2)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6
    assert_same(indices[:8, 0], np.arange(8, dtype="int32"))


def with_row(manifold, row):
    points = array(manifold.random((700, *np.shape(row)), seed=0))
    points[650] = row
    return manifold, points[0], points


GOOD = np.zeros((3, 2), "float32")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        *(((BALL, GOOD, GOOD, k), ValueError, "from 1 to .* 3") for k in (4, 0, 2.0, True)),
        ((BALL, GOOD, GOOD[:0], 1), ValueError, "number of points, 0"),
        ((BALL, GOOD, GOOD[0], 1), ValueError, "just one axis"),
        ((BALL, GOOD, GOOD.T, 1), ValueError, "must be equal"),
        ((manifolds.Euclidean(), GOOD, GOOD, 1), ValueError, r"Euclidean\(1\)"),
        ((BALL, [[[0, 0], [np.nan, 0]]], GOOD, 1), ValueError, r"`queries\[0, 1\]` holds NaN"),
        ((BALL, [2, 0], GOOD, 1), ValueError, "`queries` is not on the manifold"),
        ((BALL, GOOD, GOOD + 0j, 1), ValueError, "complex"),
        ((manifolds.Poincare(-np.ones(3)), GOOD, GOOD, 1), ValueError, "one curvature"),
        ((manifolds.DoublyStochastic(), [[1]], [[[1]]], 1), NotImplementedError, "dist"),
        ((BALL, keras.KerasTensor((3, 2)), GOOD, 1), TypeError, "node of a model"),
        (("ball", GOOD, GOOD, 1), TypeError, "Manifold object"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        nearest(*arguments)


@pytest.mark.parametrize(
    ("manifold", "row", "cause"),
    [
        (BALL, [0.8, 0.8], "is not on"),
        (BALL, [np.nan, 0], "holds NaN"),
        (FLAT, [np.inf, 0], "holds NaN or infinity"),
        (SHEET, [-1, 0], "is not on"),
        (SHEET, [np.nan, 0], "holds NaN"),
        (manifolds.Sphere(), [0, 0], "is not on"),
        (manifolds.Simplex(), [2, 1], "is not on"),
        (manifolds.Positive(), np.nan, "holds NaN"),
    ],
    ids=repr,
)
def test_a_bad_row_is_named_though_it_is_no_neighbour(small_chunks, manifold, row, cause):
    with pytest.raises(ValueError, match=rf"`points\[650\]` {cause}"):
        nearest(*with_row(manifold, row))


@only_on("tensorflow", "jax")
def test_compiled_code_is_refused():
    with pytest.raises(TypeError, match="cannot be compiled"):
        compiled(lambda x: nearest(BALL, x, GOOD, 1))(tensor(GOOD))
