"""`HyperbolicGraphConv`, against a loop over the nodes and against a Euclidean network."""

import keras
import numpy as np
import pytest
from keras import ops

from riemkit.layers import ExpMap0, HyperbolicGraphConv, LogMap0
from riemkit.manifolds import Hyperboloid, Poincare, Stereographic
from tests.budget import beyond_jax_share, beyond_share, share, slow_to_compile
from tests.layers import formulas
from tests.layers.table import BALL, SHEET, SPACES
from tests.support import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    compiled,
    gradient,
    only_on,
    tensor,
)

# Node 4 is isolated. One edge is repeated, one is also reversed, and one is a loop.
EDGES = np.array([[0, 1], [2, 1], [2, 1], [0, 3], [3, 0], [3, 3]])
BOTH_WAYS = [[1, 3, 3], [0, 2, 2], [1, 1], [0, 0], []]
ONE_WAY = [[3], [0, 2, 2], [], [0], []]


def built(geometry=BALL, **options):
    """A float64 layer, five points, and the layer's formula for points and their neighbours."""
    rng = np.random.default_rng(0)
    layer = HyperbolicGraphConv(3, geometry.manifold, "tanh", dtype="float64", **options)
    x = geometry.points(rng, 5)
    layer.build([x.shape, (None, 2)])
    weights = [rng.uniform(-1, 1, layer.kernel.shape), geometry.points(rng, 1, layer.bias.shape)[0]]
    layer.set_weights(weights)
    return layer, x, lambda x, near: formulas.graph_convolution(SPACES[geometry], x, near, *weights)


@pytest.mark.parametrize("geometry", share([BALL, SHEET], [BALL]), ids=repr)
@pytest.mark.parametrize(("directed", "neighbours"), [(False, BOTH_WAYS), (True, ONE_WAY)])
def test_values_and_gradients_equal_the_formula(geometry, directed, neighbours):
    layer, x, formula = built(geometry, directed=directed)
    assert_close(layer((x, EDGES)), formula(x, neighbours), 1e-12)
    u = array(geometry.manifold.proju(x, np.random.default_rng(1).standard_normal(x.shape)))
    ahead, behind = (np.sum(formula(x + t * u, neighbours) ** 2) for t in (1e-6, -1e-6))
    (grad,) = gradient(lambda x: ops.square(layer((x, EDGES))), x)
    assert_close(np.sum(grad * u), (ahead - behind) / 2e-6, 1e-7, 1e-6)


@beyond_jax_share
def test_every_way_to_give_the_edges():
    layer, x, formula = built()
    expected = formula(x, BOTH_WAYS)
    padded = np.vstack([[-1, -1], EDGES, [-1, -1]])
    for edges in (EDGES.tolist(), EDGES.astype("uint8"), 1.0 * EDGES, padded, EDGES[::-1, ::-1]):
        edges = edges.copy()
        assert_close(layer(x, edges), expected, 1e-12)
    assert_close(layer([tensor(x), tensor(EDGES)]), expected, 1e-12)
    for none in ([], np.array([]), EDGES[:0], padded[:1]):
        assert_close(layer(x, edges=none), formula(x, [[]] * 5), 1e-12)
    assert array(layer(x[:0], EDGES[:0])).shape == (0, 3)


@beyond_jax_share
def test_a_batch_of_graphs_and_masked_nodes():
    layer, x, formula = built()
    batch, first = np.stack([x, x[::-1]]), formula(x, BOTH_WAYS)
    assert_close(layer(batch, EDGES), [first, formula(x[::-1], BOTH_WAYS)], 1e-12)
    own = np.stack([EDGES, np.full_like(EDGES, -1)])
    assert_close(layer(batch, own), [first, formula(x[::-1], [[]] * 5)], 1e-12)

    keep = np.arange(5) != 2
    expected = formula(x, [[1, 3, 3], [0], [], [0, 0], []])[keep]
    x[2] = np.nan
    assert_close(array(layer(x, EDGES, mask=keep))[keep], expected, 1e-12)
    x[2] = 0
    masked = keras.layers.Masking(dtype="float64")(tensor(x[None]))
    assert_close(array(layer(masked, EDGES))[0, keep], expected, 1e-12)


@pytest.mark.parametrize("row", [[0, 5], [-1, 0], [-2, -2], [2**32 + 1, 0], [0.5, 1], [np.nan, 1]])
def test_an_id_that_is_no_node_is_refused(row):
    layer, x, _ = built()
    with pytest.raises(ValueError, match=r"`edges\[6, [01]\]` is .* from 0 to 4"):
        layer(x, np.vstack([EDGES, row]))


@slow_to_compile
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch compiles nothing, and always raises")
def test_in_compiled_code_a_wrong_id_gives_nan_in_its_graph_alone():
    layer, x, formula = built()
    edges = np.stack([EDGES] * 3)
    edges[1, 0, 0], edges[2, 0, 0] = 5, -1
    y = array(compiled(lambda *pair: layer(pair))(tensor(np.stack([x] * 3)), tensor(edges)))
    assert_close(y[0], formula(x, BOTH_WAYS), 1e-12)
    assert np.isnan(y[1:]).all()


@only_on("tensorflow")
def test_one_trace_serves_any_number_of_graphs_nodes_and_edges():
    import tensorflow as tf

    layer, x, formula = built()
    signature = [
        tf.TensorSpec((None, None, x.shape[1]), "float64"),
        tf.TensorSpec((None, 2), "int64"),
    ]
    traced = tf.function(lambda *pair: layer(pair), input_signature=signature)
    assert_close(traced(np.stack([x, x]), EDGES), [formula(x, BOTH_WAYS)] * 2, 1e-12)
    assert_close(traced(x[None, :2], EDGES[:1]), [formula(x[:2], [[1], [0]])], 1e-12)
    assert np.isnan(array(traced(x[None, :2], EDGES))).all()


def test_a_model_does_not_wrap_a_long_id():
    inputs = [keras.Input((5, 2)), keras.Input((None, 2), dtype="int32")]
    model = keras.Model(inputs, HyperbolicGraphConv(3, Poincare())(inputs))
    with pytest.raises(ValueError, match="4294967297"):
        model.predict([np.zeros((1, 5, 2)), np.array([[[0, 2**32 + 1]]])], verbose=0)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.zeros((5, 2)), "must be given"),
        ((np.zeros((5, 2)), EDGES.T), "transpose"),
        ((np.zeros(5), EDGES), "nodes, coordinates"),
        ((np.zeros((2, 5, 2)), np.stack([EDGES] * 3)), "same leading axes"),
        ((np.ones((5, 2)), EDGES), "lies outside"),
    ],
)
def test_a_wrong_input_names_its_cause(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        HyperbolicGraphConv(3, Poincare())(inputs)


@beyond_share
@pytest.mark.parametrize("space", [Poincare(-1e-9), Hyperboloid(-1e-9), Stereographic()], ids=repr)
def test_flat_space_gives_a_euclidean_graph_convolution(space):
    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.standard_normal(s).astype("float32") for s in [(5, 4), (4, 3), (3,)])
    layer, points = HyperbolicGraphConv(3, space, "relu"), ExpMap0(space)(x)
    layer(points, EDGES)
    layer.set_weights([kernel, array(ExpMap0(space)(bias[None]))[0]])
    adjacency = np.eye(5) + [np.bincount(np.array(near, int), minlength=5) for near in BOTH_WAYS]
    expected = adjacency @ (x @ kernel + bias) / adjacency.sum(axis=1, keepdims=True)
    assert_close(LogMap0(space)(layer(points, EDGES)), np.maximum(expected, 0), 1e-5)


@beyond_jax_share
def test_dropout_acts_only_in_training_and_a_config_keeps_the_options():
    layer, x, formula = built(dropout=0.5, directed=True)
    assert_close(layer(x, EDGES), formula(x, ONE_WAY), 1e-12)
    dropped = array(layer(x, EDGES, training=True))
    assert np.abs(dropped - formula(x, ONE_WAY)).max() > 1e-3
    assert layer.manifold.check_point_on_manifold(dropped)
    twin = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    twin.set_weights(layer.get_weights())
    assert twin.get_config() == layer.get_config()
    assert_same(twin(x, EDGES), layer(x, EDGES))
