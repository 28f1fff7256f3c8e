"""Common uses of `native.with_derivative`, and a choice between two formulas for one quantity."""

import functools
from collections.abc import Sequence

from riemkit.backend import Function, Tensor, native, ops
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import nonzero


def straight_through(plain: Tensor, precise: Tensor) -> Tensor:
    """The value of `precise`, with the derivatives of every order of `plain`.

    Both are formulas for the same quantity, so no derivative rule is involved.
    """
    return ops.stop_gradient(precise) + (plain - ops.stop_gradient(plain))


def no_derivative(result: Tensor, x: Tensor, subject: str) -> Tensor:
    """The result of a rule that holds `x` constant, made to raise if it is differentiated in `x`.

    Args:
        result: What the rule computed.
        x: What the rule truly depends on.
        subject: The missing derivative, such as "third derivative of sym_funcm".
    """
    message = f"riemkit has no {subject}. Take finite differences of the derivative before it."
    return native.refuse_derivative(result, x, message)


def first_order_only(y: Tensor, name: str) -> Tensor:
    """`y`, the result of the function `name`, with a second derivative that raises."""
    return _differentiable_once(f"second derivative of {name}")(y)


def second_order_only(y: Tensor, name: str) -> Tensor:
    """`y`, the result of the function `name`, with a third derivative that raises."""
    return _differentiable_twice(f"third derivative of {name}")(y)


@functools.cache
def _differentiable_once(subject: str) -> Function:
    return native.with_derivative(lambda y: y, lambda dy, _, y: no_derivative(dy, y, subject))


@functools.cache
def _differentiable_twice(subject: str) -> Function:
    def second(change: Tensor, _result: Tensor, _dy: Tensor, y: Tensor) -> Tensor:
        return no_derivative(0 * change, y, subject)

    first = native.with_derivative(lambda dy, _y: dy, second, linear=True)
    return native.with_derivative(lambda y: y, lambda dy, _, y: first(dy, y))


def with_distance_gradient(
    distance: Tensor, gradients: Sequence[tuple[Tensor, Tensor]], *, squared: bool
) -> Tensor:
    """A distance between matrices, `[..., 1, 1]`, or its square, with a gradient in closed form.

    That gradient is made of the logarithm, so the first derivative of the distance needs none of
    the logarithm's, and the second only the logarithm's first.

    Automatic differentiation also moves a point off its manifold. For the Hessian to be symmetric,
    the gradients must be those of the distance between the points' projections, to first order in
    how far off the points are. That does not suffice for a third derivative, which raises.

    Args:
        distance: The value, as a differentiable function of the logarithm.
        gradients: For each point, broadcast to the whole batch, the pair of it and the Euclidean
            gradient of half the squared distance in it.
        squared: Whether `distance` is the square.
    """
    result = ops.stop_gradient(distance)
    divisor = 0.5 if squared else nonzero(distance, ops.equal(distance, 0))
    for x, gradient in gradients:
        result = _with_gradient(result, x, gradient / divisor)
    return result


_last_gradient = _differentiable_once("third derivative of this distance between matrices")
_with_gradient = native.with_derivative(
    lambda value, _x, _gradient: value,
    lambda change, *_: change,
    (
        lambda dx, _y, _value, _x, gradient: dot(_last_gradient(gradient), dx, 2),
        lambda change, _y, _value, _x, gradient: change * _last_gradient(gradient),
    ),
)
