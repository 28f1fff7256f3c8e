"""`HyperbolicAttention`: masks, flat space, and float32 far from the origin."""

import keras
import mpmath
import numpy as np
import pytest
from keras import ops

from riemkit.layers import ExpMap0, HyperbolicAttention, LearnedCurvature, LogMap0
from riemkit.manifolds import Hyperboloid, Poincare, Stereographic
from tests.budget import beyond_jax_share, beyond_share, slow_to_compile
from tests.layers import formulas
from tests.layers.table import BALL, SPACES, attention
from tests.support import array, assert_close, assert_same, compiled, gradient, tensor

KEEP = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 1, 1]], bool)


@pytest.fixture(scope="module")
def parts():
    """A layer, four sequences of three points, and its formula for each sequence."""
    case, rng = attention(BALL), np.random.default_rng(0)
    layer = case.built(rng, "float64")

    def formula(x, **arrays):
        rows = ({name: a[i] for name, a in arrays.items()} for i in range(len(x)))
        weights = layer.get_weights()
        return np.array(
            [
                formulas.attention(SPACES[BALL], p, *weights, **r)
                for p, r in zip(x, rows, strict=True)
            ]
        )

    return layer, case.inputs(rng), formula


@beyond_jax_share
def test_masked_steps_count_for_nothing_whatever_they_hold(parts):
    layer, x, formula = parts
    expected = formula(x, visible=KEEP[:, :, None] & KEEP[:, None])
    spoilt, zeroed = (tensor(np.where(KEEP[..., None], x, filler)) for filler in (np.nan, 0))
    assert_close(layer(spoilt, mask=KEEP), expected, 1e-12)
    assert_close(layer(spoilt, spoilt, mask=KEEP), expected, 1e-12)
    assert_close(layer(spoilt, spoilt, query_mask=KEEP, value_mask=KEEP), expected, 1e-12)
    masked = keras.layers.Masking(dtype="float64")(zeroed)
    for y in (layer(masked), layer(masked, masked), layer(masked, attention_mask=np.ones((3, 3)))):
        assert_close(y, expected, 1e-12)
        assert_same(y._keras_mask, KEEP)
    (grad,) = gradient(lambda x: layer(x, mask=KEEP), array(spoilt))
    assert np.all(grad[~KEEP] == 0)
    assert np.all(np.abs(grad[KEEP]) > 0)


@beyond_jax_share
def test_cross_attention_under_a_mask_with_empty_rows(parts):
    layer, x, formula = parts
    value, key = x[::-1, :2].copy(), x[:, 1:].copy()
    visible = np.random.default_rng(0).random((4, 3, 2)) < 0.5
    assert not visible.any(axis=-1).all()
    y, scores = layer(x, value, key, attention_mask=visible, return_attention_scores=True)
    assert_close(y, formula(x, value=value, key=key, visible=visible), 1e-12)
    assert_close(ops.sum(scores, -1), np.stack([visible.any(axis=-1)] * 2, axis=1), 1e-12)
    assert_same(layer(x, value=value, key=key, attention_mask=visible[:, None]), y)
    assert_close(layer(x, value[:, :1]), formula(x, value=value[:, :1]), 1e-12)


@beyond_jax_share
def test_a_causal_mask_hides_later_steps(parts):
    layer, x, formula = parts
    assert_close(layer(x, use_causal_mask=True), formula(x, visible=[np.tri(3)] * 4), 1e-12)


@beyond_jax_share
def test_dropout_leaves_the_midpoint_of_the_other_keys_however_far_they_are():
    ball = Poincare()
    layer = HyperbolicAttention(1, 2, ball, dropout=0.5, kernel_initializer="identity")
    x = ExpMap0(ball)(np.tile(np.array([[4, 0], [-4, 0]], "float32"), (200, 1, 1)))
    # The far key's weight is e⁻⁹⁰. The first query is left with itself, that key, or nothing.
    y = array(LogMap0(ball)(layer(x, training=True)))[:, 0]
    assert_close(np.unique(y.round(2), axis=0), [[-4, 0], [0, 0], [4, 0]], 1e-6)
    assert np.isfinite(gradient(lambda x: layer(x, training=True), array(x))[0]).all()
    assert_close(layer(x), x, 1e-6)


@beyond_share
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
def test_an_empty_batch_or_sequence(shape):
    layer = HyperbolicAttention(2, 2, LearnedCurvature(Poincare()))
    empty = np.zeros((*shape, 4), "float32")
    assert array(layer(empty, use_causal_mask=True)).shape == empty.shape
    queries = np.full((shape[0], 5, 4), 0.1, "float32")
    assert_same(layer(queries, empty), 0 * queries)


def test_symbolic_shapes():
    query, value = keras.Input((None, 5)), keras.Input((7, 3))
    y, scores = HyperbolicAttention(2, 4, Hyperboloid())(query, value, return_attention_scores=True)
    assert (y.shape, scores.shape) == ((None, None, 5), (None, 2, None, 7))


@beyond_share
def test_a_wrong_call_names_its_cause(parts):
    layer, x, _ = parts
    for call, cause in [
        (lambda: layer(x, x[:, :2], mask=KEEP), "for self-attention"),
        (lambda: layer(x, x[:, :2], x), "as the key"),
        (lambda: layer(x, x[:2]), "as the value"),
        (lambda: layer(x[..., :2]), "as the query"),
        (lambda: layer(x, attention_mask=KEEP), "must broadcast"),
        (lambda: layer(x, mask=np.ones((4, 3, 3))), "is an `attention_mask`"),
        (lambda: layer(x, x[:, :2], value_mask=KEEP), r"must have the shape \(4, 2\)"),
        (lambda: layer(x, 100 * x), "lies outside"),
        (lambda: HyperbolicAttention(2, 2, Poincare())(x[0]), "batch, steps"),
        (lambda: HyperbolicAttention(2, 2, Poincare(), dropout=1), "`dropout`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(TypeError, match="Poincare or a Hyperboloid"):
        HyperbolicAttention(2, 2, Stereographic())


@beyond_share
@pytest.mark.parametrize(
    ("space", "unit"), [(Poincare(-1e-9), 4), (Hyperboloid(-1e-9), 1)], ids=repr
)
def test_flat_space_gives_dot_product_attention(space, unit):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 5, 6)).astype("float32") / 2
    layer, points = HyperbolicAttention(2, 3, space), ExpMap0(space)(x)
    layer(points)
    layer.set_weights([rng.uniform(-0.5, 0.5, w.shape) for w in layer.weights])
    w = layer.get_weights()
    assert not np.array_equal(w[0], w[2])
    q, k, v = ((x @ w[i] + w[i + 1]).reshape(2, 5, 2, 3) for i in (0, 2, 4))
    bias = -unit * np.sum(k * k, axis=-1).transpose(0, 2, 1)[:, :, None] / (2 * 3**0.5)
    heads = array(ops.dot_product_attention(unit * q, k, v, bias=bias.astype("float32")))
    assert_close(LogMap0(space)(layer(points)), heads.reshape(2, 5, 6) @ w[6] + w[7], 1e-5)


def test_the_four_kernels_start_apart():
    layer = HyperbolicAttention(2, 2, Poincare(), use_bias=False)
    layer.build((None, 3, 4))
    assert len({w.tobytes() for w in layer.get_weights()}) == 4


@slow_to_compile
@pytest.mark.rounding
def test_float32_midpoints_and_distances_of_close_points_at_the_rim():
    ball, rng = Poincare(-0.5), np.random.default_rng(0)
    centre = np.array([0.6, -0.48, 0.64]) * 2**0.5 * (1 - 1e-4)
    x = (centre + 2e-5 * rng.standard_normal((4, 3))).astype("float32")
    weights = np.vstack([rng.random((2, 4)), np.eye(4)[:1], np.zeros(4)]).astype("float32")
    table, features = compiled(
        lambda w, x: (ball.pairwise_dist2(x, x), ball.log0_of_midpoints(w, x))
    )(tensor(weights), tensor(x))
    with mpmath.workdps(50):
        exact = np.vectorize(lambda a: mpmath.mpf(float(a)), otypes=[object])
        factors = 2 / (1 - np.sum(exact(x) ** 2, axis=1) / 2)
        times, spatial = factors - 1, factors[:, None] * exact(x)
        cosh = np.outer(times, times) - spatial @ spatial.T / 2
        distances = [[2 * float(mpmath.acosh(max(c, 1))) ** 2 for c in row] for row in cosh]
        sums = zip(exact(weights[:3]) @ times, exact(weights[:3]) @ spatial, strict=True)
        midpoints = [s * mpmath.atanh(r / t) / r / 2 for t, s in sums for r in [(s @ s / 2) ** 0.5]]
    assert_close(table, distances, 1e-5, 1e-5)
    assert_close(features, [*np.array(midpoints, float), np.zeros(3)], 1e-5)
