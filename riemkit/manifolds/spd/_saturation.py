"""The edge of the cone of positive definite matrices, and the ways back inside it."""

import functools
import math
from collections.abc import Callable

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._mixins import BOUND
from riemkit.numerics._compensated import rounded
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import diagonal, identity, sym, transpose, without_nan
from riemkit.numerics._norms import clip_length, every, length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import clamped


def projected(x: Tensor) -> Tensor:
    """A safely definite matrix near any finite one."""
    bound = BOUND[dtype_of(x)]
    x = sym(clip_length(x, constant(bound**2, x), 2))
    return ops.where(_is_inside(x, bound), x, _shrunk_or(_clamped(x, bound), x, bound))


def narrowed(x: Tensor, dtype: str) -> Tensor:
    """A definite matrix in a 16-bit type, with weaker correlations if rounding would undo it."""
    near = straight_through(x, rounded(x, round(-math.log2(epsilon(dtype)))))
    shrunk = _shrunk(x, min(math.sqrt(x.shape[-1]) * epsilon(dtype), 1.0), BOUND[dtype])
    return ops.cast(ops.where(_is_inside(near, BOUND[dtype]), near, shrunk), dtype)


def saturated(x: Tensor, power: int = 1) -> Tensor:
    """A result that is semidefinite but for rounding, made safely definite without eigenvalues.

    The bound on its size is raised to `power`. What saturates has derivative 0.
    """
    inside = _is_inside(x, BOUND[dtype_of(x)] ** power)
    return ops.where(inside, x, _repair(power)(x, ops.cast(inside, dtype_of(x))))


@functools.cache
def _repair(power: int) -> Callable[[Tensor, Tensor], Tensor]:
    def repaired(x: Tensor) -> Tensor:
        bound, lift = BOUND[dtype_of(x)] ** power, constant(3 * _margin(x), x) * length(x, 2)
        return _shrunk_or(_in_range(x + lift * identity(x), bound), x, bound)

    return native.nondifferentiable(lambda x, inside: native.cond(ops.any(inside < 1), repaired, x))


def _margin(x: Tensor) -> float:
    """How far from singular a matrix with a unit diagonal must be to be stored and factorised."""
    return 4 * math.sqrt(x.shape[-1]) * epsilon(dtype_of(x))


def _is_inside(x: Tensor, bound: float) -> Tensor:
    scales = diagonal(x)
    in_range = (scales >= constant(1 / bound, x)) & (scales <= constant(bound, x))
    return every(in_range) & is_definite(x, _margin(x))


def _shrunk(x: Tensor, amount: float, bound: float) -> Tensor:
    """`x` with its correlations shrunk by the fraction `amount`."""
    return _in_range(x * (1 - constant(amount, x) * (1 - identity(x))), bound)


def _shrunk_or(fallback: Tensor, x: Tensor, bound: float) -> Tensor:
    """The mildest repair, which keeps the scale of each variable, wherever it is enough."""
    shrunk = _shrunk(x, 3 * _margin(x), bound)
    return ops.where(every(diagonal(x) > 0) & is_definite(shrunk, _margin(x)), shrunk, fallback)


def _in_range(x: Tensor, bound: float) -> Tensor:
    """`x` with large variables scaled down, and small ones raised."""
    high, sizes = constant(bound / 2, x), diagonal(x)
    factors = ops.sqrt(high / ops.maximum(sizes, high))
    return x * (factors * transpose(factors)) + ops.relu(1 / high - sizes) * identity(x)


def is_definite(x: Tensor, margin: float) -> Tensor:
    """Whatever the units of its variables: the test is on the matrix scaled to a unit diagonal."""
    x = ops.stop_gradient(x)
    scales = ops.rsqrt(diagonal(x))
    unit = x * scales * transpose(scales)
    shifted = without_nan(unit) - constant(margin, x) * identity(x)
    return every(ops.isfinite(unit), 2) & native.is_positive_definite(shifted)


def _clamped(x: Tensor, bound: float) -> Tensor:
    """The nearest matrix whose eigenvalues are so far inside the limits that it stays there."""
    spectrum = Spectrum.of(x)
    high = constant(bound / 2, x)
    top = ops.minimum(spectrum.values[..., -1:], high)
    return clamped(spectrum, ops.maximum(constant(3 * _margin(x), x) * top, 1 / high), high)
