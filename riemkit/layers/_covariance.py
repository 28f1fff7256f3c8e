"""From sequences to positive definite matrices."""

from typing import Any

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.backend.keras_internals import copy_mask
from riemkit.layers._arguments import checked_fraction
from riemkit.layers._base import GeometricLayer, InputShape
from riemkit.layers._masks import full_mask, mask_without
from riemkit.layers._precision import is_rounded_by_policy
from riemkit.manifolds.protocol import BOUND, Shape
from riemkit.numerics._batches import ones_for
from riemkit.numerics._matrix import diagonal, identity, sym, tmatmul
from riemkit.numerics._refusal import refuse_where


@keras.saving.register_keras_serializable(package="riemkit")
class Covariance(GeometricLayer):
    """The covariance of the channels: `[..., steps, channels]` to `[..., channels, channels]`.

    The sample covariance `s`, with the divisor `steps − 1`, becomes
    `(1 − shrinkage) s + shrinkage · tr(s) / channels · I`. See Ledoit and Wolf, "A well-conditioned
    estimator for large-dimensional covariance matrices" (2004). Masked steps do not count. Where
    `s` is 0, the result is 1e-15 I (1e-150 I in float64), and so still definite. One whose
    variance is out of the dtype's range is refused.

    Args:
        shrinkage: From 0 to 1. Above 0, the condition number is at most `channels / shrinkage`.
        center: Whether to subtract the mean. If not, `s` is the mean of `x xᵀ`.

    Examples:
        >>> float(Covariance()(ops.array([[[1.0], [3.0]]]))[0, 0, 0])
        2.0
    """

    _has_weights = False

    def __init__(self, shrinkage: float = 0.01, *, center: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shrinkage = checked_fraction("shrinkage", shrinkage)
        self.center = bool(center)

    def _full_precision_input(self, x: Any) -> Any:
        """As for any layer. Signals that a policy took below the range of float16 are refused."""
        x = super()._full_precision_input(x)
        if not (is_rounded_by_policy(x) and dtype_of(x) == "float16"):
            return x
        largest = ops.max(ops.abs(ops.cast(x, "float32")), initial=0)
        checked = refuse_where(
            (largest < 2.0**-10) & (ops.size(x) > 0),  # Most of them have then lost digits.
            x,
            lambda _: (
                f"Covariance {self.name!r} got signals too small for float16, to which the dtype "
                "policy has rounded them. Rescale them, or give dtype='float32' to the layers "
                "before it."
            ),
        )
        copy_mask(x, checked)
        return checked

    def build(self, input_shape: InputShape) -> None:
        """Check the input's shape. There are no weights."""
        self._expect(input_shape, "(batch, ..., steps, channels)", rank=3, known=1)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The shrunk covariance of the steps that `mask` keeps."""
        x = self._floats(inputs)
        mask = full_mask(mask, x, 1)
        counts = (ones_for(x, 1) > 0 if mask is None else mask)[..., None]
        steps = ops.sum(ops.cast(counts, dtype_of(x)), axis=-2, keepdims=True)
        x = ops.where(counts, x, ops.zeros_like(x))
        if self.center:
            mean = ops.sum(x, axis=-2, keepdims=True) / ops.maximum(steps, 1)
            x = ops.where(counts, x - mean, ops.zeros_like(x))
        s = sym(tmatmul(x, x)) / ops.maximum(steps - int(self.center), 1)
        variance = ops.sum(diagonal(s), axis=-1, keepdims=True) / s.shape[-1]
        s = self._refuse_out_of_range(s, variance[..., 0, 0], x)
        target = variance * identity(s)
        shrunk = s + constant(self.shrinkage, s) * (target - s)
        least = constant(1 / BOUND[dtype_of(s)], s) * identity(s)
        return ops.where(ops.equal(variance, 0), least + 0 * s, shrunk)

    def _refuse_out_of_range(self, s: Tensor, variance: Tensor, x: Tensor) -> Tensor:
        """The covariance `s` of `x`, unless the products of its signals underflow or overflow."""
        info, size = np.finfo(dtype_of(s)), ops.sum(ops.abs(ops.stop_gradient(x)), axis=(-2, -1))
        underflows = (variance < constant(1e4 * info.tiny, s)) & (size > 0)
        return refuse_where(
            underflows | (~ops.isfinite(variance) & ops.isfinite(size)),
            s,
            lambda index: (
                f"Covariance {self.name!r}: the covariance of `inputs{list(index)}` is out of the "
                f"range of {dtype_of(s)}. Rescale the signals, or use float64."
            ),
        )

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., channels, channels]`."""
        return (*input_shape[:-2], input_shape[-1], input_shape[-1])

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask without its axis of steps."""
        return mask_without(mask, len(inputs.shape) - 2)
