"""Complex matrices with orthonormal columns, and the subspaces that they span."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._manifold import SLACK, Manifold, MeanSolver
from riemkit.manifolds.complex._matrices import (
    ComplexMatrices,
    form,
    from_form,
    pack_hermitian,
    unpack_hermitian,
)
from riemkit.manifolds.complex._sphere import ComplexSphere
from riemkit.manifolds.orthogonal._frames import (
    bending,
    grassmann_tangent,
    orthonormality_error,
    stiefel_tangent,
)
from riemkit.manifolds.orthogonal._grassmannian import Grassmannian
from riemkit.manifolds.orthogonal._stiefel import Stiefel
from riemkit.numerics._batches import flatten_last
from riemkit.numerics._norms import every, some
from riemkit.numerics.linalg._fields import COMPLEX, from_pairs, times_i, to_pairs
from riemkit.numerics.linalg._householder import Complement
from riemkit.numerics.linalg._orthonormal import polar_factor

_SPHERE = ComplexSphere().unchecked()


class ComplexFrames(ComplexMatrices):
    """A manifold whose points have `xᴴx = I`, with the metric `Re tr(uᴴv)`.

    What an optimizer's step needs is computed by complex products, at half the twin's cost.
    """

    _points_are = "complex matrices with orthonormal columns"

    def projx(self, x: Tensor) -> Tensor:
        """The nearest matrix with orthonormal columns: the polar factor."""
        return to_pairs(polar_factor(from_pairs(x), COMPLEX))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`proju(x, ehess − u s)`, for the Hermitian part `s` of `xᴴegrad`."""
        term = bending(from_pairs(x), from_pairs(egrad), from_pairs(u), COMPLEX)
        return self.proju(x, ehess - to_pairs(term))

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `u`."""
        return self.projx(super().exp(x, u))  # The rounding of a long step is not a real form.

    def frame_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        return shape[-3:-1] if self._inherits("proju") else None

    def map_frame(self, function: Callable[[Tensor], Tensor], u: Tensor) -> Tensor:
        return from_form(function(form(u)))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return every(to_pairs(orthonormality_error(from_pairs(x), COMPLEX)) <= atol + rtol, 3)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return some(to_pairs(orthonormality_error(from_pairs(x), COMPLEX)) > 2 * SLACK, 3)

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        if points.shape[-3] == 1:  # On a circle the twin finds the global mean.
            return self.projx(from_form(self._twin._mean_guess(form(points), weights)))
        return super()._mean_guess(points, weights)

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        return self._twin._convexity_radius((2 * shape[0], 2 * shape[1])) / math.sqrt(2)


class _TallFrames(ComplexFrames):
    @property
    def shape_requirement(self) -> str:
        return "a shape [..., n, p, 2] with n >= p >= 1 (p orthonormal columns of length n)"


class _StiefelForms(Stiefel):
    _field = COMPLEX


class _GrassmannianForms(Grassmannian):
    _field = COMPLEX


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComplexStiefel(_TallFrames):
    """Complex `n x p` matrices with `xᴴx = I`, `n >= p`, and the metric `Re tr(uᴴv)`.

    The geodesics are those of `Stiefel` in its Euclidean metric, and the retraction is the polar
    factor. `log` is iterative, and NaN for a pair that does not converge; so are the distances and
    `ptransp`. With one column they are those of `ComplexSphere`, and serve every pair.

    Examples:
        >>> round(float(ComplexStiefel().dist([[1], [0j]], [[1j], [0]])), 4)
        1.5708
    """

    _twin = _StiefelForms().unchecked()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − x (xᴴu + uᴴx) / 2`."""
        return to_pairs(stiefel_tangent(from_pairs(x), from_pairs(u), COMPLEX))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The velocity of a geodesic to `y`, by iteration. NaN where that does not converge."""
        return _on_column(_SPHERE.log, x, y) if x.shape[-2] == 1 else super().log(x, y)

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the geodesic of `log(x, y)`, and NaN where that is."""
        if x.shape[-2] == 1:
            return _on_column(_SPHERE.ptransp, x, y, v)
        return super().ptransp(x, y, v)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The length of `log(x, y)`, and NaN where that is."""
        if x.shape[-2] == 1:
            return self._per_point(_on_column(_SPHERE.dist, x, y, keepdims=True), keepdims)
        return super().dist(x, y, keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        if x.shape[-2] == 1:
            return self._per_point(_on_column(_SPHERE.dist2, x, y, keepdims=True), keepdims)
        return super().dist2(x, y, keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """Those of the Hermitian `−i xᴴu`, and then those of the part of `u` orthogonal to `x`."""
        return ops.concatenate([turn_coordinates(x, u), _normal_coordinates(x, u)], axis=-1)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`i x` times a Hermitian matrix, plus a matrix that is orthogonal to `x`."""
        count = x.shape[-2] ** 2
        return turn_part(x, c[..., :count]) + _normal_part(x, c[..., count:])

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        if xs.shape[-2] == 1:
            return _SPHERE._pairwise_by_products(xs[..., 0, :], ys[..., 0, :])
        return super()._pairwise_by_products(xs, ys)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        n, p, _ = shape
        return (2 * n - p) * p

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        if points.shape[-2] == 1:
            return _on_column(_SPHERE._mean, points, weights=weights, solve=solve)
        return super()._mean(points, weights, solve)


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComplexGrassmannian(_TallFrames):
    """The `p`-dimensional subspaces of Cⁿ, each given by an orthonormal `n x p` basis.

    As on `Grassmannian`, the distance is the 2-norm of the principal angles, and a tangent is
    expressed in the basis of its point. With one column it is complex projective space, with the
    Fubini–Study distance `arccos |xᴴy|`.

    Examples:
        >>> round(float(ComplexGrassmannian().dist([[1], [0j]], [[0.6j], [0.8]])), 4)
        0.9273
    """

    _twin = _GrassmannianForms().unchecked()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u − x xᴴu`: the part of `u` that is orthogonal to the subspace."""
        return to_pairs(grassmann_tangent(from_pairs(x), from_pairs(u), COMPLEX))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project `v` on the tangent space at `y`, and express it in the basis of `y`."""
        return from_form(self._twin.transp(form(x), form(y), form(v)))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The polar factor `y` of `x + u`, which is aligned with `x`, and `proju(y, v)`."""
        y = self.retr(x, u)
        return y, self.proju(y, v)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """Those of the columns of `u`, in an orthonormal real basis of the complement of `x`."""
        return _normal_coordinates(x, u)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """That basis times `c` as a `2(n − p) x p` matrix."""
        return _normal_part(x, c)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        n, p, _ = shape
        return 2 * (n - p) * p

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        """The twin aligns the bases. Its own search could leave the complex subspaces."""

        def search(_twin: Manifold, aligned: Tensor, weights: Tensor) -> Tensor:
            return form(solve(self, from_form(aligned), weights))

        return from_form(self._twin._mean(form(points), weights, search))

    def _aligned(self, anchor: Tensor, x: Tensor) -> Tensor:
        return from_form(self._twin._aligned(form(anchor), form(x)))


def _on_column(method: Callable[..., Tensor], *matrices: Tensor, **options: Any) -> Tensor:
    """A method of vectors, for matrices of one column."""
    return method(*(z[..., 0, :] for z in matrices), **options)[..., None, :]


def turn_coordinates(x: Tensor, u: Tensor) -> Tensor:
    """The `p²` orthonormal coordinates of the part `i x h` of `u`, where `h` is Hermitian."""
    return pack_hermitian(to_pairs(-times_i(COMPLEX.tmatmul(from_pairs(x), from_pairs(u)))))


def turn_part(x: Tensor, c: Tensor) -> Tensor:
    """The inverse of `turn_coordinates`."""
    turn = times_i(from_pairs(unpack_hermitian(c, x.shape[-2])))
    return to_pairs(COMPLEX.matmul(from_pairs(x), turn))


def _normal_coordinates(x: Tensor, u: Tensor) -> Tensor:
    """The `2(n − p) p` orthonormal coordinates of the part of `u` that is orthogonal to `x`."""
    n, p = x.shape[-3:-1]
    columns = form(u)[..., ::2]  # They decide the others.
    return flatten_last(Complement(form(x)).coordinates(columns), (2 * (n - p), p))


def _normal_part(x: Tensor, c: Tensor) -> Tensor:
    """The inverse of `_normal_coordinates`."""
    n, p = x.shape[-3:-1]
    columns = Complement(form(x)).combination(ops.reshape(c, (*ops.shape(c)[:-1], 2 * (n - p), p)))
    return ops.stack([columns[..., ::2, :], -columns[..., 1::2, :]], axis=-1)
