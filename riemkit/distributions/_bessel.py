"""The normaliser and the mean of the von Mises–Fisher distribution, which are Bessel functions.

In `d` coordinates, with `ν = d/2 − 1`, the mean of `exp(κ cos θ)` over the sphere is
`M = Γ(ν + 1) (2/κ)^ν I_ν(κ)`. Debye's expansion (DLMF 10.41.3) gives it for every `κ` at a large
order, from which the recurrence of `I` leads down to a small one. There is no branch, so
derivatives of every order are right.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.numerics._norms import length, total

# The least order, and the number of terms, at which the expansion is exact to rounding.
_DEBYE = {"float32": (8, 8), "float64": (20, 15)}


class Moments(NamedTuple):
    """Each comes in two forms, as the first cancels for a large `κ` and the second for a small."""

    log_m: Tensor
    log_m_less_kappa: Tensor
    mean: Tensor  # Of cos θ, which is I_{ν+1}(κ) / I_ν(κ).
    one_less_mean: Tensor


def moments(kappa: Tensor, size: int) -> Moments:
    """The moments in `size` coordinates, for concentrations with a last axis of 1."""
    least, terms = _DEBYE[dtype_of(kappa)]
    order = size / 2 - 1
    steps = max(math.ceil(least - order), 0)
    log_m, shifted, mean, rest = _debye(kappa, order + steps, terms)
    for step in range(steps, 0, -1):
        twice = 2 * (order + step)
        pull = kappa * mean
        growth = ops.log1p(pull / twice)
        log_m, shifted = log_m + growth, shifted + growth
        mean, rest = kappa / (twice + pull), (twice - kappa * rest) / (twice + pull)
    return Moments(log_m, shifted, mean, rest)


def hypot(kappa: Tensor, number: float) -> Tensor:
    """√(κ² + number²), which does not overflow."""
    return length(ops.concatenate([kappa, ops.zeros_like(kappa) + number], axis=-1))


def _debye(kappa: Tensor, order: float, terms: int) -> Moments:
    """The expansion over its own value at `κ = 0`, and its derivative, with `p = ν / root`."""
    root = hypot(kappa, order)
    mean = kappa / (root + order)
    rest = order * (1 + order / (root + kappa)) / (root + order)
    excess = kappa * mean  # root − ν
    log_p = -ops.log1p(excess / order)

    coefficients = _series(order, terms)
    powers = np.arange(len(coefficients))
    exponents = constant(powers, kappa) * log_p
    change = total(constant(coefficients, kappa) * ops.expm1(exponents))
    slope = total(constant(powers * coefficients, kappa) * ops.exp(exponents)) / (1 + change)

    logs = log_p / 2 + ops.log1p(change) - order * ops.log1p(excess / (2 * order))
    correction = kappa / root * (0.5 + slope) / root
    return Moments(excess + logs, logs - kappa * rest, mean - correction, rest + correction)


def _series(order: float, terms: int) -> NDArray[np.float64]:
    """The coefficients in `p` of `Σ Uₖ(p) / νᵏ`, scaled to a sum of 1."""
    coefficients = float(order) ** -np.arange(terms + 1) @ _polynomials(terms)
    return coefficients / coefficients.sum()


@functools.cache
def _polynomials(terms: int) -> NDArray[np.float64]:
    """A row of coefficients for each `Uₖ`, by DLMF 10.41.9."""
    p, u = Polynomial([0, 1]), Polynomial([1])
    table = np.zeros((terms + 1, 3 * terms + 1))
    for row in table:
        row[: len(u.coef)] = u.coef
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
    return table
