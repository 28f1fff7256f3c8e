"""Conjugate gradients for a linear system whose matrix is given as a function.

See Nocedal and Wright, Numerical Optimization: algorithm 5.2, and 7.2 for the truncated form of
Steihaug and Toint.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from riemkit.backend import Tensor, namespace, native, ops
from riemkit.numerics._norms import dot, range_scale


class CGState(NamedTuple):
    """An iterate for `A z = b`, which is the minimum of the model `⟨z, A z⟩ / 2 − ⟨b, z⟩`.

    With a preconditioner `P`, the residual is measured in `P`, and all else in its inverse.
    """

    z: Tensor
    z_norm: Tensor  # Kept up only within a radius, as is `along`.
    along: Tensor  # The inner product of `z` and `direction`.
    model: Tensor  # The value of the model at `z`.
    residual: Tensor  # b − A z.
    residual2: Tensor  # Its squared norm.
    direction: Tensor  # Of norm 1, so that its curvature cannot overflow.
    direction_norm: Tensor  # The norm that it has in the textbook's recurrence.


def cg_start(b: Tensor, norm: Tensor, preconditioned: Tensor | None = None) -> CGState:
    """The state at `z = 0`, given the norm of `b`, and `P b` if there is a preconditioner."""
    xp, direction = namespace(b), b if preconditioned is None else preconditioned
    zero = xp.zeros_like(norm)
    return CGState(xp.zeros_like(b), zero, zero, zero, b, norm * norm, _unit(direction, norm), norm)


def cg_step(
    state: CGState,
    image: Tensor,
    inners: Callable[..., Sequence[Tensor]],
    *,
    radius: Tensor | None = None,
    least_curvature: Tensor = 0,
    project: Callable[[Tensor], Tensor] = lambda residual: residual,
    precondition: Callable[[Tensor], Tensor] = lambda residual: residual,
) -> tuple[CGState, Tensor]:
    """One iteration, on tensors or NumPy arrays. Returns the new state, and whether it can go on.

    Args:
        state: The present iterate.
        image: `A` times `state.direction`.
        inners: From pairs of vectors to the inner product of each pair.
        radius: If given, a step that would leave this ball, or whose curvature is not positive,
            ends on its boundary.
        least_curvature: Without a radius, no step is taken where the curvature is at most this.
        project: Removes from the residual what has left the subspace of the system.
        precondition: Multiplies by a positive definite approximation of the inverse of `A`.
    """
    xp, d, along = namespace(image), state.direction, state.along
    curvature, fall = inners((d, image), (d, state.residual))
    zero, one = xp.zeros_like(fall), xp.ones_like(fall)
    if radius is None:
        goes_on, last_step = ~(curvature <= least_curvature), zero
    else:
        room = xp.maximum((radius - state.z_norm) * (radius + state.z_norm), zero)
        last_step = xp.sqrt(along * along + room) - along
        goes_on = fall < curvature * last_step
    step = xp.where(goes_on, fall / xp.where(goes_on, curvature, one), last_step)
    z, residual = state.z + step * d, project(state.residual - step * image)

    scaled = precondition(residual)
    pairs = (residual, scaled), (residual, d), (residual, z)
    residual2, overlap, *with_z = inners(*pairs[: 2 if radius is None else 3])
    beta = residual2 / xp.where(state.residual2 <= 0, one, state.residual2) * state.direction_norm
    norm = xp.sqrt(residual2 + 2 * beta * overlap + beta * beta)
    model, z_norm = state.model + step * (step * curvature / 2 - fall), state.z_norm
    if with_z:
        z_norm = xp.sqrt(z_norm * z_norm + step * (2 * along + step))
        along = _unit(with_z[0] + beta * (along + step), norm)
    direction = _unit(scaled + beta * d, norm)
    new = CGState(z, z_norm, along, model, residual, residual2, direction, norm)
    return new, goes_on & (norm > 0)


def conjugate_gradient(
    operator: Callable[[Tensor], Tensor],
    b: Tensor,
    tolerance: Tensor,
    max_iterations: int,
    *,
    ndims: int = 2,
    inner: Callable[[Tensor, Tensor], Tensor] | None = None,
    least_curvature: Tensor | None = None,
) -> Tensor:
    """The `z` with `operator(z) = b`, for an operator that is positive semidefinite in `inner`.

    The last `ndims` axes are one system, whose inner product is Euclidean by default. Each system
    of the batch stops on its own, once its residual is `tolerance` times its first, or once it
    meets a direction in which the operator is no more than `least_curvature`, or 0.
    """
    product = inner or functools.partial(dot, ndims=ndims)
    least = 0 if least_curvature is None else least_curvature
    scale = range_scale(b, ndims)
    b = b * scale
    first = cg_start(b, ops.sqrt(product(b, b)))
    enough = first.residual2 * tolerance * tolerance

    def inners(*pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [product(u, v) for u, v in pairs]

    def is_unfinished(iteration: Tensor, is_active: Tensor, _: CGState) -> Tensor:
        return (iteration < max_iterations) & ops.any(is_active)

    def iterate(iteration: Tensor, is_active: Tensor, old: CGState) -> tuple[Tensor, ...]:
        new, goes_on = cg_step(old, operator(old.direction), inners, least_curvature=least)
        new = keras.tree.map_structure(functools.partial(ops.where, is_active), new, old)
        return iteration + 1, is_active & goes_on & (new.residual2 > enough), new

    start = native.full((), 0, b, "int32"), first.residual2 > enough, first
    last = ops.while_loop(is_unfinished, iterate, start)[2]
    return (last.z + 0 * b) / scale  # A right-hand side that is not finite gives NaN.


def _unit(vector: Tensor, norm: Tensor) -> Tensor:
    xp = namespace(norm)
    return vector / xp.where(norm <= 0, xp.ones_like(norm), norm)
