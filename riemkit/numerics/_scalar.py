"""Elementwise functions whose values and derivatives are right at zero.

Those named `*_sqrt` take the square `t` of their argument. They are even functions, so smooth in
`t`, and a squared length can be passed without taking a root that has no derivative at 0.
"""

import math
from collections.abc import Callable

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon


def safe_sqrt(t: Tensor) -> Tensor:
    """√t, with value and derivative 0 for `t <= 0`. NaN stays NaN."""
    zero = t <= 0
    return ops.where(zero, ops.zeros_like(t), ops.sqrt(nonzero(t, zero)))


def nonzero(t: Tensor, unused: Tensor) -> Tensor:
    """`t` with 1 where `unused`, so that the branch a `where` discards has a finite gradient."""
    return ops.where(unused, ops.ones_like(t), t)


def nan_where(condition: Tensor, t: Tensor) -> Tensor:
    """`t` with NaN where `condition` holds. No NaN comes back through the gradient."""
    return ops.where(condition, constant(math.nan, t), t)


def clamp(t: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`t` within its bounds. Unlike `ops.clip`, it keeps NaN, and the derivative at a bound."""
    return ops.where(t < low, low, ops.where(t > high, high, t))


def cos_sqrt(t: Tensor) -> Tensor:
    """cos(√t)."""
    return _even(ops.cos, t, 12, 1, 24)


def sinc_sqrt(t: Tensor) -> Tensor:
    """sin(√t) / √t."""
    return _even(lambda r: ops.sin(r) / r, t, 20, 1, 120)


def sinc(angle: Tensor) -> Tensor:
    """sin(angle) / angle."""
    return sinc_sqrt(angle * angle)


def versinc_sqrt(t: Tensor) -> Tensor:
    """(1 − cos(√t)) / t, without its cancellation for small `t`."""
    return ops.square(sinc_sqrt(t / 4)) / 2


def atanc_sqrt(t: Tensor) -> Tensor:
    """atan(√t) / √t."""
    return _even(lambda r: ops.arctan(r) / r, t, 5, 3, 15)


def tanhc_sqrt(t: Tensor) -> Tensor:
    """tanh(√t) / √t."""
    return _even(lambda r: ops.tanh(r) / r, t, 5, 2, 15)


def asinhc_sqrt(t: Tensor) -> Tensor:
    """asinh(√t) / √t."""
    return _even(lambda r: native.asinh(r) / r, t, 20, 9, 120)


def sinhc_sqrt(t: Tensor) -> Tensor:
    """sinh(√t) / √t."""
    return _even(lambda r: native.sinh(r) / r, t, -20, 1, 120)


def sech2_sqrt(t: Tensor) -> Tensor:
    """1 − tanh²(√t), without its cancellation for large `t`."""
    return _even(lambda r: 4 * ops.exp(-2 * r) / ops.square(1 + ops.exp(-2 * r)), t, 3, 2, 3)


def sinc_and_cos_sqrt(t: Tensor) -> tuple[Tensor, Tensor]:
    """`sinc_sqrt` and `cos_sqrt` for `t >= −1`, with two accurate derivatives in `t` itself.

    A curvature is a factor of `t`, and its derivatives need a longer series than a length's do.
    """
    is_small = t < 1
    small = ops.where(is_small, t, ops.zeros_like(t))
    sine, cosine = 1, 1
    for n in range(20 if dtype_of(t) == "float64" else 12, 0, -2):
        sine, cosine = 1 - small * sine / (n * (n + 1)), 1 - small * cosine / (n * (n - 1))
    if native.is_known(is_small):
        return sine, cosine
    r = ops.sqrt(nonzero(t, is_small))
    return ops.where(is_small, sine, ops.sin(r) / r), ops.where(is_small, cosine, ops.cos(r))


def small_atanc_sqrt(t: Tensor) -> Tensor:
    """`atanc_sqrt` for `|t| <= 1/4`, likewise, by Gauss's continued fraction."""
    depth = 17 if dtype_of(t) == "float64" else 9
    fraction = 2 * depth + 1
    for n in range(depth, 0, -1):
        fraction = (2 * n - 1) + n * n * t / fraction
    return ops.reciprocal(fraction)


def log_ratio(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    """log(a / b) for positive numbers, as accurate near `a = b` as their `difference`, `a − b`."""
    near, falls = ops.abs(difference) < b / 2, difference < 0
    # Always the larger over the smaller: XLA's log1p loses two digits near −0.4.
    sign = 1 - 2 * ops.cast(falls, dtype_of(difference))
    rise = sign * ops.where(near, difference, ops.zeros_like(difference)) / ops.where(falls, a, b)
    # The roots keep the ratio in range, where a difference of logarithms would cancel.
    return ops.where(near, sign * ops.log1p(rise), 2 * ops.log(ops.sqrt(a) / ops.sqrt(b)))


def _even(function: Callable[[Tensor], Tensor], t: Tensor, a: int, b: int, divisor: int) -> Tensor:
    """`function(√t)`, or its series `1 − (a t − b t²) / divisor` where the rest is below rounding.

    The series has the first five derivatives in √t.
    """
    limit = epsilon(dtype_of(t)) ** (1 / 3)
    if native.is_known_between(t, 2 * limit, math.inf):
        return function(ops.sqrt(t))
    small, series = t < limit, 1 + t * (b * t - a) / divisor
    if native.is_known(small):
        return series
    return ops.where(small, series, function(ops.sqrt(nonzero(t, small))))
