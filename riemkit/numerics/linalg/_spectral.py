"""Functions of a symmetric matrix that is given by its `Spectrum`."""

import math

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._divided_differences import exp_divided_difference, log_divided_difference
from riemkit.numerics._matrix import transpose
from riemkit.numerics._scalar import clamp, nan_where, nonzero
from riemkit.numerics.linalg._eigen import Spectrum


def logm(x: Spectrum) -> Tensor:
    return x.apply(ops.log(x.values), log_divided_difference(transpose(x.values), x.values))


def expm(x: Spectrum) -> Tensor:
    return x.apply(ops.exp(x.values), exp_divided_difference(transpose(x.values), x.values))


def sqrtm(x: Spectrum) -> Tensor:
    roots = ops.sqrt(without_rounding(x, 0).values)
    sums = roots + transpose(roots)
    zero = ops.equal(sums, 0)
    return x.apply(roots, ops.where(zero, sums, 1 / nonzero(sums, zero)))


def clamped(x: Spectrum, low: Tensor, high: Tensor) -> Tensor:
    """The nearest matrix whose eigenvalues are within the bounds."""
    images, gaps = clamp(x.values, low, high), transpose(x.values) - x.values
    same = ops.equal(gaps, 0)
    slopes = (transpose(images) - images) / nonzero(gaps, same)
    kept = ops.cast(ops.equal(images, x.values), dtype_of(images))
    return x.apply(images, ops.where(same, kept, slopes))


def definite(x: Tensor) -> Spectrum:
    """The spectrum of a matrix that is positive definite but for rounding."""
    return without_rounding(Spectrum.of(x), epsilon(dtype_of(x)))


def without_rounding(x: Spectrum, fraction: float) -> Spectrum:
    """Make eigenvalues that rounding took to 0 or below this fraction of the largest one.

    One that is more negative than rounding explains becomes NaN.
    """
    largest, n = x.values[..., -1:], x.values.shape[-1]
    noise = constant(8 * math.sqrt(n) * epsilon(dtype_of(largest)), largest) * largest
    floor = nan_where(~(x.values >= -noise), constant(fraction, largest) * largest)
    return x._replace(values=ops.where(x.values > 0, x.values, floor))
