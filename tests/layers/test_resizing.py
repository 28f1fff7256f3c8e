import keras
import numpy as np
import pytest

from riemkit import get_manifold, optimizers
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import ComplexSphere, Euclidean, Hyperboloid, Poincare, Sphere, Stiefel
from riemkit.variable._projection import unchecked_assignments
from tests.budget import beyond_jax_share, jax_share, share, slow_except, slow_to_compile
from tests.layers.test_embedding import fit, model_of
from tests.support import array, assert_close, assert_same, compiled, dtype_of, only_on, tensor

IDS = [0, 5, 1, 4, 2, 3, -1, 4]
TARGETS = np.random.default_rng(0).standard_normal((8, 3)).astype("float32")


def drifted(**options):
    """Four rows near the sphere, which any projection would change."""
    layer = ManifoldEmbedding(4, 3, Sphere(), **options)
    layer.build()
    with unchecked_assignments():
        layer.embeddings.assign(layer.embeddings * 1.008)
    return layer


@pytest.mark.parametrize("dtype", share(["float32", "float64", "bfloat16"], ["float32"]))
@pytest.mark.parametrize(
    ("size", "frozen"), jax_share([(6, None), (6, 4), (4, None), (2, 1)], [(6, None), (6, 4)])
)
def test_the_old_rows_and_arguments_stay(size, frozen, dtype):
    options = {"mask_zero": True, "sparse": True, "embeddings_regularizer": "l2", "name": "words"}
    old = drifted(dtype=dtype, trainable=False, **options)
    before = array(old.embeddings).copy()
    new = old.resized(size, frozen_rows=frozen)
    changes = {"input_dim": size} | ({"frozen_rows": frozen} if frozen else {})
    assert new.built
    assert new.get_config() == old.get_config() | changes
    assert (dtype_of(new.embeddings), new.trainable_weights) == (dtype, [])
    assert_same(new(np.arange(size))[:4], before[:size])
    assert Sphere().check_point_on_manifold(new.embeddings[4:])
    new.trainable = True
    assert [get_manifold(w) for w in new.trainable_weights] == [Sphere()]
    assert new.trainable_weights[0].shape == (size - (frozen or 0), 3)
    new.set_weights([np.ones(w.shape) for w in new.weights])
    assert_same(old.embeddings, before)


@beyond_jax_share
@pytest.mark.parametrize(
    ("manifold", "row"),
    share([(Hyperboloid(), 3), (Stiefel(), (3, 2)), (Euclidean(), 2)], [(Hyperboloid(), 3)]),
    ids=repr,
)
def test_new_points_are_taken_as_they_are_and_a_frozen_table_grows_and_thaws(manifold, row):
    rows = array(manifold.random((6, *np.atleast_1d(row).tolist()), seed=0))
    first = ManifoldEmbedding(3, row, manifold, weights=rows[:3], frozen_rows=1)
    second = first.resized(5, rows[3:5], frozen_rows=3)
    third = second.resized(6, tensor(rows[5:]))
    assert third.frozen_rows == 3
    assert_same(third.embeddings, rows)
    assert_same(third.resized(6, frozen_rows=0).trainable_weights[0], rows)


@beyond_jax_share
def test_new_points_may_be_complex_or_rounded_and_a_constant_table_is_no_obstacle():
    start = keras.initializers.Constant(np.array([[[1.0, 0.0], [0.0, 0.0]]] * 2))
    old = ManifoldEmbedding(2, (2, 2), ComplexSphere(), embeddings_initializer=start)
    old.build()
    assert_close(
        old.resized(3, [[0.6j * 1.001, 0.8 * 1.001]])(np.array(2)), [[0, 0.6], [0.8, 0]], 1e-6
    )


def test_a_users_manifold_and_functions_need_no_registration():
    class Unregistered(Sphere):
        pass

    def penalty(table):
        return 7.0

    def ones(shape, dtype=None):
        return keras.ops.ones(shape, dtype)

    for initializer in (None, ones):
        old = ManifoldEmbedding(
            2,
            4,
            Unregistered(),
            embeddings_initializer=initializer,
            embeddings_regularizer=penalty,
        )
        old.build()
        new = old.resized(3)
        assert (new.manifold, float(new.losses[0])) == (old.manifold, 7.0)
    assert_close(new.embeddings, 0.5, 1e-7)


def test_the_ids_of_a_frozen_table_mean_what_they_do_in_any_other():
    plain = drifted().resized(6)
    frozen = plain.resized(6, frozen_rows=4)
    for ids in (
        tensor([[-1, 0, 3], [4, 5, 4]], "int32"),
        tensor([3, 4], "uint8"),
        tensor([4.0, 1]),
    ):
        assert_same(frozen(ids), plain(ids))
    with pytest.raises(ValueError, match="from 0 to 5"):
        frozen(np.array([6]))
    assert np.isnan(array(compiled(frozen.call)(tensor([6, -2], "int32")))).all()


@only_on("tensorflow")
def test_a_frozen_table_takes_ragged_ids():
    import tensorflow as tf

    layer = drifted().resized(6, frozen_rows=4)
    assert_same(
        layer(tf.ragged.constant([[5], [0, 4]])).flat_values, array(layer.embeddings)[[5, 0, 4]]
    )


OPTIMIZERS = {
    "adam": lambda: optimizers.RiemannianAdam(
        0.1, stabilize=1, weight_decay=0.1, use_ema=True, ema_overwrite_frequency=2
    ),
    "momentum": lambda: optimizers.RiemannianSGD(0.1, momentum=0.9, gradient_accumulation_steps=2),
    "langevin": lambda: optimizers.RiemannianSGLD(0.01),
    "keras": lambda: keras.optimizers.AdamW(0.1, weight_decay=0.1, use_ema=True),
}


@pytest.mark.parametrize("name", slow_except(list(OPTIMIZERS), ["adam"]))
@pytest.mark.filterwarnings("ignore:.*Riemannian")
def test_fit_moves_only_the_new_rows_also_after_loading(name, tmp_path):
    old = drifted(embeddings_regularizer="l2")  # Which makes the gradient dense.
    before, model = array(old.embeddings).copy(), model_of(old.resized(6, frozen_rows=4))

    def assert_trains(model, train):
        start = array(model.layers[0].embeddings)
        train()
        end = array(model.layers[0].embeddings)
        assert_same(end[:4], before)
        assert (np.abs(end - start)[4:].max(axis=1) > 1e-5).all()
        assert_close(np.linalg.norm(end[4:], axis=1), 1, 1e-6)

    assert_trains(model, lambda: fit(model, OPTIMIZERS[name](), IDS, TARGETS, 2))
    if name == "adam":
        model.save(tmp_path / "model.keras")
        model.save_weights(tmp_path / "model.weights.h5")
        loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
        assert_same(loaded.layers[0].embeddings, model.layers[0].embeddings)
        loaded.layers[0].frozen_embeddings.assign(before * 0)
        loaded.load_weights(tmp_path / "model.weights.h5")
        loaded.trainable = True
        assert_trains(loaded, lambda: fit(loaded, optimizers.RiemannianSGD(0.1), IDS, TARGETS, 2))
    assert_same(old.embeddings, before)


@slow_to_compile
def test_new_rows_train_as_in_a_whole_table_which_is_saved_and_leaves_the_old_one_alone(tmp_path):
    old = ManifoldEmbedding(4, 3, Poincare())
    old.build()
    before, whole = array(old.embeddings).copy(), old.resized(6)
    split = whole.resized(6, frozen_rows=4)
    for layer in (split, whole):
        model = model_of(layer)
        fit(model, optimizers.RiemannianAdam(0.1), IDS, TARGETS, 2)
    assert_close(split.embeddings[4:], array(whole.embeddings)[4:], 1e-6)
    assert (array(whole.embeddings)[:4] != before).all()
    assert_same(old.embeddings, before)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_same(loaded.layers[0].embeddings, whole.embeddings)


@only_on("torch")
def test_a_module_trains_only_the_new_rows_and_keeps_them_in_its_state():
    import torch

    from riemkit.torch import RiemannianAdam

    old = drifted(sparse=True)
    module, twin = (torch.nn.Sequential(old.resized(6, frozen_rows=4)) for _ in range(2))
    start = array(module[0].embeddings)
    optimizer = RiemannianAdam(module.parameters(), 0.1, weight_decay=0.1, stabilize=1)
    (module(tensor(IDS)) * tensor(TARGETS)).sum().backward()
    optimizer.step()
    assert_same(module[0].embeddings[:4], old.embeddings)
    assert (array(module[0].embeddings) != start)[4:].all()
    twin[0].frozen_embeddings.assign(start[:4] * 0)
    twin.load_state_dict(module.state_dict())
    assert_same(twin[0].embeddings, module[0].embeddings)


@pytest.mark.parametrize(
    ("arguments", "frozen", "cause"),
    [
        ((0,), None, "input_dim"),
        ((5.5,), None, "input_dim"),
        ((6, np.eye(3)), None, r"`new_points` must have shape \(2, 3\)"),
        ((3, np.eye(3)[:1]), None, r"`new_points` must have shape \(0, 3\)"),
        ((5, [[np.nan, 0, 0]]), None, "`new_points` must be finite"),
        ((6, [[1, 0, 0], [2, 0, 0]]), None, r"`new_points\[1\]` is not on the manifold"),
        ((5, [[1j, 0, 0]]), None, "real float"),
        *(((6,), frozen, "`frozen_rows` must be .* 0 to 5") for frozen in (6, -1, True)),
    ],
)
def test_bad_input_names_its_cause(arguments, frozen, cause):
    with pytest.raises(ValueError, match=cause):
        drifted().resized(*arguments, frozen_rows=frozen)


def test_a_table_without_rows_or_that_is_one_point_is_refused():
    layer = ManifoldEmbedding(4, 2, Stiefel())
    with pytest.raises(ValueError, match="call `build` first"):
        layer.resized(5)
    layer.build()
    for call in (
        lambda: layer.resized(5),
        lambda: ManifoldEmbedding(4, 2, Stiefel(), frozen_rows=1),
    ):
        with pytest.raises(ValueError, match=r"whole table .* is one point"):
            call()
