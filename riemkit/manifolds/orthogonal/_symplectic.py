"""The equation `xᵀ J x = J`, with `J = [[0, I], [−I, 0]]`: testing it, and restoring it.

Its solutions are unbounded. Rounding changes an entry of `xᵀ J x` in proportion to the lengths of
its two columns, so every threshold is a multiple of those.
"""

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._mixins import BOUND
from riemkit.numerics._complex import from_real_form, real_form
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import identity, matmul, tmatmul, transpose
from riemkit.numerics._norms import dot, every, largest, length, normalize, total
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._cholesky import CholeskyFactor
from riemkit.numerics.linalg._fields import COMPLEX, from_pairs, to_pairs
from riemkit.numerics.linalg._orthonormal import polar_factor

_ROUNDS = 8  # They take an eigenvalue of the defect from ±0.8 to below rounding.
_SHORT = 2.0**-11  # A squared singular value, of columns of length 1, that `polish` leaves out.
_LARGEST_GUESS = 100  # Of `_pair_sizes`, for a matrix that was not near the manifold.


def times_j(u: Tensor) -> Tensor:
    """`J u`."""
    n = u.shape[-2] // 2
    return ops.concatenate([u[..., n:, :], -u[..., :n, :]], axis=-2)


def column_lengths(x: Tensor) -> Tensor:
    """The length of each column, as a row."""
    return transpose(length(transpose(x)))


def is_symplectic(x: Tensor, atol: float, rtol: float) -> Tensor:
    """Whether each entry of the equation holds to `atol`, plus `rtol` times its columns' lengths.

    No tolerance lets a 1 of `J` be mistaken for 0, or any long matrix of rank 1 would pass.
    """
    lengths, error = column_lengths(x), ops.abs(_defect(x))
    bound = constant(atol, x) + constant(rtol, x) * lengths * transpose(lengths)
    is_resolved = error * ops.abs(times_j(identity(x))) <= 0.5
    return every((error <= bound) & is_resolved, 2)


def extent(x: Tensor) -> Tensor:
    """A measure of size that is 1 at the edge of what the dtype can work with."""
    pairs = largest(_pair_sizes(x)) * (64 * epsilon(dtype_of(x)))
    return ops.maximum(pairs, largest(column_lengths(x)) / constant(BOUND[dtype_of(x)], x))


def is_near(x: Tensor) -> Tensor:
    """Whether `symplectify` converges, as it does if the defect's eigenvalues are below 0.8."""
    x = ops.stop_gradient(x)
    defect = times_j(_defect(x))
    square = matmul(defect, defect)
    return (length(matmul(square, square), 2) < 0.4) | _is_rounded(x)


def symplectify(x: Tensor, rounds: int = _ROUNDS) -> Tensor:
    """`x (Jᵀ xᵀ J x)^(−1/2)`, by the Newton–Schulz iteration, for an `x` that `is_near`."""
    for _ in range(rounds):
        better = x + matmul(x, times_j(_defect(x))) / 2
        # A defect that is only rounding would move a large point by far more than its rounding.
        x = straight_through(better, ops.where(_is_rounded(ops.stop_gradient(x)), x, better))
    return x


def polish(x: Tensor) -> Tensor:
    """Remove a defect that is only many roundings, and move each column by about as many.

    `symplectify` would move a large point by that many roundings of its squared size. This step is
    across the manifold, and leaves out the directions in which `x` is short, as they hold no error.
    """
    y = ops.stop_gradient(x)
    lengths, is_close = column_lengths(y), is_symplectic(y, 0, 4096 * epsilon(dtype_of(x)))
    unit, eye = y / lengths, identity(y)
    root = CholeskyFactor.of(tmatmul(unit, unit) + _SHORT * eye).inverse
    inverse, defect = tmatmul(root, root), _defect(y) / lengths / transpose(lengths)
    step = matmul(matmul(unit, inverse), matmul(defect, eye + _SHORT * inverse))
    return x + ops.where(is_close & ~_is_rounded(y), times_j(step) * lengths / 2, ops.zeros_like(y))


def project(x: Tensor) -> Tensor:
    """`symplectify` of `x` or of a multiple of it if one `is_near`, and else `unitary_frame`."""
    unit = normalize(x, 2, default=x)
    eye, p = times_j(identity(x)), x.shape[-1] // 2
    area = dot(_form(unit), eye, 2) / (2 * p)  # The mean over the pairs of columns.
    is_flat = _LARGEST_GUESS * p * area <= total(_pair_sizes(unit))
    multiple = unit / ops.sqrt(nonzero(area, is_flat))
    start = ops.where(~is_flat & is_near(multiple), multiple, unitary_frame(unit))
    return symplectify(ops.where(is_near(x), x, start))


def unitary_frame(x: Tensor) -> Tensor:
    """The nearest matrix that is symplectic and orthonormal: the real form of a complex frame."""
    return real_form(to_pairs(polar_factor(from_pairs(from_real_form(x)), COMPLEX)))


def _form(x: Tensor) -> Tensor:
    """`xᵀ J x`."""
    n = x.shape[-2] // 2
    half = tmatmul(x[..., :n, :], x[..., n:, :])
    return half - transpose(half)


def _defect(x: Tensor) -> Tensor:
    return _form(x) - times_j(identity(x))


def _is_rounded(x: Tensor) -> Tensor:
    return is_symplectic(x, 0, 4 * epsilon(dtype_of(x)))


def _pair_sizes(x: Tensor) -> Tensor:
    """`|a| |b|` for each pair of columns with `aᵀ J b = 1`. It is at least 1."""
    lengths, p = column_lengths(x), x.shape[-1] // 2
    return lengths[..., :p] * lengths[..., p:]
