"""Every layer against its formula: values, derivatives, and the awkward inputs."""

import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit import layers
from riemkit.manifolds import Hyperboloid, Poincare
from tests.budget import beyond_jax_share, dtypes, jax_share, share, slow_except
from tests.layers import formulas
from tests.layers.table import BALL, CASES, ELSEWHERE, FOR_THIS_BACKEND, ONE_OF_EACH, SHEET, SPD
from tests.support import BACKEND, array, assert_close, compiled, dtype_of, gradient, tensor

dtype = dtypes(tensorflow="float64", jax="float64")
WITHOUT_A_MEAN = [
    c for c in FOR_THIS_BACKEND if "BatchNorm" not in repr(c) and "Pooling" not in repr(c)
]


def pullback(layer):
    """From the input, a cotangent and the weights to the output and the gradients of them all."""
    options = {"training": True} if isinstance(layer, layers.ManifoldBatchNorm) else {}
    state = [tensor(variable.numpy()) for variable in layer.non_trainable_variables]

    def output(x, *weights):
        return layer.stateless_call(list(weights), state, x, **options)[0]

    def both(cotangent, *arguments):
        places = tuple(range(len(arguments)))
        grads = ops.grad(lambda *a: ops.sum(output(*a) * cotangent), places)(*arguments)
        return output(*arguments), *grads

    run = compiled(both) if BACKEND == "jax" else both  # There eager calls are the slower.
    return lambda *arguments: [array(y) for y in run(*(tensor(a, layer.dtype) for a in arguments))]


def test_the_table_has_every_layer():
    assert {repr(c).split("-")[0] for c in ONE_OF_EACH} == {*layers.__all__} - ELSEWHERE


@pytest.mark.parametrize(
    "case", slow_except(jax_share(FOR_THIS_BACKEND, WITHOUT_A_MEAN), WITHOUT_A_MEAN), ids=repr
)
def test_values_and_gradients_equal_the_formula_and_stay_finite_at_zero(case, dtype):
    rng = np.random.default_rng(0)
    layer, x = case.built(rng, dtype), case.inputs(rng)
    arguments = [x, *(weight.numpy().astype("float64") for weight in layer.trainable_weights)]
    expected, run = case.expected(*arguments), pullback(layer)
    cotangent = rng.standard_normal(expected.shape)
    actual, *grads = run(cotangent, *arguments)
    assert actual.dtype == dtype
    assert layer.compute_output_shape((None, *case.shape)) == (None, *expected.shape[1:])
    assert_close(actual, expected, {"float32": 2e-5, "float64": 1e-11}[dtype])

    manifolds = [case.geometry.manifold, *map(riemkit.get_manifold, layer.trainable_weights)]
    for i, (manifold, grad) in enumerate(zip(manifolds, grads, strict=True)):
        u, step = array(manifold.proju(arguments[i], rng.standard_normal(grad.shape))), 1e-6
        ahead, behind = (
            case.expected(*arguments[:i], arguments[i] + t * u, *arguments[i + 1 :])
            for t in (step, -step)
        )
        difference = np.sum((ahead - behind) * cotangent) / (2 * step)
        tolerance = {"float32": 2e-4, "float64": 2e-7}[dtype]
        assert_close(np.sum(grad * u), difference, tolerance, tolerance)

    some = np.arange(len(x)).reshape(-1, *[1] * len(case.shape)) % 2
    for awkward in (0 * x, some * x, 0 * x + x[0]):
        assert all(np.isfinite(y).all() for y in run(cotangent, awkward, *arguments[1:]))


@pytest.mark.parametrize(
    "case", [c for c in share(CASES, ONE_OF_EACH[:4]) if c.geometry in (BALL, SHEET)], ids=repr
)
@beyond_jax_share
def test_float32_gradients_stay_finite_at_the_rim_and_beyond(case):
    rng = np.random.default_rng(0)
    layer, manifold = case.built(rng, "float32"), case.geometry.manifold
    weights, run = [weight.numpy() for weight in layer.trainable_weights], pullback(layer)
    cotangent = rng.standard_normal(layer.compute_output_shape((4, *case.shape)))
    far = 1e5 * case.inputs(rng)
    for x in (far, 1e25 * far):
        rim = array(manifold.projx(x.astype("float32")))
        for each in [rim] if case.geometry is BALL else [rim, x]:  # The ball refuses `x`.
            assert all(np.isfinite(y).all() for y in run(cotangent, each, *weights))


@pytest.mark.parametrize("manifold", [Poincare(), Hyperboloid()], ids=repr)
@beyond_jax_share
def test_float32_logits_are_right_at_the_rim(manifold):
    rng, ball = np.random.default_rng(0), formulas.Ball(1.0)
    x, offsets = (
        np.array([ball.exp0(depth * u / np.linalg.norm(u)) for u in rng.standard_normal((3, 4))])
        for depth in (6, 3)
    )
    space = ball if manifold == Poincare() else formulas.Sheet(1.0)
    if space is not ball:
        x, offsets = (array(Poincare().to_hyperboloid(z)) for z in (x, offsets))
    layer = layers.HyperbolicMLR(3, manifold, offsets_initializer=lambda *_, **__: offsets)
    actual = layer(tensor(x, "float32"))
    x, offsets = (
        array(manifold.projx(z.astype("float32").astype("float64"))) for z in (x, offsets)
    )
    kernel = layer.kernel.numpy().astype("float64")
    assert_close(actual, [formulas.hyperbolic_mlr(space, z, kernel, offsets) for z in x], 0, 1e-5)


def test_a_zero_normal_has_a_gradient():
    layer = layers.HyperbolicMLR(1, Poincare(), kernel_initializer="zeros")
    layer.build((None, 2))
    logits, _, kernel, _ = pullback(layer)([[1.0]], [[0.01, 0.0]], *layer.get_weights())
    assert_close(logits, 0.0)
    assert_close(kernel, [[0.04], [0.0]], 1e-5)


@pytest.mark.parametrize("values", [(2, 2, 2), (0.1, 0.1, 2), (0, 0, 0), (0.2, 3, 3), (-1, 0, 2)])
@beyond_jax_share
def test_derivatives_are_right_at_repeated_and_clamped_eigenvalues(values):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((3, 3)))[0]
    x, u, w = basis * values @ basis.T, *(a + a.T for a in rng.standard_normal((2, 3, 3)))
    both = [layers.ReEig(0.5, dtype="float64"), layers.LogEig(dtype="float64")]
    (grad,) = gradient(lambda x: both[1](both[0](x)) * tensor(w), x[None])
    ahead, behind = (formulas.log_eig(formulas.re_eig(x + t * u, 0.5)) for t in (1e-6, -1e-6))
    assert_close(np.sum(grad * u), np.sum((ahead - behind) * w) / 2e-6, 1e-7)


@beyond_jax_share
def test_log_eig_keeps_small_eigenvalues_and_floors_only_those_of_padding():
    diagonals = np.array([[1e-20, 1], [0, 1], [-1, 4], [0, 0], [np.nan, 1]], "float32")
    mask = tensor([True, False, False, True, True])
    actual = array(layers.LogEig()(diagonals[:, None] * np.eye(2, dtype="float32"), mask=mask))
    floors = [[1e-20, 1], [2.0**-23, 1], [2.0**-21, 4], [1e-30, 1e-30]]
    assert_close(actual[:4].diagonal(0, 1, 2), np.log(floors), 1e-5)
    assert np.isnan(actual[4]).all()


@beyond_jax_share
def test_a_covariance_is_definite_for_short_silent_and_integer_recordings():
    x = np.random.default_rng(0).integers(-9, 9, (3, 2, 5)) * np.array([1, 1, 0])[:, None, None]
    actual = layers.Covariance()(x)
    assert dtype_of(actual) == "float32"
    assert SPD.contains(array(actual), 0)
    assert_close(actual[:2], [formulas.covariance(one, 0.01) for one in x[:2]], 1e-5)
    assert_close(layers.Covariance()(x[:, :1]), np.tile(1e-15 * np.eye(5), (3, 1, 1)), 0, 1e-6)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 4), (2, 2, 3, 5), (1, 2, 2, 7)], ids=str)
@pytest.mark.parametrize("initializer", [None, "he_normal"])
@beyond_jax_share
def test_a_kernel_starts_with_orthonormal_columns_or_rows(shape, initializer):
    *window, inputs, outputs = shape
    if window:
        layer = layers.OrthogonalConv2D(outputs, window, kernel_initializer=initializer)
    else:
        layer = layers.OrthogonalDense(outputs, kernel_initializer=initializer)
    layer.build((None, *window, inputs))
    sizes = np.linalg.svd(layer.kernel.numpy().reshape(-1, outputs), compute_uv=False)
    assert_close(sizes, 1.0, 2e-6)
    assert riemkit.get_manifold(layer.kernel).check_point_on_manifold(layer.kernel)


@beyond_jax_share
def test_the_cell_keeps_the_length_of_its_state_and_drops_inputs_only_in_training():
    cell = layers.OrthogonalRNNCell(4, dropout=0.5, recurrent_dropout=0.5, seed=0)
    x, state = ops.zeros((32, 3)), ops.ones((32, 4))
    assert_close(ops.norm(cell(x, state)[1], axis=-1), 2.0, 1e-5)
    assert len(np.unique(array(ops.norm(cell(x, [state], training=True)[0], axis=-1)).round(3))) > 2
    assert len(np.unique(array(cell(x + 1, [0 * state], training=True)[0]), axis=0)) > 2
    (grad,) = gradient(lambda h: cell(x, [h])[0], np.zeros((32, 4), "float32"))
    assert_close(grad[0], cell.recurrent_kernel.numpy().sum(axis=1), 1e-6)


def test_a_float64_array_keeps_its_bits():
    x = np.array([[[1 + 1e-12]]])
    assert_close(layers.BiMap(1, dtype="float64")(x), x, 1e-15)
