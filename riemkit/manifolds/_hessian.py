"""The Riemannian Hessian of a user's manifold, by differentiating its projection and its metric.

At `x` the Hessian of a cost is `egrad2rgrad(x, ehess + c)`. The term `c` comes from the connection:
it is linear in `egrad` and in `u`, and holds no second derivative of the cost.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from riemkit.backend import Tensor, native, ops
from riemkit.numerics._batches import broadcast
from riemkit.numerics._derivatives import no_derivative
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import length, normalize
from riemkit.numerics._refusal import poison
from riemkit.numerics._scalar import nonzero

Formula: TypeAlias = Callable[[Tensor], Tensor]


def connection_term(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """The term `c`, by reverse derivatives."""
    x, egrad, u = broadcast(x, egrad, u)
    with memoizing(False):  # What was computed before has no derivative in `x`.
        term = (_weingarten if manifold.has_ambient_metric else _lie)(manifold, x, egrad, u)
    return no_derivative(term, x + egrad + u, "derivative of the default `ehess2rhess`")


def _weingarten(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """The Weingarten map of the normal part of `egrad`. It is symmetric, so one pass gives it.

    See Absil, Mahony and Trumpf, "An extrinsic look at the Riemannian Hessian" (2013).
    """
    normal = egrad - manifold.egrad2rgrad(x, egrad)  # Orthogonal, which `proju` need not be.

    def leak(y: Tensor) -> Tensor:
        return manifold.egrad2rgrad(y, normal) * u

    term = _gradient_or_none(manifold, leak, x)
    return _zero_if_constant(manifold, leak, x, u) if term is None else term


def _lie(manifold: Any, x: Tensor, egrad: Tensor, u: Tensor) -> Tensor:
    """Half the Lie derivative of the metric along the field `egrad2rgrad(·, egrad)`, at `u`.

    The Hessian of any function is half that derivative along its gradient. Arguments of `inner`
    are projected, as it need not be a metric for other vectors than tangents.
    """
    rgrad = manifold.egrad2rgrad(x, egrad)

    def quadratic_form(v: Tensor) -> Tensor:
        v = manifold.proju(x, v)

        def field_along_v(y: Tensor) -> Tensor:
            return manifold.inner(x, manifold.proju(x, manifold.egrad2rgrad(y, egrad)), v)

        def squared_length(y: Tensor) -> Tensor:
            w = manifold.proju(y, v)
            return manifold.inner(y, w, w)

        return _gradient(field_along_v, x) * v + _gradient(squared_length, x) * rgrad / 2

    formulas = (
        lambda y: manifold.proju(y, egrad),
        lambda y: manifold.inner(y, u, u),
        lambda y: manifold.egrad2rgrad(y, egrad),
    )
    zeros = [
        _zero_if_constant(manifold, formula, x, u)
        for formula in formulas
        if _gradient_or_none(manifold, formula, x) is None
    ]
    doubled: Tensor = native.value_and_gradient(quadratic_form, u)[1]
    return sum(zeros, doubled / 2)


def _gradient(formula: Formula, x: Tensor) -> Tensor:
    """The gradient of the sum of `formula`, which can itself be differentiated."""
    # The second term keeps the sum a function of `y` where a formula ignores its point.
    return native.gradient(lambda y: ops.sum(formula(y)) + ops.sum(0 * y), x)


def _gradient_or_none(manifold: Any, formula: Formula, x: Tensor) -> Tensor | None:
    """The gradient of the sum of `formula`, or None if no derivative reaches `x`."""
    try:
        return native.value_and_gradient(formula, x)[1]
    except (LookupError, RuntimeError, TypeError, ValueError) as error:  # By backend and cause.
        formula(x)  # A fault that has nothing to do with derivatives is raised as it is.
        raise _no_derivative(manifold) from error


def _zero_if_constant(manifold: Any, formula: Formula, x: Tensor, u: Tensor) -> Tensor:
    """Zeros, for a formula that no derivative passes through, unless it changes with its point.

    Then an eager call raises, and traced code gives NaN.
    """
    size = length(x, manifold.ndims)
    step = normalize(u, manifold.ndims, default=u) * nonzero(size, ops.equal(size, 0)) / 1024
    changes = ops.any(ops.abs(formula(x + step) - formula(x)) > 0)
    if native.is_concrete(changes) and changes:
        raise _no_derivative(manifold)
    return poison(changes, ops.zeros_like(x))


def _no_derivative(manifold: Any) -> NotImplementedError:
    return NotImplementedError(
        f"{manifold!r}: `ehess2rhess` differentiates `proju`, `inner` and `egrad2rgrad` in `x`, "
        "and one of them has no derivative. Write them in `keras.ops` without `stop_gradient`, or "
        "define `ehess2rhess`."
    )
