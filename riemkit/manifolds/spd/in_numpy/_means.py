"""Fréchet means of points `[means, count, n, n]`, whose weights `[means, count]` sum to 1.

The curved geometries use Newton's method, which decomposes the points a few times, where the usual
fixed-point iteration does so dozens of times if they are widely spread.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from riemkit.manifolds.spd.in_numpy._matrices import (
    Array,
    diagonal,
    flat,
    from_spectrum,
    funcm,
    invert_lower,
    product_t,
    with_diagonal,
)
from riemkit.numerics._pairwise import CANCELLED

_MAX_ITERATIONS, _MAX_CG_ITERATIONS = 40, 40
_LONG_STEP, _LONGEST_STEP = 0.5, 4  # In the logarithm of an eigenvalue.


class _Model(NamedTuple):
    """The cost to second order in `z`, at the matrices `factor expm(z) factorᵀ`.

    The Hessian is a weighted sum over the points. Each multiplies the entries of `z`, in its own
    `basis`, by its `curvature`.
    """

    factor: Array
    descent: Array  # The negative gradient.
    basis: Array
    curvature: Array
    preconditioner: Array  # Numbers that divide the entries of a gradient.
    safe_factor: Array | None = None  # Where to go if Newton's step is long, and may diverge.


def log_euclidean_mean(points: Array, weights: Array, _eps: float) -> Array:
    """The exponential of the average logarithm."""
    unit = _typical_size(points, weights)
    return unit * funcm(_average(weights, funcm(points / unit[:, None], np.log)), np.exp)


def log_cholesky_mean(points: Array, weights: Array, _eps: float) -> Array:
    """The matrix whose factor is the average one, with the geometric mean on its diagonal."""
    factors = np.linalg.cholesky(points)
    average = _average(weights, with_diagonal(factors, np.log(diagonal(factors))))
    lower = with_diagonal(average, np.exp(diagonal(average)))
    return lower @ lower.mT


def affine_invariant_mean(points: Array, weights: Array, eps: float) -> Array:
    """The Karcher mean. For its Hessian, see `SPDAffineInvariant._mean_hessian`."""
    lower = np.linalg.cholesky(points)

    def model(factor: Array) -> _Model:
        factor = np.linalg.qr(factor.mT).R.mT  # A triangular one, whose inverse is accurate.
        quotients = invert_lower(factor)[:, None] @ lower
        values, basis = np.linalg.eigh(product_t(quotients, quotients))
        # The least eigenvalue is off by roundings of the largest; a singular value, by their root.
        if (is_wide := values[..., 0] < CANCELLED * values[..., -1]).any():
            basis[is_wide], singular, _ = np.linalg.svd(quotients[is_wide])
            values[is_wide] = singular**2
        logs = np.log(values)
        angles = np.maximum(np.abs(logs[..., :, None] - logs[..., None, :]) / 2, eps)
        descent = _average(weights, from_spectrum(logs, basis))
        return _Model(factor, descent, basis, angles / np.tanh(angles), 1.0)

    shapes = _average(weights / diagonal(points).sum(axis=-1), points)
    return _newton(model, _typical_size(points, weights) * shapes, weights, eps)


def bures_wasserstein_mean(points: Array, weights: Array, eps: float) -> Array:
    """The barycentre, at which `fᵀf = Σ w √(fᵀ x f)` for any factor `f`."""
    lower = np.linalg.cholesky(points)

    def model(factor: Array) -> _Model:
        axes, roots, _ = np.linalg.svd(factor)
        factor = axes * roots[:, None, :]
        basis, singular, _ = np.linalg.svd(factor.mT[:, None] @ lower)
        descent = _average(weights, from_spectrum(singular, basis)) - factor.mT @ factor
        # The fixed-point iteration of Álvarez-Esteban et al. (2016) converges from any start.
        safe = factor + axes / roots[:, None, :] @ descent
        curvature, preconditioner = _parallel_sums(singular), _parallel_sums(roots**2)
        return _Model(factor, descent, basis, curvature, preconditioner, safe)

    return _newton(model, _average(weights, points), weights, eps)


def _parallel_sums(values: Array) -> Array:
    """The table of `a b / (a + b)`."""
    return 1 / (1 / values[..., :, None] + 1 / values[..., None, :])


def _typical_size(points: Array, weights: Array) -> Array:
    """The geometric mean of the traces, with the axes of a matrix."""
    return np.exp(np.vecdot(weights, np.log(diagonal(points).sum(axis=-1))))[:, None, None]


def _average(weights: Array, a: Array) -> Array:
    return (weights[:, None] @ flat(a)).reshape(-1, *a.shape[-2:])


def _newton(model_at: Callable[[Array], _Model], start: Array, weights: Array, eps: float) -> Array:
    """Step until one is so short that its square, the error after it, is a rounding; else NaN.

    The iterate is a factor of the mean, as a rounding of the mean itself can be a long step.
    """
    factor = np.linalg.cholesky(start)
    for _ in range(_MAX_ITERATIONS):
        model = model_at(factor)
        values, basis = np.linalg.eigh(_newton_step(model, weights, eps))
        longest = np.abs(values).max(axis=-1, keepdims=True)
        excess = np.expm1(values / np.maximum(longest / _LONGEST_STEP, 1) / 2)
        factor = model.factor + model.factor @ from_spectrum(excess, basis)
        if model.safe_factor is not None:
            factor = np.where(longest[..., None] > _LONG_STEP, model.safe_factor, factor)
        if not longest.max() > math.sqrt(eps):
            return factor @ factor.mT
    return start * np.nan


def _newton_step(model: _Model, weights: Array, eps: float) -> Array:
    """By conjugate gradients, as accurately as the quadratic model deserves."""
    basis, transposed = model.basis, np.ascontiguousarray(model.basis.mT)

    def inner(a: Array, b: Array) -> Array:
        return np.vecdot(flat(a), flat(b))[:, None, None]

    step, residual = np.zeros_like(model.descent), model.descent
    direction = scaled = residual / model.preconditioner
    size2 = inner(scaled, scaled)
    enough2 = np.maximum(size2 * np.minimum(size2, 1) / 256, eps**2)
    for _ in range(_MAX_CG_ITERATIONS):
        is_active = inner(scaled, scaled) > enough2
        if not is_active.any():
            break
        terms = model.curvature * (transposed @ direction[:, None] @ basis)
        image, slope = _average(weights, basis @ terms @ transposed), inner(residual, scaled)
        rate = np.where(is_active, slope / inner(direction, image), 0)
        step, residual = step + rate * direction, residual - rate * image
        scaled = residual / model.preconditioner
        direction = scaled + np.where(is_active, inner(residual, scaled) / slope, 0) * direction
    return step
