"""On plain variables, each optimizer is its Keras namesake."""

import inspect

import keras
import numpy as np
import pytest

from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests.optimizers.table import each_class, every_optimizer
from tests.support import assert_close, assert_same, tensor, variable

SHAPES = [(4, 3), (5,), ()]


def train(optimizer, dtype="float32", prepare=None, steps=20):
    rng = np.random.default_rng(0)
    variables = [variable(rng.standard_normal(shape), dtype=dtype) for shape in SHAPES]
    if prepare:
        prepare(optimizer, variables)
    for _ in range(steps):
        grads = [tensor(rng.standard_normal(shape), dtype) for shape in SHAPES]
        with no_grad():
            optimizer.apply_gradients(zip(grads, variables, strict=True))
    optimizer.finalize_variable_values(variables)
    return np.concatenate([v.numpy().ravel() for v in variables] + [[int(optimizer.iterations)]])


def no_grad():
    """Keras's own optimizers need this on PyTorch."""
    if keras.backend.backend() != "torch":
        return keras.name_scope("step")
    import torch

    return torch.no_grad()


@every_optimizer
def test_three_variables_share_one_step_count(case, dtype):
    # Keras rounds its hyperparameters to float32 even for float64 variables.
    assert_close(train(case.make(), dtype), train(case.make_namesake(), dtype), 1e-5)


@each_class
@pytest.mark.parametrize(
    "options",
    [
        {"rate": keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5)},
        {"rate": lambda: 0.03},
        {"weight_decay": 0.3},
        {"clipnorm": 1.5},
        {"clipvalue": 0.5},
        {"global_clipnorm": 3.5},
        {"loss_scale_factor": 8.0},
        {"use_ema": True, "ema_momentum": 0.8},
        {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
        {"gradient_accumulation_steps": 3, "weight_decay": 0.3, "clipnorm": 1.0},
        {"gradient_accumulation_steps": 3, "use_ema": True, "ema_overwrite_frequency": 2},
    ],
    ids="-".join,
)
def test_keras_options(case, options):
    assert_close(train(case.make(**options)), train(case.make_namesake(**options)), 1e-5)


@each_class
def test_constraints_and_exclusions_from_decay(case):
    def prepare(optimizer, variables):
        variables[0].constraint = keras.constraints.NonNeg()
        optimizer.exclude_from_weight_decay([variables[1]])

    results = (
        train(make(weight_decay=0.3), prepare=prepare) for make in (case.make, case.make_namesake)
    )
    assert_close(*results, 1e-5)


@each_class
def test_variables_that_their_gradient_overwrites(case):
    def prepare(optimizer, variables):
        variables[1].overwrite_with_gradient = True

    assert_close(
        train(case.make(), prepare=prepare), train(case.make_namesake(), prepare=prepare), 1e-5
    )


@each_class
def test_loss_scale_optimizer(case):
    weights = []
    for make in (case.make, case.make_namesake):
        layer = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((2,)), layer])
        model.compile(keras.optimizers.LossScaleOptimizer(make(), 4.0), "mse")
        x = np.array([[1.0, 0.5], [np.inf, 0.0], [-0.5, 2.0]])  # The second step is skipped whole.
        model.fit(x, np.zeros(3), batch_size=1, shuffle=False, verbose=0)
        weights.append(layer.kernel.numpy())
    assert_close(*weights, 1e-5)


@each_class
def test_defaults_and_positional_arguments_are_the_namesakes(case):
    theirs = list(inspect.signature(case.namesake.__init__).parameters.values())[1:-1]
    ours = list(inspect.signature(case.cls.__init__).parameters.values())[1:-2]
    assert [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in theirs]
    assert [p.default for p in ours[:-1]] == [p.default for p in theirs[:-1]]  # All but `name`.
    assert case.cls().get_config().keys() == case.namesake().get_config().keys() | {"stabilize"}


def test_settings_changed_between_steps_take_effect():
    w, optimizer = variable([0.0], dtype="float32"), RiemannianSGD(1.0, momentum=0.5)
    optimizer.apply([tensor([1.0], "float32")], [w])
    optimizer.learning_rate, optimizer.momentum = 2.0, 0.25
    optimizer.apply([tensor([1.0], "float32")], [w])
    assert_close(w.value, [-1 - 2.25])


def test_a_setting_that_needs_state_cannot_be_turned_on_late():
    optimizer = RiemannianSGD()
    optimizer.build([variable([0.0], dtype="float32")])
    optimizer.momentum = 0.9
    with pytest.raises(ValueError, match=r"now call for \['momentum'\]"):
        optimizer.apply([np.ones(1)])


def test_a_missing_gradient_leaves_its_variable_alone():
    a, b = variable([1.0], dtype="float32"), variable([1.0], dtype="float32")
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        RiemannianSGD(0.5, weight_decay=1.0).apply([None, np.ones(1)], [a, b])
    assert_close([a.numpy(), b.numpy()], [[1.0], [0.0]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RiemannianSGD(stabilize=0), "`stabilize` must be a positive integer or None"),
        (lambda: RiemannianAdam(stabilize=2.5), "`stabilize` must be a positive integer"),
        (lambda: RiemannianAdam(stabilize=True), "`stabilize` must be a positive integer"),
        (lambda: RiemannianAdam(-0.1), r"`learning_rate` must be a number in \[0, inf\)"),
        (lambda: RiemannianAdam(beta_1=1.0), r"`beta_1` must be a number in \[0, 1\)"),
        (lambda: RiemannianAdam(beta_2=-0.1), "`beta_2`"),
        (lambda: RiemannianAdam(epsilon=float("nan")), "`epsilon`"),
        (lambda: RiemannianSGD(momentum=1.5), r"`momentum` must be a number in \[0, 1\]"),
        (lambda: RiemannianSGD(stabilise=3), "not recognized.*stabilise"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ([np.ones(2), np.ones(1)], r"must have shape \(3,\); got \(1,\)"),
        ([np.ones(2)], "one gradient for each of the 2 variables"),
        ([None, None], "No gradients"),
    ],
)
def test_bad_gradients_change_nothing(grads, message):
    variables, optimizer = (
        [variable(np.zeros(n), dtype="float32") for n in (2, 3)],
        RiemannianAdam(),
    )
    optimizer.build(variables)
    before = [v.numpy() for v in variables + optimizer.variables]
    with pytest.raises(ValueError, match=message):
        optimizer.apply(grads, variables)
    for v, value in zip(variables + optimizer.variables, before, strict=True):
        assert_same(v.numpy(), value)
