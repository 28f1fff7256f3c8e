import json

import keras
import numpy as np
import pytest

from riemkit import get_manifold
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Euclidean, Grassmannian, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam
from tests import oracles
from tests.budget import dtypes, share
from tests.optimizers.table import BY_NAME, each_kind_of_state
from tests.oracles import FOR_THIS_BACKEND, ONE_OF_EACH
from tests.support import assert_close, assert_same, dtype_of, eps, only_on, run_python, tensor

_dtype = dtypes(tensorflow="float64", jax="float32")
ROWS = [geometry for geometry in FOR_THIS_BACKEND if geometry.shape]
with_rows = pytest.mark.parametrize("geometry", ROWS, ids=repr)


def model_of(layer):
    return keras.Sequential([keras.Input((), dtype="int32"), layer])


def linear_loss(weights, points):
    """The gradient of a row is the sum of the targets given for it."""
    return keras.ops.sum(weights * points)


def fit(model, optimizer, ids, targets, batch_size, **options):
    model.compile(optimizer, linear_loss, **options)
    model.fit(np.array(ids), targets, batch_size, shuffle=False, verbose=0)


@with_rows
@pytest.mark.parametrize("start", [None, "zeros", "random_uniform", "weights"])
def test_starts_on_the_manifold(geometry, dtype, start):
    shape = (3, *geometry.shape)
    options = (
        {"weights": [np.full(shape, 9.0)]}
        if start == "weights"
        else {"embeddings_initializer": start}
    )
    layer = ManifoldEmbedding(3, geometry.shape, geometry.manifold, dtype=dtype, **options)
    points = layer(tensor([[2, 0]], "int32"))
    assert isinstance(layer, keras.layers.Embedding)
    assert get_manifold(layer.embeddings) == geometry.manifold
    assert geometry.contains(layer.embeddings.numpy(), 10 * eps(dtype))
    assert_same(points, layer.embeddings.numpy()[[[2, 0]]])
    assert layer.compute_output_shape((None, 2)) == (None, 2, *geometry.shape)


FITTED = share(ROWS, [*ONE_OF_EACH[1:], oracles.BY_NAME["SPDAffineInvariant"]])


@pytest.mark.parametrize(
    "geometry",
    [FITTED[0], *(pytest.param(g, marks=pytest.mark.slow) for g in FITTED[1:])],
    ids=repr,
)
def test_fit_equals_the_numpy_reference_and_survives_saving(geometry, tmp_path):
    rng, case = np.random.default_rng(0), BY_NAME["adam"]
    first = geometry.points(rng, 6).astype("float32")
    ids, targets = (
        [1, 4, 1, 0, 4, 0, 2],
        rng.standard_normal((7, *geometry.shape)).astype("float32"),
    )
    model = model_of(ManifoldEmbedding(6, geometry.shape, geometry.manifold, weights=first))
    fit(model, case.make(), ids, targets, batch_size=3)
    history = [[None] * 6 for _ in range(3)]
    for i, (row, target) in enumerate(zip(ids, targets, strict=True)):
        before = history[i // 3][row]
        history[i // 3][row] = target if before is None else before + target
    table = model.layers[0].embeddings.numpy()
    assert_close(table, case.reference(geometry.oracle, first, history), 1e-5 * geometry.unit)
    assert_same(table[[3, 5]], first[[3, 5]])

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False).layers[0]
    assert get_manifold(loaded.embeddings) == geometry.manifold
    assert_same(loaded.embeddings.numpy(), table)


@pytest.mark.slow
@only_on("tensorflow", "jax")
@each_kind_of_state
def test_jit_compile_changes_nothing(case):
    tables = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        model = model_of(ManifoldEmbedding(100, 3, Poincare()))
        fit(
            model,
            case.make(stabilize=2),
            [1, 4, 1, 0, 4],
            np.ones((5, 3)),
            2,
            jit_compile=jit_compile,
        )
        tables.append(model.get_weights()[0])
    assert_close(*tables, 1e-6)


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
def test_fit_clips_the_summed_rows(option):
    model = model_of(ManifoldEmbedding(5, 1, Poincare(), embeddings_initializer="zeros"))
    fit(
        model,
        BY_NAME["sgd"].make(1.0, **{option: 1.0}),
        [1, 4, 1],
        np.array([[1.0], [4.0], [2.0]]),
        3,
    )
    assert_close(model.get_weights()[0].ravel(), np.array([0, -0.6, 0, 0, -0.8]) / 4, 1e-7)


def test_padding_reads_zeros_and_trains_no_row():
    model = model_of(ManifoldEmbedding(5, 3, Sphere()))
    before = model.get_weights()[0]
    assert_close(model.predict(np.array([-1, -1]), verbose=0), 0)
    fit(model, RiemannianAdam(0.1), [-1, -1, 2, -1], np.ones((4, 3)), 4)
    assert np.flatnonzero((model.get_weights()[0] != before).any(axis=1)).tolist() == [2]


@pytest.mark.parametrize(
    "manifold", [Grassmannian(), pytest.param(Stiefel(), marks=pytest.mark.slow)], ids=repr
)
def test_a_table_that_is_one_point(manifold):
    model = model_of(ManifoldEmbedding(20, 3, manifold=manifold))
    before = model.get_weights()[0]
    fit(model, RiemannianAdam(0.1), [1, 4, 1], np.ones((3, 3)), 3)
    assert oracles.Frames().is_point(model.get_weights()[0], 1e-6)
    assert (model.get_weights()[0] != before).all()


def test_weights_given_inside_a_subclassed_model():
    table = np.eye(4, 3, dtype="float32") / 2

    class Model(keras.Model):
        def build(self, shape):
            self.table = ManifoldEmbedding(4, 3, Poincare(), weights=table)

        def call(self, ids):
            return self.table(ids)

    model = Model()
    fit(model, RiemannianAdam(), [3], np.ones((1, 3)), 1)
    assert_same(model.get_weights()[0][:3], table[:3])


def test_configs():
    layer = ManifoldEmbedding(
        9, (4, 2), Stiefel("canonical"), mask_zero=True, embeddings_regularizer="l2"
    )
    config = layer.get_config()
    for twin in (ManifoldEmbedding(**config), ManifoldEmbedding.from_config(config)):
        assert twin.get_config() == config
        assert twin.manifold == Stiefel("canonical")
    assert ManifoldEmbedding(9, 4).manifold == Euclidean()


def test_mask_zero():
    layer = ManifoldEmbedding(5, 3, Poincare(), mask_zero=True)
    model = keras.Sequential([layer, keras.layers.GlobalAveragePooling1D()])
    assert_close(model(tensor([[2, 0, 0]], "int32")), layer.embeddings.numpy()[[2]], 1e-7)


@only_on("tensorflow")
def test_ragged_ids_and_sparse_gradients():
    import tensorflow as tf

    layer = ManifoldEmbedding(5, 3, Poincare())
    with tf.GradientTape() as tape:
        points = layer(tf.ragged.constant([[1, 2], [4]]))
    assert_same(points.flat_values, layer.embeddings.numpy()[[1, 2, 4]])
    assert isinstance(tape.gradient(points.flat_values, layer.embeddings), tf.IndexedSlices)


def test_mixed_precision_leaves_the_table_and_its_output_in_float32():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        layer = ManifoldEmbedding(5, 3, Sphere())
        model = keras.Sequential([keras.Input((), dtype="int32"), layer, keras.layers.Dense(1)])
        model.compile(RiemannianAdam(0.1), "mse")
        before = layer.embeddings.numpy()
        model.fit(np.arange(4), np.zeros(4), epochs=8, verbose=0)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert dtype_of(layer(tensor([1], "int32"))) == "float32"
    assert Sphere().check_point_on_manifold(layer.embeddings)
    assert (layer.embeddings.numpy() != before).any(axis=1).tolist() == [True] * 4 + [False]


def test_lora_and_quantization_are_refused_by_name():
    layer = ManifoldEmbedding(5, 3, Poincare())
    layer.build()
    with pytest.raises(ValueError, match="refuses LoRA"):
        layer.enable_lora(2)
    with pytest.raises(NotImplementedError, match="refuses quantization"):
        layer.quantize("int8")
    with pytest.raises(ValueError, match="refuses quantization"):
        layer.dtype_policy = "int8_from_float32"
    assert_same(layer(tensor([1], "int32")), layer.embeddings.numpy()[[1]])


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((2, 3, Stiefel()), {}, r"`output_dim`\) has shape \(2, 3\).*n >= p"),
        ((5, (2, 0), Sphere()), {}, "`output_dim` must be a positive integer or a tuple"),
        ((5, 3, Sphere()), {"weights": np.ones((5, 2))}, r"`weights` must have shape \(5, 3\)"),
        ((1, 1, Sphere()), {"weights": [[np.nan]]}, "`weights` must be finite"),
        ((5, 3, Sphere()), {"lora_rank": 2}, "refuses LoRA.*`lora_rank`"),
        ((5, 3, Sphere()), {"dtype": "int8_from_float32"}, "refuses quantization"),
        ((5, 3, Sphere()), {"embeddings_constraint": "non_neg"}, "`embeddings_constraint`"),
    ],
)
def test_bad_arguments(args, options, message):
    with pytest.raises(ValueError, match=message):
        ManifoldEmbedding(*args, **options)


@pytest.mark.slow
@only_on("tensorflow", "jax")
def test_an_exported_model_serves_without_riemkit(tmp_path):
    model = model_of(ManifoldEmbedding(5, (3, 2), Stiefel()))
    ids = np.array([4, 0, -1], "int32")
    expected = model.predict(ids, verbose=0)
    model.compile(RiemannianAdam(lr_multipliers={"embeddings": 2.0}), "mse")
    model.optimizer.build(model.trainable_variables)
    model.export(tmp_path / "served", verbose=False)
    script = f"""
import sys
sys.modules["riemkit"] = None
import tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
print(served.serve({ids.tolist()}).numpy().tolist())
"""
    result = run_python("-c", script, tmp_path / "served")
    assert result.returncode == 0, result.stderr
    assert_close(json.loads(result.stdout), expected)
