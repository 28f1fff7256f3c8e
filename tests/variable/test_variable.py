import copy

import keras
import numpy as np
import pytest

from riemkit import ManifoldInitializer, OnManifold, assign_to_manifold, get_manifold
from riemkit.manifolds import Euclidean, Grassmannian, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests import oracles
from tests.budget import dtypes
from tests.oracles import FOR_THIS_BACKEND
from tests.support import array, assert_close, assert_same, eps, only_on, variable

_dtype = dtypes(tensorflow="float32", jax="float32")

every_geometry = pytest.mark.parametrize("geometry", FOR_THIS_BACKEND, ids=repr)


def fit(layer, optimizer):
    model = keras.Sequential([keras.Input((5,)), layer])
    model.compile(optimizer, "mse")
    rng = np.random.default_rng(0)
    model.fit(rng.standard_normal((16, 5)), rng.standard_normal((16, 3)), 8, verbose=0)
    return model


@every_geometry
def test_only_points_off_the_manifold_are_projected(geometry, dtype):
    points = geometry.points(np.random.default_rng(0), 3).astype(dtype)
    points[0] *= 20
    w = variable(points, geometry.manifold)
    assert get_manifold(w) == geometry.manifold
    assert geometry.contains(w.numpy(), 10 * eps(dtype))
    assert_same(w.numpy()[1:], points[1:])


def test_plain_unprojected_and_integer_variables():
    w, ids = variable([3.0, 4.0]), keras.Variable([3, 4], dtype="int32", trainable=False)
    assert get_manifold(w) == Euclidean()
    assign_to_manifold(w, Sphere(), project=False)
    assign_to_manifold(ids, Sphere())
    RiemannianAdam().build([w])
    assert get_manifold(w) == get_manifold(ids) == Sphere()
    assert_close([w.numpy(), ids.numpy()], [[3, 4], [3, 4]])


def test_a_variable_can_be_tagged_again():
    w = variable([3.0, 4.0], Sphere())
    assign_to_manifold(w, Poincare(-0.25))
    assert get_manifold(w) == w.constraint.manifold == Poincare(-0.25)


def test_a_shape_that_does_not_fit():
    assign_to_manifold(keras.Variable(np.ones((2, 1), "float32")), Grassmannian())
    w = keras.Variable(np.ones((1, 2), "float32"), name="wide")
    with pytest.raises(ValueError, match=r"Grassmannian.*'wide' has shape \(1, 2\).*n >= p"):
        assign_to_manifold(w, Grassmannian())
    assert get_manifold(w) == Euclidean()
    layer = keras.layers.Dense(3, kernel_constraint=OnManifold(Stiefel()))
    layer.build((None, 2))
    with pytest.raises(ValueError, match=r"kernel' has shape \(2, 3\).*n >= p"):
        RiemannianAdam().build(layer.weights)


def test_other_refusals_change_nothing():
    broken, constrained = variable([np.nan, 2.0]), variable([3.0, 4.0])
    constrained.constraint = keras.constraints.NonNeg()
    for w, message in [(broken, "NaN or infinity"), (constrained, "Remove the constraint")]:
        before = w.numpy()
        with pytest.raises(ValueError, match=message):
            assign_to_manifold(w, Sphere())
        assert get_manifold(w) == Euclidean()
        assert_same(w.numpy(), before)
    with pytest.raises(TypeError, match="`manifold` must be a Manifold object"):
        assign_to_manifold(broken, Sphere)
    with pytest.raises(TypeError, match=r"`var` must be a keras\.Variable"):
        assign_to_manifold(np.ones(2), Sphere())


def test_a_euclidean_tag_keeps_the_other_constraint():
    for optimizer in (keras.optimizers.SGD(1.0), RiemannianSGD(1.0)):
        w = keras.Variable([3.0, 4.0])
        w.constraint = keras.constraints.NonNeg()
        assign_to_manifold(w, Euclidean())
        assign_to_manifold(w, Euclidean(1))
        optimizer.apply([keras.ops.array([5.0, 1.0])], [w])
        assert get_manifold(w) == Euclidean(1)
        assert_close(w.numpy(), [0, 3])
        with pytest.raises(ValueError, match=r"NonNeg.*Remove the constraint"):
            assign_to_manifold(w, Sphere())


def test_the_constraint_is_the_only_record():
    w = variable([3.0, 4.0], Sphere())
    w.constraint = OnManifold(Poincare())
    assert get_manifold(w) == Poincare()
    for other in (None, keras.constraints.NonNeg()):
        with pytest.raises(ValueError, match=r"OnManifold\(Poincare.*Euclidean\(\)\) first"):
            w.constraint = other
    assert get_manifold(w) == Poincare()
    assign_to_manifold(w, Euclidean(1))
    w.constraint = None
    assert get_manifold(w) == Euclidean()


def test_the_manifold_is_fixed_while_an_optimizer_has_state_for_it():
    w, optimizer = keras.Variable([3.0, 4.0], name="late"), RiemannianAdam()
    optimizer.apply([np.zeros(2)], [w])
    with pytest.raises(ValueError, match="already built its state for variable 'late'"):
        assign_to_manifold(w, Sphere())
    with pytest.raises(ValueError, match="already built its state for variable 'late'"):
        w.constraint = OnManifold(Sphere())
    assert_close(w.value, [3.0, 4.0])
    del optimizer
    assign_to_manifold(w, Sphere())
    assert_close(w.value, [0.6, 0.8], 1e-7)


def test_the_same_manifold_can_be_assigned_again():
    w, optimizer = variable([3.0, 4.0], Sphere(), "float32"), RiemannianSGD(1.0)
    optimizer.build([w])
    assign_to_manifold(w, Sphere())
    optimizer.apply([np.array([-0.8, 0.6])], [w])
    assert_close(w.value, np.array([1.4, 0.2]) / 2**0.5, 1e-6)


@pytest.mark.parametrize("scaled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("loaded", [False, True])
def test_compiling_with_a_new_optimizer_frees_the_manifolds_at_once(scaled, loaded):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(RiemannianSGD()) if scaled else RiemannianSGD()

    model = fit(keras.layers.Dense(3), optimizer())
    model = copy.deepcopy(model) if loaded else model
    with pytest.raises(ValueError, match="compile with a new one"):
        assign_to_manifold(model.layers[0].kernel, Sphere())
    model.compile(optimizer(), "mse")
    assign_to_manifold(model.layers[0].kernel, Sphere())
    assert Sphere().check_point_on_manifold(model.layers[0].kernel)


@only_on("tensorflow")
def test_tf_variables():
    import tensorflow as tf

    raw, wrapped = tf.Variable([3.0, 4.0]), keras.Variable([3.0, 4.0])
    assign_to_manifold(raw, Sphere())
    assign_to_manifold(wrapped, Sphere())
    assert get_manifold(raw) == get_manifold(wrapped.value) == Sphere()
    outer = keras.Variable([3.0, 4.0])
    assign_to_manifold(outer.value, Sphere())
    assert get_manifold(outer) == Sphere()
    RiemannianSGD(1.0).apply([np.array([-0.8, 0.6])] * 2, [raw, wrapped.value])
    assert_close([raw.numpy(), wrapped.numpy()], [np.array([1.4, 0.2]) / 2**0.5] * 2, 1e-6)


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adam, RiemannianAdam])
@pytest.mark.parametrize("by_hand", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_optimizer_keeps_a_tagged_weight_on_its_manifold(optimizer, by_hand):
    layer = keras.layers.Dense(3, kernel_constraint=None if by_hand else OnManifold(Stiefel()))
    layer.build((None, 5))
    if by_hand:
        assign_to_manifold(layer.kernel, Stiefel())
    before = array(Stiefel().projx(layer.kernel))
    fit(layer, optimizer(0.1))
    assert_close(layer.kernel.numpy().T @ layer.kernel.numpy(), np.eye(3), 1e-6)
    assert np.abs(layer.kernel.numpy() - before).max() > 0.01


def test_a_riemannian_optimizer_projects_when_it_builds_and_never_calls_the_constraint(monkeypatch):
    monkeypatch.setattr(OnManifold, "__call__", lambda *_: pytest.fail("projected after a step"))
    layer = keras.layers.Dense(3, kernel_constraint=OnManifold(Stiefel()))
    layer.build((None, 5))
    optimizer = RiemannianAdam()
    optimizer.build(layer.weights)
    assert Stiefel().check_point_on_manifold(layer.kernel)
    optimizer.apply([np.ones(w.shape) for w in layer.weights])


@pytest.mark.parametrize("made_in_build", [True, False])
def test_tagging_in_the_build_of_a_nested_layer(made_in_build):
    class Inner(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            if not made_in_build:
                self.kernel = self.add_weight(shape=(5, 3))

        def build(self, shape):
            if made_in_build:
                self.kernel = self.add_weight(shape=(5, 3))
            assign_to_manifold(self.kernel, Stiefel())

        def call(self, x):
            return keras.ops.matmul(x, self.kernel)

    class Outer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def call(self, x):
            return self.inner(x)

    outer = Outer()
    outer(keras.Input((5,)))  # Keras builds `inner` while it infers shapes, without values.
    assert get_manifold(outer.inner.kernel) == Stiefel()
    if not made_in_build:
        RiemannianAdam().build(outer.weights)
    assert Stiefel().check_point_on_manifold(outer.inner.kernel)


def test_weights_that_are_first_built_inside_fit():
    class Tagged(keras.layers.Dense):
        def build(self, shape):
            super().build(shape)
            assign_to_manifold(self.kernel, Stiefel())

    class Model(keras.Model):
        def build(self, shape):  # On TensorFlow, this leaves the layers to the traced step.
            self.first = keras.layers.Dense(
                3, kernel_initializer=start, kernel_constraint=OnManifold(Stiefel())
            )
            self.second = Tagged(3, kernel_initializer=start)
            self.third = keras.layers.Dense(3, kernel_initializer=ManifoldInitializer(Stiefel()))

        def call(self, x):
            return self.first(x) + self.second(x) + self.third(x)

    start, model = keras.initializers.Identity(50.0), Model()
    model.compile(RiemannianSGD(1e-3), lambda _, y: keras.ops.sum(y))
    model.fit(np.ones((1, 5)), np.zeros((1, 3)), verbose=0)
    # The step is that from the projected start, and not one from 50 times as far out.
    oracle, x = oracles.Stiefel("euclidean", "polar"), np.eye(5, 3)
    expected = oracle.retr(x, -1e-3 * oracle.proju(x, np.ones((5, 3))))
    assert_close([model.first.kernel.numpy(), model.second.kernel.numpy()], [expected] * 2, 1e-6)


@every_geometry
def test_initializer(geometry, dtype):
    initializer, shape = ManifoldInitializer(geometry.manifold, seed=3), (3, *geometry.shape)
    points = array(initializer(shape, dtype))
    assert geometry.contains(points, 10 * eps(dtype))
    twin = keras.initializers.get(keras.initializers.serialize(initializer))
    assert_same(twin(shape, dtype), points)
    unseeded = [array(ManifoldInitializer(geometry.manifold)(shape, dtype)) for _ in range(2)]
    assert not np.array_equal(*unseeded)


@only_on("tensorflow", "jax")
def test_a_torch_tensor_is_told_which_backend_it_needs():
    class Parameter:  # All that riemkit looks at, without the seconds that importing torch takes.
        dtype = type("dtype", (), {"__module__": "torch"})()

    for function in (get_manifold, lambda p: assign_to_manifold(p, Sphere()), Sphere().projx):
        with pytest.raises(ImportError, match="needs KERAS_BACKEND=torch"):
            function(Parameter())
