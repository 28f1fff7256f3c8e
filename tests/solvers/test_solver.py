"""A `Solver` as a function: its results, what it compiles, and where it can be called."""

import copy
import functools
import pickle

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import Solver
from riemkit.backend import native
from riemkit.manifolds import Euclidean, Poincare, Sphere
from riemkit.solvers import LBFGS, Method, Solution, Step
from tests.budget import beyond_jax_share, beyond_share, beyond_tensorflow_share, slow_to_compile
from tests.support import (
    BACKEND,
    array,
    assert_close,
    assert_refused,
    compiled,
    dtype_of,
    gradient,
    hessian_product,
    only_on,
    tensor,
    variable,
)

X0, A = np.array([1, 0, 0], "float32"), np.array([2, 3, 6], "float32")
JACOBIAN = (np.eye(3) - np.outer(A, A) / 49) / 7  # That of a / |a|, the nearest point to `a`.


def distance(x, a):
    return ops.sum((x - a) ** 2, axis=-1)


def unit(a):
    return a / np.linalg.norm(a, axis=-1, keepdims=True)


nearest = Solver(distance, Sphere())


def point(a):
    return nearest(X0, a).x


def test_the_solution_is_the_same_from_a_compiled_function():
    eager, traced = nearest(X0, A), compiled(lambda a: nearest(X0, a))(tensor(A))
    for found in (eager, traced):
        assert isinstance(found, Solution)
        assert all(map(ops.is_tensor, found))
        assert_close(found.x, A / 7, atol=1e-5)
        assert_close(found.cost, 36, rtol=1e-6)
        assert found.converged
        assert found.iterations > 0
        assert found.grad_norm <= found.tol
        assert found.message.startswith("Converged")


def test_a_maximum_is_left():
    found = nearest(X0, -3 * X0)
    assert found.converged
    assert_close(found.x, -X0, atol=1e-4)


@beyond_tensorflow_share
@slow_to_compile
def test_new_data_of_one_shape_is_not_traced_again():
    calls = []

    def cost(x, a, options):
        calls.append(1)
        return distance(x, options["scale"] * a)

    solve, random, counts = Solver(cost, Euclidean()), np.random.default_rng(0), set()
    for i in range(20):
        a, scale = random.normal(size=3), float(random.normal())
        given = [a, tensor(a, "float32"), variable(a, dtype="float32")][i % 3]
        assert_close(solve(X0, given, {"scale": scale}).x, scale * a, atol=1e-4)
        counts.add(len(calls))
    assert len(counts) == (20 if BACKEND == "torch" else 1)


@beyond_share
def test_a_new_constant_is_seen():
    solve = Solver(lambda x, a, count: distance(x, ops.sum(a[:count])), Euclidean())
    assert [round(float(solve([0.0], A, count).x[0]), 3) for count in (1, 2, 1)] == [2, 5, 2]


@beyond_share
def test_a_method_of_ones_own():
    class FixedRate(Method):
        def step(self, objective, point, state):
            return Step(objective.trial(point, -0.05 * point.gradient).point)

    assert_close(Solver(distance, Sphere(), FixedRate())(X0, A).x, A / 7, atol=1e-4)


def test_a_solver_that_has_run_can_be_copied_and_pickled():
    nearest(X0, A)
    for twin in (copy.deepcopy(nearest), pickle.loads(pickle.dumps(nearest))):
        assert vars(twin) == vars(Solver(distance, Sphere()))
    solve = pickle.loads(pickle.dumps(Solver(distance, Sphere(), LBFGS(3), 1e-3, 50, True)))
    assert vars(solve) == vars(Solver(distance, Sphere(), LBFGS(3), 1e-3, 50, True))


# Bad input


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cost": 3}, TypeError, "must be a function"),
        ({"method": "newton"}, ValueError, "Unknown `method`"),
        ({"tol": -1}, ValueError, "`tol`"),
        ({"max_iterations": 1.5}, ValueError, "`max_iterations`"),
        ({"manifold": Sphere}, TypeError, "must be a Manifold object"),
        ({"manifold": (Sphere(), Sphere())}, ValueError, "must match"),
        ({"cost": lambda x, a: x * a}, ValueError, "must return a scalar"),
        ({"cost": lambda x, a: ops.sum(a)}, ValueError, "does not depend on x"),
        ({"cost": lambda x, a: {}["mine"]}, KeyError, "mine"),
        ({"batched": True}, ValueError, "first axis of problems"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Solver(**{"cost": distance, "manifold": Sphere()} | options)(X0, A)


def test_a_method_without_a_gradient_is_refused():
    class Blind(Method):
        uses_gradient, step = False, None

    with pytest.raises(ValueError, match="uses the gradient"):
        Solver(distance, Sphere(), Blind())


@beyond_tensorflow_share
def test_a_start_off_the_manifold_is_refused():
    assert_refused(lambda x0: nearest(x0, A).x, tensor(2 * X0), match="`x0` is not on the manifold")
    with pytest.raises(ValueError, match="`x0` is not on the manifold"):
        compiled(lambda a: nearest(2 * X0, a))(tensor(A))


def test_a_symbolic_input_is_refused():
    with pytest.raises(TypeError, match="`call` of a layer"):
        nearest(X0, keras.Input((3,)))


@beyond_share
def test_a_batch_whose_problems_depend_on_each_other_is_refused():
    solve = Solver(lambda x, a: distance(x, a) + ops.mean(x), Sphere(), batched=True)
    with pytest.raises(ValueError, match="its own problem alone"):
        solve(np.tile(X0, (4, 1)), A)


def test_a_tracked_tensor_in_the_closure_or_the_manifold_is_refused():
    with pytest.raises(ValueError, match="Pass it in `args`"):
        gradient(lambda a: Solver(lambda x: distance(x, a), Sphere())(X0).x, A)
    with pytest.raises(ValueError, match="must be constant"):
        gradient(lambda c: Solver(distance, Poincare(c))(X0 / 2, A / 9).x, np.float32(-1))


# Keras


@keras.saving.register_keras_serializable("test_solver")
class Direction(keras.layers.Layer):
    """The direction of `scale * a + bias`. The cost is given one weight, and reads the other."""

    def __init__(self, **options):
        super().__init__(**options)
        self.solve = Solver(self.cost, Sphere(), batched=True)

    def build(self, shape):
        self.scale = self.add_weight((3,), "ones")
        self.bias = self.add_weight((3,), "zeros")

    def cost(self, x, a, scale):
        return distance(x, scale * a + self.bias)

    def call(self, a):
        return self.solve(ops.zeros_like(a) + ops.cast(X0, a.dtype), a, self.scale).x


@functools.cache
def examples():
    a = np.random.default_rng(0).normal(size=(10, 3)).astype("float32")
    return a, unit(a * [1, 2, 3] + [1, 0, -1]).astype("float32")


@pytest.mark.parametrize(
    ("jit_compile", "policy"),
    [
        pytest.param(BACKEND != "torch", "float32", marks=slow_to_compile),
        pytest.param(False, "mixed_float16", marks=[beyond_share, only_on("torch", "tensorflow")]),
        pytest.param(True, "mixed_float16", marks=[beyond_share, only_on("jax")]),
    ],
)
def test_a_layer_trains_as_its_closed_form_does(jit_compile, policy, tmp_path):
    class ClosedForm(Direction):
        def call(self, a):
            return ops.normalize(self.scale * a + self.bias, epsilon=1e-12)

    def trained(layer):
        inputs = keras.Input((3,))
        model = keras.Model(inputs, layer(inputs))
        assert model.output.shape == (None, 3)
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=jit_compile)
        # On TensorFlow a last batch that is short makes the size unknown. JAX would compile twice.
        size = 5 if BACKEND == "jax" else 4
        model.fit(*examples(), batch_size=size, epochs=2, shuffle=False, verbose=0)
        return model

    model, expected = trained(Direction(dtype=policy)), trained(ClosedForm()).get_weights()
    assert dtype_of(model.output) == "float32"
    assert abs(expected[1]).max() > 0.1
    for found, weight in zip(model.get_weights(), expected, strict=True):
        assert_close(found, weight, atol=1e-4 if policy == "float32" else 3e-3)
    model.save(tmp_path / "model.keras")
    if BACKEND == "torch":
        loaded, (a, _) = keras.saving.load_model(tmp_path / "model.keras"), examples()
        assert_close(loaded.predict(a, verbose=0), unit(expected[0] * a + expected[1]), atol=5e-3)


@beyond_share
def test_a_model_in_the_cost_is_built_and_read_anew():
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer="identity")
    solve = Solver(lambda x, a: distance(dense(x[None])[0], a), Euclidean())
    assert_close(solve(X0, A).x, A, atol=1e-4)
    dense.kernel.assign(2 * np.eye(3))
    assert_close(solve(X0, A).x, A / 2, atol=1e-4)


# The backends' own transformations


@only_on("jax")
@pytest.mark.slow
def test_jax_transformations():
    import jax

    many = np.stack([A, -2 * A])
    assert_close(jax.jit(jax.vmap(jax.jacrev(point)))(many), [JACOBIAN, JACOBIAN / 2], atol=1e-5)
    assert_close(jax.grad(jax.jit(lambda a: point(a)[0]))(A), JACOBIAN[0], atol=1e-5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(point)(A)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.hessian(lambda a: nearest(X0, a).cost)(A)
    with pytest.raises(TypeError, match="needs values"):
        jax.jit(lambda a: nearest(X0, a).message)(A)


@only_on("tensorflow")
@pytest.mark.slow
def test_tensorflow_tapes():
    import tensorflow as tf

    a = tf.Variable(A)

    def slope(function):
        with tf.GradientTape() as tape:
            height = function()[0]
        return tape.gradient(height, a)

    assert_close(slope(lambda: point(a)), JACOBIAN[0], atol=1e-5)
    assert_close(slope(tf.function(lambda: point(a))), JACOBIAN[0], atol=1e-5)
    assert_close(tf.function(lambda: slope(lambda: point(a)))(), JACOBIAN[0], atol=1e-5)
    with tf.GradientTape(persistent=True) as tape:
        x = point(a)
    assert_close(tape.jacobian(x, a, experimental_use_pfor=False), JACOBIAN, atol=1e-5)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        hessian_product(lambda a: point(a)[0], tensor(A), tensor(A))
    with pytest.raises(NotImplementedError, match="no forward"):  # noqa: SIM117
        with tf.autodiff.ForwardAccumulator(a, tf.ones(3)):
            point(a)
    with pytest.raises(ValueError, match="Pass it in `args`"):
        slope(lambda: Solver(lambda x: distance(x, a), Sphere())(X0).x)
    with pytest.raises(ValueError, match="may be unknown"):
        tf.function(lambda x0: nearest(x0, A)).get_concrete_function(tf.TensorSpec([None]))


@only_on("tensorflow")
def test_a_custom_gradient_that_tensorflow_drops_is_refused():
    def doubled(a):  # As a Solver does it, whose loops would take a minute to vectorise.
        (value,) = native.calls.compile(lambda a: [2 * a])(a)
        return native.calls.with_pullback(value, [a], lambda _, change, _a: [2 * change])

    many = tensor([A, -A])
    assert_close(ops.vectorized_map(doubled, many), [2 * A, -2 * A])
    assert_close(ops.vectorized_map(ops.grad(lambda a: ops.sum(doubled(a))), many), [[2] * 3] * 2)
    with pytest.raises(LookupError, match="batched=True"):
        gradient(lambda a: ops.vectorized_map(doubled, a), many)


@slow_to_compile
@beyond_jax_share
def test_a_solve_can_be_rematerialised():
    solve = Solver(distance, Euclidean(1), "gradient-descent")  # New, so that it is traced there.
    (found,) = gradient(keras.remat(lambda a: ops.square(solve(X0, a * a).x)), A)
    assert_close(found, 4 * A**3, rtol=1e-4)


@only_on("torch")
def test_torch_transformations():
    import torch

    a, many = tensor(A), tensor([A, -2 * A])
    assert_close(torch.autograd.functional.jacobian(point, a), JACOBIAN, atol=1e-5)
    assert_close(torch.vmap(torch.func.jacrev(point))(many), [JACOBIAN, JACOBIAN / 2], atol=1e-5)
    traced = torch.compile(lambda a: 2 * point(a)[0], backend="aot_eager")
    assert_close(gradient(traced, A)[0], 2 * JACOBIAN[0], atol=1e-5)
    with pytest.raises(NotImplementedError, match="no forward"):
        torch.func.jacfwd(point)(a)
    with pytest.raises(NotImplementedError, match="vectorize"):
        torch.autograd.functional.jacobian(point, a, vectorize=True)


@only_on("torch")
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode", "autocast"])
def test_a_torch_module(mode):
    import torch

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.eye(3))
            self.solve = Solver(lambda x, w, a: -x @ (w @ a), Sphere())

        def forward(self, a):
            return self.solve(X0, self.weight, a).x

    module = copy.deepcopy(Module().to(tensor(A).device))
    context = (
        torch.autocast(tensor(A).device.type) if mode == "autocast" else getattr(torch, mode)()
    )
    with context:
        x = module(tensor(A))
    assert_close(x, A / 7, atol=1e-5)
    assert x.requires_grad == (mode in ("enable_grad", "autocast"))
    module(tensor(A))[0].backward()
    assert_close(array(module.weight.grad), np.outer(JACOBIAN[0], A), atol=1e-5)
