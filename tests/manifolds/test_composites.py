"""What is particular to `Product` and `Reshaped`."""

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import (
    DoublyStochastic,
    Euclidean,
    Hyperboloid,
    Poincare,
    Product,
    Reshaped,
    Sphere,
    Stiefel,
)
from tests.budget import slow_to_compile
from tests.optimizers.table import each_kind_of_state, slots_of
from tests.support import array, assert_close, assert_same, sparse, variable

INNER = Product((Poincare(), 2), (Euclidean(), ()))
FACTORS = [(Stiefel(), (3, 2)), (Hyperboloid(), (2, 3)), (Euclidean(1), (2,)), (INNER, (2, 3))]
MIXED = Product(*FACTORS)


def test_split_and_join():
    x = np.arange(60, dtype="float32").reshape(3, 20)
    parts = MIXED.split(x)
    assert [tuple(part.shape) for part in parts] == [(3, *shape) for _, shape in FACTORS]
    assert_same(parts[1], x[:, 6:12].reshape(3, 2, 3))
    assert_same(MIXED.join(*parts), x)
    assert_same(MIXED.join(parts), x)
    assert_same(INNER.join([[1.0, 2.0], [3.0, 4.0]], 5.0), np.float32([[1, 2, 5], [3, 4, 5]]))
    single = Product((Sphere(), 2))
    assert_same(single.join([1.0, 0.0]), single.join(single.split([1.0, 0.0])))


def test_split_and_join_in_a_model_that_saves(tmp_path):
    inputs = keras.Input((3,))
    ball, number = INNER.split(inputs)
    keras.Model(inputs, INNER.join(-ball, number)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(np.float32([[1, 2, 3]])), [[-1, -2, 3]])


@slow_to_compile
@each_kind_of_state
def test_factors_train_as_they_would_in_variables_of_their_own(case):
    rng, x = np.random.default_rng(0), array(MIXED.random((5, 20), "float64", seed=0))

    def leaves(a):
        *others, last = map(array, MIXED.split(a))
        return [*others, *map(array, INNER.split(last))]

    manifolds = [m for m, _ in (*FACTORS[:-1], *INNER.factors)]
    whole, parts = variable(x, MIXED), list(map(variable, leaves(x), manifolds))
    together, apart = case.make(), case.make()
    for grad in rng.standard_normal((3, 3, 20)):
        together.apply([sparse([1, 4, 1], grad)], [whole])
        apart.apply([sparse([1, 4, 1], part) for part in leaves(grad)], parts)
    for actual, expected in zip(leaves(whole), parts, strict=True):
        assert_close(actual, expected.numpy(), 1e-13)
    assert {slot.shape for slot in slots_of(together)} == {(5, 20), (5, 1 + 2 + 1 + 2 * 2)}


def test_second_moments_of_factors_survive_saving(tmp_path):
    layer = riemkit.layers.ManifoldEmbedding(4, 3, INNER)
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    model.compile(riemkit.optimizers.RiemannianAdam(), "mse")
    model.fit(np.arange(4), np.ones((4, 3), "float32"), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [slot.shape for slot in slots_of(loaded.optimizer)] == [(4, 3), (4, 2)]
    for pair in zip(slots_of(loaded.optimizer), slots_of(model.optimizer), strict=True):
        assert_same(*pair)


@slow_to_compile
def test_a_convolution_kernel_and_a_wide_one_stay_orthonormal():
    filters, wide = Reshaped(Stiefel(), (2, 2, 3, 4)), Reshaped(Stiefel(), (4, 9), transpose=True)
    convolution = keras.layers.Conv2D(4, 2, kernel_constraint=riemkit.OnManifold(filters))
    dense = keras.layers.Dense(9, kernel_constraint=riemkit.OnManifold(wide))
    model = keras.Sequential([keras.Input((2, 2, 3)), convolution, keras.layers.Flatten(), dense])
    model.compile(riemkit.optimizers.RiemannianAdam(0.1), "mse")
    rng = np.random.default_rng(0)
    data = rng.standard_normal((8, 2, 2, 3), "float32"), rng.standard_normal((8, 9), "float32")
    losses = model.fit(*data, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    for matrix in (convolution.kernel.numpy().reshape(12, 4), dense.kernel.numpy().T):
        assert_close(matrix.T @ matrix, np.eye(4), 1e-6)


def test_a_geometry_of_vectors_takes_the_rows_or_the_columns():
    x = np.random.default_rng(0).standard_normal((5, 2, 3, 4))
    columns = Reshaped(Sphere(), (2, 3, 4), transpose=True)
    points = array(columns.projx(x))
    assert_close(np.square(points).sum(axis=(1, 2)), 1, 1e-15)
    assert_close(np.square(array(Reshaped(Sphere(), (2, 3, 4)).projx(x))).sum(axis=3), 1, 1e-15)
    angles = np.arccos(np.einsum("aijk,bijk->abk", points[:2], points[2:]))
    assert_close(
        columns.pairwise_dist(points[:2], points[2:]), np.linalg.norm(angles, axis=2), 1e-13
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Product(), ValueError, "at least one factor"),
        (lambda: Product(Sphere()), TypeError, r"a pair \(manifold, shape\)"),
        (lambda: Product([(Sphere(), 3)] * 2), TypeError, "Each argument"),
        (lambda: Product((Sphere, 3)), TypeError, "must be a Manifold object"),
        (lambda: Product((Sphere(), (0,))), ValueError, "`shape` must be positive integers"),
        (lambda: Product((Stiefel(), (2, 3))), ValueError, r"Stiefel.*\(2, 3\).*n >= p"),
        (lambda: INNER.projx(np.ones(4)), ValueError, r"Product.*\(4,\).*last axis of 3"),
        (lambda: INNER.join(np.ones(2)), ValueError, "needs 2 parts; got 1"),
        (lambda: INNER.join(np.ones(3), 1.0), ValueError, r"parts\[0\].*must end in \(2,\)"),
        (lambda: INNER.join(np.ones((2, 2)), np.ones(3)), ValueError, "must broadcast"),
        (lambda: Reshaped(Stiefel(), (4, 9)), ValueError, r"transpose=False.*\(4, 9\).*n >= p"),
        (lambda: Reshaped(Stiefel(), (-1, 2)), ValueError, "`shape` must be positive integers"),
        (lambda: Reshaped(Stiefel(), (3, 2)).projx(np.ones(6)), ValueError, r"ends in \(3, 2\)"),
        (
            lambda: Product((DoublyStochastic(), (1, 1))).dist([1.0], [1.0]),
            NotImplementedError,
            r"DoublyStochastic\(\) has no algorithm",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
