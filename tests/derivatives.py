"""Directional derivatives of any order, in forward or reverse mode, by the backend's own tools."""

import contextlib

import numpy as np
from keras import ops

from tests.support import BACKEND, array, assert_close, dtype_of, tensor


def derivative(function, mode):
    """The derivative of a function from one number to one number. It can be nested."""
    if mode == "forward":
        return lambda t: ops.jvp(function, (t,), (ops.ones_like(t),))[1]
    if BACKEND != "torch":
        return ops.grad(function)
    import torch

    def by_autograd(t):  # `ops.grad` detaches its argument.
        t = t if t.requires_grad else t.clone().requires_grad_()
        return torch.autograd.grad(function(t) + 0 * t, t, create_graph=True)[0]

    return torch.func.grad(function) if mode == "functional" else by_autograd


def nested(function, *modes):
    """The derivative of the order `len(modes)`, innermost first."""
    for mode in modes:
        # Within forward mode, PyTorch wants `torch.func` throughout.
        is_functional = BACKEND == "torch" and mode == "reverse" and "forward" in modes
        function = derivative(function, "functional" if is_functional else mode)
    return function


def float64_throughout():
    """In Keras's own float64 mode, JAX cannot differentiate a slice twice."""
    if BACKEND != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64()


def at_zero(function):
    return float(array(function(tensor(0, "float64"))))


def finite_difference(function, order, step=2e-3):
    """The first, second or third derivative at 0, from the polynomial through seven values."""
    steps = np.arange(-3, 4)
    values = [float(function(step * k)) for k in steps]
    return np.polynomial.Polynomial.fit(steps, values, 6).deriv(order)(0) / step**order


def gradients(function, arguments):
    """The gradients of a scalar function in all of its arguments. It can be nested."""
    if BACKEND != "torch":
        return ops.grad(function, tuple(range(len(arguments))))(*arguments)
    import torch

    arguments = [a if a.requires_grad else a.clone().requires_grad_() for a in arguments]
    value = function(*arguments) + 0 * sum(a.sum() for a in arguments)
    return torch.autograd.grad(value, arguments, create_graph=True)


def along(function, directions):
    """The derivative of a scalar function when each argument moves in its own direction."""

    def slope(*arguments):
        pairs = zip(gradients(function, arguments), directions, strict=True)
        return sum(ops.sum(ops.convert_to_tensor(g) * tensor(d, dtype_of(g))) for g, d in pairs)

    return slope


def assert_hessian_is_right(function, arguments, directions, tolerance, dtypes=("float64",)):
    """The Hessian times `directions`, against a central difference of float64 gradients.

    The product is taken in reverse mode, so it agrees only if the Hessian is symmetric too.
    """

    def flat_gradient(function, step, dtype="float64"):
        moved = [tensor(a + step * d, dtype) for a, d in zip(arguments, directions, strict=True)]
        found = gradients(function, moved)
        return np.concatenate([array(ops.convert_to_tensor(g)).ravel() for g in found])

    step = 1e-5
    expected = (flat_gradient(function, step) - flat_gradient(function, -step)) / (2 * step)
    size = np.abs(expected).max() + 1
    for dtype in dtypes:
        actual = flat_gradient(along(function, directions), 0, dtype)
        assert_close(actual, expected, size * (tolerance if dtype == "float64" else 1e-3))


def curved_loss(result):
    """A generic number from `result`. It is not linear, so its gradient depends on the input."""
    weights = np.random.default_rng(1).standard_normal(tuple(result.shape))
    terms = result * tensor(weights, dtype_of(result))
    return ops.sum(terms + terms * terms / 4)
