"""The layers of Huang and Van Gool, "A Riemannian network for SPD matrix learning" (2017)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.layers._arguments import checked_positive, checked_size
from riemkit.layers._base import GeometricLayer, InputShape
from riemkit.layers._masks import point_mask
from riemkit.manifolds import SPDLogEuclidean, Stiefel
from riemkit.manifolds.protocol import BOUND, Shape
from riemkit.numerics._matrix import matmul, sym, transpose
from riemkit.numerics._norms import dot, length
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._spectral import clamp_eigenvalues, floored_logm

_WANTED = "(batch, ..., n, n)"
_RELATIVE_FLOOR = 1e-4


class MatrixLayer(GeometricLayer):
    """A layer that reads the symmetric part of square matrices."""

    _needs_32_bits = True

    def build(self, input_shape: InputShape) -> None:
        """Check that the input holds square matrices, `[..., n, n]`."""
        shape = self._expect(input_shape, _WANTED, rank=3, known=2)
        if shape[-1] != shape[-2]:
            self._refuse(shape, _WANTED)

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """The input's shape."""
        return tuple(input_shape)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask, with one boolean for each matrix."""
        return point_mask(mask, len(inputs.shape) - 2)


@keras.saving.register_keras_serializable(package="riemkit")
class BiMap(MatrixLayer):
    """`kernelᵀ x kernel`, with an `[n, units]` kernel on `Stiefel()`, which keeps `x` definite.

    See Huang and Van Gool, "A Riemannian network for SPD matrix learning" (2017).

    Args:
        units: The size of the output matrices, at most that of the input's.
        kernel_initializer: Its values are projected. By default the kernel is uniformly random.

    Examples:
        >>> tuple(BiMap(2)(keras.ops.eye(5)[None]).shape)
        (1, 2, 2)
    """

    def __init__(self, units: int, *, kernel_initializer: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = checked_size("units", units)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, of the shape `[n, units]`."""
        super().build(input_shape)
        shape = (input_shape[-1], self.units)
        if not Stiefel().check_shape(shape):
            self._refuse(tuple(input_shape), f"{_WANTED} with n >= `units`, {self.units}")
        self.kernel = self._add_points(
            Stiefel(), name="kernel", shape=shape, initializer=self.kernel_initializer
        )

    def call(self, inputs: Tensor) -> Tensor:
        """`kernelᵀ x kernel`, for the symmetric part `x` of each matrix."""
        kernel = self._floats(self.kernel)
        return sym(matmul(transpose(matmul(self._floats(inputs), kernel)), kernel))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., units, units]`."""
        return (*input_shape[:-2], self.units, self.units)


@keras.saving.register_keras_serializable(package="riemkit")
class ReEig(MatrixLayer):
    """Raise the eigenvalues that are below `epsilon` to it: the ReLU of an SPD network.

    See Huang and Van Gool, "A Riemannian network for SPD matrix learning" (2017).

    Args:
        epsilon: The least eigenvalue of the output, which is positive and in the matrix's units.
            By default it is 1e-4 times the root mean square of each matrix's eigenvalues, so that
            the layer does the same in any units; for a matrix of zeros it is 1e-4.

    Examples:
        >>> round(float(ReEig(epsilon=0.5)(keras.ops.zeros((1, 2, 2)))[0, 0, 0]), 4)
        0.5
    """

    _has_weights = False

    def __init__(self, epsilon: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = None if epsilon is None else checked_positive("epsilon", epsilon)

    def call(self, inputs: Tensor) -> Tensor:
        """The symmetric part of each matrix, with its low eigenvalues raised."""
        x = self._floats(inputs)
        if self.epsilon is not None:
            return _raised(x, self.epsilon)
        # The floor has a derivative. It is taken in units of the matrix, where it stays in range.
        unit = ops.stop_gradient(length(sym(x), 2)) / constant(math.sqrt(x.shape[-1]), x)
        is_zero = ops.equal(unit, 0)
        unit = nonzero(unit, is_zero)
        x = sym(x) / unit
        size = ops.sqrt(nonzero(dot(x, x, 2) / x.shape[-1], is_zero))
        return unit * (size * _raised(x / size, _RELATIVE_FLOOR))


def _raised(x: Tensor, floor: float) -> Tensor:
    return clamp_eigenvalues(Spectrum.of(x), constant(floor, x), constant(math.inf, x))


@keras.saving.register_keras_serializable(package="riemkit")
class LogEig(MatrixLayer):
    """The matrix logarithm, after which `keras.layers.Flatten` and flat layers may follow.

    See Huang and Van Gool, "A Riemannian network for SPD matrix learning" (2017). A matrix that is
    not positive definite is refused, unless it is masked or only rounding made it so. In those, an
    eigenvalue that is not positive counts as one rounding of the largest. A matrix of zeros is
    padding too, and counts as 1e-30 I (1e-300 I in float64).

    Examples:
        >>> round(float(LogEig()(100 * keras.ops.eye(2)[None])[0, 0, 0]), 4)
        4.6052
    """

    _has_weights = False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logarithm of the symmetric part of each matrix."""
        x = self._refuse_outside(SPDLogEuclidean(), self._floats(inputs), mask)
        spectrum, dtype = Spectrum.of(x), dtype_of(x)
        # Any eigenvalue whose inverse, the slope of the logarithm, is in range is taken as it is.
        least, of_zeros = constant(16 * np.finfo(dtype).tiny, x), constant(BOUND[dtype] ** -2, x)
        return floored_logm(spectrum, ops.where(spectrum.values[..., -1:] > 0, least, of_zeros))
