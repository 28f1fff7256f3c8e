"""The derivatives of a group of residuals, as functions of tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from riemkit.backend import Function, Tensor, native, ops
from riemkit.solvers.lsq.problem._losses import LOSSES


class Derivative(NamedTuple):
    """A way to differentiate a function of residuals.

    Attributes:
        compute: It takes the function, a list of its `[n, *point]` arguments, and a second list.
        takes_bases: Whether that has a `[dim, n, *point]` basis for each, or the scale of the loss.
    """

    compute: Callable[[Function, Sequence[Tensor], Sequence[Tensor]], Any]
    takes_bases: bool


def _gradient_under(loss: str) -> Derivative:
    def gradient(function: Function, points: Sequence[Tensor], scale: Sequence[Tensor]) -> Any:
        """The residuals, and then the Euclidean gradient of their cost in each argument."""
        residuals, pullback = native.vjp(function, *points)
        cotangent, robust = residuals, LOSSES[loss]
        if robust is not None:
            squares = ops.sum(ops.square(residuals / scale[0]), axis=1, keepdims=True)
            cotangent = residuals * robust.weight(ops, squares)
        return residuals, *pullback(cotangent, *range(len(points)))

    return Derivative(gradient, takes_bases=False)


GRADIENTS = {loss: _gradient_under(loss) for loss in LOSSES}


def _forward(function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]) -> Any:
    """The derivatives along the basis of each argument, as `[Σ dim, n, r]`.

    One pass for each coordinate serves all rows, as they are independent. A pullback is linear, so
    its own pullback is the forward derivative; unlike forward mode, that allows a custom gradient.
    """
    value, pullback = _vjp_by_rows(function, points)

    def columns(i: int) -> Tensor:
        _, push = native.vjp(lambda cotangent: pullback(cotangent, i)[0], ops.zeros_like(value))
        return native.vmap(lambda tangent: push(tangent, 0)[0], bases[i])

    return ops.concatenate([columns(i) for i, basis in enumerate(bases) if basis.shape[0]])


def _reverse(function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]) -> Any:
    """The same by a pass for each residual of a row, which needs no second derivative."""
    value, pullback = _vjp_by_rows(function, points)
    count, width = value.shape

    def row(axis: Tensor) -> Tensor:
        pairs = zip(bases, pullback(axis + ops.zeros_like(value), *range(len(bases))), strict=True)
        products = [ops.reshape(b * g, (b.shape[0], count, -1)) for b, g in pairs if b.shape[0]]
        return ops.concatenate([ops.sum(product, axis=-1) for product in products])

    return ops.moveaxis(native.vmap(row, native.eye(width, width, value)), 0, -1)


def _vjp_by_rows(function: Function, points: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """In the dense form there is one row of points, and all residuals become its own."""
    count = points[0].shape[0]
    return native.vjp(lambda *xs: ops.reshape(function(*xs), (count, -1)), *points)


FORWARD_JACOBIAN, REVERSE_JACOBIAN = Derivative(_forward, True), Derivative(_reverse, True)
