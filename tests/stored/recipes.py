"""What a user might store, written with public names alone, so that any release can run it.

The stored pickles name this module and its classes, and the stored values follow from these
arguments. So add to this file, but change nothing in it.
"""

import functools

import keras
import numpy as np
from keras import ops

import riemkit
from riemkit import layers, manifolds, optimizers
from riemkit.manifolds import Euclidean, Grassmannian, Hyperboloid, Poincare, Sphere, Stiefel


@keras.saving.register_keras_serializable(package="stored")
class FixedSum(manifolds.Manifold):
    """A user's manifold: the vectors whose entries add up to `total`."""

    ndims = 1

    def __init__(self, total=0.0):
        self.total = total

    def projx(self, x):
        return self.proju(x, x) + self.total / x.shape[-1]

    def proju(self, x, u):
        return u - ops.mean(u, axis=-1, keepdims=True)


@keras.saving.register_keras_serializable(package="stored")
class Adamax(optimizers.RiemannianOptimizer):
    """A user's rule, as the manual of 0.1 writes it."""

    beta_1 = optimizers.Hyperparameter("[0, 1)")
    beta_2 = optimizers.Hyperparameter("[0, 1)")

    def __init__(self, learning_rate=1e-3, beta_1=0.9, beta_2=0.999, **options):
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2 = beta_1, beta_2

    def slots(self):
        return {"momentum": optimizers.TangentSlot(), "peak": optimizers.ScalarSlot()}

    def rule(self, grad, state, at):
        momentum = at.average(state["momentum"], grad, self.beta_1)
        peak = ops.maximum(self.beta_2 * state["peak"], at.norm(grad))
        rate = at.rate / (1 - self.beta_1**at.count)
        return -rate * momentum / (peak + 1e-7), {"momentum": momentum, "peak": peak}


@keras.saving.register_keras_serializable(package="stored")
class Network(keras.Model):
    """A user's model, whose layers get other automatic names when it is loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = layers.ManifoldEmbedding(12, 3, FixedSum(1.0))
        self.block = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
        self.head = keras.layers.Dense(2)

    def build(self, shape):
        self.table.build()
        self.block.build((None, 3))
        self.head.build((None, 3))

    def call(self, ids):
        return self.head(self.block(self.table(ids)))


def numbers(*shape, seed=0):
    """Fixed float32 values. NumPy promises the stream of `RandomState`."""
    return np.random.RandomState(seed).uniform(-0.5, 0.5, shape).astype("float32")


# Each manifold, with the shape of a point.
MANIFOLDS = {
    "Cholesky": (manifolds.Cholesky(), (3, 3)),
    "DoublyStochastic": (manifolds.DoublyStochastic(), (3, 3)),
    "Euclidean": (Euclidean(2), (3, 2)),
    "FixedSum": (FixedSum(2.0), (3,)),
    "Grassmannian": (Grassmannian(), (3, 2)),
    "Hyperboloid": (Hyperboloid(-0.5), (3,)),
    "Poincare": (Poincare(-2.0), (3,)),
    "Positive": (manifolds.Positive(), (3,)),
    "Product": (manifolds.Product((Sphere(), (2, 3)), (Poincare(-0.5), (2,))), (8,)),
    "Reshaped": (manifolds.Reshaped(Stiefel(), (2, 3), transpose=True), (2, 3)),
    "SPDAffineInvariant": (manifolds.SPDAffineInvariant(), (3, 3)),
    "SPDBuresWasserstein": (manifolds.SPDBuresWasserstein(), (3, 3)),
    "SPDLogCholesky": (manifolds.SPDLogCholesky(), (3, 3)),
    "SPDLogEuclidean": (manifolds.SPDLogEuclidean(), (3, 3)),
    "Simplex": (manifolds.Simplex(), (3,)),
    "SpecialEuclidean": (manifolds.SpecialEuclidean(0.5), (3, 3)),
    "SpecialOrthogonal": (manifolds.SpecialOrthogonal(), (3, 3)),
    "Sphere": (Sphere(), (3,)),
    "Stiefel": (Stiefel("canonical", "qr"), (3, 2)),
}


def _optimizer(cls, **arguments):
    shared = {"stabilize": 2, "max_step_norm": 0.3, "lr_multipliers": {"plain": 0.5}}
    return functools.partial(cls, 0.125, weight_decay=0.25, **shared, **arguments)


OPTIMIZERS = {
    "RiemannianAdadelta": _optimizer(optimizers.RiemannianAdadelta, rho=0.8, epsilon=0.1),
    "RiemannianAdagrad": _optimizer(optimizers.RiemannianAdagrad, initial_accumulator_value=0.3),
    "RiemannianAdam": _optimizer(optimizers.RiemannianAdam, beta_1=0.7, amsgrad=True, use_ema=True),
    "RiemannianLARS": _optimizer(optimizers.RiemannianLARS, momentum=0.7, trust_coefficient=0.5),
    "RiemannianNovoGrad": _optimizer(optimizers.RiemannianNovoGrad, beta_1=0.7, amsgrad=True),
    "RiemannianRMSprop": _optimizer(optimizers.RiemannianRMSprop, momentum=0.3, centered=True),
    "RiemannianSGD": _optimizer(optimizers.RiemannianSGD, momentum=0.8, nesterov=True),
    "Adamax": _optimizer(Adamax, beta_1=0.5),
}


def variables(tagged=True):
    """A variable on the sphere, or one that could be, and a plain one."""
    point = keras.Variable([0.6, 0.0, 0.8], name="point")
    if tagged:
        riemkit.assign_to_manifold(point, Sphere())
    return [point, keras.Variable([1.0, -2.0], name="plain")]


def step(optimizer, variables, seed):
    """Apply fixed gradients, and return the new values."""
    optimizer.apply([numbers(*v.shape, seed=seed) for v in variables], variables)
    return [v.numpy() for v in variables]


_BALL = Poincare(-0.5)
_VECTORS = numbers(2, 4, 3)
_MATRICES = _VECTORS.transpose(0, 2, 1) @ _VECTORS + np.eye(3, dtype="float32") / 4
# A function that makes each layer, and its input.
LAYERS = {
    "BiMap": (lambda: layers.BiMap(2), _MATRICES),
    "Covariance": (lambda: layers.Covariance(0.2, center=False), _VECTORS),
    "ExpMap0": (lambda: layers.ExpMap0(Hyperboloid(-2.0)), _VECTORS),
    "FrechetPooling": (lambda: layers.FrechetPooling(Euclidean(1), axis=1), _VECTORS),
    "HyperbolicDense": (lambda: layers.HyperbolicDense(2, _BALL, "tanh"), _VECTORS),
    "HyperbolicMLR": (lambda: layers.HyperbolicMLR(2, _BALL), _VECTORS),
    "LogEig": (layers.LogEig, _MATRICES),
    "LogMap0": (lambda: layers.LogMap0(_BALL), _VECTORS),
    "ManifoldBatchNorm": (lambda: layers.ManifoldBatchNorm(_BALL, scale=True), _VECTORS),
    "ManifoldEmbedding": (lambda: layers.ManifoldEmbedding(4, (3, 2), Stiefel()), np.array([3, 1])),
    "ManifoldPrototypes": (lambda: layers.ManifoldPrototypes(2, _BALL, squared=True), _VECTORS),
    "OrthogonalConv2D": (lambda: layers.OrthogonalConv2D(2, 2), _VECTORS[..., None]),
    "OrthogonalDense": (lambda: layers.OrthogonalDense(2, "tanh"), _VECTORS),
    "OrthogonalRNNCell": (lambda: keras.layers.RNN(layers.OrthogonalRNNCell(2)), _VECTORS),
    "ReEig": (lambda: layers.ReEig(0.5), _MATRICES),
    "SPDBatchNorm": (lambda: layers.SPDBatchNorm(momentum=0.5), _MATRICES),
}

# Small objects that hold no tensor.
VALUES = {
    "OnManifold": riemkit.OnManifold(Stiefel("canonical", "qr")),
    "ManifoldInitializer": riemkit.ManifoldInitializer(Sphere(), seed=3),
    "TangentSlot": optimizers.TangentSlot(),
    "ScalarSlot": optimizers.ScalarSlot(0.5),
    "Check": riemkit.solvers.Check(2.0, True),
    "SparseRows": riemkit.SparseRows([1, 4], [[1.0], [2.0]]),
}


def functional():
    """Every way to tag a weight, symbolic nodes, and the options that keep state of their own."""
    ids = keras.Input((), dtype="int32")
    x = _BALL.log0(layers.ManifoldEmbedding(12, 4, _BALL, name="table")(ids))
    x = keras.layers.Dense(
        4,
        kernel_constraint=riemkit.OnManifold(Stiefel()),
        kernel_initializer=riemkit.ManifoldInitializer(Stiefel(), seed=1),
        name="frame",
    )(x)
    x = keras.layers.Reshape((2, 2))(x)
    x = riemkit.numerics.sym_logm(ops.matmul(x, ops.transpose(x, (0, 2, 1))) + np.eye(2, dtype="f"))
    head = keras.layers.Dense(2, name="head")
    model = keras.Model(ids, head(keras.layers.Flatten()(x)))
    riemkit.assign_to_manifold(head.kernel, Sphere())
    optimizer = optimizers.RiemannianAdam(
        0.05,
        weight_decay=0.5,
        use_ema=True,
        gradient_accumulation_steps=3,
        lr_multipliers={"table": 0.5},
    )
    optimizer.exclude_from_weight_decay([head.bias])
    model.compile(optimizer, "mse")
    return model


def subclassed():
    """A user's model, manifold and rule, under riemkit's loss scaler."""
    model = Network()
    model.build((None,))
    riemkit.assign_to_manifold(model.block.layers[1].kernel, FixedSum(0.5))
    model.compile(optimizers.LossScaleOptimizer(Adamax(0.05, 0.5), 8.0, 3), "mse")
    return model


def sequential():
    """A frozen layer, and a Euclidean tag beside another constraint, under Keras's loss scaler."""
    table = layers.ManifoldEmbedding(12, 3, Sphere(), trainable=False)
    head = keras.layers.Dense(2, kernel_constraint=keras.constraints.NonNeg())
    model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(3), head])
    riemkit.assign_to_manifold(model.layers[1].kernel, Sphere())
    riemkit.assign_to_manifold(head.kernel, Euclidean(2))
    inner = optimizers.RiemannianRMSprop(0.05, momentum=0.5)
    model.compile(keras.optimizers.LossScaleOptimizer(inner, 8.0, 3), "mse")
    return model


MODELS = {make.__name__: make for make in (functional, subclassed, sequential)}


def fit(model):
    """Take two steps, and return the weights."""
    ids = np.arange(16) * 5 % 12
    model.fit(ids, numbers(16, 2), batch_size=8, shuffle=False, verbose=0)
    return model.get_weights()


def checkpoint():
    """Raw TensorFlow variables and their optimizer."""
    import tensorflow as tf

    point, plain = tf.Variable([3.0, 0.0, 4.0]), tf.Variable([1.0, -2.0], name="plain")
    riemkit.assign_to_manifold(point, Sphere())
    return tf.train.Checkpoint(point=point, plain=plain, optimizer=OPTIMIZERS["RiemannianAdam"]())


def results():
    """The results of a single problem, of a batch, and of a problem in a dict."""
    start = np.array([0.6, 0.0, 0.8], "float32")

    def height(x):
        return x[..., 0]

    solve = functools.partial(riemkit.minimize, method="gradient-descent", max_iterations=3)
    return {
        "single": solve(height, start, Sphere()),
        "batched": solve(height, np.stack([start, -start]), Sphere(), batched=True),
        "dict": solve(lambda x: height(x["a"]), {"a": start}, {"a": Sphere()}),
    }


def arrays_of(result):
    """All the numbers of a result."""
    scalars = result.cost, result.grad_norm, result.iterations, result.converged, result.tol
    history = result.history["cost"], result.history["grad_norm"]
    return [*keras.tree.flatten(result.x), *map(np.array, scalars + history)]
