"""Give a first derivative to a value that was computed without one.

Factorisations and iterations run on constants. Their derivative is then written as a linear formula
in `variation(x)`, which adds nothing to the value, and serves forward and reverse mode alike.
"""

from keras import ops

from riemkit.backend import Tensor


def variation(x: Tensor) -> Tensor:
    """Zero, with the derivative of `x`."""
    return x - ops.stop_gradient(x)


def refined(plain: Tensor, precise: Tensor) -> Tensor:
    """The value of `precise` with the derivative of `plain`: two formulas for one quantity."""
    return ops.stop_gradient(precise) + variation(plain)
