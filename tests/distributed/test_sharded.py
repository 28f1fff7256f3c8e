"""`keras.distribution` on four CPU devices of JAX, against one device."""

import re

import keras
import numpy as np
import pytest
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel, TensorLayout

import riemkit
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Poincare, Sphere
from riemkit.optimizers import RiemannianAdam, RiemannianNovoGrad, RiemannianSGD
from tests.budget import share
from tests.distributed import scenes
from tests.distributed.scenes import ROWS, assert_all_close, fit, network, state_of
from tests.optimizers.table import BY_NAME
from tests.oracles import BY_NAME as GEOMETRIES
from tests.oracles import DISTINCT_CODE
from tests.support import BACKEND, assert_close, only_on, sparse, tensor

on_jax = only_on("jax")
if BACKEND == "jax":
    import jax


def by_rows(shape=(1, 4), devices=None):
    layouts = LayoutMap(DeviceMesh(shape, ["batch", "rows"], devices))
    layouts[".*embeddings"] = ("rows", None)
    return ModelParallel(layout_map=layouts, batch_dim_name="batch")


def rows_on_each_device(variables, count):
    """Of the variables that have `count` rows."""
    tables = [v.value for v in variables if v.shape[:1] == (count,)]
    return [{len(shard.data) for shard in table.addressable_shards} for table in tables]


def assert_copies_agree(variables):
    for variable in variables:
        whole = variable.numpy()
        assert len(variable.value.addressable_shards) == 4
        for shard in variable.value.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


@on_jax
@pytest.mark.parametrize(
    ("distribution", "build", "rows"),
    [
        pytest.param(DataParallel, scenes.normalising_network, ROWS, marks=pytest.mark.slow),
        (lambda: by_rows((2, 2)), network, ROWS // 2),
    ],
    ids=["data", "data-and-rows"],
)
def test_fit_gives_the_result_of_one_device(distribution, build, rows):
    options = {"amsgrad": True, "stabilize": 3, "global_clipnorm": 0.1, "use_ema": True}
    with distribution().scope():
        model = build(RiemannianAdam(0.05, **options))
        start = model.get_weights()
        fit(model)
    assert rows_on_each_device(state_of(model), ROWS) == [{rows}] * 5
    assert_copies_agree(state_of(model))
    alone = build(RiemannianAdam(0.05, **options))
    alone.set_weights(start)
    assert_all_close(state_of(model), state_of(fit(alone)), 1e-5)
    assert (start[0] != alone.get_weights()[0]).any()


@on_jax
@pytest.mark.slow
def test_a_model_saved_on_one_device_resumes_sharded_and_back(tmp_path):
    path, alone = tmp_path / "model.keras", fit(network(RiemannianAdam(0.05)))
    alone.save(path)
    with by_rows().scope():
        model = fit(keras.saving.load_model(path))
        model.save(path)
    assert rows_on_each_device(state_of(model), ROWS) == [{ROWS // 4}] * 3
    assert_all_close(state_of(keras.saving.load_model(path)), state_of(fit(alone)))


@on_jax
@pytest.mark.parametrize(
    "geometry",
    share(
        [g for g in DISTINCT_CODE if g.shape],
        [GEOMETRIES["Product"], GEOMETRIES["SPDAffineInvariant"]],
    ),
    ids=repr,
)
def test_a_sparse_step_follows_the_reference_and_moves_no_table(geometry):
    rng, case, count = np.random.default_rng(0), BY_NAME["adam"], 4 * 101
    start, rows = geometry.points(rng, count), 0.1 * rng.normal(size=(3, *geometry.shape))
    grad = sparse([1, 400, 1], rows)
    with by_rows().scope():
        layer = ManifoldEmbedding(
            count, geometry.shape, geometry.manifold, weights=start, dtype="float64"
        )
        optimizer = case.make(stabilize=1)
        optimizer.apply([grad], layer.weights)
        values = [v.value for v in optimizer.variables], [grad], [layer.embeddings.value]
        program = jax.jit(optimizer.stateless_apply).lower(*values).compile().as_text()
    moved = case.reference(geometry.oracle, start[[1, 400]], [[rows[0] + rows[2], rows[1]]])
    start[[1, 400]] = moved
    assert_close(layer.embeddings.numpy(), start, atol=1e-9)
    assert rows_on_each_device([layer.embeddings, *optimizer.variables], count) == [{101}] * 3
    assert re.search(r"f64\[101,", program)
    assert not re.search(r"f64\[404,|f64\[101,.* all-\w+\(", program)


@on_jax
def test_an_eager_step_reuses_a_sharded_table_and_spares_its_start():
    grad, addresses = sparse([1], np.ones((1, 4), "float32")), []
    with by_rows().scope():
        layer = ManifoldEmbedding(2**18, 4, embeddings_initializer="zeros")
        layer.build()
        table, optimizer = layer.embeddings, RiemannianSGD(1.0)
        held = table.value
        for _ in range(3):
            optimizer.apply([grad], [table])
            addresses.append(table.value.addressable_data(0).unsafe_buffer_pointer())
    assert len(set(addresses)) == 1
    assert_close(held, 0)
    assert_close(table.numpy()[1], -3)


@on_jax
def test_each_device_draws_its_own_rows_of_a_large_table():
    count, traced = 2**18, []  # Keras builds a table of this size in shards.

    class Watched(riemkit.ManifoldInitializer):
        def __call__(self, shape, dtype=None):
            values = super().__call__(shape, dtype)
            traced.append(isinstance(values, jax.core.Tracer))
            return values

    with by_rows().scope():
        layer = ManifoldEmbedding(count, 64, Sphere(), embeddings_initializer=Watched(Sphere()))
        layer.build()
        optimizer = RiemannianAdam()
        optimizer.build(layer.weights)
    assert traced == [True]
    assert rows_on_each_device([*layer.weights, *optimizer.variables], count) == [{count // 4}] * 3
    table = layer.embeddings.numpy()
    assert_close(np.linalg.norm(table, axis=1), 1, atol=1e-6)
    assert len(np.unique(table[:: count // 4], axis=0)) == 4


@on_jax
@pytest.mark.parametrize("is_native", [False, True])
def test_state_is_sharded_only_on_the_axes_that_it_keeps(is_native):
    layout = TensorLayout(["a", "b"], DeviceMesh((2, 2), ["a", "b"]))
    layout = layout.backend_layout if is_native else layout
    point, plain = (keras.Variable("zeros", (8, 4), layout=layout) for _ in range(2))
    riemkit.assign_to_manifold(point, Poincare())
    optimizer = RiemannianNovoGrad()
    optimizer.apply([tensor(np.ones((8, 4)), "float32")] * 2, [point, plain])
    shards = [v.value.addressable_shards[0].data.shape for v in optimizer.variables if v.shape]
    assert shards == [(4, 2), (4, 1), (4, 2), (1, 1)]


@on_jax
@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "rows"), [("Data parallel, on JAX", 1000), ("A table sharded by rows, on JAX", 250)]
)
def test_the_manual(heading, rows):
    model = scenes.run_manual(heading)["model"]
    assert rows_on_each_device(state_of(model), 1000) == [{rows}] * 3


@only_on("tensorflow", "torch")
def test_sharding_is_refused_on_the_other_backends(monkeypatch):
    w, optimizer = keras.Variable([1.0]), RiemannianSGD()
    sharding = by_rows((1, 2), ["cpu:0", "cpu:1"])
    monkeypatch.setattr(keras.distribution, "distribution", lambda: sharding)
    with pytest.raises(NotImplementedError, match="KERAS_BACKEND=jax"):
        optimizer.build([w])
    assert not optimizer.built
