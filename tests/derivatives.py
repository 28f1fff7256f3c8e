"""Directional derivatives of any order, in forward or reverse mode, by the backend's own tools."""

import contextlib

import numpy as np
from keras import ops

from tests.support import BACKEND, array, tensor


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
