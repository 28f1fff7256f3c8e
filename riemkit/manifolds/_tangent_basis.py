"""The dimension and an orthonormal tangent basis of a manifold known only by `proju` and `inner`.

With `n` numbers in a point, the basis takes `n²` numbers and `n³` operations for each point.
"""

import math
from collections.abc import Callable

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._matrix import matmul, sym, transpose
from riemkit.numerics._norms import dot, normalize

_CHUNK = 256


def projection_rank(project: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> int:
    """The rank of a linear projection of float32 arrays of `shape`, which is its trace."""
    size, trace = math.prod(shape), 0.0
    for start in range(0, size, _CHUNK):
        axes = np.eye(min(_CHUNK, size - start), size, start, "float32").reshape(-1, *shape)
        trace += float(np.vdot(axes, ops.convert_to_numpy(project(ops.convert_to_tensor(axes)))))
    return round(trace)


def orthonormal_basis(
    x: Tensor,
    ndims: int,
    dim: int,
    project: Callable[[Tensor], Tensor],
    inner: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`dim` orthonormal tangents at each point of `x`, as `[dim, ..., *point]`.

    The coordinate axes are projected, the `dim` most independent are chosen, and those are
    orthonormalised by Cholesky QR. The basis is smooth in `x` wherever the choice stays the same.

    Args:
        x: A batch of points.
        ndims: The number of axes of a point.
        dim: The rank of `project`.
        project: The projection on the tangent spaces at `x`.
        inner: The metric at `x`.
    """
    batch_rank = len(x.shape) - ndims
    batch, point = tuple(ops.shape(x))[:batch_rank], tuple(x.shape)[batch_rank:]
    size = math.prod(point)
    axes = ops.reshape(native.eye(size, size, x), (size, *[1] * batch_rank, *point))
    axes = axes + ops.zeros_like(x)
    if not dim:
        return axes[:0]

    def as_rows(stack: Tensor) -> Tensor:
        return ops.moveaxis(ops.reshape(stack, (stack.shape[0], *batch, size)), 0, -2)

    def as_stack(rows: Tensor) -> Tensor:
        return ops.reshape(ops.moveaxis(rows, -2, 0), (dim, *batch, *point))

    def orthonormalize(rows: Tensor, gram: Tensor) -> Tensor:
        return matmul(native.invert_lower(native.cholesky(sym(gram))), rows)

    rows = as_rows(project(axes))
    rows = matmul(_pivots(ops.stop_gradient(rows), dim), rows)
    rows = orthonormalize(rows, matmul(rows, transpose(rows)))
    for _ in range(2):  # The second pass removes the error that the metric's condition causes.
        stack = project(as_stack(rows))
        gram = ops.moveaxis(inner(stack[:, None], stack[None]), [0, 1], [-2, -1])
        rows = orthonormalize(as_rows(stack), gram)
    return as_stack(rows)


def _pivots(rows: Tensor, count: int) -> Tensor:
    """The 0/1 matrix that selects the `count` rows which QR with pivoting would take first."""
    size, dtype = rows.shape[-2], dtype_of(rows)
    # Unequal weights, so that rounding does not break the ties at a symmetric point.
    weights = constant(np.linspace(1, 0.87, size)[:, None], rows)
    places = native.arange(count, rows)[:, None]

    def eliminate(k: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        rest, selection = state
        scores = ops.cast(dot(rest, rest) * weights, "float32")
        pivot = ops.one_hot(ops.argmax(scores, axis=-2), size, dtype=dtype)
        row = matmul(pivot, rest)
        row = normalize(row, default=row)
        return rest - dot(rest, row) * row, selection + ops.cast(places == k, dtype) * pivot

    return ops.fori_loop(0, count, eliminate, (rows, ops.zeros_like(rows[..., :count, :])))[1]
