"""Pooling by the Fréchet mean."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.layers._arguments import checked_axis
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument, ManifoldLayer
from riemkit.layers._masks import full_mask, mask_without, point_mask
from riemkit.manifolds.protocol import Shape, batch_axis, masked_mean, require_mean


@keras.saving.register_keras_serializable(package="riemkit")
class FrechetPooling(ManifoldLayer):
    """Average points over one axis: the `m` that minimises `Σ dist(m, x)²`.

    See Lou et al., "Differentiating through the Fréchet mean" (2020). Masked points do not count,
    and a sample that has no others gives the origin.

    Args:
        manifold: A geometry that has `log`. Inputs are projected on it, but one outside an open
            set, such as the ball, is refused.
        axis: The axis to remove, which is neither the first nor one of a point.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> pooled = FrechetPooling(Poincare())(ops.array([[[0.0], [0.8]]]))
        >>> round(float(pooled[0, 0]), 4)
        0.5
    """

    _has_weights = False

    def __init__(self, manifold: ManifoldArgument, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        require_mean(self.manifold, type(self).__name__)
        self.axis = checked_axis(axis)

    def build(self, input_shape: InputShape) -> None:
        """Check the input's shape. There are no weights."""
        self._pooled_axis(self._expect_points(input_shape, ("batch", "steps")))

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean over `axis` of the points that `mask` keeps."""
        axis, mask = self._pooled_axis(inputs.shape), full_mask(mask, inputs, self.manifold.ndims)
        points = ops.moveaxis(self._kept_points(inputs, mask), axis, 0)
        return masked_mean(
            self.manifold, points, None if mask is None else ops.moveaxis(mask, axis, 0)
        )

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """The input's shape without `axis`."""
        axis = self._pooled_axis(input_shape)
        return (*input_shape[:axis], *input_shape[axis + 1 :])

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask without `axis`."""
        mask = point_mask(mask, len(inputs.shape) - self.manifold.ndims)
        return mask_without(mask, self._pooled_axis(inputs.shape))

    def _pooled_axis(self, shape: InputShape) -> int:
        axis = batch_axis(self.axis, len(shape), self.manifold.ndims)
        if not axis or shape[axis] == 0:
            self._refuse(
                tuple(shape),
                f"(batch, ..., *point), with steps to pool on axis {self.axis}, between the batch "
                f"and the last {self.manifold.ndims} axes",
            )
        return axis
