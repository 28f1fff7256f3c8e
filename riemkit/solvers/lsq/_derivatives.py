"""The derivatives of a group of residuals, as functions of tensors.

Each takes the function, a list with its `[n, *point]` arguments, and a list of further tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

from riemkit.backend import Function, Tensor, native, ops
from riemkit.solvers.lsq._losses import LOSSES

Derivative = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], Any]


def _gradient_under(loss: str) -> Derivative:
    def gradient(function: Function, points: Sequence[Tensor], scale: Sequence[Tensor]) -> Any:
        """The residuals, and then the Euclidean gradient of their cost in each argument."""
        residuals, pullback = native.vjp(function, *points)
        cotangent, robust = residuals, LOSSES[loss]
        if robust is not None:
            squares = ops.sum(ops.square(residuals / scale[0]), axis=1, keepdims=True)
            cotangent = residuals * robust.weight(ops, squares)
        return residuals, *pullback(cotangent, *range(len(points)))

    return gradient


GRADIENTS = {loss: _gradient_under(loss) for loss in LOSSES}


def forward_jacobian(function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]) -> Any:
    """The derivatives along the `[dim, n, *point]` basis of each argument, as `[Σ dim, n, r]`.

    One pass for each coordinate serves all rows, as they are independent. A pullback is linear, so
    its own pullback is the forward derivative; unlike forward mode, that allows a custom gradient.
    """
    value, pullback = _vjp_by_rows(function, points)

    def columns(i: int) -> Tensor:
        _, push = native.vjp(lambda cotangent: pullback(cotangent, i)[0], ops.zeros_like(value))
        return native.vmap(lambda tangent: push(tangent, 0)[0], bases[i])

    return ops.concatenate([columns(i) for i, basis in enumerate(bases) if basis.shape[0]])


def reverse_jacobian(function: Function, points: Sequence[Tensor], bases: Sequence[Tensor]) -> Any:
    """The same by a pass for each residual of a row, for operations with no second derivative."""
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
