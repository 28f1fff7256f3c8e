"""The Riemannian Hessian of any manifold, by differentiating its projection and its metric.

At `x` the Hessian of a cost is `egrad2rgrad(x, ehess + c)`. The term `c` comes from the connection:
it is linear in `egrad` and in `u`, and holds no second derivative of the cost.
"""

from collections.abc import Callable
from typing import Any

from riemkit.backend import Tensor, native, ops
from riemkit.numerics._batches import broadcast
from riemkit.numerics._memoize import memoizing


def connection_term(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """The term `c`, by reverse derivatives."""
    x, egrad, u = broadcast(x, egrad, u)
    with memoizing(False):  # What was computed before has no derivative in `x`.
        if manifold.has_ambient_metric:
            return _weingarten(manifold, x, egrad, u)
        return _lie_derivative(manifold, x, egrad, u)


def _weingarten(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """The Weingarten map of the normal part of `egrad`. It is symmetric, so one pass gives it.

    See Absil, Mahony and Trumpf, "An extrinsic look at the Riemannian Hessian" (2013).
    """
    normal = egrad - manifold.proju(x, egrad)
    return _gradient(lambda y: manifold.proju(y, normal) * u, x)


def _lie_derivative(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """Half the Lie derivative of the metric along the field `egrad2rgrad(·, egrad)`, at `u`."""
    rgrad = manifold.egrad2rgrad(x, egrad)

    def quadratic_form(v: Tensor) -> Tensor:
        of_field = _gradient(lambda y: manifold.inner(x, manifold.egrad2rgrad(y, egrad), v), x)
        of_metric = _gradient(lambda y: manifold.inner(y, v, v), x)
        return of_field * v + of_metric * rgrad / 2

    return _gradient(quadratic_form, u) / 2


def _gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of the sum of `function`."""
    # The second term keeps the sum a function of `y` where a formula ignores its point.
    return native.gradient(lambda y: ops.sum(function(y)) + ops.sum(0 * y), x)
