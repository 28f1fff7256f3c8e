"""Detect a gradient that is not that of the cost, as when NumPy has cut a part of it out.

The change of the cost over a short step is the integral of its gradient. What remains when the
trapezoidal rule is subtracted, for each unit of length, is the *excess slope*. As steps shrink,
that of a right gradient vanishes fast, and that of noise or of kinks is erratic. That of a wrong
gradient stays the same on both sides of the point.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from riemkit.solvers.optimality._sampling import Array, Neighbourhood, Sample, dot

# Steps double from this power of 2. Over shorter ones, a term in a narrower dtype does not change.
_SHORTEST = -14
_WINDOW = 4  # The excess must persist over this many doublings of the step.


def has_wrong_gradient(near: Neighbourhood, active: Array) -> Array:
    """Whether each problem's gradient is wrong. Unless there is a doubt, it takes three samples."""
    is_wrong = np.zeros_like(active)
    # One direction alone might be orthogonal to what the gradient lacks.
    other = near.generic * np.random.default_rng(0).uniform(-1, 1, near.x.shape[1])
    for direction, fractions in ((near.generic, (2.0**-11, 2.0**-5)), (other, (2.0**-8,))):
        is_suspect = np.zeros_like(active)
        for fraction in fractions:
            end = near.sample(direction, fraction, active)
            noise = 4 * (near.rounding(near.centre) + near.rounding(end))
            allowed = noise + np.abs(end.cost - near.centre.cost) * max(8 * fraction, 1 / 64)
            is_suspect |= active & (np.abs(_excess(near.centre, end)) > allowed)
        if is_suspect.any():
            ahead, behind = (_persists(near, sign * direction, is_suspect) for sign in (1, -1))
            is_wrong |= is_suspect & ahead & behind
    return is_wrong


def _excess(start: Sample, end: Sample) -> Array:
    return end.cost - start.cost - dot(start.egrad + end.egrad, end.end - start.end) / 2


def _persists(near: Neighbourhood, direction: Array, active: Array) -> Array:
    """Whether the excess slope along `direction` is steady over a window of lengths."""
    rows = []
    # Tiny coordinates may be added to numbers near 1, so the steps go on up to that size.
    longest = 1 / (4 * near.units.max(axis=1).clip(2.0**-128, 1))
    fractions = 2.0 ** np.arange(_SHORTEST, np.log2(longest[active].max()) + 0.5)
    samples = (near.sample(direction, f, active & (f <= longest)) for f in fractions)
    for a, b in itertools.pairwise(samples):
        excess, bend = _excess(a, b), dot(b.gradient - a.gradient, b.lowered - a.lowered)
        is_clear = (np.abs(excess) > near.rounding(a) + near.rounding(b)) & (a.cost != b.cost)
        width = np.where(b.length() > a.length(), b.length() - a.length(), np.nan)
        bound = (np.abs(excess) + near.rounding(b) / 4) / width
        rows.append((excess / width, bound, is_clear, 4 * abs(excess) > abs(bend)))
    slopes, bounds, is_clear, is_beyond_bend = map(np.array, zip(*rows, strict=True))
    # Where the lost gradient is 0 at the point itself, the excess grows as the step does. So might
    # the error of the trapezoidal rule, but that is small beside the change of the slope.
    ratios = slopes[1:] / slopes[:-1]
    is_steady = (ratios > 0.75) & (ratios < np.where(is_beyond_bend[1:], 2.5, 1.33))
    is_steady &= is_clear[1:] & is_clear[:-1]
    windows = sliding_window_view(is_steady, _WINDOW, axis=0).all(axis=-1)
    # An excess that longer steps remove came from a term that rounding had held constant.
    ends = np.abs(slopes[_WINDOW:])
    recoveries = [(bounds[_WINDOW + i :] < end / 4).sum(axis=0) for i, end in enumerate(ends)]
    return (windows & (np.array(recoveries) < 2))[: -_SHORTEST - 2 - _WINDOW].any(axis=0)
