"""Siegel's upper half space.

The map `z ↦ l⁻¹ (z − X) l⁻ᵀ` is an isometry that takes the point `X + i l lᵀ` to `iI`, so formulas
work there, on whitened tangents. Their singular values are lengths in `n` hyperbolic planes.
"""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import SLACK, MeanSolver
from riemkit.manifolds._mixins import BOUND
from riemkit.manifolds._validation import as_static_shape
from riemkit.manifolds.complex._base import Complex
from riemkit.manifolds.spd._affine_invariant import (
    LONGEST_STEP,
    SPDAffineInvariant,
    retract_whitened,
)
from riemkit.manifolds.spd._base import saturating_length
from riemkit.manifolds.spd._saturation import LIMITS, saturate
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._complex import from_real_form, real_form
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import (
    congruence,
    finite_or_identity,
    identity,
    matmul,
    skew,
    sym,
    transpose,
)
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import clip_length, dot, every, length, total
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics._scalar import clamp
from riemkit.numerics.linalg._cholesky import CholeskyFactor
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._spectral import asinhm, expm
from riemkit.numerics.linalg._triangles import pack_symmetric, unpack_symmetric


class _ImaginaryParts(SPDAffineInvariant):
    def __repr__(self) -> str:
        return "Siegel()"  # Its errors are read by that class's users.


_CONE = _ImaginaryParts().unchecked()


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Siegel(Complex):
    """Complex symmetric matrices `X + iY` with a positive definite `Y`, as `[..., n, n, 2]`.

    The metric is `Re tr(Y⁻¹ u Y⁻¹ ū)`, which no real symplectic map `(a z + b)(c z + d)⁻¹` changes.
    For `n = 1` this is the upper half plane of curvature −1, and the points with `X = 0` are
    `SPDAffineInvariant`. See Siegel, "Symplectic geometry" (1943), and López et al., "Symmetric
    spaces for graph embeddings: a Finsler-Riemannian approach" (2021).

    Examples:
        >>> round(float(Siegel().dist([[1j]], [[2 + 1j]])), 4)
        1.7627
    """

    ndims = 3
    _points_are = "complex symmetric matrices with a positive definite imaginary part"

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the last three axes hold the two parts of a square matrix."""
        shape = as_static_shape(shape_or_tensor)
        return super().check_shape(shape) and _CONE.check_shape(shape[:-1])

    @property
    def shape_requirement(self) -> str:
        return "complex square matrices, a shape [..., n, n, 2]"

    def projx(self, x: Tensor) -> Tensor:
        """The symmetric part, with `Y` moved inside the cone unless it is safely definite."""
        real, imag = _parts(x)
        return _join(sym(_in_range(real)), _CONE.projx(imag))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The symmetric part of `u`."""
        return (u + ops.swapaxes(u, -2, -3)) / 2

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`Y g Y`, for the symmetric part of `g`."""
        return _congruence(_parts(x)[1], g)

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`Y ehess Y + sym(i Y egrad ū)`, for the symmetric parts of `ehess` and `egrad`."""
        height, (a, b), (p, q) = _parts(x)[1], map(sym, _parts(egrad)), _parts(u)
        turned = matmul(a, q) - matmul(b, p), matmul(a, p) + matmul(b, q)
        return _congruence(height, ehess) + _join(*(sym(matmul(height, part)) for part in turned))

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """`Re tr(Y⁻¹ u Y⁻¹ v̄)`."""
        inverse = _factor(x).inverse
        first = [congruence(inverse, part) for part in _parts(u)]
        second = first if v is u else [congruence(inverse, part) for part in _parts(v)]
        both = dot(first[0], second[0], 2) + dot(first[1], second[1], 2)
        return self._per_point(both[..., None], keepdims)

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """The length of a tangent at `x`. Its gradient at 0 is 0."""
        return self._per_point(length(_congruence(_factor(x).inverse, u), 3), keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Add to `X`, and retract `Y` as `SPDAffineInvariant` does. A step is cut at 8."""
        return _join(*_retract(x, u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Keep the whitened `v`: parallel transport without its rotation."""
        return _carry(x, _parts(y)[1], v)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`y = retr(x, u)` and `transp(x, y, v)`, sharing their work."""
        real, imag = _retract(x, u)
        return _join(real, imag), _carry(x, imag, v)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic. It saturates as `SPDAffineInvariant.exp` does."""
        (real, imag), start = _parts(x), _factor(x)
        w = _congruence(start.inverse, _clip_step(imag, u))
        change, root = _exp_at_origin(w)
        bound = constant(BOUND[dtype_of(x)], x)  # The limits below keep every product finite.
        room = bound * bound / ops.maximum(length(ops.stop_gradient(imag), 2), 1)
        along, up = (start.colour(clip_length(part, room, 2)) for part in _parts(change))
        factor = clip_length(matmul(start.lower, root), 2 * root.shape[-1] * bound, 2)
        # A short step is added, as rounding the factor may have dropped it.
        moved = ops.where(length(w, 3)[..., 0] < 0.5, imag + up, matmul(factor, transpose(factor)))
        return _join(_in_range(sym(real + along)), saturate(sym(moved)))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent that `exp` takes from `x` to `y`."""
        chord = _Chord(x, y)
        return _congruence(chord.start.lower, chord.log())

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`transp`, with the unitary congruence by which the geodesic turns a whitened tangent."""
        chord = _Chord(x, y)
        w = congruence(transpose(chord.turn), _takagi_form(_congruence(chord.start.inverse, v)))
        return _congruence(chord.end.lower, _from_takagi_form(w))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The 2-norm of `2 asinh σ`, for the singular values σ of `√Y⁻¹ (y − x) √Y'⁻¹ / 2`.

        Here `Y` and `Y'` are the imaginary parts of `x` and `y`.
        """
        return self._per_point(length(_Chord(x, y).log(), 3), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        w = _Chord(x, y).log()
        return self._per_point(dot(w, w, 3), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The coordinates of `SPDAffineInvariant` at `Y`, for the real and the imaginary part."""
        parts = _parts(_congruence(_factor(x).inverse, u))
        return ops.concatenate([pack_symmetric(part) for part in parts], -1)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent whose real and imaginary part have the two halves of `c` as coordinates."""
        n, half = x.shape[-2], c.shape[-1] // 2
        w = _join(unpack_symmetric(c[..., :half], n), unpack_symmetric(c[..., half:], n))
        return _congruence(_factor(x).lower, w)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return shape[0] * (shape[0] + 1)

    def _from_noise(self, noise: Tensor) -> Tensor:
        real, imag = _parts(noise)
        unit = constant(4 * math.sqrt(real.shape[-1]), noise)
        return _join(sym(real) / unit, _CONE._from_noise(imag))

    def origin_like(self, x: Tensor) -> Tensor:
        eye = _CONE.origin_like(_parts(x)[1])
        return _join(ops.zeros_like(eye), eye)

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        # In units that keep the Riemannian gradients of its derivative in range.
        logs = ops.log(length(points[..., 1], 2))[..., None]
        unit = ops.stop_gradient(ops.exp(weighted_sum(weights, logs)))
        return unit * solve(self, points / unit, weights)

    def _mean_resolution(self, mean: Tensor) -> Tensor:
        return super()._mean_resolution(mean) + _CONE._mean_resolution(_parts(mean)[1])[..., None]

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        is_symmetric = self._close(ops.swapaxes(x, -2, -3), x, atol, rtol)
        return is_symmetric & _CONE._contains(_parts(x)[1], atol, rtol)[..., None]

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        real, imag = _parts(x)
        is_skew = length(skew(real), 2)[..., None] > SLACK * length(x, 3)
        return is_skew | _CONE._is_far_off(imag, rounding)[..., None]

    def project_input(self, x: Tensor) -> Tensor:
        real, imag = _parts(x)
        return _join(sym(real), _CONE.project_input(imag))

    def has_no_projection(self, x: Tensor) -> Tensor:
        return _CONE.has_no_projection(_parts(x)[1])

    @property
    def needs_32_bits(self) -> bool:
        return True

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == dtype_of(x):
            return x
        real, imag = _parts(x)
        return _join(ops.cast(_in_range(real, dtype), dtype), _CONE.cast_point(imag, dtype))


@memoized
def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    # Copied, as PyTorch multiplies a batch of interleaved matrices one by one.
    return native.batch_last(ops.copy(z[..., 0])), native.batch_last(ops.copy(z[..., 1]))


def _join(real: Tensor, imag: Tensor) -> Tensor:
    return native.pair(real, imag, -1)


def _factor(x: Tensor) -> CholeskyFactor:
    return CholeskyFactor.of(_parts(x)[1])


def _congruence(a: Tensor, z: Tensor) -> Tensor:
    """`a z aᵀ` for a real `a`, symmetrised."""
    return _join(*(sym(congruence(a, part)) for part in _parts(z)))


def _in_range(real: Tensor, dtype: str | None = None) -> Tensor:
    high = LIMITS[dtype or dtype_of(real)][1]
    if native.is_known_between(real, -high, high):
        return real
    return clamp(real, constant(-high, real), constant(high, real))


def _clip_step(imag: Tensor, u: Tensor) -> Tensor:
    """`u`, shortened to a length that saturates, so that it can be whitened."""
    return clip_length(u, saturating_length(imag)[..., None], 3)


def _retract(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part of `retr(x, u)`."""
    (real, imag), start, (along, up) = _parts(x), _factor(x), _parts(u)
    # A bound on the step's length spares most steps of eager code the exact one.
    if native.can_branch_on(x):
        sizes = length(along, 2) + length(up, 2)
        if native.is_known(dot(start.inverse, start.inverse, 2) * sizes < LONGEST_STEP):
            return _in_range(sym(real + along)), retract_whitened(imag, start, start.whiten(up))
    (along, up), limit = _parts(_clip_step(imag, u)), constant(LONGEST_STEP, x)
    w = start.whiten(up)
    cut = limit / ops.maximum(length(ops.concatenate([start.whiten(along), w], -1), 2), limit)
    return _in_range(sym(real + cut * along)), retract_whitened(imag, start, cut * w)


def _carry(x: Tensor, imag: Tensor, v: Tensor) -> Tensor:
    """`transp` to a point with the imaginary part `imag`."""
    return _congruence(matmul(native.cholesky(sym(imag)), _factor(x).inverse), v)


def _takagi_form(z: Tensor) -> Tensor:
    """`[[A, B], [B, −A]]` for `A + iB`. If symmetric, its eigenvalues are ± singular values.

    An odd function of it is the form of `q f(σ) qᵀ`, where `z = q σ qᵀ` with a unitary `q`.
    """
    return real_form(z) * _conjugation(z.shape[-2], z)


def _from_takagi_form(m: Tensor) -> Tensor:
    return from_real_form(m * _conjugation(m.shape[-1] // 2, m))


def _conjugation(n: int, like: Tensor) -> Tensor:
    """The diagonal of complex conjugation, as a real linear map."""
    return constant(np.repeat([1, -1], n), like)


class _Chord:
    """The difference of two points, whitened by `x` from the left and by `y` from the right.

    Formulas that start from it keep their accuracy for close points and for large real parts.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.start, self.end = _factor(x), _factor(y)
        along, self._up = _parts(y - x)
        self._along = self._half_whitened(along)
        # Half the whitened i (ȳ − x). Its singular values are the cosh of half the lengths.
        mirrored = real_form(_join(self._half_whitened(x[..., 1] + y[..., 1]), self._along))
        is_lost = every(ops.isfinite(x + y), 3)[..., 0] & ~every(ops.isfinite(mirrored), 2)
        # On an accelerator a point that is off the manifold gets here too, and has no factor.
        are_points = every(ops.isfinite(self.start.lower + self.end.lower), 2)
        mirrored = refuse_where(
            (is_lost & are_points)[..., 0, 0],
            mirrored,
            lambda index: (
                f"Siegel(): the points {list(index) or ''} are too far apart for {dtype_of(x)}, in "
                "which the cosh of half their distance overflows."
            ),
        )
        self.turn = polar_factor(mirrored)  # The real form of a unitary matrix.

    def log(self) -> Tensor:
        """The whitened logarithm `w`. Half the chord, turned back, is `sinh(w / 2)`."""
        half = _takagi_form(_join(self._along, self._half_whitened(self._up)))
        return 2 * _from_takagi_form(asinhm(Spectrum.of(matmul(half, transpose(self.turn)))))

    def _half_whitened(self, a: Tensor) -> Tensor:
        left, right = self.start.inverse, transpose(self.end.inverse)
        # With factors of one size, the first product is in range if the second is.
        balance = ops.sqrt(length(ops.stop_gradient(right), 2) / length(ops.stop_gradient(left), 2))
        return matmul(matmul(left * balance, sym(a) / 2), right / balance)


def _exp_at_origin(w: Tensor) -> tuple[Tensor, Tensor]:
    """For `z = exp(iI, w)`: `z − iI`, and an `n x 2n` factor of its imaginary part.

    The point is `(a i + b)(c i + d)⁻¹`, for the blocks of the symplectic `expm(h / 2)`, where
    `h` is the Takagi form of `i w̄`. Its imaginary part is `m mᴴ`, where `m = (c i + d)⁻ᵀ`.
    """
    n, half = w.shape[-2], Spectrum.of(_takagi_form(_join(*_parts(w)[::-1])) / 2)
    limit = constant(math.log(BOUND[dtype_of(w)]), w)
    half = half._replace(values=clamp(half.values, -limit, limit))
    whole, eye = expm(half), identity(half.basis)
    excess = straight_through(whole - eye, half.from_eigenbasis(eye * ops.expm1(half.values)))
    system = real_form(_join(whole[..., n:, n:], whole[..., :n, n:]))
    # One rounding on the diagonal: after a very long step the system is singular without it.
    sizes = total(ops.abs(ops.stop_gradient(system)))
    system = finite_or_identity(system + constant(epsilon(dtype_of(w)), w) * sizes * eye)
    rise = ops.concatenate(
        [excess[..., :n, n:] + excess[..., n:, :n], excess[..., :n, :n] - excess[..., n:, n:]], -2
    )
    sides = ops.concatenate([rise, eye[:, :n] + 0 * rise], -1)
    solved = native.factorize(ops.solve, system, sides)
    real, imag = solved[..., :n, :], solved[..., n:, :]
    return _join(real[..., :n], imag[..., :n]), ops.concatenate([real[..., n:], imag[..., n:]], -1)
