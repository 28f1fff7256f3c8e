"""Complex numbers and vectors of length 1, which are real spheres."""

import dataclasses
from collections.abc import Sequence

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._composite import Composite, Part, Shapes
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds.complex._base import Complex


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComplexCircle(Complex, Sphere):
    """Complex numbers of modulus 1, such as phases. Each entry of an array is a point.

    It is `Sphere` in the plane, so the distance is the angle between two phases.

    Examples:
        >>> round(float(ComplexCircle().dist(1 + 0j, 1j)), 4)
        1.5708
    """

    _points_are = "complex numbers of modulus 1"

    @property
    def shape_requirement(self) -> str:
        return "a shape [..., 2]"


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComplexSphere(Complex, Composite):
    """Complex vectors of length 1, with the metric `Re uᴴv`. It is `Sphere` in 2n real numbers.

    `x` and `ix` are different points. Where the phase does not matter, as for a quantum state, take
    `ComplexGrassmannian` with one column.

    Examples:
        >>> round(float(ComplexSphere().dist([1, 0j], [1j, 0])), 4)
        1.5708
    """

    ndims = 2
    _points_are = "complex vectors of length 1"

    @property
    def shape_requirement(self) -> str:
        return "a shape [..., n, 2] with n >= 1"

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(Sphere())]

    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return [(2 * shape[0],)]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return [ops.reshape(x, (*ops.shape(x)[:-2], 2 * ops.shape(x)[-2]))]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        *batch, size = ops.shape(parts[0])
        return ops.reshape(parts[0], (*batch, size // 2, 2))
