"""Rigid motions."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import keras

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant
from riemkit.manifolds._composite import Composite, Part, Shapes
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._manifold import SLACK
from riemkit.manifolds._mixins import FactoredMetric, Linear, Square
from riemkit.manifolds._validation import shape_of, validated
from riemkit.manifolds.groups._special_orthogonal import SpecialOrthogonal
from riemkit.numerics._matrix import identity, matmul, tmatmul, transpose
from riemkit.numerics._norms import some
from riemkit.numerics.linalg._rotations import hat, skew_size, vee


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SpecialEuclidean(Square, Composite):
    """Rigid motions of Rⁿ, as homogeneous matrices `[[r, t], [0, 1]]` of size `n + 1`.

    The metric is `|dr|² + translation_weight · |dt|²`. A geodesic turns evenly and moves in a
    straight line, so `exp` is not the group's exponential, which is a screw motion.

    Args:
        translation_weight: The positive weight of a squared translation against a squared turn.

    Examples:
        >>> se = SpecialEuclidean()
        >>> motion = se.exp(keras.ops.eye(3), se.hat([0.0, 3.0, 4.0]))
        >>> round(float(se.dist(motion, se.inverse(motion))), 4)
        10.0
    """

    translation_weight: float = 1.0
    _least_size = 2
    _points_are = "matrices [[r, t], [0, 1]], where r is a rotation"

    def __post_init__(self) -> None:
        weight = self.translation_weight
        if not isinstance(weight, numbers.Real) or not 0 < weight < math.inf:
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
        size = skew_size(w.shape[-1])
        if size is None or size < 2:
            raise ValueError(
                f"{self!r}: `w` has shape {shape_of(w)}, but needs a last axis of n(n + 1)/2 "
                "coordinates: 3 in the plane, 6 in space."
            )
        turns = w.shape[-1] - (size - 1)
        return self._join([hat(w[..., :turns]), w[..., turns:, None]])

    @validated("p")
    def vee(self, u: Tensor) -> Tensor:
        """The coordinates of a tangent at I: the inverse of `hat`."""
        turn, shift = self._split(u)
        return ops.concatenate([vee(turn), shift[..., 0]], axis=-1)

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(SpecialOrthogonal()), Part(_Translations(weight=self.translation_weight))]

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Translations(FactoredMetric, Euclidean):
    """Columns, with a multiple of the Euclidean metric."""

    ndims: int = 2
    weight: float = 1.0

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        return g / constant(self.weight, g)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        return self._chart(u)[..., 0]

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        return c[..., None] / constant(math.sqrt(self.weight), c)

    def _metric_factor(self, x: Tensor) -> Linear:
        return self._chart

    def _chart(self, x: Tensor) -> Tensor:
        return x if self.weight == 1 else constant(math.sqrt(self.weight), x) * x
