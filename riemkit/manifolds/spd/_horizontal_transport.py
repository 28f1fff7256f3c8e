"""Parallel transport in the quotient of `n x k` factors by rotations, `y ~ y q`.

A tangent at `y yᵀ` is held as its horizontal lift: the `w` for which `yᵀw` is symmetric. Along a
straight line of factors, a parallel `w` changes only vertically, by as much as keeps it horizontal:

    w' = y Ω,   yᵀy Ω + Ω yᵀy = wᵀy' − y'ᵀw.

This has no closed solution unless the ends commute (Thanwerdas and Pennec, "O(n)-invariant
Riemannian metrics on SPD matrices", 2023). It is solved by one step of Gauss collocation. The
equation has no singularity in the disc that has the times 0 and 1 as its diameter, so in the logit
of the time the error falls exponentially with the number of nodes.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._batches import broadcast
from riemkit.numerics._derivatives import second_order_only
from riemkit.numerics._matrix import congruence, matmul, skew, tmatmul, transpose
from riemkit.numerics._norms import dot, length, range_scale
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics._scalar import clamp, nonzero
from riemkit.numerics.linalg._eigen import eigh

# With these, the error stays below that of rounding the ends, at any condition number.
_MOST_NODES = {"float32": 32, "float64": 96}
_MAX_TERMS = 100


def transport_lift(start: Tensor, end: Tensor, lift: Tensor, subject: str) -> Tensor:
    """The parallel transport of `lift`, which is horizontal at `start`, to `end`.

    It has two derivatives. It takes an eigendecomposition and a few arrays for each node.

    Args:
        start: Factors of full rank, `[..., n, k]`.
        end: Factors that are aligned with those: `startᵀ end` is positive semidefinite.
        lift: The tangents, `[..., n, k]`.
        subject: The caller, for error messages.
    """
    # Scaling a factor changes neither the horizontal spaces on the way nor the result.
    start, end = (y / _size(y) for y in broadcast(start, end))
    scale = range_scale(lift, 2)
    first = _per_node(lift * scale)
    done, left, speed = _times(*map(ops.stop_gradient, (start, end)))
    path, velocity = left * _per_node(start) + done * _per_node(end), speed * _per_node(end - start)
    weights, integrals = (constant(a, path) for a in _gauss(path.shape[-3]))

    def residual(turns: Tensor) -> Tensor:
        rates = matmul(path, turns)
        lifts = first + _over_nodes(integrals, rates)
        return -2 * skew(tmatmul(path, rates) + tmatmul(velocity, lifts))

    system = _Collocation.of(ops.stop_gradient(path), ops.stop_gradient(velocity), integrals)
    # Stopped at both ends, or a TensorFlow graph would build the gradient of the loop.
    turns = ops.stop_gradient(
        _solve(system, ops.stop_gradient(-2 * skew(tmatmul(velocity, first))))
    )
    for _ in range(2):  # Each of these chord steps is 0, and makes one more derivative right.
        turns = turns + _chord_step(residual(turns), *system)
    moved = lift + ops.sum(weights * matmul(path, turns), axis=-3) / scale

    before, after = (length(ops.stop_gradient(w), 2) for w in (lift, moved))
    is_kept = ops.abs(after - before) <= constant(epsilon(dtype_of(lift)) ** (1 / 3), lift) * before
    return refuse_where(
        (~is_kept & ops.isfinite(before + length(ops.stop_gradient(end - start), 2)))[..., 0, 0],
        second_order_only(moved, subject),
        lambda index: (
            f"{subject}: the points {list(index) or ''} are too close to singular for "
            f"{dtype_of(lift)}. Use float64, or `transp`."
        ),
    )


def _times(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At each node, the time `t`, `1 − t`, and the derivative of `t` in the node's place.

    The places are linear in `log((t + a) / (1 − t + b))`. Here `a` and `b` are the times in which
    the least singular value of `start` or `end` can double: nodes crowd at a nearly singular end.
    """
    eps, travel = epsilon(dtype_of(start)), length(end - start, 2)
    least = ops.sqrt(ops.abs(eigh(ops.stack([tmatmul(y, y) for y in (start, end)]))[0][..., :1]))
    rooms = clamp(least / (travel + eps), constant(math.sqrt(eps), start), constant(1, start))
    a, b = _per_node(rooms[0]), _per_node(rooms[1])
    span, count = ops.log((1 + 1 / a) * (1 + 1 / b)), _MOST_NODES[dtype_of(start)]
    if native.is_concrete(span) and 0 not in tuple(span.shape) and ops.all(ops.isfinite(span)):
        needed = 4 - math.log(eps) / (2 * math.asinh(math.pi / float(ops.max(span))))
        count = min(count, 16 * math.ceil(needed / 16))
    places = (1 + np.polynomial.legendre.leggauss(count)[0][:, None, None]) / 2

    def since(a: Tensor, b: Tensor, places: np.ndarray) -> Tensor:
        growth = a * ops.expm1(span * constant(places, a))
        return growth * (1 + b) / (1 + a + b + growth)

    done, left = since(a, b, places), since(b, a, places[::-1].copy())
    return done, left, span * (done + a) * (left + b) / (1 + a + b)


@functools.cache
def _gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's weights on [0, 1], and the matrix that integrates from 0 to each node."""
    legendre = np.polynomial.legendre
    nodes, weights = legendre.leggauss(count)
    to_series = (np.arange(count) + 0.5)[:, None] * legendre.legvander(nodes, count - 1).T * weights
    integrals = legendre.legvander(nodes, count) @ legendre.legint(to_series, lbnd=-1)
    return weights[:, None, None] / 2, integrals / 2


class _Collocation(NamedTuple):
    """The linear map `Ω ↦ 2 skew(yᵀy Ω + y'ᵀ ∫ y Ω)` of the skew matrices at all the nodes."""

    path: Tensor
    velocity: Tensor
    integrals: Tensor
    basis: Tensor  # The eigenvectors of `yᵀy`.
    sums: Tensor  # The sums of two of its eigenvalues.

    @classmethod
    def of(cls, path: Tensor, velocity: Tensor, integrals: Tensor) -> "_Collocation":
        basis = eigh(tmatmul(path, path))[1]
        # As squared lengths, the least eigenvalues are positive and more accurate.
        values = ops.sum(ops.square(matmul(path, basis)), axis=-2, keepdims=True)
        floor = constant(epsilon(dtype_of(path)) ** 2, path)
        return cls(path, velocity, integrals, basis, values + transpose(values) + floor)

    def solve(self, b: Tensor, *, transposed: bool = False) -> Tensor:
        """The inverse of the map, or of its transpose, by Picard's series."""
        inner, outer, integrals = self.path, self.velocity, self.integrals
        if transposed:
            inner, outer, integrals = outer, inner, transpose(integrals)

        def divided(b: Tensor) -> Tensor:
            return congruence(self.basis, skew(congruence(transpose(self.basis), b)) / self.sums)

        def size2(turns: Tensor) -> Tensor:
            rates = matmul(self.path, turns)
            return dot(rates, rates, 3)

        def is_unfinished(count: Tensor, term: Tensor, _: Tensor) -> Tensor:
            return (count < _MAX_TERMS) & ops.any(size2(term) > negligible)

        def add(count: Tensor, term: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            term = divided(-2 * tmatmul(outer, _over_nodes(integrals, matmul(inner, term))))
            return count + 1, term, total + term

        scale = range_scale(b, 3)
        first = divided(b * scale)
        negligible = constant(epsilon(dtype_of(b)) ** 2, b) * size2(first)
        state = native.full((), 0, b, "int32"), first, first
        return ops.while_loop(is_unfinished, add, state)[2] / scale


def _solve_both(pair: Tensor, *parts: Tensor) -> Tensor:
    """`(b, c) ↦ (m⁻ᵀ c, m⁻¹ b)` for the map `m`. It is symmetric, as a loop in a rule must be."""
    system = _Collocation(*parts)
    return ops.stack([system.solve(pair[1], transposed=True), system.solve(pair[0])])


_solve = native.jit(_Collocation.solve)
_both = native.with_derivative(native.jit(_solve_both), linear=True)
_chord_step = native.with_derivative(
    lambda residual, *_: ops.zeros_like(residual),
    (
        lambda change, _y, _residual, *parts: _both(ops.stack([change, 0 * change]), *parts)[1],
        lambda change, _y, _residual, *parts: _both(ops.stack([0 * change, change]), *parts)[0],
    ),
)


def _size(y: Tensor) -> Tensor:
    size = length(ops.stop_gradient(y), 2)
    return nonzero(size, ops.equal(size, 0))


def _per_node(a: Tensor) -> Tensor:
    return a[..., None, :, :]


def _over_nodes(matrix: Tensor, a: Tensor) -> Tensor:
    """`matrix` applied along the axis of the nodes."""
    flat = ops.reshape(a, (*ops.shape(a)[:-2], a.shape[-2] * a.shape[-1]))
    return ops.reshape(matmul(matrix, flat), ops.shape(a))
