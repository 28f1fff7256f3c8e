"""Keep matrices positive definite and in range, with a margin for rounding."""

import math

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._mixins import ceiling
from riemkit.numerics._compensated import rounded
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import diagonal, finite_or_identity, identity, sym, transpose
from riemkit.numerics._norms import clip_length, every, is_known_finite, largest, length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import clamp_eigenvalues

# The bounds of a diagonal entry. They follow the float type and no unit: a covariance of MEG
# signals, in tesla squared, is about 1e-26. The upper one leaves room for sums of many entries.
LIMITS = {
    "float16": (1e-4, 1e4),
    "bfloat16": (1e-35, 1e30),
    "float32": (1e-35, 1e30),
    "float64": (1e-300, 1e300),
}
Limits = tuple[Tensor, Tensor]


def project_to_cone(x: Tensor) -> Tensor:
    """A safely definite matrix near any finite one: `x` itself if it is one."""
    limits = _limits(x, dtype_of(x))
    x = sym(clip_length(x, 1024 * limits[1], 2))
    return ops.where(_is_inside(x, limits), x, _shrunk_or(_clamped(x, limits), x, limits))


def cast_definite(x: Tensor, dtype: str) -> Tensor:
    """Cast to a 16-bit type, shrinking the correlations if rounding would lose definiteness."""
    limits = _limits(x, dtype)
    near = straight_through(x, rounded(x, round(-math.log2(epsilon(dtype)))))
    shrunk = _shrunk(x, min(math.sqrt(x.shape[-1]) * epsilon(dtype), 1.0), limits)
    return ops.cast(ops.where(_is_inside(near, limits), near, shrunk), dtype)


def saturate(x: Tensor, start: Tensor | None = None) -> Tensor:
    """Make a result that is semidefinite but for rounding safely definite, without eigenvalues.

    Its diagonal is kept within `LIMITS`, and below the `ceiling` of a retraction from `start`. A
    matrix that has to be changed has the derivative 0.
    """
    low, high = _limits(x, dtype_of(x))
    if start is not None:
        high = ceiling(largest(diagonal(start)))
    inside = _is_inside(x, (low, high))
    if native.is_known(inside):
        return x
    flags = ops.cast(inside, dtype_of(x))
    return ops.where(inside, x, _repair(x, flags, high + ops.zeros_like(flags)))


@native.nondifferentiable
def _repair(x: Tensor, inside: Tensor, high: Tensor) -> Tensor:
    def repaired(x: Tensor) -> Tensor:
        limits = _limits(x, dtype_of(x))[0], high
        lift = constant(3 * safety_margin(x), x) * length(x, 2)
        return _shrunk_or(_in_range(x + lift * identity(x), limits), x, limits)

    return native.cond(ops.any(inside < 1), repaired, x)


def _limits(like: Tensor, dtype: str) -> Limits:
    return constant(LIMITS[dtype][0], like), constant(LIMITS[dtype][1], like)


def safety_margin(x: Tensor) -> float:
    """How far from singular a matrix with a unit diagonal must be to be stored and factorised."""
    return 4 * math.sqrt(x.shape[-1]) * epsilon(dtype_of(x))


def _is_inside(x: Tensor, limits: Limits) -> Tensor:
    """Whether each matrix is safely definite, with its diagonal within `limits`."""
    scales = diagonal(x)
    in_range = (scales >= limits[0]) & (scales <= limits[1])
    return every(in_range) & is_definite(x, safety_margin(x))


def _shrunk(x: Tensor, amount: float, limits: Limits) -> Tensor:
    """`x` with its correlations shrunk by the fraction `amount`."""
    return _in_range(x * (1 - constant(amount, x) * (1 - identity(x))), limits)


def _shrunk_or(fallback: Tensor, x: Tensor, limits: Limits) -> Tensor:
    """`x` with slightly shrunk correlations where that is safely definite, else `fallback`."""
    shrunk = _shrunk(x, 3 * safety_margin(x), limits)
    return ops.where(
        every(diagonal(x) > 0) & is_definite(shrunk, safety_margin(x)), shrunk, fallback
    )


def _in_range(x: Tensor, limits: Limits) -> Tensor:
    """`x` with large variables scaled down, and small ones raised."""
    low, high, sizes = 2 * limits[0], limits[1] / 2, diagonal(x)
    factors = ops.sqrt(high / ops.maximum(sizes, high))
    return x * (factors * transpose(factors)) + ops.relu(low - sizes) * identity(x)


def is_definite(x: Tensor, margin: float) -> Tensor:
    """Whether the correlation matrix of `x` has all its eigenvalues above `margin`.

    The answer does not depend on the units of the variables.
    """
    x = ops.stop_gradient(x)
    scales = ops.rsqrt(diagonal(x))
    unit = x * scales * transpose(scales)
    shifted = finite_or_identity(unit) - constant(margin, x) * identity(x)
    has_factor = native.is_positive_definite(shifted)
    return has_factor if is_known_finite(unit) else every(ops.isfinite(unit), 2) & has_factor


def _clamped(x: Tensor, limits: Limits) -> Tensor:
    """The nearest matrix whose eigenvalues are well within the limits of size and condition."""
    spectrum = Spectrum.of(x)
    low, high = 2 * limits[0], limits[1] / 2
    top = ops.minimum(spectrum.values[..., -1:], high)
    floor = ops.maximum(constant(3 * safety_margin(x), x) * top, low)
    # A matrix with no positive eigenvalue has no scale, and goes where products stay in range.
    return clamp_eigenvalues(spectrum, ops.where(top > 0, floor, ops.rsqrt(high)), high)
