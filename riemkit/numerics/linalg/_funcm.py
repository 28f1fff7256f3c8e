"""A user's function of symmetric matrices, from the values of the function and its derivative."""

from collections.abc import Callable

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of, epsilon
from riemkit.numerics._derivatives import first_order_only, second_order_only
from riemkit.numerics._matrix import identity, transpose
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import SpectralFunction, second_quotient, triples

Elementwise = Callable[[Tensor], Tensor]


def funcm(x: Spectrum, f: Elementwise, df: Elementwise) -> Tensor:
    """f(x), with two derivatives in `x` and in the tensors that `f` and `df` close over."""
    values, images, slopes = x.values, _on_row(f, x.values), _on_row(df, x.values)
    # Evaluated again away from its poles, or the gradient in what it closes over would be NaN.
    is_pole = ~ops.isfinite(slopes)
    regular = nonzero(values, is_pole)
    slopes = ops.where(is_pole, ops.stop_gradient(slopes), _on_row(df, regular))
    curvatures = _derivative(df, regular)

    loewner = _divided_differences(f, values, images, slopes)
    loewner = ops.where(ops.isfinite(loewner), loewner, ops.zeros_like(loewner))
    rows = images, slopes, slopes if curvatures is None else curvatures
    fixed_loewner, *fixed = map(ops.stop_gradient, (loewner, *rows))
    in_x = _FUNCTION.apply(x, fixed[0], fixed_loewner, *fixed).rotated
    # This term is 0. It has the derivatives in what `f` closes over, and the mixed ones.
    offset = x.rotated - ops.stop_gradient(x.rotated)
    in_parameters = identity(offset) * (images - fixed[0]) + (loewner - fixed_loewner) * offset
    result = x.from_eigenbasis(in_x + in_parameters)
    if curvatures is None:
        return first_order_only(result, "sym_funcm with a `df` that has no derivative")
    return second_order_only(result, "sym_funcm")


def _on_row(function: Elementwise, row: Tensor) -> Tensor:
    t = row[..., 0, :]
    return (as_tensor(function(t), dtype_of(t), t) + 0 * t)[..., None, :]


def _derivative(function: Elementwise, row: Tensor) -> Tensor | None:
    """The derivative of `function` on a row, or None if the backend cannot take it."""

    def total(t: Tensor) -> Tensor:
        images = function(t)
        if not (ops.is_tensor(images) or isinstance(images, int | float)):
            raise TypeError  # NumPy has cut the trace, which would make the derivative 0.
        return ops.sum(as_tensor(images, dtype_of(t), t) + 0 * t)

    try:
        return native.gradient(total, row[..., 0, :])[..., None, :]
    except (TypeError, RuntimeError, LookupError):
        return None


def _divided_differences(f: Elementwise, points: Tensor, images: Tensor, slopes: Tensor) -> Tensor:
    """The Loewner matrix of `f`, from rows of points, and its values and derivatives there.

    Where the difference quotient has lost a third of its digits, and the mean of two derivatives
    agrees with it to within rounding, that mean replaces it. This test needs no scale, and keeps
    the quotient across a kink.
    """
    eps = epsilon(dtype_of(points))
    little = eps ** (1 / 3)
    gap, rise = transpose(points) - points, transpose(images) - images
    mean, noise = (transpose(slopes) + slopes) / 2, _rounding(points, images, slopes)
    distance, both_noises = abs(gap), noise + transpose(noise)
    is_close = distance <= little * abs(points)
    is_poor = both_noises > little**2 * abs(rise)
    # Where f is constant, its derivative in a parameter need not be, and needs the quotient.
    is_constant = (abs(rise) + abs(mean) <= 0) & ~is_close
    agrees = abs(rise - mean * gap) <= both_noises
    # A formula such as exp(t) − 1 is noisier than its size tells, but shows no bend up close.
    nudged = points + points * (256 * eps)
    is_noisy = abs(_on_row(f, nudged) - images - (nudged - points) * slopes) > 4 * noise
    is_straight = (abs(slopes - mean) < little * abs(mean)) & (distance < little)
    is_straight = is_straight & (is_close | is_noisy | transpose(is_noisy))
    tangent = (agrees & is_poor & ~is_constant) | (distance <= 0) | is_straight
    return ops.where(tangent, mean, rise / nonzero(gap, tangent))


def _rounding(points: Tensor, images: Tensor, slopes: Tensor) -> Tensor:
    """A bound on the rounding error of a function's values."""
    return 2 * epsilon(dtype_of(points)) * (abs(images) + abs(points * slopes))


def _second_differences(
    values: Tensor, loewner: Tensor, images: Tensor, slopes: Tensor, curvatures: Tensor
) -> tuple[Tensor, Tensor]:
    """Half the mean curvature where the quotient agrees with it to within its own error."""
    curvatures = ops.where(ops.isfinite(slopes), curvatures, ops.zeros_like(curvatures))
    gap, noise = abs(transpose(values) - values), _rounding(values, images, slopes)
    mean_error = gap * abs(transpose(curvatures) - curvatures) / 6
    mean_error = mean_error + 4 * epsilon(dtype_of(values)) * abs(loewner)
    quotient_error = (noise + transpose(noise)) / nonzero(gap, ops.equal(gap, 0))
    is_mean = ops.equal(loewner, (transpose(slopes) + slopes) / 2)
    error = ops.where(is_mean, mean_error, quotient_error)
    error = error[..., None] + error[..., None, :] + error[..., None, :, :]
    (rise, run), mean = second_quotient(values, loewner), sum(triples(curvatures)) / 6
    agrees = ops.equal(run, 0) | (abs(rise - mean * run) <= 2 * error)
    return ops.where(agrees, mean, rise / nonzero(run, agrees)), ops.ones_like(values[..., -1:])


_FUNCTION = SpectralFunction("sym_funcm", _second_differences)
