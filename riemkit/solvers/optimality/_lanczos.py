"""The Hessian on a Krylov subspace, by Lanczos's method with full reorthogonalisation.

Products are differences of gradients. The basis is built from the steps as they were rounded, so
the rounding of x does not pass for curvature. See Golub and Van Loan, Matrix Computations, ch. 10.
"""

from typing import NamedTuple

import numpy as np

from riemkit.solvers.optimality._certificate import MAX_PRODUCTS
from riemkit.solvers.optimality._sampling import Array, Neighbourhood, dot

_MAX_NUMBERS = 2**24  # In one basis. A problem that is too large for it still gets `_FEW_STEPS`.
_FEW_STEPS = 24
_WHOLE_SPACE = 100  # Up to this many unknowns, a doubtful Hessian is measured in all directions.


class Ritz(NamedTuple):
    """Eigenvalues and eigenvectors of the Hessian on the subspace, with the problems' axis first.

    The values ascend. A problem whose basis is shorter than another's is padded with infinite ones.
    """

    values: Array
    errors: Array  # Of each value, as the asymmetry of the measured matrix shows them.
    coefficients: Array  # `[problem, vector of the basis, eigenvector]`
    basis: Array  # `[problem, vector, coordinate]`
    lowered: Array  # The metric times the basis.
    largest: Array  # The norm of the Hessian.
    is_solved: Array  # Whether all curvature was above `flat`, and the residual met its target.

    def components(self, tangent: Array) -> Array:
        """Those of a tangent along the eigenvectors."""
        return ((self.lowered @ tangent[..., None]).mT @ self.coefficients)[:, 0]

    def combine(self, weights: Array) -> Array:
        """The tangent with these components along the eigenvectors."""
        return ((self.coefficients @ weights[..., None]).mT @ self.basis)[:, 0]


def lanczos(
    near: Neighbourhood,
    start: Array,
    active: Array,
    *,
    fraction: float,
    flat: float,
    target: Array,
    max_steps: Array = MAX_PRODUCTS,
) -> Ritz:
    """Extend the Krylov subspace of `start` until it solves `H z = start`, or shows why it cannot.

    Args:
        near: The cost near the points.
        start: A tangent for each problem.
        active: The problems to work on.
        fraction: The length of the differences, as for `Neighbourhood.sample`.
        flat: Soon after a curvature below this share of the largest appears, the search ends.
        target: The factor by which the residual of conjugate gradients must fall.
        max_steps: The most Hessian products, for each problem.
    """
    count, size = start.shape
    room = min(size, MAX_PRODUCTS, max(_FEW_STEPS, _MAX_NUMBERS // start.size))
    limit = np.minimum(room, max_steps) if size > _WHOLE_SPACE else np.full(count, room)
    stacks = np.zeros((3, count, room, size))  # The basis, it lowered, and its images under H.
    lengths, largest = np.zeros(count, int), np.zeros(count)
    residual, pivot, shifted = np.ones(count), np.ones(count), np.ones(count)
    is_definite, direction, k = np.ones(count, bool), start, 0
    while k < room and active.any():
        sample = near.sample(direction, fraction, active)
        new = np.stack([sample.step, sample.lowered, sample.gradient - near.centre.gradient])
        old = stacks[:, :, :k]
        new -= ((old[1] @ new[0, ..., None]).mT @ old)[:, :, 0]
        norm = np.sqrt(dot(new[0], new[1]))
        is_new = active & sample.is_finite() & (norm > sample.length() / 64)
        residual[active & ~is_new & sample.is_finite()] = 0  # The subspace is invariant.
        active = is_new
        stacks[:, :, k] = np.where(active[:, None], new / norm[:, None], 0.0)
        basis, lowered, images = stacks[:, :, : k + 1]
        lengths += active

        # The pivots of the tridiagonal matrix, and of that matrix less the level of `flat`.
        alpha = dot(lowered[:, k], images[:, k])
        beta = np.abs(dot(lowered[:, k], images[:, k - 1])) * (k > 0)
        largest = np.maximum(largest, np.abs(alpha) + beta)
        residual = np.where(active & (k > 0), residual * beta / np.abs(pivot), residual)
        pivot = alpha - beta * (beta / pivot)
        shifted = alpha - flat * largest - beta * (beta / shifted)
        turns = active & is_definite & ~(shifted > 0)
        is_definite &= ~turns
        k += 1
        if size > _WHOLE_SPACE:  # A few more steps make the least eigenvector more accurate.
            limit = np.where(turns, np.minimum(limit, k + k // 4 + 4), limit)
        active = active & (k < limit) & ~(is_definite & (residual <= target))

        direction = images[:, -1]
        for _ in range(2):
            direction = direction - ((lowered @ direction[..., None]).mT @ basis)[:, 0]
    is_solved = is_definite & ((residual <= target) | (lengths == size))
    return _ritz(stacks[:, :, : max(k, 1)], lengths, is_solved)


def _ritz(stacks: Array, lengths: Array, is_solved: Array) -> Ritz:
    basis, lowered, images = stacks
    matrix = np.nan_to_num(lowered @ images.mT, posinf=0, neginf=0)
    indices = np.arange(basis.shape[1])
    is_padding, scale = indices >= lengths[:, None], np.abs(matrix).max(axis=(1, 2))[:, None]
    matrix = matrix / np.where(scale > 0, scale, 1.0)[..., None]
    symmetric = (matrix + matrix.mT) / 2
    symmetric[:, indices, indices] += is_padding * (lengths[:, None] + 1.0)  # Above all others.
    values, vectors = np.linalg.eigh(symmetric)
    errors = scale * np.linalg.norm((matrix - matrix.mT) @ vectors, axis=1) / 2
    values = scale * values
    largest = np.where(is_padding, 0.0, np.abs(values)).max(axis=1)
    values = np.where(is_padding, np.inf, values)
    return Ritz(values, errors, vectors, basis, lowered, largest, is_solved)
