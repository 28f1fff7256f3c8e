"""Inputs in any units, outside a manifold, and under a 16-bit policy."""

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import layers, manifolds
from tests.budget import beyond_jax_share, share, slow_to_compile
from tests.layers import formulas
from tests.support import array, assert_close, assert_refused, assert_same, gradient, tensor

BALL = manifolds.Poincare()
NEAR_THE_RIM = np.array([[0.999, 0]], "float32")


def diagonal(*values):
    return tensor([np.diag(values)], "float32")


@slow_to_compile
@beyond_jax_share
@pytest.mark.parametrize(
    "make_norm",
    share(
        [
            layers.SPDBatchNorm,
            lambda: layers.SPDBatchNorm(scale=True),
            lambda: layers.ManifoldBatchNorm(manifolds.SPDLogEuclidean()),
        ],
        [layers.SPDBatchNorm],
    ),
)
def test_signals_in_any_units_give_the_same_features_and_gradients(make_norm):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((6, 20, 4)) @ rng.standard_normal((4, 4))).astype("float32")
    cotangent, bimap = tensor(rng.standard_normal((6, 3, 3)), "float32"), layers.BiMap(3)

    def results(unit):
        norm = make_norm()

        def features(x, training=True):
            x = layers.ReEig()(bimap(layers.Covariance()(x)))
            return layers.LogEig()(norm(x, training=training))

        scaled = x * np.float32(unit)
        trained, inferred = features(scaled), features(scaled, training=False)
        return trained, inferred, gradient(lambda x: features(x) * cotangent, scaled)[0] * unit

    trained, _, grad = results(1)
    for unit in share([1e-15, 1e-13, 1e-5, 1e10], [1e-13]):
        for actual, expected in zip(results(unit), (trained, trained, grad), strict=True):
            assert_close(actual, expected, 2e-4)


@beyond_jax_share
@pytest.mark.parametrize("unit", [1e-30, 1e-10, 1, 1e20])
def test_the_default_floor_follows_the_matrix(unit):
    assert_close(layers.ReEig()(unit * diagonal(1, 4)) / unit, diagonal(1, 4), 1e-6)
    assert_close(layers.ReEig()(unit * diagonal(-1, 7)) / unit, diagonal(5e-4, 7), 1e-9, 1e-6)
    expected = diagonal(*np.log([1e-4 * unit, unit]))
    assert_close(layers.LogEig()(unit * diagonal(1e-4, 1)), expected, 2e-5)


@beyond_jax_share
def test_the_default_floor_has_a_gradient_and_a_given_one_keeps_its_units():
    rng = np.random.default_rng(0)
    x, u, w = np.diag([-1.0, 2, 2]), *(a + a.T for a in rng.standard_normal((2, 3, 3)))
    both = [layers.ReEig(dtype="float64"), layers.LogEig(dtype="float64")]
    (grad,) = gradient(lambda x: both[1](both[0](x)) * tensor(w), x[None])
    ahead, behind = (
        formulas.log_eig(formulas.re_eig(z, 1e-4 * np.linalg.norm(z) / np.sqrt(3)))
        for z in (x + 1e-5 * u, x - 1e-5 * u)
    )
    assert_close(np.sum(grad * u), np.sum((ahead - behind) * w) / 2e-5, 1e-5)
    assert_close(layers.ReEig(1e-4)(1e-10 * diagonal(1, 4)), 1e-4 * diagonal(1, 1), 1e-10)
    assert layers.ReEig.from_config(layers.ReEig().get_config()).epsilon is None


@beyond_jax_share
def test_positive_numbers_in_any_units():
    x = tensor([[1e-26], [4e-26]], "float32")
    norm = layers.ManifoldBatchNorm(manifolds.Positive())
    for training in (True, False):
        assert_close(norm(x, training=training), [[0.5], [2.0]], 1e-4)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_a_covariance_out_of_range_is_refused(unit):
    x = tensor(unit * np.random.default_rng(0).standard_normal((1, 5, 2)), "float32")
    assert_refused(layers.Covariance(), x, match="Rescale the signals")


@beyond_jax_share
@pytest.mark.parametrize("unit", [1e-36, 1e33])
def test_a_matrix_that_would_saturate_is_refused(unit):
    with pytest.raises(ValueError, match="Rescale the data"):
        layers.SPDBatchNorm()(unit * diagonal(1, 2))


MIXED = manifolds.Product((manifolds.Sphere(), 2), (BALL, (2, 1)))
OUTSIDE = [
    (layers.LogEig, [], np.diag([1, -1])),
    (layers.LogMap0, [BALL], [1.5, 0]),
    (layers.LogEig, [], np.diag([1, 0])),
    (layers.LogEig, [], np.diag([1e-26, -1e-30])),
    (layers.LogEig, [], [[1, 2], [2, 1]]),
    (layers.LogEig, [], -np.eye(2)),
    (layers.SPDBatchNorm, [], np.diag([1, -1])),
    (layers.HyperbolicDense, [2, manifolds.Poincare(-4.0)], [0.6, 0]),
    (layers.HyperbolicMLR, [2, BALL], [1e30, 0]),
    (layers.ManifoldBatchNorm, [manifolds.Positive()], [1, -1]),
    (layers.FrechetPooling, [BALL], [[0, 0], [1.5, 0]]),
    (layers.ManifoldPrototypes, [2, manifolds.Cholesky()], np.diag([1, 0])),
    (layers.ManifoldPrototypes, [2, manifolds.SPDBuresWasserstein()], np.diag([1, -1])),
    (layers.ManifoldPrototypes, [2, MIXED], [3, 4, 0.5, 1.5]),
]


@pytest.mark.parametrize(("make", "arguments", "point"), share(OUTSIDE, OUTSIDE[:2]))
def test_a_point_outside_an_open_set_is_refused_unless_it_is_masked(make, arguments, point):
    layer, x = make(*arguments, name="mine"), tensor([point], "float32")
    assert_refused(layer, x, match=r"'mine': `inputs\[0.*` lies outside")
    assert np.isfinite(array(layer(x, mask=tensor([False])))).all()


@beyond_jax_share
def test_rounding_is_forgiven_and_a_true_point_is_not_moved():
    short = np.random.default_rng(0).standard_normal((20, 3, 6)).astype("float32")
    assert np.isfinite(array(layers.LogEig()(layers.Covariance(0)(short)))).all()
    x = np.array([[1 - 2.0**-20], [1 + 2.0**-23]], "float32")
    features = array(layers.LogMap0(BALL)(x))
    assert_close(features[0], np.arctanh([1 - 2.0**-20]), 1e-5)
    assert np.isfinite(features).all()
    head = layers.ManifoldPrototypes(2, MIXED)
    assert_close(*(head(tensor([[3 * t, 4 * t, 0.5, 0.1]], "float32")) for t in (1, 0.2)), 1e-6)


class Stack(keras.Model):
    def __init__(self, *stack, **kwargs):
        super().__init__(**kwargs)
        self.stack = stack

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


@slow_to_compile
def test_the_ones_from_which_keras_infers_shapes_are_not_refused():
    model = Stack(layers.LogMap0(BALL), layers.ExpMap0(BALL), layers.FrechetPooling(BALL))
    model.compile("sgd", "mse")
    assert model.evaluate(np.zeros((1, 2, 3)), np.zeros((1, 3)), verbose=0) == 0


@pytest.fixture(params=share(["mixed_bfloat16", "mixed_float16"], ["mixed_bfloat16"]))
def mixed_policy(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: keras.Sequential([layer]),
        lambda layer: keras.Sequential([keras.Input((2,)), keras.Sequential([layer])]),
        Stack,
        lambda layer: Stack(Stack(keras.Sequential([layer]))),
    ],
)
def test_a_model_under_a_mixed_policy_does_not_round_points(wrap, mixed_policy):
    model, expected = wrap(layers.LogMap0(BALL)), np.arctanh(NEAR_THE_RIM.astype("float64"))
    assert_close(model(NEAR_THE_RIM), expected, 1e-5)
    assert_close(model(tensor(NEAR_THE_RIM)), expected, 1e-5)
    assert_close(model.predict(NEAR_THE_RIM, verbose=0), expected, 1e-5)


class Cell(keras.Layer):
    state_size = 2

    def __init__(self):
        super().__init__()
        self.log = layers.LogMap0(BALL)

    def build(self, shape):
        self.log.build(shape)

    def call(self, x, states):
        return self.log(x), states


def test_points_that_another_layer_rounded_are_refused(mixed_policy):
    steps = NEAR_THE_RIM[None]
    for model, x in [
        (keras.Sequential([keras.layers.Flatten(), layers.LogMap0(BALL)]), steps),
        (Stack(keras.layers.Flatten(), keras.Sequential([layers.LogMap0(BALL)])), steps),
        (Stack(keras.layers.Reshape((2, 2)), layers.LogEig()), diagonal(1, 2)[None]),
        (keras.layers.RNN(Cell()), steps),
    ]:
        with pytest.raises(ValueError, match="dtype='float32'"):
            model(x)
    mended = keras.Sequential([keras.layers.Flatten(dtype="float32"), layers.LogMap0(BALL)])
    assert_close(mended(steps), [[3.8002, 0]], 1e-4)


def test_a_subclassed_model_still_casts_what_it_computes_with(mixed_policy):
    class Residual(Stack):
        def call(self, x):
            return self.stack[1](x + self.stack[0](x))

    model = Residual(keras.layers.Dense(2), layers.ExpMap0(BALL))
    assert np.isfinite(array(model(ops.ones((1, 2), "float32")))).all()


@beyond_jax_share
def test_signals_too_small_for_float16():
    x = 1e-13 * np.random.default_rng(0).standard_normal((2, 5, 2)).astype("float32")
    policy = {"dtype": "mixed_float16"}
    assert_same(Stack(layers.Covariance(), **policy)(x), layers.Covariance()(x))
    with pytest.raises(ValueError, match="too small for float16"):
        Stack(keras.layers.Permute((2, 1), **policy), layers.Covariance(), **policy)(x)
