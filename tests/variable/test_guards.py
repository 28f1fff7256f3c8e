"""What Keras does to a weight outside an optimizer leaves it on its manifold, or is refused."""

import copy
import pickle

import keras
import numpy as np
import pytest

from riemkit import OnManifold, SparseRows, assign_to_manifold, get_manifold
from riemkit.backend.keras_internals import assign_unchecked
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Euclidean, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests.budget import share, slow_to_compile
from tests.oracles import GEOMETRIES, ONE_OF_EACH
from tests.support import BACKEND, assert_close, assert_same, eps, only_on, tensor, variable

OFF, ON = np.float32([[3, 4], [0.6, 0.8], [0, -2]]), np.float32([[0.6, 0.8], [0.6, 0.8], [0, -1]])


def model_of(layer, *shape, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), layer])


def by_assignment():
    model = model_of(keras.layers.Embedding(3, 2), dtype="int32")
    assign_to_manifold(model.weights[0], Sphere())
    return model


TABLES = {
    "assigned": by_assignment,
    "constrained": lambda: model_of(
        keras.layers.Embedding(3, 2, embeddings_constraint=OnManifold(Sphere())), dtype="int32"
    ),
    "own layer": lambda: model_of(ManifoldEmbedding(3, 2, Sphere()), dtype="int32"),
}


@pytest.mark.parametrize("geometry", share(GEOMETRIES, ONE_OF_EACH), ids=repr)
def test_assign_projects_the_points_that_are_off_and_no_others(geometry):
    rng = np.random.default_rng(0)
    w = variable(geometry.points(rng, 3), geometry.manifold, "float32")
    points = geometry.points(rng, 3).astype("float32")
    points[0] = -20 * points[0] + 0.1
    w.assign(points)
    assert geometry.contains(w.numpy(), 10 * eps("float32"))
    assert_same(w.numpy()[1:], points[1:])


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=repr)
@only_on("torch")
def test_momentum_from_before_an_assignment_keeps_the_new_points_on_the_manifold(geometry):
    rng = np.random.default_rng(0)
    w, optimizer = variable(geometry.points(rng, 3), geometry.manifold), RiemannianAdam(0.1)
    for _ in range(2):
        w.assign(geometry.points(rng, 3))
        optimizer.apply([rng.standard_normal(w.shape)], [w])
    assert geometry.contains(w.numpy(), 100 * eps("float64"))


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("way", ["set_weights", "load_weights", "assign_add", "set_state_tree"])
@pytest.mark.parametrize("table", TABLES)
def test_values_from_outside_are_projected_without_a_step(table, way, is_built, tmp_path):
    model = TABLES[table]()
    if is_built:
        model.compile(RiemannianAdam(), "mse")
        model.optimizer.build(model.trainable_variables)
    model.trainable = False
    if way == "set_weights":
        model.set_weights([OFF])
    elif way == "assign_add":
        model.weights[0].assign_add(OFF - model.weights[0].numpy())
    elif way == "set_state_tree":
        model.set_state_tree({"non_trainable_variables": {model.weights[0].path: OFF}})
    else:
        source = TABLES[table]()
        assign_unchecked(source.weights[0], OFF)
        source.save_weights(tmp_path / "source.weights.h5")
        model.optimizer = None
        model.load_weights(tmp_path / "source.weights.h5")
    assert_close(model(np.arange(3)), ON, 3e-7)


def test_a_value_that_is_not_finite_is_refused_before_any_is_set():
    layer = keras.layers.Dense(2, bias_constraint=OnManifold(Sphere()))
    layer.build((None, 3))
    before = layer.get_weights()
    with pytest.raises(ValueError, match=r"bias' holds NaN or infinity.*Sphere"):
        layer.set_weights([OFF, np.float32([np.inf, 0])])
    with pytest.raises(ValueError, match="not compatible with provided weight shape"):
        layer.set_weights([before[0], np.ones(3)])
    for a, b in zip(layer.get_weights(), before, strict=True):
        assert_same(a, b)
    plain = variable([1.0], Euclidean())
    plain.assign([np.nan])
    assert np.isnan(plain.numpy())


@only_on("tensorflow", "jax")
def test_an_assignment_in_compiled_code():
    w, value = variable(ON, Sphere()), tensor([[3, 4], [np.inf, 0], [0, -1]], "float32")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.function(lambda x: w.assign(x), jit_compile=True)(value)
        result = w.numpy()
    else:
        import jax

        def assigned(x):
            with keras.StatelessScope():
                w.assign(x)
                return w.value

        result = np.asarray(jax.jit(assigned)(value))
    assert_close(result[::2], ON[::2], 1e-7)
    assert np.isnan(result[1]).all()


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_constrained_weight_starts_on_its_manifold(is_deferred):
    layer = keras.layers.Dense(2, kernel_constraint=OnManifold(Stiefel()), trainable=False)
    with keras.StatelessScope() if is_deferred else keras.name_scope("eager"):
        layer.build((None, 3))
    assert_close(layer.kernel.numpy().T @ layer.kernel.numpy(), np.eye(2), 1e-6)
    if BACKEND == "tensorflow":
        assert get_manifold(layer.kernel.value) == Stiefel()


@pytest.mark.parametrize("way", ["apply", pytest.param("fit", marks=slow_to_compile)])
def test_a_loaded_model_keeps_its_values_until_it_is_trained(way):
    model = TABLES["constrained"]()
    model.compile(RiemannianSGD(0.1), "mse")
    model.optimizer.build(model.trainable_variables)
    assign_unchecked(model.weights[0], OFF)  # As release 0.1 could save it.
    model = pickle.loads(pickle.dumps(model))
    assert_same(model.weights[0], OFF)
    if way == "fit":
        model.fit(np.array([1]), ON[1:2], verbose=0)
    else:
        model.optimizer.apply([SparseRows([1], np.zeros((1, 2)))])
    assert_close(model.weights[0], ON, 3e-7)


@slow_to_compile
@pytest.mark.parametrize("optimizer", [RiemannianSGD, keras.optimizers.SGD])
def test_training_does_not_pay_for_the_check_of_assignments(optimizer, monkeypatch):
    model = TABLES["own layer"]()
    model.compile(optimizer(), "mse")
    model.optimizer.build(model.trainable_variables)
    monkeypatch.setattr(Sphere, "check_each_point", lambda *_: pytest.fail("checked a step"))
    for _ in range(2):
        model.train_on_batch(np.arange(3), ON)


LAYERS = {
    "Dense": (lambda: keras.layers.Dense(4), (None, 4)),
    "EinsumDense": (lambda: keras.layers.EinsumDense("ab,bc->ac", 4), (None, 4)),
    "Conv1D": (lambda: keras.layers.Conv1D(4, 2), (None, 5, 3)),
    "Embedding": (lambda: keras.layers.Embedding(5, 4), (None,)),
}


def built(name):
    make, shape = LAYERS[name]
    layer = make()
    layer.build(shape)
    return layer, layer.weights[0]


@pytest.mark.parametrize("name", LAYERS)
def test_lora_is_refused_before_and_after_tagging(name):
    layer, kernel = built(name)
    assign_to_manifold(kernel, Sphere())
    with pytest.raises(ValueError, match=r"LoRA would take .* off Sphere.*Euclidean"):
        layer.enable_lora(2)
    assert kernel.trainable
    assert not layer.lora_enabled
    assign_to_manifold(kernel, Euclidean())
    layer.enable_lora(2)
    with pytest.raises(ValueError, match="LoRA adds a low-rank term"):
        assign_to_manifold(kernel, Sphere())
    with pytest.raises(ValueError, match="LoRA adds a low-rank term"):
        kernel.constraint = OnManifold(Sphere())
    with pytest.raises(TypeError, match="under LoRA"):
        assign_to_manifold(layer.embeddings if name == "Embedding" else layer.kernel, Sphere())


def test_lora_beside_a_tagged_bias():
    layer, _ = built("Dense")
    assign_to_manifold(layer.bias, Sphere())
    layer.enable_lora(2)
    assert get_manifold(copy.deepcopy(layer).bias) == Sphere()


def test_tagged_lora_factors_add_nothing_to_the_kernel_that_is_loaded():
    (layer, _), store = built("Dense"), {}
    layer.enable_lora(2)
    for factor in (layer.lora_kernel_a, layer.lora_kernel_b):
        assign_to_manifold(factor, Sphere())
    before = layer.kernel
    layer.save_own_variables(store)
    layer.load_own_variables(store)
    assert_same(layer.kernel, before)


@pytest.mark.parametrize("name", ["Dense", "EinsumDense", "Embedding"])
def test_quantization_is_refused(name):
    layer, kernel = built(name)
    assign_to_manifold(kernel, Sphere())
    with pytest.raises(NotImplementedError, match=r"Quantization would take .* off Sphere"):
        layer.quantize("int8")
    assert layer.weights[0] is kernel
    assert layer.quantization_mode is None


def test_a_model_quantizes_its_other_layers():
    model = model_of(keras.layers.Dense(4, kernel_constraint=OnManifold(Stiefel())), 4)
    model.add(keras.layers.Dense(4))
    with pytest.warns(UserWarning, match=model.layers[0].name):
        model.quantize("int8", verbose=False)
    assert [layer.quantization_mode for layer in model.layers] == [None, "int8"]


def test_the_value_of_a_constrained_weight_takes_the_riemannian_step_or_is_refused():
    kernel = TABLES["constrained"]().weights[0]
    kernel.assign(ON)
    grad = np.float32([[-0.8, 0.6], [0, 0], [0, 5]])
    if BACKEND == "tensorflow":
        RiemannianSGD(1.0).apply([grad], [kernel.value])
        assert_close(kernel, [np.array([1.4, 0.2]) / 2**0.5, *ON[1:]], 1e-6)
        return
    with pytest.raises(TypeError, match=r"not its `\.value`"):
        RiemannianSGD(1.0).apply([grad], [kernel.value])
    with pytest.raises(TypeError, match=r"not its `\.value`"):
        RiemannianSGD(1.0).build([kernel.value])


@only_on("tensorflow")
def test_assignments_to_a_tf_variable():
    import tensorflow as tf

    w = tf.Variable(ON[::-1])
    assign_to_manifold(w, Sphere())
    for assign in (
        lambda: w.assign(value=OFF),
        lambda: w.assign_add(OFF - ON, read_value=False),
        tf.function(lambda: w.assign_sub(delta=-2 * ON)),
    ):
        assign()
        assert_close(w.numpy(), ON, 3e-7)


def test_geometry_sees_a_weight_before_a_mixed_policy_rounds_it():
    class Depth(keras.layers.Layer):
        def build(self, shape):
            start = keras.initializers.Constant([0.999, 0])
            self.point = self.add_weight((2,), start, constraint=OnManifold(Poincare()))

        def call(self, x):
            return Poincare().dist(x, self.point)

    depth = Depth(dtype="mixed_bfloat16")(np.zeros(2, "float32"))
    assert_close(keras.ops.cast(depth, "float32"), 2 * np.arctanh(0.999), rtol=2.0**-8)
