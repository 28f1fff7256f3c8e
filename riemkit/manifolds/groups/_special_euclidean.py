"""Rigid motions."""

import dataclasses
from collections.abc import Sequence

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._composite import Composite, Part, Shapes, is_weight
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._manifold import SLACK
from riemkit.manifolds._mixins import Square
from riemkit.manifolds._validation import validated
from riemkit.manifolds.groups._algebra import matrix_size, refuse_matrices, require_vectors
from riemkit.manifolds.groups._exponential import matvec, motion_adjoint, motion_exp, motion_log
from riemkit.manifolds.groups._special_orthogonal import SpecialOrthogonal
from riemkit.numerics._matrix import identity, matmul, tmatmul, transpose
from riemkit.numerics._norms import some
from riemkit.numerics.linalg._rotations import hat, vee


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SpecialEuclidean(Square, Composite):
    """Rigid motions of Rⁿ, as homogeneous matrices `[[r, t], [0, 1]]` of size `n + 1`.

    The metric is `|dr|² + translation_weight · |dt|²`. A geodesic turns evenly and moves in a
    straight line, so `exp` is not `group_exp`, which is a screw motion.

    Args:
        translation_weight: The positive weight of a squared translation against a squared turn.

    Examples:
        >>> se = SpecialEuclidean()
        >>> motion = se.exp(keras.ops.eye(3), se.hat([0.0, 3.0, 4.0]))
        >>> round(float(se.dist(motion, se.inverse(motion))), 4)
        10.0
        >>> half_circle = se.group_exp([3.14159, 3.14159, 0.0])  # Ahead, while turning left.
        >>> [round(float(z), 4) for z in se.apply(half_circle, [0.0, 0.0])]
        [0.0, 2.0]
    """

    translation_weight: float = 1.0
    _least_size = 2
    _points_are = "matrices [[r, t], [0, 1]], where r is a rotation"

    def __post_init__(self) -> None:
        weight = self.translation_weight
        if not is_weight(weight):
            raise ValueError(f"`translation_weight` must be positive and finite; got {weight!r}.")
        object.__setattr__(self, "translation_weight", float(weight))

    @validated("pp", gives_point=True)
    def compose(self, x: Tensor, y: Tensor) -> Tensor:
        """`x @ y`: the motion `y`, and then `x`."""
        (x_turn, x_shift), (y_turn, y_shift) = self._split(x), self._split(y)
        turn = SpecialOrthogonal().unchecked().compose(x_turn, y_turn)
        return self._join_point([turn, matmul(x_turn, y_shift) + x_shift])

    @validated("p", gives_point=True)
    def inverse(self, x: Tensor) -> Tensor:
        """The motion that undoes `x`."""
        turn, shift = self._split(x)
        return self._join_point([transpose(turn), -tmatmul(turn, shift)])

    @validated("v")
    def hat(self, w: Tensor) -> Tensor:
        """The tangent at I with the coordinates `w`: the rotation's, then the translation."""
        turn, shift = self._split_coordinates(w)
        return self._join([hat(turn), shift[..., None]])

    @validated("p")
    def vee(self, u: Tensor) -> Tensor:
        """The coordinates of a tangent at I: the inverse of `hat`."""
        turn, shift = self._split(u)
        return ops.concatenate([vee(turn), shift[..., 0]], axis=-1)

    @validated("v", gives_point=True)
    def group_exp(self, w: Tensor) -> Tensor:
        """`expm(hat(w))`: the screw motion of the twist `w`, whose rotation comes first."""
        turn, shift = motion_exp(*self._split_coordinates(refuse_matrices(self, w)))
        return self._join_point([turn, shift[..., None]])

    @validated("p")
    def group_log(self, x: Tensor) -> Tensor:
        """The twist `w` of the least turn with `group_exp(w) = x`; at a half turn, one of them."""
        turn, shift = self._split(x)
        return ops.concatenate(list(motion_log(turn, shift[..., 0])), axis=-1)

    @validated("p")
    def adjoint(self, x: Tensor) -> Tensor:
        """The matrix `a` with `group_exp(a w) = x group_exp(w) x⁻¹`.

        In space it is `[[r, 0], [hat(t) r, r]]`.
        """
        turn, shift = self._split(x)
        return motion_adjoint(turn, shift[..., 0])

    @validated("pv")
    def apply(self, x: Tensor, v: Tensor) -> Tensor:
        """`r v + t`: the positions `v`, `[..., n]`, moved. The two batches broadcast."""
        turn, shift = self._split(x)
        require_vectors(self, v, turn.shape[-1])
        return matvec(turn, v) + shift[..., 0]

    def _split_coordinates(self, w: Tensor) -> tuple[Tensor, Tensor]:
        n = matrix_size(self, w, "n(n + 1)/2 coordinates: 3 in the plane, 6 in space") - 1
        return w[..., :-n], w[..., -n:]

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(SpecialOrthogonal()), Part(Euclidean(2), weight=self.translation_weight)]

    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return [(shape[0] - 1, shape[0] - 1), (shape[0] - 1, 1)]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return [x[..., :-1, :-1], x[..., :-1, -1:]]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        rows = ops.concatenate(list(parts), axis=-1)
        return ops.concatenate([rows, ops.zeros_like(rows[..., :1, :])], axis=-2)

    def _join_point(self, parts: Sequence[Tensor]) -> Tensor:
        x = self._join(parts)
        last = identity(x)[-1]
        return x + last * last[:, None]

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        last_row = some(ops.abs(x[..., -1:, :] - identity(x)[-1]) > SLACK)
        return last_row | super()._is_far_off(x, rounding)
