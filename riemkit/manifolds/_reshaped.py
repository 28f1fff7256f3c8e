"""A tensor seen as a matrix."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from riemkit.backend import Tensor, ops
from riemkit.manifolds._composite import Composite, Part, Shapes, as_shape, ends_in
from riemkit.manifolds._manifold import Manifold, as_manifold
from riemkit.manifolds._validation import as_static_shape
from riemkit.numerics import _matrix


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, repr=False)
class Reshaped(Composite):
    """Tensors of one shape, each seen as the matrix `[-1, shape[-1]]` on another manifold.

    Args:
        manifold: The geometry of the matrix, or of each of its rows.
        shape: The shape of one point, such as that of a convolution kernel.
        transpose: Whether to transpose the matrix: for a wide kernel, or a geometry of columns.

    Examples:
        >>> from riemkit.manifolds import Stiefel
        >>> filters = Reshaped(Stiefel(), (3, 3, 4, 16))  # 16 orthonormal filters.
        >>> bool(filters.check_point_on_manifold(filters.random((3, 3, 4, 16), seed=0)))
        True
    """

    manifold: Manifold
    shape: tuple[int, ...]
    transpose: bool = False

    def __post_init__(self) -> None:
        shape = as_shape(self.shape, "Reshaped")
        if not shape:
            raise ValueError("Reshaped: `shape` must have at least one axis; got ().")
        if self.transpose not in (True, False):
            raise ValueError(f"Reshaped: `transpose` must be a boolean; got {self.transpose!r}.")
        object.__setattr__(self, "manifold", as_manifold(self.manifold, constant=False))
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "transpose", bool(self.transpose))
        object.__setattr__(self, "ndims", len(shape))
        self.manifold.require_shape(self._part_shapes(shape)[0], f"the matrix of {self!r}")

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the shape ends in `shape`."""
        return ends_in(as_static_shape(shape_or_tensor), self.shape)

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this object, with `manifold` serialized."""
        return super().get_config() | {"shape": list(self.shape)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifold!r}, {self.shape}, transpose={self.transpose})"

    @property
    def shape_requirement(self) -> str:
        return f"a shape that ends in {self.shape}"

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(self.manifold, 2 - self.manifold.ndims)]

    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return [self._matrix_shape[::-1] if self.transpose else self._matrix_shape]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        matrix = ops.reshape(x, (*ops.shape(x)[: -self.ndims], *self._matrix_shape))
        return [_matrix.transpose(matrix) if self.transpose else matrix]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        matrix = _matrix.transpose(parts[0]) if self.transpose else parts[0]
        return ops.reshape(matrix, (*ops.shape(matrix)[:-2], *self.shape))
