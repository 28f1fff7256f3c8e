"""Train and solve in float32, in a process that has `jax_enable_x64` on."""

import jax
import keras
import numpy as np
from keras import ops

import riemkit
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Hyperboloid, Poincare, SPDAffineInvariant, Sphere, Stiefel
from riemkit.optimizers import RiemannianSGD
from tests.support import assert_close, dtype_of, variable


def step(manifold, shape, rows=None):
    x = manifold.random(shape, seed=0)
    grad = np.random.default_rng(0).standard_normal(shape, "float32")
    w, optimizer = variable(x, manifold), RiemannianSGD(1 / 64, 0.5, stabilize=2)
    optimizer.apply(
        [riemkit.SparseRows(jax.numpy.arange(rows), grad[:rows]) if rows else grad], [w]
    )
    expected = manifold.retr(x[:9], manifold.egrad2rgrad(x[:9], grad[:9]) / -64)
    assert dtype_of(w.value) == "float32"
    assert_close(w.value[:9], expected, 1e-6)


def main():
    assert dtype_of(jax.numpy.arange(2)) == "int64"
    step(Poincare(), (8192, 8))  # In chunks.
    step(Hyperboloid(), (16384, 8))  # By the fused kernel.
    step(Sphere(), (30000, 8), rows=20000)
    step(Stiefel(), (4096, 4, 4))
    step(SPDAffineInvariant(), (100, 3, 3), rows=70)

    model = keras.Sequential([keras.Input((), dtype="int64"), ManifoldEmbedding(8192, 8, Sphere())])
    model.compile(RiemannianSGD(10.0, use_ema=True, ema_momentum=0.1), "mse")
    target = np.tile(np.eye(8, dtype="float32")[0], (4, 1))
    assert model.fit(np.arange(4), target, epochs=30, verbose=0).history["loss"][-1] < 1e-4

    result = riemkit.minimize(lambda x: ops.sum(x), np.float32([1, 0]), Sphere())
    assert_close(result.x, -np.sqrt(0.5), 1e-3)
    mean = riemkit.frechet_mean(Sphere(), np.eye(3, dtype="float32"))
    assert_close(mean, np.sqrt(1 / 3), 1e-5)


if __name__ == "__main__":
    main()
