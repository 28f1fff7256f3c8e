"""Functions of a symmetric matrix that is given by its `Spectrum`, and their derivative rules.

The rules work in the eigenbasis. There the first derivative multiplies each entry by a divided
difference of the function between two eigenvalues (Daleckii and Krein; Higham, Functions of
Matrices, §3.2), and the second sums over divided differences between three. Neither is singular
where eigenvalues repeat.
"""

import math
from collections.abc import Callable

from riemkit.backend import Function, Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._batches import broadcast
from riemkit.numerics._derivatives import no_derivative
from riemkit.numerics._divided_differences import (
    exp_divided_difference,
    exp_second_divided_difference,
    log_divided_difference,
    log_second_divided_difference,
)
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, tmatmul, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import largest
from riemkit.numerics._scalar import clamp, nan_where, nonzero
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._resolvents import log_third_derivative

# (eigenvalues, first divided differences, ...) -> (second divided differences times unit², unit).
# The unit keeps the `[..., n, n, n]` table in range.
SecondDifferences = Callable[..., tuple[Tensor, Tensor]]
# (eigenvalues, three directions) -> the third derivative along them.
ThirdDerivative = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class SpectralFunction:
    """A function of symmetric matrices that has two derivatives, or three. The next one raises.

    Its methods take `loewner`, the `[..., n, n]` Loewner matrix of first divided differences. The
    table of the second ones is formed only when a second derivative is taken.

    Each derivative of the function is one of the trace of its antiderivative. So it is a symmetric
    map of each of its directions, and serves as its own transpose.
    """

    def __init__(
        self, name: str, second_differences: SecondDifferences, third: ThirdDerivative | None = None
    ) -> None:
        self._name, self._second_differences = name, second_differences

        def first(dx: Tensor, _y: Tensor, x: Tensor, _images: Tensor, *constants: Tensor) -> Tensor:
            return self._first(sym(dx), x, *constants)

        def inverse_jvp(dx: Tensor, z: Tensor, _w: Tensor, *at: Tensor) -> Tensor:
            return -self._inverse(self._second(dx, z, *at), *at)

        def inverse_vjp(dz: Tensor, z: Tensor, _w: Tensor, *at: Tensor) -> Tensor:
            return -self._second(self._inverse(dz, *at), z, *at)

        self._value = native.with_derivative(lambda x, images, *_: identity(x) * images, first)
        self._first = native.with_derivative(
            lambda u, _x, _values, loewner, *_: loewner * u,
            lambda dx, _y, *args: self._second(dx, *args),
            linear=True,
        )
        self._inverse = native.with_derivative(
            lambda w, _x, _values, loewner: w / loewner, (inverse_jvp, inverse_vjp), linear=True
        )
        self._second = self._last_second if third is None else self._second_with_rules(third)

    def apply(self, x: Spectrum, images: Tensor, loewner: Tensor, *constants: Tensor) -> Spectrum:
        """The spectrum of f(x), where `images` is the row of f at the eigenvalues.

        `constants` are passed on to `second_differences`.
        """
        rotated = self._value(x.rotated, images, x.values, loewner, *constants)
        return Spectrum(images, x.basis, rotated)

    def derivative(self, x: Spectrum, loewner: Tensor, u: Tensor) -> Tensor:
        """The Fréchet derivative at `x` along the symmetric `u`. Both are in the eigenbasis."""
        return self._first(*broadcast(u, x.rotated), x.values, loewner)

    def inverse_derivative(self, x: Spectrum, loewner: Tensor, w: Tensor) -> Tensor:
        """The `u` with `derivative(x, loewner, u) == w`."""
        return self._inverse(*broadcast(w, x.rotated), x.values, loewner)

    def second_derivative(self, x: Spectrum, loewner: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The change of `derivative(x, loewner, v)` along `u`."""
        return self._second(*broadcast(u, v, x.rotated), x.values, loewner)

    def _second_value(self, v: Tensor, u: Tensor, _x: Tensor, *constants: Tensor) -> Tensor:
        table, unit = self._second_differences(*constants)
        terms = table * (sym(u) / unit)[..., None] * (sym(v) / unit)[..., None, :, :]
        return 2 * sym(ops.sum(terms, axis=-2))

    def _last_second(self, v: Tensor, u: Tensor, x: Tensor, *constants: Tensor) -> Tensor:
        size = largest(ops.abs(ops.stop_gradient(u)), 2)  # Or `u` times the table may overflow.
        size = nonzero(size, ops.equal(size, 0))
        result = self._second_value(v, u / size, x, *constants) * size
        return no_derivative(result, x, f"third derivative of {self._name}")

    def _second_with_rules(self, third: ThirdDerivative) -> Function:
        def in_u(du: Tensor, _y: Tensor, v: Tensor, _u: Tensor, *at: Tensor) -> Tensor:
            return self._second(du, v, *at)

        def in_x(
            dx: Tensor, _y: Tensor, v: Tensor, u: Tensor, x: Tensor, *constants: Tensor
        ) -> Tensor:
            result = third(constants[0], dx, v, u)
            return no_derivative(result, x, f"fourth derivative of {self._name}")

        return native.with_derivative(self._second_value, in_u, in_x, linear=True)


def triples(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row of `n` numbers along each of the three axes of an `[..., n, n, n]` table."""
    return transpose(values)[..., None], values[..., None], values[..., None, :]


def _log_second(values: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    unit = values[..., -1:]
    return log_second_divided_difference(*triples(values / unit)), unit


def _floored_log_second(values: Tensor, loewner: Tensor) -> tuple[Tensor, Tensor]:
    table, unit = _log_second(values, loewner)
    a, b, c = triples(ops.equal(diagonal(loewner), 0))
    across = _piecewise_linear_second(values / unit, loewner * unit)[0]
    return ops.where(a | b | c, across, table), unit


def _exp_second(values: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return exp_second_divided_difference(*triples(values)), ops.ones_like(values[..., -1:])


def _inverse_sqrt_second(values: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c = triples(ops.sqrt(values))
    return (a + b + c) / (a * b * c) / ((a + b) * (b + c) * (a + c)), ops.ones_like(
        values[..., -1:]
    )


def _asinh_second(values: Tensor, loewner: Tensor) -> tuple[Tensor, Tensor]:
    """From those of the inverse function, by the chain rule for divided differences."""
    angles = native.asinh(values)
    (up, unit), (down, _) = _exp_second(angles, loewner), _exp_second(-angles, loewner)
    ab, ac, bc = loewner[..., None], loewner[..., None, :], loewner[..., None, :, :]
    return (down - up) / 2 * ab * ac * bc, unit


def second_quotient(values: Tensor, loewner: Tensor) -> tuple[Tensor, Tensor]:
    """The numerators and denominators of the second divided differences.

    Each pair of a triple gives a quotient. Their mean, weighted by the gaps, is stable.
    """
    a, b, c = triples(values)
    ab, ac, bc = loewner[..., None], loewner[..., None, :], loewner[..., None, :, :]
    pairs = [(a - b, ac - bc), (a - c, ab - bc), (b - c, ab - ac)]
    rise = sum(ops.sign(gap) * change for gap, change in pairs)
    return rise, sum(ops.abs(gap) for gap, _ in pairs)


def _piecewise_linear_second(values: Tensor, loewner: Tensor) -> tuple[Tensor, Tensor]:
    rise, run = second_quotient(values, loewner)
    return rise / nonzero(run, ops.equal(run, 0)), ops.ones_like(values[..., -1:])


LOG = SpectralFunction("a matrix logarithm", _log_second, log_third_derivative)
_FLOORED_LOG = SpectralFunction("a matrix logarithm", _floored_log_second)
_EXP = SpectralFunction("a matrix exponential", _exp_second)
_INVERSE_SQRT = SpectralFunction("an inverse matrix square root", _inverse_sqrt_second)
_ASINH = SpectralFunction("a matrix asinh", _asinh_second)
_CLAMP = SpectralFunction("clamped eigenvalues", _piecewise_linear_second)


def logm(x: Spectrum) -> Tensor:
    """The logarithm of a positive definite matrix."""
    loewner = log_divided_difference(transpose(x.values), x.values)
    return LOG.apply(x, ops.log(x.values), loewner).matrix()


def floored_logm(x: Spectrum, least: Tensor) -> Tensor:
    """`logm`, in which an eigenvalue below `least` counts as one rounding of the largest.

    Such eigenvalues are constants, and no less than `least`.
    """
    floor = ops.maximum(constant(epsilon(dtype_of(least)), least) * x.values[..., -1:], least)
    is_low = x.values < least
    values = ops.where(is_low, floor, x.values)
    loewner = log_divided_difference(transpose(values), values)
    loewner = ops.where(is_low & transpose(is_low), ops.zeros_like(loewner), loewner)
    return _FLOORED_LOG.apply(x._replace(values=values), ops.log(values), loewner).matrix()


def expm(x: Spectrum) -> Tensor:
    """The exponential of a symmetric matrix."""
    loewner = exp_divided_difference(transpose(x.values), x.values)
    return _EXP.apply(x, ops.exp(x.values), loewner).matrix()


def asinhm(x: Spectrum) -> Tensor:
    """The inverse hyperbolic sine of a symmetric matrix."""
    angles = native.asinh(x.values)
    up, down = (exp_divided_difference(transpose(a), a) for a in (angles, -angles))
    return _ASINH.apply(x, angles, 2 / (up + down)).matrix()


def sqrtm(x: Spectrum) -> Tensor:
    """The square root of a positive semidefinite matrix. It has derivatives of every order."""
    return square_root(x).matrix()


def inverse_sqrtm(x: Spectrum) -> Tensor:
    """The inverse of the square root of a positive definite matrix."""
    unit = x.values[..., -1:]  # The slope, λ^(−3/2), leaves the dtype's range long before λ does.
    x = Spectrum(x.values / unit, x.basis, x.rotated / unit)
    images = ops.rsqrt(x.values)
    loewner = -images * transpose(images) / (1 / images + transpose(1 / images))
    return _INVERSE_SQRT.apply(x, images, loewner).matrix() * ops.rsqrt(unit)


def clamp_eigenvalues(x: Spectrum, low: Tensor, high: Tensor) -> Tensor:
    """The nearest matrix whose eigenvalues are within the bounds, which count as constants."""
    images, gaps = clamp(x.values, low, high), transpose(x.values) - x.values
    same = ops.equal(gaps, 0)
    loewner = (transpose(images) - images) / nonzero(gaps, same)
    kept = ops.cast(ops.equal(images, x.values), dtype_of(images))
    return _CLAMP.apply(x, images, ops.where(same, kept, loewner)).matrix()


def sylvester(x: Spectrum, b: Tensor, least: Tensor = 0) -> Tensor:
    """The `z` with `x z + z x = b`, both in the eigenbasis. It has derivatives of every order.

    An entry for which the sum of two eigenvalues is at most `least` is 0.
    """
    sums = x.values + transpose(x.values)
    singular = sums <= least
    weights = ops.where(singular, ops.zeros_like(sums), 1 / nonzero(sums, singular))
    return _sylvester(*broadcast(b, x.rotated), weights)


def _sylvester_jvp(dx: Tensor, z: Tensor, _b: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    return -_sylvester(matmul(dx, z) + matmul(z, dx), x, weights)


def _sylvester_vjp(dz: Tensor, z: Tensor, _b: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    w = _sylvester(dz, x, weights)
    return -matmul(w, transpose(z)) - tmatmul(z, w)


_sylvester = native.with_derivative(
    lambda b, _x, weights: weights * b, (_sylvester_jvp, _sylvester_vjp), linear=True
)


def square_root(x: Spectrum) -> Spectrum:
    """The spectrum of `sqrtm(x)`."""
    return root_spectrum(ops.sqrt(raise_nonpositive(x, 0).values), x.basis, x.rotated)


def root_spectrum(values: Tensor, basis: Tensor, square: Tensor) -> Spectrum:
    """A known spectrum, with its derivatives as the root of `square`, given in its eigenbasis."""
    return Spectrum(values, basis, _root(square, values))


_root = native.with_derivative(
    lambda square, values: identity(square) * values,
    lambda change, root, _square, values: sylvester(Spectrum(values, None, root), change),
)


@memoized
def definite_spectrum(x: Tensor) -> Spectrum:
    """The spectrum of a matrix that is positive definite but for rounding."""
    return raise_nonpositive(Spectrum.of(x), epsilon(dtype_of(x)))


def raise_nonpositive(x: Spectrum, fraction: float) -> Spectrum:
    """Replace eigenvalues that rounding took to 0 or below by this fraction of the largest one.

    One that is more negative than rounding explains becomes NaN.
    """
    top = x.values[..., -1:]
    floor = nan_where(~(x.values >= -eigenvalue_noise(x)), constant(fraction, top) * top)
    return x._replace(values=ops.where(x.values > 0, x.values, floor))


def eigenvalue_noise(x: Spectrum) -> Tensor:
    """How far rounding can take an eigenvalue of a positive semidefinite matrix below 0."""
    top, n = x.values[..., -1:], x.values.shape[-1]
    return constant(8 * math.sqrt(n) * epsilon(dtype_of(top)), top) * top
