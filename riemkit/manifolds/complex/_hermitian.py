"""Hermitian positive definite matrices, in the affine-invariant geometry."""

import dataclasses
import math

import keras

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds.complex._matrices import (
    ComplexMatrices,
    form,
    from_form,
    pack_hermitian,
    unpack_hermitian,
)
from riemkit.manifolds.spd._affine_invariant import SPDAffineInvariant
from riemkit.numerics.linalg._cholesky import CholeskyFactor


class _HermitianForms(SPDAffineInvariant):
    def __repr__(self) -> str:
        return "HermitianPositiveDefinite()"  # Its errors are read by that class's users.


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HermitianPositiveDefinite(ComplexMatrices):
    """Complex `x = xᴴ` with positive eigenvalues, and the metric `tr(x⁻¹ u x⁻¹ v)`.

    No `a x aᴴ` changes that metric. Tangents are Hermitian matrices. The formulas, and the range of
    sizes and condition numbers that they serve, are those of `SPDAffineInvariant`.

    Examples:
        >>> x = [[2, 1j], [-1j, 2]]  # Its eigenvalues are 1 and 3.
        >>> round(float(HermitianPositiveDefinite().dist(x, [[1, 0j], [0, 1]])), 4)
        1.0986
    """

    _points_are = "Hermitian positive definite matrices"
    _twin = _HermitianForms().unchecked()

    def projx(self, x: Tensor) -> Tensor:
        """The Hermitian part, moved inside the cone unless it is safely definite."""
        return from_form(self._twin.projx(form(x)))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The Hermitian part of `u`."""
        return from_form(self._twin.proju(form(x), form(u)))

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`x g x`, for the Hermitian part of `g`."""
        return from_form(self._twin.egrad2rgrad(form(x), form(g)))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`x ehess x` plus the Hermitian part of `u egrad x`, for the Hermitian parts of both."""
        return from_form(self._twin.ehess2rhess(*map(form, (x, egrad, ehess, u))))

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """`tr(x⁻¹ u x⁻¹ v)`."""
        return self._square(self._twin.inner(form(x), form(u), form(v), keepdims=True), keepdims)

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """The length of a tangent at `x`. Its gradient at 0 is 0."""
        return self._length(self._twin.norm(form(x), form(u), keepdims=True), keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp` with a polynomial for the exponential, and the step cut at a length of `4√2`."""
        return from_form(self._twin.retr(form(x), form(u)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Keep the whitened `v`: parallel transport without its rotation."""
        return from_form(self._twin.transp(form(x), form(y), form(v)))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The geometric mean, `√x √(√x⁻¹ y √x⁻¹) √x`."""
        return from_form(self._twin.pairmean(form(x), form(y)))

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The entries of `Re h + Im h`, where `h = l⁻¹ u l⁻ᴴ` and `x = l lᴴ`."""
        return pack_hermitian(from_form(CholeskyFactor.of(form(x)).whiten(form(u))))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`l h lᴴ`, for the Hermitian `h` of `c` and the Cholesky factor `l` of `x`."""
        return from_form(CholeskyFactor.of(form(x)).colour(form(unpack_hermitian(c, x.shape[-2]))))

    def recenter(self, x: Tensor, old: Tensor, new: Tensor, scale: Tensor | None) -> Tensor:
        scale = None if scale is None else scale[..., 0]
        return from_form(self._twin.recenter(form(x), form(old), form(new), scale))

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        return x if dtype == dtype_of(x) else from_form(self._twin.cast_point(form(x), dtype))

    def project_input(self, x: Tensor) -> Tensor:
        return from_form(self._twin.project_input(form(x)))

    def has_no_projection(self, x: Tensor) -> Tensor:
        return self._twin.has_no_projection(form(x))

    @property
    def needs_32_bits(self) -> bool:
        return True

    def origin_like(self, x: Tensor) -> Tensor:
        return from_form(self._twin.origin_like(form(x)))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:2])

    def _from_noise(self, noise: Tensor) -> Tensor:
        return from_form(self._twin._from_noise(form(noise)))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return self._twin._contains(form(x), atol * math.sqrt(2), rtol)[..., None]

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return self._twin._is_far_off(form(x), rounding)[..., None]

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        # The twin's mean is unique, so that of real forms is a real form.
        return from_form(self._twin._mean(form(points), weights, solve))
