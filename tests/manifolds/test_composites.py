"""What is particular to `Product` and `Reshaped`."""

import json
import pickle

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import (
    ComplexCircle,
    ComplexEuclidean,
    ComplexSphere,
    ComplexStiefel,
    DoublyStochastic,
    Euclidean,
    Hyperboloid,
    Poincare,
    Product,
    Reshaped,
    Sphere,
    Stiefel,
)
from tests.budget import beyond_share, slow_to_compile
from tests.optimizers.table import each_kind_of_state, slots_of
from tests.support import array, assert_close, assert_same, sparse, tensor, variable

INNER = Product((Poincare(), 2), (Euclidean(), ()))
FACTORS = [(Stiefel(), (3, 2)), (Hyperboloid(), (2, 3)), (Euclidean(1), (2,)), (INNER, (2, 3))]
MIXED = Product(*FACTORS)
NESTED = Product((Sphere(), (2, 3)), (Product(*INNER.factors, weights=[2, 0.5]), 3), weights=[9, 3])
LEAVES = [(Sphere(), np.s_[:3], 9), (Sphere(), np.s_[3:6], 9), (Poincare(), np.s_[6:8], 6)]
LEAVES += [(Euclidean(1), np.s_[8:], 1.5)]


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


@beyond_share
def test_weights_multiply_the_metrics_of_factors():
    x, y = array(NESTED.random((2, 70, 9), "float64", seed=0))
    g = np.random.default_rng(0).standard_normal(x.shape)
    table = sum(w * array(m.dist2(x[:, None, at], y[:, at])) for m, at, w in LEAVES)
    u, dist2 = NESTED.log(x, y), np.diag(table)
    assert_close(NESTED.pairwise_dist(x, y) ** 2, table, 1e-12)
    for square in (NESTED.dist2(x, y), NESTED.dist(x, y) ** 2, NESTED.norm(x, u) ** 2):
        assert_close(square, dist2, 1e-12)
    assert_close(NESTED.inner(x, NESTED.egrad2rgrad(x, g), u), (g * array(u)).sum(-1), 1e-13)
    coordinates = array(NESTED.to_coordinates(x, u))
    assert_close(np.square(coordinates).sum(-1), dist2, 1e-12)
    assert_close(NESTED.from_coordinates(x, coordinates), u, 1e-14)
    mean = array(riemkit.frechet_mean(NESTED, x[:3]))
    for manifold, at, _ in LEAVES:
        assert_close(riemkit.frechet_mean(manifold, x[:3, at]), mean[at], 1e-12)


@beyond_share
@pytest.mark.parametrize("limit", [None, 0.1])
def test_adam_steps_each_factor_by_its_rate_in_the_weighted_metric(limit):
    x = array(NESTED.random(9, "float64", seed=0))
    g, point = np.random.default_rng(0).standard_normal(9), variable(x, NESTED)
    optimizer = riemkit.optimizers.RiemannianAdam(0.125, epsilon=1e-30, max_step_norm=limit)
    optimizer.apply([tensor(g)], [point])
    for manifold, at, weight in LEAVES:  # Each has a quarter of the squared length.
        u, length = manifold.egrad2rgrad(x[at], g[at]), 0.125 if limit is None else limit / 2
        step = array(u / manifold.norm(x[at], u)) * -length / weight**0.5
        assert_close(manifold.retr(x[at], step), point.numpy()[at], 1e-8)


def test_weights_and_axis_are_part_of_the_value():
    queries = Reshaped(Stiefel(), (6, 2, 3), axis=1)
    for manifold in (NESTED, queries):
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(manifold)))
        for twin in (
            keras.saving.deserialize_keras_object(config),
            pickle.loads(pickle.dumps(manifold)),
            eval(repr(manifold)),
        ):
            assert {(twin, twin.static_config())} == {(manifold, manifold.static_config())}
    assert Product(*FACTORS, weights=np.ones(4)) == MIXED
    assert Reshaped(Stiefel(), (6, 2, 3), axis=-2) == queries
    for a, b in [(NESTED, Product(*NESTED.factors)), (queries, Reshaped(Stiefel(), (6, 2, 3)))]:
        assert a != b
        assert a.static_config() != b.static_config()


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


@slow_to_compile
def test_the_kernels_of_attention_stay_orthonormal(tmp_path):
    inputs, attention = keras.Input((4, 8)), keras.layers.MultiHeadAttention(2, 3)
    model = keras.Model(inputs, attention(inputs, inputs))
    for dense in (attention.query_dense, attention.key_dense, attention.value_dense):
        riemkit.assign_to_manifold(dense.kernel, Reshaped(Stiefel(), (8, 2, 3), axis=1))
    wide = Reshaped(Stiefel(), (2, 3, 8), transpose=True)
    riemkit.assign_to_manifold(attention.output_dense.kernel, wide)
    model.compile(riemkit.optimizers.RiemannianAdam(0.05), "mse")
    data = np.random.default_rng(0).standard_normal((2, 8, 4, 8), "float32")
    losses = model.fit(*data, epochs=5, verbose=0).history["loss"]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(*data, epochs=2, verbose=0).history["loss"][-1] < losses[-1] < losses[0]
    for trained in (model, loaded):
        *tall, last = (w.numpy() for w in trained.weights if w.ndim == 3)
        for matrix in (*(kernel.reshape(8, 6) for kernel in tall), last.reshape(6, 8).T):
            assert_close(matrix.T @ matrix, np.eye(6), 1e-6)


@beyond_share
@pytest.mark.parametrize("transpose", [False, True])
def test_the_pair_of_a_complex_number_is_no_part_of_the_matrix(transpose):
    x = np.random.default_rng(0).standard_normal((5, 3, 2, 4, 2))
    vectors = Reshaped(ComplexSphere(), x.shape[1:], transpose, axis=-2)
    expected = x / np.sqrt(np.square(x).sum((1, 4) if transpose else (2, 3, 4), keepdims=True))
    assert vectors.is_complex
    assert_close(vectors.projx(x), expected, 1e-15)
    assert vectors.dim(x.shape) == (8 * 5 if transpose else 3 * 15)
    phases = Reshaped(ComplexCircle(), x.shape[1:], transpose)
    assert_close(phases.projx(x), x / np.linalg.norm(x, axis=-1, keepdims=True), 1e-15)


@beyond_share
@pytest.mark.parametrize(("axis", "transpose"), [(-1, False), (1, True)])
def test_a_complex_kernel_is_projected_on_its_polar_factor(axis, transpose):
    z = np.random.default_rng(0).standard_normal((3, 3, 4, 8, 2)) @ [1, 1j]
    u, _, vh = np.linalg.svd(z.reshape((3, 96) if transpose else (36, 8)), full_matrices=False)
    found = Reshaped(ComplexStiefel(), (3, 3, 4, 8, 2), transpose, axis=axis).projx(z)
    np.testing.assert_allclose(array(found), (u @ vh).reshape(z.shape), atol=1e-14)


def test_join_takes_complex_parts_for_complex_factors():
    product = Product((ComplexEuclidean(), (2, 2)), (Euclidean(), ()))
    assert not product.is_complex
    for part in ([1 + 2j, 3], np.complex64([1 + 2j, 3]), [[1, 2], [3, 0]]):
        assert_same(product.join(part, 5.0), np.float32([1, 2, 3, 0, 5]))
    with pytest.raises(ValueError, match=r"parts\[1\].*real"):
        product.join([1j, 1j], np.complex64(1j))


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
        *(
            (lambda w=w: Product(*INNER.factors, weights=w), ValueError, "`weights`.*2 factors")
            for w in (2.0, [1], [1, 0], [1, -1], [1, np.inf], [1, np.nan], "12", np.ones((2, 1)))
        ),
        *(
            (lambda a=a: Reshaped(Sphere(), (2, 3), axis=a), ValueError, "`axis`.*from -2 to 1")
            for a in (2, -3, 1.0, True, None)
        ),
        (lambda: Reshaped(ComplexSphere(), (3, 4)), ValueError, r"then 2.*\(3, 4, 2\)"),
        (lambda: Reshaped(ComplexSphere(), (3, 4, 2), axis=2), ValueError, r"axis of \(3, 4\)"),
        (lambda: Product((ComplexSphere(), (3, 4))), ValueError, r"\[\.\.\., n, 2\]"),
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
