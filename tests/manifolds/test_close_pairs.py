"""A table of distances is right for close pairs too, whatever else it holds."""

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from riemkit.numerics import _pairwise
from tests.budget import all_slow, share, slow_except, slow_to_compile
from tests.oracles import BY_NAME, having
from tests.support import (
    array,
    assert_close,
    compiled,
    gradient,
    hessian_product,
    only_on,
    tensor,
    without_numpy_route,  # noqa: F401
)


@pytest.fixture
def by_products(monkeypatch):
    """Small tables take the route of large ones."""
    monkeypatch.setattr(_pairwise, "_FEW", 0)


def with_close_pairs(geometry, shape=None):
    """Three points, and 37 of which some equal them, or are 1e-2 to 1e-5 from them."""
    rng = np.random.default_rng(0)
    x = geometry.points(rng, 1, shape)
    xs = np.concatenate([x, geometry.others(rng, [x[0]] * 2)])
    ys = geometry.others(rng, [x[0]] * 37)
    near = xs[[0, 0, 1, 2, 2]]
    steps = geometry.tangents(rng, near, geometry.unit * np.array([1e-2, 1e-4, 1e-3, 1e-5, 1e-4]))
    ys[[0, 1, 31, 32, 36]], ys[5] = geometry.each("exp", near, steps), xs[1]
    return np.float32(xs), np.float32(ys)


def one_by_one(manifold, xs, ys):
    """By `dist` in float64, which the contract holds to the oracle."""
    xs, ys = (tensor(z, "float64") for z in (xs, ys))
    return array(manifold.dist(xs[:, None], ys[None]))


OWN_PRODUCTS = [
    BY_NAME[name]
    for name in (
        "Euclidean2",
        "Sphere",
        "Grassmannian",
        "Poincare-5.0",
        "Hyperboloid-5.0",
        "SPDLogEuclidean",
    )
]
CASES = [(g, g.shape) for g in share(having("log"), OWN_PRODUCTS[:-1])]
CASES += share([(BY_NAME["SpecialOrthogonal"], (3, 3))], [])


@pytest.mark.usefixtures("by_products")
@pytest.mark.parametrize(("geometry", "shape"), slow_except(CASES, CASES[:1]), ids=repr)
def test_close_pairs_keep_their_relative_accuracy(geometry, shape):
    xs, ys = with_close_pairs(geometry, shape)
    table = compiled(geometry.manifold.pairwise_dist)(tensor(xs), tensor(ys))
    assert_close(table, one_by_one(geometry.manifold, xs, ys), atol=1e-12, rtol=2e-4)


@pytest.mark.parametrize("count", [0, 20_000])
@pytest.mark.parametrize("outlier", slow_except([2e4, 1e25], [2e4]))
def test_an_outlier_changes_no_other_row(outlier, count):
    ys = np.float32([2, 1, *np.arange(count) * 0.001])[:, None]
    table = manifolds.Euclidean(1).pairwise_dist(np.float32([[0], [outlier]]), ys)
    assert_close(table, np.abs(np.array([[0], [outlier]]) - ys.T), rtol=1e-5)


@pytest.mark.parametrize("unit", share([1e-26, 1e-13, 1e22], [1e-13]))
def test_a_table_and_its_gradient_follow_the_unit(unit):
    xs, ys = np.random.default_rng(0).normal(size=(2, 100, 4))
    offsets = xs[:, None] - ys
    lengths, args = np.linalg.norm(offsets, axis=-1), np.float32([xs * unit, ys * unit])
    table = manifolds.Euclidean(1).pairwise_dist
    assert_close(table(*args), lengths * unit, rtol=1e-4)
    assert_close(gradient(table, *args)[0], np.sum(offsets / lengths[..., None], 1), 1e-3)


@slow_to_compile
def test_tight_clusters_in_a_batch_that_broadcasts():
    rng = np.random.default_rng(0)
    centres = 1e3 * rng.normal(size=(3, 5))
    xs = np.float32(centres[rng.integers(3, size=(2, 1, 50))] + rng.normal(size=(2, 1, 50, 5)))
    ys = np.float32(centres[rng.integers(3, size=(3, 70))] + rng.normal(size=(3, 70, 5)))
    expected = np.linalg.norm(np.float64(xs)[..., None, :] - ys[..., None, :, :], axis=-1)
    for table in (
        manifolds.Euclidean(1).pairwise_dist,
        compiled(manifolds.Euclidean(1).pairwise_dist),
    ):
        assert_close(table(tensor(xs), tensor(ys)), expected, rtol=1e-5)


@slow_to_compile
@pytest.mark.parametrize("few", share([0, 2**15], [0]))
@pytest.mark.parametrize("model", [manifolds.Poincare, manifolds.Hyperboloid])
def test_each_table_of_a_batch_has_its_own_curvature(model, few, monkeypatch):
    monkeypatch.setattr(_pairwise, "_FEW", few)
    curvatures, w = [-0.5, -3.0], np.random.default_rng(0).normal(size=(4, 3))
    w = np.float32([*w, *(w * (1 + 1e-5))])
    points = np.array([array(model(k).exp0(w)) for k in curvatures])
    tables = compiled(lambda k, x: model(k).pairwise_dist(x, x))(
        tensor(curvatures, "float32"), tensor(points)
    )
    expected = [one_by_one(model(k), x, x) for k, x in zip(curvatures, points, strict=True)]
    assert_close(tables, expected, rtol=1e-4)


@pytest.mark.usefixtures("by_products")
@pytest.mark.parametrize("geometry", all_slow(share(OWN_PRODUCTS, OWN_PRODUCTS[:1])), ids=repr)
def test_derivatives_are_those_of_dist(geometry):
    manifold, rng = geometry.manifold, np.random.default_rng(1)
    xs, ys = (manifold.projx(np.float64(z)) for z in with_close_pairs(geometry))
    ys, v = ys[:5], tensor(geometry.tangents(rng, array(xs)))

    def along(table):
        def total(t):
            return ops.sum(table(manifold.retr(xs, t * v)))

        zero, one = tensor(0.0), tensor(1.0)
        return [gradient(total, 0.0)[0], hessian_product(total, zero, one)]

    expected = along(lambda x: manifold.dist(x[:, None], ys[None]))
    assert_close(tensor(along(lambda x: manifold.pairwise_dist(x, ys))), expected, rtol=1e-6)


def test_a_subclass_with_its_own_distance_has_its_own_table():
    class Chordal(manifolds.Sphere):
        def dist(self, x, y, keepdims=False):
            return ops.norm(x - y, axis=-1, keepdims=keepdims)

    assert_close(Chordal().pairwise_dist(ops.eye(40), ops.eye(40)), 2**0.5 * (1 - np.eye(40)), 1e-6)


@only_on("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_graph_for_tables_of_any_size(jit_compile):
    import tensorflow as tf

    signature = [tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1])]
    table = tf.function(manifolds.Euclidean(1).pairwise_dist, signature, jit_compile=jit_compile)
    xs, ys = tf.constant([[0.0], [2e4]]), tf.constant([[2.0], [2e4 + 1]])
    with tf.GradientTape() as tape:
        tape.watch(xs)
        result = table(xs, ys)
    assert_close(result, [[2, 20001], [19998, 1]], rtol=1e-6)
    assert_close(tape.gradient(result, xs), [[-2], [0]], 1e-2)
    assert table(xs[:0], ys).shape == (0, 2)
    assert table(xs, ys[:0]).shape == (2, 0)


@only_on("torch", "jax")
@pytest.mark.usefixtures("by_products")
@slow_to_compile
def test_under_vmap():
    xs, ys = tensor([[[0], [2e4]]] * 2, "float32"), tensor([[[2], [2e4 + 1]]] * 2, "float32")
    tables = ops.vectorized_map(lambda pair: manifolds.Euclidean(1).pairwise_dist(*pair), (xs, ys))
    assert_close(tables, [[[2, 20001], [19998, 1]]] * 2, rtol=1e-6)
