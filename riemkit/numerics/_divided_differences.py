"""Divided differences `(f(a) − f(b)) / (a − b)`, which tend to `f′` without cancellation."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._matrix import transpose
from riemkit.numerics._scalar import log_ratio, nonzero


def log_divided_difference(a: Tensor, b: Tensor) -> Tensor:
    same = ops.equal(a - b, 0)
    return ops.where(same, 1 / a, log_ratio(a, b, a - b) / nonzero(a - b, same))


def exp_divided_difference(a: Tensor, b: Tensor) -> Tensor:
    gap = ops.abs(a - b)
    same = ops.equal(gap, 0)
    return ops.exp(ops.maximum(a, b)) * nonzero(-ops.expm1(-gap) / nonzero(gap, same), same)


def log_second_divided_difference(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The second divided difference of log: for close numbers, by its series about their mean."""
    low, high = ops.minimum(ops.minimum(a, b), c), ops.maximum(ops.maximum(a, b), c)
    middle = ops.maximum(ops.minimum(a, b), ops.minimum(ops.maximum(a, b), c))
    close, mean = high - low < high / 8, (a + b + c) / 3
    quotient = (
        log_divided_difference(high, middle) - log_divided_difference(middle, low)
    ) / nonzero(high - low, close)
    # The terms are the complete symmetric polynomials of three offsets that sum to 0.
    a, b, c = (1 - t / mean for t in (a, b, c))
    pairs, triple = a * b + b * c + c * a, a * b * c
    terms = [1, 0, -pairs]
    while 0.1 ** len(terms) > epsilon(dtype_of(a)):
        terms.append(triple * terms[-3] - pairs * terms[-2])
    series = sum(term / (k + 2) for k, term in enumerate(terms))
    return ops.where(close, -series / (mean * mean), quotient)


def divided_differences(points: Tensor, images: Tensor, derivatives: Tensor) -> Tensor:
    """The table for a function known only by rows of its values and derivatives.

    The mean of two derivatives serves wherever the quotient is too noisy to contradict it. That
    needs no scale, and leaves the quotient across a kink.
    """
    eps = constant(epsilon(dtype_of(points)), points)
    gap, rise = transpose(points) - points, transpose(images) - images
    mean = (transpose(derivatives) + derivatives) / 2
    noise = 2 * eps * (ops.abs(images) + ops.abs(points * derivatives))
    agrees = ops.abs(rise - mean * gap) <= noise + transpose(noise)
    # A formula such as exp(t) − 1 is noisier than its size tells, but shows no bend up close.
    little = constant(epsilon(dtype_of(points)) ** (1 / 3), points)
    is_straight = (ops.abs(derivatives - mean) < little * ops.abs(mean)) & (ops.abs(gap) < little)
    tangent = agrees | ops.equal(gap, 0) | is_straight
    return ops.where(tangent, mean, rise / nonzero(gap, tangent))
