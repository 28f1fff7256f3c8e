"""Batch normalisation, pooling and covariances: running statistics, masks and further axes."""

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import frechet_mean, layers
from riemkit.manifolds import Euclidean, SPDBuresWasserstein, Stiefel
from tests.budget import beyond_jax_share, share, slow_to_compile
from tests.layers import formulas
from tests.layers.table import BALL, SPACES, SPD, SPHERE
from tests.oracles import having
from tests.support import array, assert_close, assert_same, gradient, tensor

pytestmark = beyond_jax_share
EXACT = {"dtype": "float64"}


@pytest.mark.parametrize("geometry", share(having("log"), [SPHERE]), ids=repr)
def test_every_geometry_is_centred_pooled_and_classified(geometry):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    norm = layers.ManifoldBatchNorm(manifold, momentum=0, **EXACT)
    norm.build((None, *geometry.shape))
    origin = np.repeat(norm.beta.numpy()[None], 5, axis=0)
    middle, centre = geometry.each("exp", origin[:2], geometry.tangents(rng, origin[:2], 0.4))
    norm.beta.assign(tensor(centre))
    around = np.repeat(middle[None], 5, axis=0)
    x = geometry.each("exp", around, geometry.tangents(rng, around, 0.3))
    y, mean = norm(x, training=True), layers.FrechetPooling(manifold, **EXACT)(x[None])[0]
    assert manifold.dist(frechet_mean(manifold, y), centre) < 1e-9
    assert manifold.dist(norm.moving_mean, mean) < 1e-9
    assert ops.max(manifold.dist(norm(x), y)) < 1e-9
    by_transp = "Stiefel" in repr(geometry) or isinstance(manifold, SPDBuresWasserstein)
    if geometry.has("ptransp") and not by_transp:
        assert_close(manifold.dist(centre, y), manifold.dist(mean, x), 1e-9)

    points = x if manifold.ndims else x[:, None]
    start = {"prototypes_initializer": lambda *_, **__: points[:2]}
    logits = layers.ManifoldPrototypes(2, manifold, **start, **EXACT)(points)
    assert_close(-logits, manifold.dist(x[:, None], x[:2]), 1e-6)


def test_on_numbers_it_is_keras_batch_normalisation():
    x = np.random.default_rng(0).normal(3, 2, (6, 2, 3)).astype("float32")
    mask = tensor(np.arange(12).reshape(6, 2) % 5 > 0)
    ours = layers.ManifoldBatchNorm(Euclidean(), momentum=0.7, scale=True, epsilon=0.1)
    theirs = keras.layers.BatchNormalization(momentum=0.7, epsilon=0.1)
    for layer in (ours, theirs):  # As after some training: only the first step differs.
        layer.build(x.shape)
        layer.moving_mean.assign([1.0, 2.0, 3.0])
        layer.moving_variance.assign([2.0, 3.0, 4.0])
    for training in (True, True, False):
        a, b = (array(layer(x, training=training, mask=mask)) for layer in (ours, theirs))
        assert_close(a[array(mask)], b[array(mask)], 1e-5)
    assert_close(ours.moving_variance.numpy(), theirs.moving_variance.numpy(), 1e-5)


def test_the_running_mean_follows_a_geodesic_and_only_in_training():
    x, cone = SPD.points(np.random.default_rng(0), 4), formulas.Cone()
    norm = layers.SPDBatchNorm(momentum=0.75, center=False, **EXACT)
    assert_close(norm(x), x, 1e-14)
    norm(x[:1], training=True)
    assert_close(norm.moving_mean.numpy(), x[0], 1e-12)
    norm(x, training=True)
    expected = cone.exp(x[0], cone.log(x[0], formulas.mean(cone, x)) / 4)
    assert_close(norm.moving_mean.numpy(), expected, 1e-12)
    assert not norm.trainable_weights
    norm.trainable = False
    assert_same(norm(x, training=True), norm(x))
    assert_close(norm.moving_mean.numpy(), expected, 1e-12)


@pytest.mark.parametrize("geometry", share(having("log"), [BALL]), ids=repr)
@pytest.mark.parametrize("scale", share([False, True], [True]))
def test_inference_agrees_with_training_from_the_first_step(geometry, scale):
    rng = np.random.default_rng(0)
    around = geometry.points(rng, 1).repeat(5, axis=0)
    x = geometry.each("exp", around, geometry.tangents(rng, around, 0.1))
    norm = layers.ManifoldBatchNorm(geometry.manifold, scale=scale, **EXACT)
    for _ in range(2):
        y = norm(x, training=True)
        assert_close(norm(x), y, 1e-8 * geometry.unit)


def test_a_momentum_of_one_keeps_the_statistics():
    norm = layers.ManifoldBatchNorm(Euclidean(), momentum=1, scale=True)
    norm(np.array([[3.0], [7.0]], "float32"), training=True)
    assert (norm.moving_mean.numpy(), norm.moving_variance.numpy()) == (0, 1)


def test_a_batch_without_statistics_leaves_the_running_ones():
    x = BALL.points(np.random.default_rng(0), 4)
    norm = layers.ManifoldBatchNorm(BALL.manifold, scale=True, **EXACT)
    norm(x, training=True)
    before = norm.get_weights()
    assert np.isfinite(array(norm(x, training=True, mask=tensor([False] * 4)))).all()
    norm(x * [[1], [np.nan], [1], [1]], training=True)
    for old, new in zip(before, norm.get_weights(), strict=True):
        assert_same(new, old)


@slow_to_compile
def test_a_mean_beyond_the_reach_of_log_is_taken_over():
    norm, mirror = layers.ManifoldBatchNorm(Stiefel(), **EXACT), np.diag([1.0, -1.0])
    for x in (-np.eye(2), mirror):
        norm(np.array([x, x]), training=True)
    assert_close(norm.moving_mean.numpy(), mirror, 1e-12)


def test_channels_have_statistics_of_their_own():
    x = BALL.points(np.random.default_rng(0), 12).reshape(3, 2, 2, 5)
    norm = layers.ManifoldBatchNorm(BALL.manifold, axis=1, scale=True, **EXACT)
    y = norm(x, training=True)
    assert (norm.beta.shape, norm.gamma.shape) == ((2, 5), (2,))
    for channel in range(2):
        expected = formulas.batch_norm(SPACES[BALL], x[:, channel].reshape(6, 5), np.zeros(5), 1)
        assert_close(y[:, channel], expected.reshape(3, 2, 5), 1e-11)


@pytest.mark.parametrize("geometry", share([BALL, SPD], [BALL]), ids=repr)
@pytest.mark.parametrize("padding", [0.0, np.nan])
@slow_to_compile
def test_masked_points_count_for_nothing(geometry, padding):
    manifold, space = geometry.manifold, SPACES[geometry]
    x = geometry.points(np.random.default_rng(0), 9).reshape(3, 3, *geometry.shape)
    keep = np.array([[False, True, True], [False, False, False], [True, False, False]])
    x[~keep], mask = padding, tensor(keep)
    pool = layers.FrechetPooling(manifold, **EXACT)
    norm = layers.ManifoldBatchNorm(manifold, scale=True, **EXACT)
    head = layers.ManifoldPrototypes(2, manifold, **EXACT)
    alone = norm(x[keep], training=True)
    assert_close(array(norm(x, training=True, mask=mask))[keep], alone, 1e-11)
    expected = [formulas.mean(space, x[0, 1:]), norm.beta.numpy(), x[2, 0]]
    assert_close(pool(x, mask=mask), expected, 1e-11)
    for layer in (pool, head, lambda x, mask: norm(x, training=True, mask=mask)):
        (grad,) = gradient(lambda x: layer(x, mask=mask) ** 2, x)  # noqa: B023
        assert np.isfinite(grad).all()
        assert_close(grad[~keep], 0.0)


def test_masks_of_keras_layers_reach_the_pooling():
    table = layers.ManifoldEmbedding(4, (3, 3), SPD.manifold, mask_zero=True, **EXACT)
    stack = [layers.BiMap(2, **EXACT), layers.LogEig(**EXACT)]
    stack += [layers.FrechetPooling(Euclidean(2), **EXACT)]
    x = table(tensor([[2, 0, 3], [0, 0, 1]]))
    padded = array(x) * np.array([[1, 0, 1], [0, 0, 1]])[..., None, None]
    logs = array(stack[1](stack[0](array(x))))
    for y in (x, keras.layers.Masking(**EXACT)(tensor(padded))):
        for layer in stack:
            y = layer(y)
        assert_close(y, [logs[0, ::2].mean(axis=0), logs[1, 2]], 1e-12)


def test_windows_of_padded_recordings_keep_their_mask():
    x = np.random.default_rng(0).standard_normal((1, 3, 5, 2))
    x[:, 0, 3:] = x[:, 2] = 0
    start = keras.Input((None, None, 2), **EXACT)
    matrices = layers.Covariance(0.1, **EXACT)(keras.layers.Masking(**EXACT)(start))
    model = keras.Model(start, layers.FrechetPooling(Euclidean(2), -3, **EXACT)(matrices))
    expected = formulas.covariance(x[0, 0, :3], 0.1) + formulas.covariance(x[0, 1], 0.1)
    assert_close(model(x)[0], expected / 2, 1e-12)


def test_a_lone_point_goes_to_the_centre_without_its_rounding_magnified():
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]
    x, norm = (
        (turn * [1e-3, 0.1, 1] @ turn.T)[None].astype("float32"),
        layers.SPDBatchNorm(scale=True),
    )
    assert_close(norm(x, training=True)[0], np.eye(3), 1000 * 4 * 2.0**-23)
    assert norm.moving_variance.numpy() == 1
