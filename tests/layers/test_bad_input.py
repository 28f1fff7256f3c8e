import keras
import numpy as np
import pytest

from riemkit import layers
from riemkit.manifolds import DoublyStochastic, Euclidean, Hyperboloid, Poincare, Sphere, Stiefel

BALL = Poincare()


@pytest.mark.parametrize(
    ("layer", "arguments", "shape", "wanted"),
    [
        (layers.ManifoldBatchNorm, [Stiefel()], (2, 3), "n >= p"),
        (layers.ManifoldBatchNorm, [BALL], (), r"\(batch, ..., coordinates\)"),
        (layers.ManifoldBatchNorm, [Euclidean()], (None,), "known number of channels"),
        (layers.SPDBatchNorm, [], (2, 3), "square"),
        (layers.SPDBatchNorm, [], (3,), r"\(batch, ..., rows, columns\)"),
        (layers.FrechetPooling, [BALL], (3,), r"\(batch, steps, ..., coordinates\)"),
        (layers.FrechetPooling, [BALL, -1], (4, 3), "axis -1"),
        (layers.FrechetPooling, [BALL, 0], (4, 3), "axis 0"),
        (layers.ManifoldPrototypes, [2, Sphere()], (None,), "known"),
        (layers.ManifoldPrototypes, [2, Euclidean()], (), "coordinates"),
        (layers.ExpMap0, [BALL], (), "features"),
        (layers.LogMap0, [Hyperboloid()], (1,), "at least 2"),
        (layers.HyperbolicDense, [2, BALL], (None,), "known"),
        (layers.HyperbolicMLR, [2, Hyperboloid()], (1,), "at least 2"),
        (layers.Covariance, [], (3,), "steps, channels"),
        (layers.BiMap, [4], (3, 3), "n >= `units`, 4"),
        (layers.BiMap, [2], (3, 4), "n, n"),
        (layers.ReEig, [], (3,), "n, n"),
        (layers.LogEig, [], (None, None), "known"),
        (layers.OrthogonalDense, [2], (None,), "known"),
        (layers.OrthogonalDense, [2], (), "features"),
        (layers.OrthogonalConv2D, [2, 3], (8, 8, None), "height, width, channels"),
        (layers.OrthogonalConv2D, [2, 3], (8, 8), "height, width, channels"),
        (layers.OrthogonalRNNCell, [2], (3, 3), "features"),
    ],
)
def test_a_wrong_shape_names_the_layer_and_what_it_wants(layer, arguments, shape, wanted):
    layer = layer(*arguments, name="mine")
    states = [[keras.Input((2,))]] if isinstance(layer, layers.OrthogonalRNNCell) else []
    with pytest.raises(ValueError, match=f"{type(layer).__name__} 'mine' needs .*{wanted}"):
        layer(keras.Input(shape), *states)
    assert not layer.built
    assert not layer.weights


def test_a_built_layer_refuses_another_size():
    norm = layers.ManifoldBatchNorm(BALL, axis=1, name="mine")
    norm.build((None, 2, 3))
    for shape in [(2, 1), (1, 3), (2, 2, 3)]:
        with pytest.raises(ValueError, match="mine"):
            norm(keras.Input(shape))


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: layers.BiMap(0), ValueError, "`units`"),
        (lambda: layers.HyperbolicDense(2.5, BALL), ValueError, "`units`"),
        (lambda: layers.HyperbolicMLR(True, BALL), ValueError, "`classes`"),
        (lambda: layers.ManifoldPrototypes(2, BALL, temperature=0), ValueError, "`temperature`"),
        (lambda: layers.ReEig(np.nan), ValueError, "`epsilon`"),
        (lambda: layers.Covariance(1.5), ValueError, "`shrinkage`"),
        (lambda: layers.SPDBatchNorm(momentum=-1), ValueError, "`momentum`"),
        (lambda: layers.FrechetPooling(BALL, (1, 2)), ValueError, "`axis`"),
        (lambda: layers.ExpMap0(Sphere()), TypeError, "Poincare or a Hyperboloid"),
        (lambda: layers.LogMap0(Poincare), TypeError, "Manifold object"),
        (lambda: layers.ExpMap0(Poincare(keras.Variable(-1.0))), ValueError, "curvature"),
        (lambda: layers.FrechetPooling(DoublyStochastic()), NotImplementedError, "log"),
        (lambda: layers.ManifoldBatchNorm(DoublyStochastic()), NotImplementedError, "log"),
        (lambda: layers.ManifoldPrototypes(2, DoublyStochastic()), NotImplementedError, "log"),
        (lambda: layers.OrthogonalDense(2, lora_rank=1), ValueError, "`lora_rank`"),
        (lambda: layers.OrthogonalConv2D(2, 1).enable_lora(1), ValueError, "LoRA"),
        (lambda: layers.OrthogonalDense(2).quantize("int8"), NotImplementedError, "quantization"),
        (lambda: layers.BiMap(2, dtype="int8_from_float32"), ValueError, "quantization"),
        (lambda: layers.Covariance()(np.ones((1, 2, 2), "complex64")), ValueError, "real float"),
        (lambda: layers.LogEig(dtype="int32"), ValueError, "`dtype`"),
        (
            lambda: layers.OrthogonalRNNCell(2, recurrent_constraint="unit_norm"),
            ValueError,
            "`recurrent_constraint`",
        ),
    ],
)
def test_a_bad_argument_names_its_cause(make, error, cause):
    with pytest.raises(error, match=cause):
        make()
