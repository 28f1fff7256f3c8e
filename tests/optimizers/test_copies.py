"""An optimizer that is copied alone gives each variable its own state, or refuses them."""

import copy
import pickle

import keras
import numpy as np
import pytest

from riemkit.manifolds import Euclidean, Poincare, Sphere
from riemkit.optimizers import LossScaleOptimizer, RiemannianSGD
from tests.support import assert_close, assert_same, only_on, variable


def users_manifold():
    class Local(Sphere):
        pass

    return Local()


def with_state(manifold):
    optimizer = RiemannianSGD(momentum=0.5)
    optimizer.build([variable([0.6, 0.0], manifold, "float32")])
    optimizer.variables[0].assign(3)
    optimizer.variables[-1].assign(np.float32([0, 1]))
    return optimizer


def assert_restores_only_on(pickled, manifold):
    same = pickle.loads(pickled)
    same.build([variable([0.6, 0.0], manifold, "float32")])
    assert int(same.iterations) == 3
    assert_close(same.variables[-1].value, [0, 1])
    for other in (Poincare(-2.0), Euclidean(1)):
        twin = pickle.loads(pickle.dumps(pickle.loads(pickled)))
        with pytest.raises(ValueError, match=rf"is on {type(other).__name__}.* start afresh"):
            twin.build([variable([0.6, 0.0], other, "float32")])
        assert not twin.built


@pytest.mark.parametrize("manifold", [Poincare(), None, users_manifold()], ids=repr)
def test_state_is_not_applied_on_another_manifold(manifold):
    assert_restores_only_on(pickle.dumps(with_state(manifold)), manifold)


def test_state_is_not_applied_to_a_plain_variable():
    twin = pickle.loads(pickle.dumps(with_state(Poincare())))
    with pytest.raises(ValueError, match="is on no manifold"):
        twin.build([variable([0.6, 0.0], dtype="float32")])


def test_in_the_format_of_release_0_1():
    function, (cls, config), (shapes, values, *_) = with_state(Poincare()).__reduce__()
    manifold = keras.saving.serialize_keras_object(Poincare())
    tags = [{"index": 0, "name": "w", "shape": [2], "manifold": manifold}]
    config["manifolds"] = {"names": ["w"], "tags": tags}

    class Old:
        def __reduce__(self):
            return function, (cls, config), (shapes, values)

    assert_restores_only_on(pickle.dumps(Old()), Poincare())


def named(*names, values=(0, 0, 0)):
    return [keras.Variable([float(x)], name=n) for n, x in zip(names, values, strict=False)]


def in_motion(variables):
    """An optimizer whose momenta for `variables` are −1, −4 and −3, where they are too."""
    multipliers = (
        {f"^{variables[1].name}$": 2.0} if variables[0].name != variables[1].name else None
    )
    optimizer = RiemannianSGD(1.0, 0.5, use_ema=True, lr_multipliers=multipliers)
    optimizer.apply([np.full(1, i + 1.0) for i in range(3)], variables)
    return optimizer


@pytest.mark.parametrize(
    ("names", "values", "originals"),
    [
        (["w_2", "w", "w_1"], [-3, -1, -4], [2, 0, 1]),
        (["w_2", "w", "w_1"], [0, 0, 0], [2, 0, 1]),
        (["x", "x", "x"], [-4, -3, -1], [1, 2, 0]),
        (["w", "w_1", "w_2"], [-4, -3, -1], [1, 2, 0]),
        (["w_1", "w_2", "w_10"], [0, 0, 0], [0, 1, 2]),
    ],
    ids=["reordered", "by name", "by value", "numbered otherwise", "renumbered"],
)
def test_each_variable_of_a_copy_keeps_its_own_state(names, values, originals):
    twin = copy.deepcopy(pickle.loads(pickle.dumps(in_motion(named("w", "w_1", "w_2")))))
    variables = named(*names, values=values)
    twin.build(variables)
    averages = [v.numpy().item() for v in twin.variables[3:6]]
    assert_close(averages, np.take([-1, -4, -3], originals))
    twin.apply([np.ones(1)] * 3, variables)
    steps = [v.numpy().item() - x for v, x in zip(variables, values, strict=True)]
    assert_close(steps, np.take([-1.5, -4, -2.5], originals))


@pytest.mark.parametrize("names", [["w_4", "w_3", "w_5"], ["x", "y", "z"], ["w"] * 3, ["w", "w_1"]])
def test_variables_that_a_copy_cannot_recognise_are_refused(names):
    twin, variables = copy.deepcopy(in_motion(named("w", "w_1", "w_2"))), named(*names)
    with pytest.raises(ValueError, match="is a copy of one with state for"):
        twin.apply([np.ones(1)] * len(names), variables)
    assert not any(v.numpy() for v in variables)
    twin.build(named("w", "w_1", "w_2"))
    assert_close(twin.variables[-1].value, -3)


@only_on("tensorflow")
def test_tf_variables_without_names_keep_their_own_state():
    import tensorflow as tf

    variables = [tf.Variable([0.0]) for _ in range(3)]
    twin, others = copy.deepcopy((in_motion(variables), variables))
    tf.function(lambda: twin.apply([np.zeros(1)] * 3, others[::-1]))()
    assert_close([v.numpy().item() for v in others], [-1.5, -3, -4.5])


def test_a_copy_whose_options_call_for_other_state_is_refused():
    twin = copy.deepcopy(with_state(None))
    twin.use_ema = True
    with pytest.raises(ValueError, match="state does not fit"):
        twin.apply([np.ones(2)], [variable([0.6, 0.0], dtype="float32")])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cls", [LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
def test_a_copy_of_a_loss_scaler_has_all_of_its_state(cls):
    variables, scaler = named("a", "b"), cls(RiemannianSGD(1.0, 0.5), 8.0)
    scaler.build(variables)
    for i, each in enumerate(scaler.variables[2:]):
        each.assign(np.full(each.shape, i + 1))
    twin = pickle.loads(pickle.dumps(copy.deepcopy(scaler)))
    assert isinstance(twin, cls)
    assert_close(twin.scale_loss(1.0), 2)
    twin.build(named("a", "b"))
    for a, b in zip(twin.variables, scaler.variables, strict=True):
        assert_same(a.numpy(), b.numpy())


def test_a_loss_scaler_around_a_keras_optimizer_is_copied_as_keras_does():
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    assert type(copy.deepcopy(scaler)) is type(scaler)
