"""The logarithm and the distance of the Stiefel manifold, by shooting.

Two frames span at most 2p dimensions, which hold the geodesic too. In a basis of those that starts
with `x`, Levenberg–Marquardt steps adjust the velocity until the geodesic ends at `y`.

Where the frames are real forms of matrices over `field`, the search is kept among those.
"""

import functools
import math
from collections.abc import Callable

from riemkit.backend import Function, Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds.orthogonal._frames import stiefel_tangent
from riemkit.manifolds.orthogonal._path_straightening import initial_velocity
from riemkit.manifolds.orthogonal._stiefel_geodesic import Geodesic, row_weights, tangent
from riemkit.numerics._batches import broadcast
from riemkit.numerics._derivatives import first_order_only, straight_through, with_distance_gradient
from riemkit.numerics._matrix import matmul, reorthonormalize, tmatmul, transpose
from riemkit.numerics._norms import clip_length, dot, length, normalize
from riemkit.numerics._scalar import clamp, nan_where
from riemkit.numerics.linalg._fields import Field
from riemkit.numerics.linalg._orthonormal import polar_form

_MAX_ITERATIONS = 64
_RESTART = 59  # The iteration after which a search that is failing tries the plain rotation.


def logarithm(x: Tensor, y: Tensor, metric: str, field: Field) -> tuple[Tensor, Tensor]:
    """`log(x, y)`, and a mask of the pairs for which it was not found and 0 stands in for it."""
    x, y = broadcast(x, y)
    basis, z, failed = _solver(metric, field)(x, y)
    # One argument holds both points, so that a gradient solves one linear system for the two.
    u = _differentiable(metric)(matmul(basis, z), ops.stack([x, y]), basis, z)
    return first_order_only(u, "the Stiefel logarithm"), failed


def distance(
    x: Tensor, y: Tensor, metric: str, field: Field, *, squared: bool, lost: Tensor = 0
) -> Tensor:
    """The length of `log(x, y)`, or its square, as `[..., 1, 1]`; NaN where that was not found.

    `lost` is added to the logarithm: a constant tangent, which rounding took from `y − x`.
    """
    # The gradients below are then those of the distance between the points' projections.
    x, y = broadcast(
        *(straight_through(reorthonormalize(z), _reorthonormalized(z)) for z in (x, y))
    )
    u, failed = logarithm(x, y, metric, field)
    u = u + lost
    along = matmul(x, tmatmul(x, u)) if metric == "canonical" else 0
    isometric = u - along * constant(1 - math.sqrt(0.5), u)
    value = dot(isometric, isometric, 2) if squared else length(isometric, 2)
    gradients = _endpoint_gradients(x, y, along / 2 - u)
    return nan_where(failed, with_distance_gradient(value, gradients, squared=squared))


def _endpoint_gradients(x: Tensor, y: Tensor, g: Tensor) -> list[tuple[Tensor, Tensor]]:
    """`[(x, g), (y, the gradient in y)]`, for a distance whose gradient in `x` is the tangent `g`.

    No rotation of space changes the distance, so the moments `g xᵀ − x gᵀ` at its ends cancel.
    """
    moved = matmul(x, tmatmul(g, y)) - matmul(g, tmatmul(x, y))
    return [(x, g), (y, moved - matmul(y, tmatmul(y, moved)) / 2)]


@functools.cache
def _solver(metric: str, field: Field) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From two frames to a basis, the logarithm's coordinates in it, and the mask of failures."""

    def solve(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y = (_reorthonormalized(field.nearest_form(z)) for z in (x, y))
        basis = _basis(x, y, field)
        return basis, *_shoot(tmatmul(basis, y - x), metric, field)

    return native.nondifferentiable(solve)


@functools.cache
def _differentiable(metric: str) -> Function:
    """The logarithm `u = basis z`, with its derivative in the stacked points.

    The rotation of space that changes `x` by `dx` carries the whole geodesic along. What is left is
    a change of its end, which the inverse of the geodesic's Jacobian turns into one of `z`.
    """

    @native.nondifferentiable
    def geodesic_of(z: Tensor) -> Geodesic:
        return Geodesic.of(z, metric)

    def solve(b: Tensor, z: Tensor) -> Tensor:
        return Geodesic.of(z, metric).solve(tangent(b), constant(epsilon(dtype_of(b)), b))

    solve_normal = native.with_derivative(native.nondifferentiable(solve), linear=True)

    def jvp(d: Tensor, _: Tensor, u: Tensor, points: Tensor, basis: Tensor, z: Tensor) -> Tensor:
        x, y, geodesic = points[0], points[1], geodesic_of(z)
        dx, dy = stiefel_tangent(x, d[0]), stiefel_tangent(y, d[1])
        miss = geodesic.from_end(_split(basis, dy - _rotated(x, y, dx)))
        dz = solve_normal(geodesic.jacobian(miss, adjoint=True), z)
        return _rotated(x, u, dx) + _join(basis, dz)

    def vjp(g: Tensor, _: Tensor, u: Tensor, points: Tensor, basis: Tensor, z: Tensor) -> Tensor:
        x, y, geodesic = points[0], points[1], geodesic_of(z)
        at_end = geodesic.to_end(geodesic.jacobian(solve_normal(_split(basis, g), z)))
        gy = _join(basis, at_end)
        gx = _rotated_adjoint(x, u, g) - _rotated_adjoint(x, y, gy)
        return ops.stack([stiefel_tangent(x, gx), stiefel_tangent(y, gy)])

    return native.with_derivative(lambda u, *_: u, None, (jvp, vjp))


def _rotated(x: Tensor, w: Tensor, dx: Tensor) -> Tensor:
    """The change of `w` under a rotation of space that changes `x` by `dx`."""
    along = tmatmul(x, w)
    return matmul(dx, along) - matmul(x, tmatmul(dx, w) + matmul(tmatmul(x, dx), along))


def _rotated_adjoint(x: Tensor, w: Tensor, g: Tensor) -> Tensor:
    """The transpose of `_rotated` as a map of `dx`."""
    along = tmatmul(x, g)
    return matmul(g - matmul(x, along), tmatmul(w, x)) - matmul(w, transpose(along))


def _split(basis: Tensor, u: Tensor) -> Tensor:
    """The coordinates of `u` in the basis, above the rest of `u` if the basis is not complete."""
    inside = tmatmul(basis, u)
    if basis.shape[-1] == basis.shape[-2]:
        return inside
    return ops.concatenate([inside, u - matmul(basis, inside)], axis=-2)


def _join(basis: Tensor, rows: Tensor) -> Tensor:
    """The inverse of `_split`."""
    n, size = basis.shape[-2:]
    inside = matmul(basis, rows[..., :size, :])
    return inside if n == size else inside + rows[..., size:, :]


def _reorthonormalized(x: Tensor) -> Tensor:
    """A frame that is off by more than rounding, made orthonormal. Any other keeps its bits."""
    frame = reorthonormalize(reorthonormalize(x))
    return ops.where(length(frame - x, 2) > 512 * epsilon(dtype_of(x)), frame, x)


def _basis(x: Tensor, y: Tensor, field: Field) -> Tensor:
    """`x`, and then orthonormal columns that with it span `y`."""
    n, p = x.shape[-2:]
    if n == p:
        return x

    def across(u: Tensor) -> Tensor:
        return u - matmul(x, tmatmul(x, u))

    rest = across(across(y - x))
    if n < 2 * p:
        rest = across(native.generic((n, n - p), x))
    rest = across(normalize(rest, 2, default=rest))
    return ops.concatenate([x, polar_form(ops.concatenate([x, rest], -1), field)[..., p:]], -1)


def _shoot(target: Tensor, metric: str, field: Field) -> tuple[Tensor, Tensor]:
    """The velocity of a geodesic that ends at `[I; 0] + target`, and the mask of failures."""
    (size, p), eps = target.shape[-2:], epsilon(dtype_of(target))
    chord = length(target, 2)
    # The iteration stops at the target error, or where rounding stalls it at an accepted one.
    target_error = chord * constant(eps, chord)
    accepted_error = chord * constant(16 * math.sqrt(size) * eps, chord)
    weights = row_weights(target, metric == "euclidean")

    guess, rotation = initial_velocity(target, metric, field)

    def is_no_longer(z: Tensor, other: Tensor) -> Tensor:
        return dot(z, z * weights, 2) <= dot(other, other * weights, 2) * (1 + 2.0**-9)

    def is_unfinished(iteration: Tensor, _z: Tensor, step: Tensor, _error: Tensor) -> Tensor:
        return (iteration < _MAX_ITERATIONS) & ops.any(ops.abs(step) > 0)

    def improve(iteration: Tensor, z: Tensor, step: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        geodesic = Geodesic.of(z + step, metric)
        miss = target - geodesic.offset(p)
        residual = geodesic.from_end(miss)
        # A small miss has a normal part from the points' rounding, which no velocity removes.
        error = length(ops.where(length(miss, 2) < 0.125, residual, miss), 2)
        better = error < best
        done = (error <= target_error) | ((error > best / 2) & (best <= accepted_error))
        residual = ops.where(better & ~done, residual, 0 * residual)
        gradient = geodesic.jacobian(residual, adjoint=True)
        tolerance = clamp(error, constant(math.sqrt(eps), chord), constant(0.05, chord))
        newton_step = geodesic.solve(gradient, tolerance, damping=error * error / (16 * p))
        newton_step = clip_length(field.nearest_form(newton_step), constant(math.sqrt(p), z), 2)
        z, best = ops.where(better, z + step, z), ops.where(better, error, best)
        step = ops.where(better | done, newton_step, step / 4)
        # Convergence is slow at a conjugate point such as −x, where the rotation may be a geodesic.
        is_failing = ops.equal(iteration, _RESTART) & (best > accepted_error)
        restarts = is_failing & is_no_longer(rotation, z)
        return iteration + 1, z, ops.where(restarts, rotation - z, step), best

    is_near = chord < 0.25
    guess = ops.where(is_near, tangent(target), guess)
    start = native.full((), 0, chord, "int32"), 0 * guess, guess, 0 * chord + constant(1e9, chord)
    _, z, _, error = ops.while_loop(is_unfinished, improve, start)
    is_shortest = is_near | is_no_longer(z, rotation)
    found = ((error <= accepted_error) | ops.equal(chord, 0)) & is_shortest
    return ops.where(found, z, ops.zeros_like(z)), ~found
