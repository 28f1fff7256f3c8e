"""Rotations."""

import dataclasses
import math

import keras

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._mixins import Square
from riemkit.manifolds._validation import shape_of, validated
from riemkit.manifolds.groups._algebra import matrix_size, refuse_matrices, require_vectors
from riemkit.manifolds.groups._exponential import (
    matvec,
    rotation_adjoint,
    rotation_exp,
    rotation_log,
)
from riemkit.manifolds.orthogonal._frames import Frames, bending
from riemkit.numerics._matrix import (
    is_reflection,
    matmul,
    reorthonormalize,
    skew,
    tmatmul,
    transpose,
)
from riemkit.numerics._norms import clip_angle, clip_length, every, normalize
from riemkit.numerics._pairwise import pairwise_sine
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics.linalg._orthonormal import polar_factor, rotation_factor
from riemkit.numerics.linalg._rotations import (
    generator,
    hat,
    nearest_quaternion,
    quaternion,
    quaternion_matrix,
    rotation,
    rotation_distance,
    vee,
)

_COORDINATES = "n(n - 1)/2 coordinates: 1, 3, 6, 10 and so on"


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SpecialOrthogonal(Square, Frames):
    """`n x n` rotations with the Frobenius metric, in which a turn by θ has length `√2 θ`.

    The tangents at `x` are `x @ hat(w)`. For `n <= 3`, `exp` and `log` have closed forms.

    Examples:
        >>> so = SpecialOrthogonal()
        >>> turn = so.exp(keras.ops.eye(3), so.hat([0.0, 0.0, 1.0]))
        >>> round(float(so.dist(keras.ops.eye(3), turn)), 4)
        1.4142
        >>> quarter = so.from_quaternion([0.0, 0.0, 1.0, 1.0])
        >>> round(float(so.group_log(quarter)[2]), 4)
        1.5708
    """

    _points_are = "orthogonal matrices of determinant +1"

    def projx(self, x: Tensor) -> Tensor:
        """The nearest rotation."""
        return rotation_factor(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`x (xᵀu − uᵀx) / 2`."""
        return matmul(x, _body(x, u))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`proju(x, ehess − u sym(xᵀegrad))`."""
        return self.proju(x, ehess - bending(x, egrad, u))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """The polar factor of `x + u`."""
        # A longer step would drown the directions that it leaves fixed, and with them the sign.
        turn = clip_length(_body(x, u), constant(epsilon(dtype_of(u)) ** -0.5, u), 2)
        return polar_factor(x + matmul(x, turn))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Left translation, `y xᵀ v`."""
        return matmul(y, _body(x, v))

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x expm(xᵀu)`."""
        return reorthonormalize(matmul(x, rotation(clip_angle(_body(x, u), 2))))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`x logm(xᵀy)`; at a half turn, one of the shortest."""
        return matmul(x, self._generator(x, y))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`y hᵀ (xᵀv) h`, where `h = expm(logm(xᵀy) / 2)`."""
        half = rotation(self._generator(x, y) / 2)
        return matmul(y, skew(matmul(tmatmul(half, _body(x, v)), half)))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The Frobenius norm of `logm(xᵀy)`: in three dimensions, `√2` times the angle."""
        return self._per_point(rotation_distance(x, y, squared=False), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        return self._per_point(rotation_distance(x, y, squared=True), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """`√2 vee(xᵀu)`."""
        return constant(math.sqrt(2), x) * vee(tmatmul(x, u))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`x hat(c) / √2`."""
        return matmul(x, hat(c / constant(math.sqrt(2), c)))

    @validated("pp", gives_point=True)
    def compose(self, x: Tensor, y: Tensor) -> Tensor:
        """`x @ y`, without the rounding that would build up in a long chain."""
        return reorthonormalize(matmul(x, y))

    @validated("p", gives_point=True)
    def inverse(self, x: Tensor) -> Tensor:
        """The opposite rotation, `xᵀ`."""
        return transpose(x)

    @validated("v")
    def hat(self, w: Tensor) -> Tensor:
        """The skew matrix with `n(n − 1)/2` coordinates. For `n = 3`, `hat(w) a = w × a`."""
        matrix_size(self, w, _COORDINATES)
        return hat(w)

    @validated("p")
    def vee(self, u: Tensor) -> Tensor:
        """The coordinates of a skew matrix: the inverse of `hat`."""
        return vee(u)

    @validated("v", gives_point=True)
    def group_exp(self, w: Tensor) -> Tensor:
        """`expm(hat(w))`. For `n = 3`, `w` is the axis times the angle; for `n = 2`, `[angle]`."""
        matrix_size(self, w, _COORDINATES)
        return rotation_exp(refuse_matrices(self, w))

    @validated("p")
    def group_log(self, x: Tensor) -> Tensor:
        """The shortest `w` with `group_exp(w) = x`; at a half turn, one of them."""
        return rotation_log(x)

    @validated("p")
    def adjoint(self, x: Tensor) -> Tensor:
        """The matrix `a` with `group_exp(a w) = x group_exp(w) xᵀ`. For `n = 3` it is `x`."""
        return rotation_adjoint(x)

    @validated("pv")
    def apply(self, x: Tensor, v: Tensor) -> Tensor:
        """`x v`: the vectors `v`, `[..., n]`, rotated. The two batches broadcast."""
        require_vectors(self, v, x.shape[-1])
        return matvec(x, v)

    @validated("v", gives_point=True)
    def from_quaternion(self, q: Tensor) -> Tensor:
        """The 3 x 3 rotation of `q = (x, y, z, w)`, scalar last, of any length but 0."""
        if shape_of(q)[-1] != 4:
            raise ValueError(
                f"{self!r}: `q` has shape {shape_of(q)}, but needs a last axis of 4: (x, y, z, w)."
            )
        q = normalize(q, default=ops.zeros_like(q))
        q = refuse_where(
            every(ops.equal(q, 0))[..., 0],
            q,
            lambda index: (
                f"{self!r}: `q{list(index) or ''}` has length 0, and so is no rotation. The "
                "identity is (0, 0, 0, 1)."
            ),
        )
        return quaternion_matrix(q[..., :3], q[..., 3:])

    @validated("p")
    def to_quaternion(self, x: Tensor) -> Tensor:
        """The unit quaternion `(x, y, z, w)` of a 3 x 3 rotation: scalar last, with `w >= 0`."""
        if shape_of(x)[-2:] != (3, 3):
            raise ValueError(
                f"{self!r}: `x` has shape {shape_of(x)}, but only 3 x 3 rotations have quaternions."
            )
        q = nearest_quaternion(x)
        return ops.concatenate([q[..., 1:], q[..., :1]], axis=-1)

    def _generator(self, x: Tensor, y: Tensor) -> Tensor:
        """The shortest logarithm of `xᵀy` within the group."""
        return generator(x, y)

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """Up to SO(3), by one product of quaternions, which gives the cosine of half the angle."""
        if xs.shape[-1] > 3:
            return self._pairwise_directly(xs, ys)
        scale = constant(math.sqrt(8), xs)
        cos = matmul(quaternion(xs), transpose(quaternion(ys)))
        sin = pairwise_sine(cos, lambda x, y: self.dist(x, y) / scale, xs, ys, 2)
        return scale * ops.arctan2(sin, ops.where(cos < 0, -cos, cos))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.comb(shape[0], 2)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return super()._contains(x, atol, rtol) & ~is_reflection(x)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return super()._is_far_off(x, rounding) | is_reflection(x)


def _body(x: Tensor, u: Tensor) -> Tensor:
    """The skew `turn` for which `x turn` is nearest to `u`."""
    return skew(tmatmul(x, u))
