"""Divided differences, such as `f[a, b] = (f(a) − f(b)) / (a − b)`, without cancellation.

They tend to derivatives as their arguments meet. The table of `f[a, b]` over the eigenvalues of a
matrix is its Loewner matrix.
"""

import math

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._scalar import log_ratio, nonzero


def log_divided_difference(a: Tensor, b: Tensor) -> Tensor:
    """`log[a, b]` for positive numbers, which is `1 / a` where they are equal."""
    same = ops.equal(a - b, 0)
    return ops.where(same, 1 / a, log_ratio(a, b, a - b) / nonzero(a - b, same))


def exp_divided_difference(a: Tensor, b: Tensor) -> Tensor:
    """`exp[a, b]`, which is `exp(a)` where they are equal."""
    gap = ops.abs(a - b)
    same = ops.equal(gap, 0)
    return ops.exp(ops.maximum(a, b)) * nonzero(-ops.expm1(-gap) / nonzero(gap, same), same)


def log_second_divided_difference(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`log[a, b, c]`: for close numbers, by its Taylor series about their mean."""
    low, middle, high = _sorted(a, b, c)
    close, mean = high - low < high / 8, (a + b + c) / 3
    rise = log_divided_difference(high, middle) - log_divided_difference(middle, low)
    terms = _symmetric_polynomials(*(1 - t / mean for t in (a, b, c)))
    series = sum(term / (k + 2) for k, term in enumerate(terms))
    return ops.where(close, -series / (mean * mean), rise / nonzero(high - low, close))


def exp_second_divided_difference(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`exp[a, b, c]`: for close numbers, by its Taylor series about their mean."""
    low, middle, high = _sorted(a, b, c)
    close, mean = high - low < 0.25, (a + b + c) / 3
    rise = exp_divided_difference(high, middle) - exp_divided_difference(middle, low)
    terms = _symmetric_polynomials(*(t - mean for t in (a, b, c)))
    series = sum(term * constant(1 / math.factorial(k + 2), a) for k, term in enumerate(terms))
    return ops.where(close, series * ops.exp(mean), rise / nonzero(high - low, close))


def _sorted(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ops.minimum(a, b), ops.maximum(a, b)
    return ops.minimum(low, c), ops.maximum(low, ops.minimum(high, c)), ops.maximum(high, c)


def _symmetric_polynomials(a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
    """The complete homogeneous symmetric polynomials of three small numbers that sum to 0.

    They are the second divided differences of the powers. The list has a term for each digit.
    """
    pairs, triple = a * b + b * c + c * a, a * b * c
    terms = [1, 0, -pairs]
    while 0.1 ** len(terms) > epsilon(dtype_of(a)):
        terms.append(triple * terms[-3] - pairs * terms[-2])
    return terms
