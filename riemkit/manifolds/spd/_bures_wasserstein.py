"""The Bures–Wasserstein geometry of positive definite matrices."""

import dataclasses

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.spd._base import SPD, square_of
from riemkit.manifolds.spd._saturation import saturated
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import matmul, sym, transpose
from riemkit.numerics._norms import dot, every, length
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._spectral import definite, sqrtm, square_root, sylvester


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SPDBuresWasserstein(SPD):
    """Positive definite matrices at the 2-Wasserstein distance of their centred Gaussians.

    The metric is `tr(s v) / 2`, where `s x + x s = u`. See Bhatia, Jain and Lim, "On the
    Bures–Wasserstein distance between positive definite matrices" (2019). The boundary is at a
    finite distance: `dist` also takes singular matrices, and `exp` and `retr`, `(I + s) x (I + s)`,
    are mirrored there. There is no `ptransp`.

    Examples:
        >>> round(float(SPDBuresWasserstein().dist([[9.0, 0.0], [0.0, 1.0]], ops.eye(2))), 4)
        2.0
    """

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`2 (x g + g x)`, for the symmetric part of `g`."""
        return 4 * sym(matmul(sym(x), sym(g)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Keep the change of the square root, which never lengthens `v`."""
        start = definite(x)
        shift = matmul(_stretch(start, v), sqrtm(start))
        return 2 * sym(matmul(shift, sqrtm(Spectrum.of(y))))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`√(x y) + √(y x) − 2x`."""
        root, shift = _shift(x, y)
        return 2 * sym(matmul(shift, root))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """`(x + y + √(x y) + √(y x)) / 4`."""
        root, shift = _shift(x, y)
        return saturated(square_of(root + shift / 2, near=root, x=x), power=2)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`√(tr x + tr y − 2 tr √(x y))`, in a form that stays accurate for close points."""
        return self._per_point(length(_shift(x, y)[1], 2), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        shift = _shift(x, y)[1]
        return self._per_point(dot(shift, shift, 2), keepdims)

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The `[..., n, m]` table of distances. It takes a matrix for each pair."""
        # Not by `dist`, whose arguments are broadcast first: here each point is factorised once.
        return length(_shift(*self._all_pairs(xs, ys))[1], 2)[..., 0, 0]

    def _frame(self, x: Tensor) -> Linear:
        spectrum = definite(x)
        root = square_root(spectrum).rotated
        return lambda u: matmul(sylvester(spectrum, spectrum.into(u)), root)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        start = definite(x)
        root = sqrtm(start)
        return square_of(root + matmul(_stretch(start, u), root), near=root, x=x)


def _stretch(x: Spectrum, u: Tensor) -> Tensor:
    """The `s` with `s x + x s = u`."""
    return x.out_of(sylvester(x, x.into(u)))


def _shift(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`√x`, and the shortest `shift` that makes `√x + shift` a factor of `y`."""
    start = Spectrum.of(x)
    root, other = sqrtm(start), sqrtm(Spectrum.of(y))
    plain = matmul(other, polar_factor(matmul(other, root))) - root
    # The logarithm is also y − x − shift shiftᵀ, to which a short shift adds little of its error.
    precise = matmul(_stretch(start, y - x - matmul(plain, transpose(plain))), root)
    precise = ops.where(dot(plain, plain, 2) < start.values[..., :1], precise, plain)
    return root, straight_through(plain, ops.where(every(ops.equal(x, y), 2), 0 * plain, precise))
