"""Inside Keras's loss scaler, riemkit's, and Keras's `MultiOptimizer`."""

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import Poincare, Sphere
from riemkit.optimizers import LossScaleOptimizer, RiemannianAdam, RiemannianSGD
from tests.budget import slow_except
from tests.optimizers.table import backend_families
from tests.support import BACKEND, assert_close, compiled, sparse, tensor, variable


def model_with(optimizer):
    layer = keras.layers.Dense(2, kernel_initializer="ones", bias_initializer="ones", name="dense")
    model = keras.Sequential([keras.Input((2,)), layer], name="model")
    riemkit.assign_to_manifold(layer.kernel, Sphere())
    model.compile(optimizer, lambda _, y: y[:, 0] / 128)
    return model


def fit(model, x):
    model.fit(np.array(x), np.zeros(len(x)), batch_size=1, shuffle=False, verbose=0)
    return np.vstack(model.get_weights())


def by_hand(optimizer, x):
    """The steps of `fit` on the model above, whose gradients do not depend on its weights."""
    variables = [variable(np.ones((2, 2)), Sphere(), "float32"), variable([1, 1], None, "float32")]
    for row in x:
        optimizer.apply([np.outer(row, [1 / 128, 0]), np.array([1 / 128, 0])], variables)
    return np.vstack([v.numpy() for v in variables])


GOOD, BAD = [[1.0, 0.5], [-0.5, 2.0]], [[np.inf, 0.0]]


@backend_families
def test_mixed_precision_scales_the_loss_and_skips_a_step_whole(case):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = model_with(case.make())
    finally:
        keras.mixed_precision.set_global_policy("float32")
    ends = fit(model, GOOD[:1] + BAD + GOOD[1:])
    assert model.optimizer.dynamic_scale.numpy() == 2.0**14
    assert model.optimizer.skipped_points is model.optimizer.inner_optimizer.skipped_points
    assert int(model.optimizer.skipped_points) == 0
    assert not hasattr(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "skipped_points"
    )
    assert_close(ends, by_hand(case.make(), GOOD), 1e-6)


def test_a_fit_whose_steps_were_all_skipped_has_no_average_to_write_back():
    model = model_with(keras.optimizers.LossScaleOptimizer(RiemannianAdam(use_ema=True)))
    before = np.vstack(model.get_weights())
    assert_close(fit(model, BAD), before)


def test_multi_optimizer():
    inner = {".*kernel": RiemannianAdam(0.1)}
    parts = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.1), inner)
    ends = fit(model_with(keras.optimizers.MultiOptimizer(parts)), GOOD)
    assert_close(ends, by_hand(RiemannianAdam(0.1), GOOD), 1e-5)


def native_rows(ids, values):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tensor(values), tensor(ids))
    if BACKEND == "torch":
        import torch

        return torch.sparse_coo_tensor([ids], values, (100, 3), check_invariants=True)
    return riemkit.SparseRows(ids, values)


@pytest.mark.parametrize("way", slow_except(["apply", "native", "compiled"], ["native"]))
def test_riemkits_loss_scaler_takes_sparse_gradients(way):
    tables = [variable(np.zeros((100, 3)), Poincare(), "float32") for _ in range(2)]
    plain = RiemannianSGD(0.1, momentum=0.5)
    optimizer = LossScaleOptimizer(RiemannianSGD(0.1, 0.5), 4.0, dynamic_growth_steps=2)
    optimizer.build(tables[:1])
    everything, step = tables[:1] + optimizer.variables, compiled(optimizer.stateless_apply)
    scales, ids, values = [], [1, 4, 1], np.arange(9, dtype="float32").reshape(3, 3) / 8
    for size in (1, np.inf, 1, 1, 1):
        grad = (native_rows if way == "native" else sparse)(
            ids, (values + 1) * size * float(optimizer.dynamic_scale.numpy())
        )
        if way == "compiled":
            now = [v.value for v in everything]
            new_tables, new_state = step(now[1:], [grad], now[:1])
            for v, value in zip(everything, new_tables + new_state, strict=True):
                v.assign(value)
        else:
            optimizer.apply([grad])
        if size == 1:
            plain.apply([sparse(ids, values + 1)], tables[1:])
        scales.append(optimizer.dynamic_scale.numpy())
    assert scales == [4, 2, 2, 4, 4]
    assert_close(tables[0].value, tables[1].numpy(), 1e-7)


def test_riemkits_loss_scaler_fits_and_saves(tmp_path):
    model = model_with(LossScaleOptimizer(RiemannianAdam(0.1)))
    assert_close(fit(model, GOOD + BAD), by_hand(RiemannianAdam(0.1), GOOD), 1e-6)
    model.compile(model.optimizer, "mse")
    model.save(tmp_path / "model.keras")
    optimizer = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert type(optimizer) is LossScaleOptimizer
    assert (int(optimizer.iterations), optimizer.dynamic_scale.numpy()) == (2, 2.0**14)
    with pytest.raises(TypeError, match="must be a Riemannian optimizer"):
        LossScaleOptimizer(keras.optimizers.SGD())


def test_riemkits_loss_scaler_and_bad_input():
    table = keras.Variable([[3.0, 4.0]], name="table")
    table.constraint = riemkit.OnManifold(Sphere())
    optimizer = LossScaleOptimizer(RiemannianSGD(lr_multipliers={"tabel": 2.0}), 8.0)
    for grad, variables, message in [
        (np.ones((1, 2)), None, "does not know its variables"),
        (np.full(3, np.nan), [table], "must have shape"),
        (np.ones((1, 2)), [table], "matches none"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply([grad], variables)
    assert_close(table.value, [[3, 4]])
    optimizer.inner_optimizer.lr_multipliers = None
    optimizer.apply([riemkit.SparseRows([-1], np.full((1, 2), np.nan))], iter([table]))
    assert [v.numpy() for v in optimizer.variables[2:5]] == [1, 8, 1]
