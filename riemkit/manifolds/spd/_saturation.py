"""Keep matrices positive definite and in range, with a margin for rounding."""

import functools
import math
from collections.abc import Callable

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._mixins import BOUND
from riemkit.numerics._compensated import rounded
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import diagonal, finite_or_identity, identity, sym, transpose
from riemkit.numerics._norms import clip_length, every, length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import clamp_eigenvalues


def project_to_cone(x: Tensor) -> Tensor:
    """A safely definite matrix near any finite one: `x` itself if it is one."""
    bound = BOUND[dtype_of(x)]
    x = sym(clip_length(x, constant(bound**2, x), 2))
    return ops.where(_is_inside(x, bound), x, _shrunk_or(_clamped(x, bound), x, bound))


def cast_definite(x: Tensor, dtype: str) -> Tensor:
    """Cast to a 16-bit type, shrinking the correlations if rounding would lose definiteness."""
    near = straight_through(x, rounded(x, round(-math.log2(epsilon(dtype)))))
    shrunk = _shrunk(x, min(math.sqrt(x.shape[-1]) * epsilon(dtype), 1.0), BOUND[dtype])
    return ops.cast(ops.where(_is_inside(near, BOUND[dtype]), near, shrunk), dtype)


def saturate(x: Tensor, power: int = 1) -> Tensor:
    """Make a result that is semidefinite but for rounding safely definite, without eigenvalues.

    Its diagonal is kept within `BOUND` to the power `power`, and the inverse of that. A matrix that
    has to be changed has the derivative 0.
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
    """Whether each matrix is safely definite, with its diagonal in `[1 / bound, bound]`."""
    scales = diagonal(x)
    in_range = (scales >= constant(1 / bound, x)) & (scales <= constant(bound, x))
    return every(in_range) & is_definite(x, _margin(x))


def _shrunk(x: Tensor, amount: float, bound: float) -> Tensor:
    """`x` with its correlations shrunk by the fraction `amount`."""
    return _in_range(x * (1 - constant(amount, x) * (1 - identity(x))), bound)


def _shrunk_or(fallback: Tensor, x: Tensor, bound: float) -> Tensor:
    """`x` with slightly shrunk correlations where that is safely definite, else `fallback`."""
    shrunk = _shrunk(x, 3 * _margin(x), bound)
    return ops.where(every(diagonal(x) > 0) & is_definite(shrunk, _margin(x)), shrunk, fallback)


def _in_range(x: Tensor, bound: float) -> Tensor:
    """`x` with large variables scaled down, and small ones raised."""
    high, sizes = constant(bound / 2, x), diagonal(x)
    factors = ops.sqrt(high / ops.maximum(sizes, high))
    return x * (factors * transpose(factors)) + ops.relu(1 / high - sizes) * identity(x)


def is_definite(x: Tensor, margin: float) -> Tensor:
    """Whether the correlation matrix of `x` has all its eigenvalues above `margin`.

    The answer does not depend on the units of the variables.
    """
    x = ops.stop_gradient(x)
    scales = ops.rsqrt(diagonal(x))
    unit = x * scales * transpose(scales)
    shifted = finite_or_identity(unit) - constant(margin, x) * identity(x)
    return every(ops.isfinite(unit), 2) & native.is_positive_definite(shifted)


def _clamped(x: Tensor, bound: float) -> Tensor:
    """The nearest matrix whose eigenvalues are well within the limits of size and condition."""
    spectrum = Spectrum.of(x)
    high = constant(bound / 2, x)
    top = ops.minimum(spectrum.values[..., -1:], high)
    return clamp_eigenvalues(
        spectrum, ops.maximum(constant(3 * _margin(x), x) * top, 1 / high), high
    )
