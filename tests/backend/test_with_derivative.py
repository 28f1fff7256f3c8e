"""`native.with_derivative`, on functions whose derivatives have closed forms."""

import itertools
import math

import numpy as np
import pytest
from keras import ops

from riemkit.backend import native
from riemkit.numerics._derivatives import first_order_only, straight_through
from tests.derivatives import at_zero, float64_throughout, nested
from tests.support import BACKEND, compiled, only_on, tensor

MODES = list(itertools.product(["reverse", "forward"], repeat=2))
every_mode = pytest.mark.parametrize("modes", MODES, ids="-".join)
eager_and_compiled = pytest.mark.parametrize(
    "run", [lambda f: f, compiled], ids=["eager", "compiled"]
)


@pytest.fixture(autouse=True)
def _float64():
    with float64_throughout():
        yield


def opaque(function):
    """`function` with no derivative of its own, so that only a rule can give a right one."""
    return lambda *args: function(*map(ops.stop_gradient, args))


exp = native.with_derivative(opaque(ops.exp), lambda dx, y, _x: y * dx)
divide = native.with_derivative(
    opaque(lambda b, a: b / a), lambda da, y, _b, a: -divide(y * da, a), linear=True
)
log = native.with_derivative(opaque(ops.log), lambda dx, _y, x: divide(dx, x))
# (a, b) -> (a b, b), whose Jacobian is not symmetric.
shear = native.with_derivative(
    opaque(lambda x: ops.stack([x[0] * x[1], x[1]])),
    (
        lambda d, _y, x: ops.stack([x[1] * d[0] + x[0] * d[1], d[1]]),
        lambda g, _y, x: ops.stack([x[1] * g[0], x[0] * g[0] + g[1]]),
    ),
)

# A function, and its first three derivatives at 0.
CASES = {
    "a rule in its own result": (lambda t: exp(2 * t), [2, 4, 8]),
    "a rule that calls another": (lambda t: log(2 + t), [1 / 2, -1 / 4, 1 / 4]),
    "a linear function": (lambda t: divide(3 + t, 2 + t), [-1 / 4, 1 / 4, -3 / 8]),
    "a pair of rules": (lambda t: shear(ops.stack([1 + t * t, 2 + 3 * t]))[0], [3, 4, 18]),
    "straight through": (lambda t: ops.square(straight_through(ops.exp(t), 1 + 0 * t)), [2, 4, 8]),
}
every_case = pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)


@every_case
@every_mode
@eager_and_compiled
def test_second_derivatives(function, expected, modes, run):
    assert at_zero(run(nested(function, *modes))) == pytest.approx(expected[1], rel=1e-12)


@every_case
def test_first_and_third_derivatives(function, expected):
    for modes in (["reverse"], ["forward"], ["reverse"] * 3):
        assert at_zero(nested(function, *modes)) == pytest.approx(expected[len(modes) - 1])


@pytest.mark.parametrize("modes", MODES[::3], ids="-".join)
def test_a_derivative_is_differentiable_in_a_weight_of_the_result(modes):
    def derivative(weight):
        return nested(lambda t: weight * log(2 + t), modes[0])(tensor(0, "float64"))

    assert at_zero(nested(derivative, modes[1])) == pytest.approx(1 / 2)


def once(t):
    return first_order_only(ops.exp(2 * t), "this function")


@every_mode
@eager_and_compiled
def test_a_refused_derivative_raises(modes, run):
    assert at_zero(run(nested(once, modes[0]))) == 2
    with pytest.raises(NotImplementedError, match="no second derivative of this function"):
        at_zero(run(nested(once, *modes)))


@eager_and_compiled
def test_a_gradient_is_differentiable_in_what_the_refusing_function_does_not_read(run):
    def gradient(weight):
        return nested(lambda t: weight * once(t), "reverse")(tensor(0, "float64"))

    assert at_zero(run(nested(gradient, "reverse"))) == 2


@pytest.mark.slow
@only_on("tensorflow", "jax")
# TensorFlow cannot take reverse over forward mode through any tf.function.
@pytest.mark.parametrize("modes", [m for m in MODES if m != ("forward", "reverse")], ids="-".join)
def test_derivatives_from_outside_a_compiled_function(modes):
    assert at_zero(nested(compiled(lambda t: log(2 + t)), *modes)) == pytest.approx(-1 / 4)
    assert at_zero(nested(compiled(once), modes[0])) == 2
    if BACKEND == "tensorflow":  # It builds this gradient before it knows whether it is wanted.
        assert math.isnan(at_zero(nested(compiled(once), *modes)))
    else:
        with pytest.raises(NotImplementedError):
            at_zero(nested(compiled(once), *modes))


@only_on("tensorflow")
def test_a_tape_that_records_its_own_gradient_asks_for_no_second_derivative():
    import tensorflow as tf

    t = tf.constant(0.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(t)
        assert tape.gradient(tf.function(once)(t), t) == 2


@only_on("tensorflow")
def test_the_jacobian_of_a_gradient_raises():
    import tensorflow as tf

    def hessian(t):
        with tf.GradientTape() as outer:
            outer.watch(t)
            gradient = nested(lambda t: tf.reduce_sum(once(t)), "reverse")(t)
        return outer.jacobian(gradient, t)

    with pytest.raises(NotImplementedError, match="no second derivative of this function"):
        hessian(tf.zeros(2))


@only_on("torch", "jax")
def test_vectorized_gradients():
    gradient = nested(lambda t: log(t), "functional" if BACKEND == "torch" else "reverse")
    np.testing.assert_allclose(ops.vectorized_map(gradient, tensor([2.0, 4.0])), [0.5, 0.25])


@only_on("torch")
def test_vectorized_second_derivatives_in_every_mode():
    import torch

    x = tensor([2.0, 4.0])
    for outer, inner in itertools.product([torch.func.jacrev, torch.func.jacfwd], repeat=2):
        hessian = outer(inner(lambda x: log(x).sum()))(x)
        np.testing.assert_allclose(hessian, np.diag([-1 / 4, -1 / 16]))


@only_on("torch")
def test_a_result_may_be_changed_in_place():
    t = tensor(0.0).requires_grad_()
    exp(t).mul_(3).backward()
    assert t.grad == 3
