"""Sinkhorn scaling: scale the rows and columns of a positive matrix until each sums to 1."""

import math

from riemkit.backend import Function, Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import finite_or_identity, identity, matmul, tmatmul
from riemkit.numerics._norms import every, largest, total
from riemkit.numerics._scalar import nonzero

_MAX_ITERATIONS = 100


def sinkhorn(a: Tensor) -> Tensor:
    """The doubly stochastic `diag(r) a diag(c)`, for entries within 1e30 of each other."""
    return _balanced(a)


def remove_marginals(x: Tensor, u: Tensor) -> Tensor:
    """`u − x ∘ (α1ᵀ + 1βᵀ)` with rows and columns that sum to 0, for a doubly stochastic `x`."""
    inverse = _inverse_laplacian(x)
    u = u - x * total(u)
    # Where `x` is nearly block diagonal, β is huge and each pass gains only a few digits.
    for _ in range(3):
        u = u - x * matmul(_column_sums(u), inverse)
        u = u - x * total(u)
    # What is left then belongs in the smallest entries. Mere rounding is kept out of them.
    even = u - total(u) / x.shape[-1]
    even = even - _column_sums(even) / x.shape[-1]
    rounding = 4 * epsilon(dtype_of(u)) * largest(_column_sums(ops.abs(u)))
    is_uneven = largest(ops.abs(_column_sums(u))) > rounding
    return straight_through(u, ops.where(is_uneven, even, u))  # One derivative for both choices.


# The change of a balanced matrix `y` for a relative change of the entries that it was scaled from.
_scaling_change: Function = native.with_derivative(
    lambda relative, y: remove_marginals(y, y * relative),
    (
        lambda dy, result, _, y: _scaling_change((dy / y) * (result / y), y),
        lambda change, result, _, y: (_scaling_change(change, y) / y) * (result / y),
    ),
    linear=True,
)


@native.nondifferentiable
def _balance(a: Tensor) -> Tensor:
    """Sinkhorn iterations, each followed by a damped Newton step on the scales of the columns.

    Without that step, a matrix within ε of a block triangular one takes about 1 / ε iterations.
    """
    tolerance = (2 + math.sqrt(a.shape[-1])) * epsilon(dtype_of(a))

    def is_done(y: Tensor) -> Tensor:
        return every(~(ops.abs(_column_sums(y) - 1) > tolerance))

    def is_unfinished(rounds: Tensor, y: Tensor) -> Tensor:
        return (rounds < _MAX_ITERATIONS) & ~ops.all(is_done(y))

    def improve(rounds: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        y = _unit_rows(old / _column_sums(old))
        # Undamped, an excess within rounding would move entries too small to show in a sum.
        step = matmul(1 - _column_sums(y), _inverse_laplacian(y, damping=tolerance))
        step = step + largest(-step)
        spread = largest(step)
        step = step * ops.log1p(spread) / nonzero(spread, ops.equal(spread, 0))
        return rounds + 1, ops.where(is_done(old), old, _unit_rows(y * ops.exp(step)))

    start = native.full((), 0, a, "int32"), _unit_rows(a)
    y = ops.while_loop(is_unfinished, improve, start)[1]
    return ops.where(is_done(y), y, _round_to_marginals(y))


_balanced = native.with_derivative(
    _balance,
    (
        lambda da, y, a: _scaling_change(da / a, y),
        lambda change, y, a: _scaling_change(change, y) / a,
    ),
)


def _round_to_marginals(y: Tensor) -> Tensor:
    """Make sums that are nearly 1 exact, by Algorithm 2 of Altschuler, Weed and Rigollet (2017)."""
    y = y / ops.maximum(_column_sums(y), 1)
    rows, columns = ops.relu(1 - total(y)), ops.relu(1 - _column_sums(y))
    missing = ops.maximum(total(rows, 2), total(columns))
    return y + rows * columns / nonzero(missing, ops.equal(missing, 0))


def _inverse_laplacian(x: Tensor, damping: float = 0.0) -> Tensor:
    """The inverse of `diag(1ᵀx) − xᵀx` on vectors that sum to 0, for rows that sum to 1.

    Its diagonal is the sum of the other entries, which does not cancel near a permutation.
    """
    n, eye, eps = x.shape[-1], identity(x), epsilon(dtype_of(x))
    links = tmatmul(x, x) * (1 - eye)
    degrees = total(links)
    typical = total(degrees, 2) / n + constant(eps * eps, x)
    shift = constant(2 * eps, x) * degrees + constant(damping + eps * eps, x)
    return native.factorize(
        ops.inv, finite_or_identity(eye * (degrees + shift) - links + typical / n)
    )


def _column_sums(a: Tensor) -> Tensor:
    return ops.sum(a, axis=-2, keepdims=True)


def _unit_rows(a: Tensor) -> Tensor:
    return a / total(a)
