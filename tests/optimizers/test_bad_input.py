"""Bad arguments and gradients raise an error that names the cause, and change nothing."""

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import Sphere
from riemkit.optimizers import RiemannianAdam
from tests.optimizers.table import each_family
from tests.support import assert_same, variable

NAN = float("nan")
BAD_VALUES = {
    "learning_rate": [-0.1, NAN, np.inf],
    "beta_1": [1.0, -0.1, "0.9"],
    "beta_2": [1.0, -0.1, NAN],
    "rho": [1.5, -0.1],
    "momentum": [1.5, -0.1],
    "epsilon": [-1e-7, NAN],
    "initial_accumulator_value": [-0.1],
    "trust_coefficient": [0.0, -1.0],
    "max_step_norm": [0.0, -1.0, NAN, "1"],
    "stabilize": [0, 2.5, True],
    "lr_multipliers": [0.5, ["a"], {1: 2.0}, {"(": 2.0}, {"a": -1.0}, {"a": NAN}, {"a": "2"}],
}


@each_family
def test_bad_arguments(case):
    for name in BAD_VALUES.keys() & case.cls().get_config().keys():
        for value in BAD_VALUES[name]:
            with pytest.raises(ValueError, match=f"`{name}"):
                case.cls(**{name: value})
            if name != "stabilize":
                with pytest.raises(ValueError, match=f"`{name}"):
                    setattr(case.cls(), name, value)
    with pytest.raises(ValueError, match=r"not recognized.*stabilise"):
        case.cls(stabilise=3)
    if not case.namesake:
        with pytest.raises(ValueError, match=r"`weight_decay` must be a number in \[0, inf\)"):
            case.cls(weight_decay=-0.1)


def test_a_negative_schedule_is_refused_also_where_the_step_is_compiled():
    schedule = keras.optimizers.schedules.ExponentialDecay(-0.1, 9, 0.5)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(RiemannianAdam(schedule), "mse")
    before, message = model.get_weights()[0], r"`learning_rate` must be a number in \[0, inf\)"
    with pytest.raises(ValueError, match=message):
        model.fit(np.ones((1, 2)), np.ones(1), verbose=0)
    assert_same(model.get_weights()[0], before)
    with pytest.raises(ValueError, match=message):
        RiemannianAdam().learning_rate = schedule


def test_a_rate_that_decays_to_a_rounding_error_below_zero_is_no_error():
    w = variable([1.0], dtype="float32")
    RiemannianAdam(lambda: -9e-10).apply([np.ones(1)], [w])
    assert w.numpy() == 1
    optimizer = RiemannianAdam()
    optimizer.learning_rate = -9e-10
    assert RiemannianAdam.from_config(optimizer.get_config()).learning_rate.numpy() == 0


ONES = [np.ones(2), np.ones(3)]


@each_family
@pytest.mark.parametrize("is_built", [False, True], ids=["first step", "built"])
@pytest.mark.parametrize(
    ("grads", "settings", "message"),
    [
        ([np.ones(2), np.ones(1)], {}, r"must have shape \(3,\); got \(1,\)"),
        ([np.ones(2), riemkit.SparseRows([0], np.ones((1, 2)))], {}, r"must have shape \(1,\)"),
        ([np.ones(2)], {}, "one gradient for each of the 2 variables"),
        ([None, None], {}, "No gradients"),
        (ONES, {"learning_rate": lambda: -0.5}, "`learning_rate` must be a number in"),
        (ONES, {"lr_multipliers": {"kernl": 2.0}}, r"'kernl'.*matches none.*\['variable"),
    ],
    ids=["shape", "rows", "count", "none", "rate", "key"],
)
def test_a_bad_step_changes_nothing(case, is_built, grads, settings, message):
    variables, optimizer = [variable(np.ones(n), dtype="float32") for n in (2, 3)], case.make()
    variables[0].constraint = riemkit.OnManifold(Sphere())  # Building projects it.
    if is_built:
        optimizer.build(variables)
    for name, value in settings.items():
        setattr(optimizer, name, value)
    before = [v.numpy() for v in variables + optimizer.variables]
    with pytest.raises(ValueError, match=message):
        optimizer.apply(grads, variables)
    for v, value in zip(variables + optimizer.variables, before, strict=True):
        assert_same(v.numpy(), value)


def test_a_variable_given_twice():
    w = variable(np.ones(2), dtype="float32")
    with pytest.raises(ValueError, match="is given twice"):
        RiemannianAdam().apply([np.ones(2)] * 2, [w, w])
