"""Rectangular matrices of a fixed rank, as pairs of factors."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, is_integer
from riemkit.manifolds._manifold import Seed
from riemkit.manifolds._mixins import FactoredMetric, Linear
from riemkit.manifolds._symbolic import is_symbolic, record
from riemkit.manifolds._validation import as_static_shape, convert, shape_of, validated
from riemkit.manifolds.low_rank._full_rank import (
    QR,
    column_peaks,
    have_full_rank,
    qr_of,
    to_full_rank,
    well_conditioned,
)
from riemkit.manifolds.orthogonal._frames import normal_coordinates, normal_part
from riemkit.numerics._batches import flatten_last, ones_for, unravel
from riemkit.numerics._matrix import congruence, identity, matmul, sym, tmatmul, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import dot, every, length
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._eigen import Spectrum, eigh
from riemkit.numerics.linalg._spectral import clamp_eigenvalues, root_spectrum, sylvester

_MAX_CHANGE = 0.5  # Of a factor in an optimizer's step, as a fraction of itself in any direction.


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FixedRank(FactoredMetric):
    """The `rows x columns` matrices of rank `k`, as `L Rᵀ`. A point is `L` above `R`.

    Points have the shape `[rows + columns, k]`, and only `to_matrix` forms anything larger. For any
    invertible `M`, `(L M, R M⁻ᵀ)` is the same point, and a cost must give it the same value. A
    tangent `(U, V)` changes the matrix by `U Rᵀ + L Vᵀ`, and at those factors is `(U M, V M⁻ᵀ)`.

    The metric is `|U Rᵀ|² + |L Vᵀ|²`, from Mishra, Adithya Apuroop and Sepulchre, "A Riemannian
    geometry for low-rank matrix completion" (2012). It does not depend on `M`, and a length is in
    the units of the matrix. Geodesics have no closed form, so there is no `exp`, `log`, `dist` or
    `ptransp`.

    Args:
        rows: The number of rows of the matrix, and so of `L`.

    Examples:
        >>> manifold = FixedRank(2)
        >>> x = manifold.join([[1.0], [2.0]], [[1.0], [0.0], [3.0]])
        >>> ops.convert_to_numpy(manifold.to_matrix(x)).tolist()
        [[1.0, 0.0, 3.0], [2.0, 0.0, 6.0]]
    """

    rows: int
    ndims = 2
    _points_are = "two factors, each with linearly independent columns"

    def __post_init__(self) -> None:
        if not is_integer(self.rows, least=1):
            raise ValueError(f"FixedRank: `rows` must be a positive integer; got {self.rows!r}.")
        object.__setattr__(self, "rows", int(self.rows))

    @validated("p", needs_points=False)
    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`L` and `R` of a point, or `U` and `V` of a tangent."""
        return _split(x, self.rows)

    @native.no_autograph
    def join(self, left: Tensor, right: Tensor = None) -> Tensor:
        """The inverse of `split`, for `[..., rows, k]` and `[..., columns, k]`, or their pair."""
        if right is None and isinstance(left, (list, tuple)) and len(left) == 2:
            left, right = left
        if is_symbolic([left, right]):
            return record(self, "join", left, right)
        (left, right), dtype = convert(self, {"left": left, "right": right}, "pp")
        a, b = shape_of(left), shape_of(right)
        if min(len(a), len(b)) < 2 or a[-2] != self.rows or a[-1] != b[-1]:
            raise ValueError(
                f"{self!r}: `left` and `right` need the shapes [..., {self.rows}, k] and "
                f"[..., columns, k]; got {a} and {b}."
            )
        if a[:-2] != b[:-2] or None in a:
            ones = (ones_for(left, 2) * ones_for(right, 2))[..., None, None]
            left, right = left * ones, right * ones
        x = _join(left, right)
        self.require_shape(shape_of(x), "`left` above `right`")
        return ops.cast(x, native.result_dtype(dtype, x))

    @validated("p", needs_points=False)
    def to_matrix(self, x: Tensor) -> Tensor:
        """The `[..., rows, columns]` matrix `L Rᵀ`."""
        left, right = self.split(x)
        return matmul(left, transpose(right))

    def projx(self, x: Tensor) -> Tensor:
        """`x`, in which a factor that is rank-deficient to rounding is moved slightly."""
        return _join(*(to_full_rank(factor, by_column=True) for factor in self.split(x)))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` less its part `(L Λ, −R Λᵀ)`, which leaves the matrix as it is."""
        (left, right), (u, v) = _factorize(x, self.rows), self.split(u)
        vertical = _vertical_part(left, right, u, v)
        return _join(
            native.subtract_product(u, left.q, matmul(vertical, transpose(right.inverse))),
            native.subtract_product(v, right.q, transpose(matmul(left.inverse, vertical)), -1.0),
        )

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`(G (RᵀR)⁻¹, H (LᵀL)⁻¹)` for the gradient `(G, H)`, projected."""
        (left, right), (g, h) = _factorize(x, self.rows), self.split(g)
        whitened = matmul(g, right.inverse), matmul(h, left.inverse)
        return self.proju(x, _unwhiten(left, right, *whitened))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """The Hessian in the factors, by Koszul's formula for their metric, projected."""
        lefts, rights = zip(*map(self.split, (x, u, self.egrad2rgrad(x, egrad))), strict=True)
        (left, right), (g, h) = _factorize(x, self.rows), self.split(ehess)
        a = matmul(g, right.inverse) + _connection(lefts, rights, right)
        b = matmul(h, left.inverse) + _connection(rights, lefts, left)
        return self.proju(x, _unwhiten(left, right, a, b))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project the change `U Rᵀ + L Vᵀ` on the tangent space at `y`, in the factors of `y`."""
        (left, right), (u, v) = _factorize(x, self.rows), self.split(v)
        new_left, new_right = _factorize(y, self.rows)
        # The change times a basis of the new row space, and its transpose times one of the columns.
        a = _change_times(new_right.q, left, right, u, v)
        b = _change_times(new_left.q, right, left, v, u)
        core = tmatmul(new_left.q, a)  # Both hold it, and a tangent has half of it in each.
        a = native.subtract_product(a, new_left.q, core, 0.5)
        b = native.subtract_product(b, new_right.q, transpose(core), 0.5)
        return _unwhiten(new_left, new_right, a, b)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The blocks of `U Rᵀ + L Vᵀ` in orthonormal bases that start with those of `L` and `R`.

        First comes the `k x k` block, divided by √2, then the one below and the one beside it.
        """
        (left, right), (a, b) = _factorize(x, self.rows), self.split(self._metric_factor(x)(u))
        core = (tmatmul(left.q, a) + tmatmul(b, right.q)) * constant(math.sqrt(0.5), a)
        sides = normal_coordinates(left.q, a), normal_coordinates(right.q, b)
        return ops.concatenate([flatten_last(core, (x.shape[-1],) * 2), *sides], axis=-1)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent whose change of the matrix has the blocks `c`."""
        (left, right), (size, k) = _factorize(x, self.rows), self._point_shape(x)
        shapes = [(k, k), ((self.rows - k) * k,), ((size - self.rows - k) * k,)]
        core, below, beside = unravel(c, shapes)
        core = core * constant(math.sqrt(0.5), c)
        a = matmul(left.q, core) + normal_part(left.q, below)
        b = matmul(right.q, transpose(core)) + normal_part(right.q, beside)
        return _unwhiten(left, right, a, b)

    def random_tangent(self, x: Tensor, seed: Seed = None) -> Tensor:
        """A tangent of length 1, uniform in the metric however the factors are balanced."""
        noise = ops.cast(native.noise((2, *ops.shape(x)), seed, x)[1], dtype_of(x))
        u = self.proju(x, _unwhiten(*_factorize(x, self.rows), *self.split(noise)))
        return u / self.norm(x, u, keepdims=True)

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the shape is `[..., rows + columns, k]` with `1 <= k <= min(rows, columns)`."""
        if not super().check_shape(shape_or_tensor):
            return False
        size, k = as_static_shape(shape_or_tensor)[-2:]
        return (k or 1) <= (self.rows if size is None else min(self.rows, size - self.rows))

    @property
    def shape_requirement(self) -> str:
        return (
            f"a shape [..., rows + columns, k] (L above R) with rows = {self.rows}, and a rank "
            "k >= 1 that is at most the number of rows and that of columns"
        )

    @property
    def needs_transport(self) -> bool:
        return False  # `retr` only adds to the factors, so an old change of them keeps its meaning.

    def coordinate_units(self, x: Tensor) -> Tensor:
        return _join(*(column_peaks(z) + 0 * z for z in _split(x, self.rows)))

    @property
    def limits_steps(self) -> bool:
        return True

    def limit_step(self, x: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
        """Let a factor change by at most about half of itself in any direction.

        The retraction also adds `U Vᵀ` to the matrix. That is about `|u|² / σ` for its least
        singular value `σ`, and so would throw a small or nearly rank-deficient one far away. The
        momenta stay, as the gradient does not grow at this edge.
        """
        return _damped(*_factorize(x, self.rows), u, may_grow=False), *momenta

    def damp_step(self, x: Tensor, u: Tensor) -> Tensor:
        """As `limit_step`, but any singular value may change as fast as the largest."""
        return _damped(*_factorize(x, self.rows), u, may_grow=True)

    def _metric_factor(self, x: Tensor) -> Linear:
        left, right = _factorize(x, self.rows)
        return lambda u: _whiten(left, right, *_split(u, self.rows))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        size, k = shape
        return (size - k) * k

    def _from_noise(self, noise: Tensor) -> Tensor:
        return _join(*map(well_conditioned, _split(noise, self.rows)))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return have_full_rank(*_split(x, self.rows), slack=2)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return every(ops.isfinite(x), 2) & ~have_full_rank(*_split(x, self.rows), slack=4)

    def _is_tangent(self, x: Tensor, u: Tensor, atol: float, rtol: float) -> Tensor:
        """Relative to the terms of `U Rᵀ` and `L Vᵀ`, which cancel in ill-conditioned factors."""
        (left, right), (u, v) = _factorize(x, self.rows), _split(u, self.rows)
        terms = (matmul(ops.abs(w), transpose(ops.abs(f.r))) for w, f in ((u, right), (v, left)))
        size = length(_join(*terms), 2)
        is_near = length(_vertical_part(left, right, u, v), 2) <= atol + rtol * size
        return is_near & ops.isfinite(size)


def _split(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    return x[..., :rows, :], x[..., rows:, :]


def _join(left: Tensor, right: Tensor) -> Tensor:
    return ops.concatenate([left, right], axis=-2)


@memoized
def _factorize(x: Tensor, rows: int) -> tuple[QR, QR]:
    left, right = qr_of(*_split(x, rows))
    return left, right


def _whiten(left: QR, right: QR, u: Tensor, v: Tensor) -> Tensor:
    """The inverse of `_unwhiten`. The metric is the Euclidean one of its results."""
    return _join(matmul(u, transpose(right.r)), matmul(v, transpose(left.r)))


def _unwhiten(left: QR, right: QR, a: Tensor, b: Tensor) -> Tensor:
    """The `(U, V)` with `U Rᵀ = a right.qᵀ` and `V Lᵀ = b left.qᵀ`."""
    return _join(matmul(a, transpose(right.inverse)), matmul(b, transpose(left.inverse)))


def _vertical_part(left: QR, right: QR, u: Tensor, v: Tensor) -> Tensor:
    """`(U Rᵀ − L Vᵀ) / 2` between the bases of `L` and `R`. It is 0 for a tangent."""
    first = matmul(tmatmul(left.q, u), transpose(right.r))
    return (first - matmul(left.r, transpose(tmatmul(right.q, v)))) / 2


def _connection(own: Sequence[Tensor], other: Sequence[Tensor], factor: QR) -> Tensor:
    """What the metric's change adds to one factor's part of the Euclidean Hessian, whitened.

    `own` and `other` hold each factor's parts of the point, the tangent and the gradient. They are
    expressed where the other `factor` has orthogonal columns of one length, or errors would grow as
    its squared condition number.
    """
    size = length(factor.r, 2)  # It keeps its scale, so that nothing overflows.
    left, u, a = (matmul(part, transpose(factor.r) / size) for part in own)
    v, b = (matmul(part, factor.inverse * size) for part in other[1:])
    turning = matmul(u, sym(tmatmul(b, factor.q))) - matmul(a, sym(tmatmul(v, factor.q)))
    return turning - matmul(left / size, sym(tmatmul(v, b)))


def _change_times(basis: Tensor, left: QR, right: QR, u: Tensor, v: Tensor) -> Tensor:
    """`(U Rᵀ + L Vᵀ) basis`."""
    first = matmul(u, tmatmul(right.r, tmatmul(right.q, basis)))
    return first + matmul(left.q, matmul(left.r, transpose(tmatmul(basis, v))))


def _damped(left: QR, right: QR, u: Tensor, *, may_grow: bool) -> Tensor:
    """The step `u`, shortened along the singular vectors whose values are small beside it.

    The other directions keep their whole step. Were they held back too, a singular value that tends
    to 0, as when the rank is chosen too high, would stop all progress.
    """
    rows = left.q.shape[-2]
    top, bottom = _split(u, rows)
    change = length(_join(matmul(top, left.inverse), matmul(bottom, right.inverse)), 2)

    def shortened(u: Tensor) -> Tensor:
        step = _whiten(left, right, *_split(u, rows))
        inverse = tmatmul(right.inverse, left.inverse)  # Of `left.r right.rᵀ`.
        ratios = ops.stack([inverse, transpose(inverse)]) * _spectral_bound(step, rows)
        cuts = _cuts(ratios / _MAX_CHANGE, may_grow)
        a, b = _split(step, rows)
        new = _unwhiten(left, right, matmul(a, cuts[0]), matmul(b, cuts[1]))
        return ops.where(change > _MAX_CHANGE, new, u)

    return native.cond(ops.any(change > _MAX_CHANGE), shortened, u)


def _cuts(ratios: Tensor, may_grow: bool) -> Tensor:
    """The inverse of `√(ratios ratiosᵀ)`, with its eigenvalues capped at 1."""
    unit = ratios / length(ratios, 2)
    basis = eigh(matmul(unit, transpose(unit)))[1]
    rows, eye = tmatmul(basis, ratios), identity(ratios)
    values = ops.stop_gradient(transpose(length(rows)))  # More accurate than the eigenvalues.
    if may_grow:
        room = ops.maximum(2 * values[..., :1], 1)
        rows, values = rows / room, values / room
    root = root_spectrum(values, eye, matmul(rows, transpose(rows)))
    excess = clamp_eigenvalues(root, constant(1, rows), constant(math.inf, rows))
    return congruence(basis, sylvester(Spectrum(ops.maximum(values, 1), eye, excess), 2 * eye))


def _spectral_bound(a: Tensor, rows: int) -> Tensor:
    """The 4-norm of the singular values of both parts, which is nearer the largest than `|a|`."""
    size = length(a, 2)
    parts = _split(a / nonzero(size, ops.equal(size, 0)), rows)
    grams = _join(*(matmul(transpose(part), part) for part in parts))
    return size * ops.sqrt(ops.sqrt(dot(grams, grams, 2)))
