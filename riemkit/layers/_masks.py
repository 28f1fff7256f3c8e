"""Keras masks, whose axes are the first ones of the tensor that they belong to."""

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._batches import expand_like, ones_for


def point_mask(mask: Tensor | None, batch_axes: int) -> Tensor | None:
    """`mask` without axes of a point: `keras.layers.Masking` gives one for each row of a matrix."""
    if mask is None or len(mask.shape) <= batch_axes:
        return mask
    return ops.any(mask, axis=tuple(range(batch_axes, len(mask.shape))))


def mask_without(mask: Tensor | None, axis: int) -> Tensor | None:
    """The mask that is left when `axis` is summed away. As in Keras, a sample alone has none."""
    if mask is None or len(mask.shape) <= axis:
        return mask
    return ops.any(mask, axis=axis) if len(mask.shape) > 2 else None


def full_mask(mask: Tensor | None, points: Tensor, ndims: int) -> Tensor | None:
    """A boolean for each of the points, which have `ndims` axes."""
    if mask is None:
        return None
    everything = ones_for(points, ndims) > 0
    mask = point_mask(ops.cast(mask, "bool"), len(everything.shape))
    return expand_like(mask, everything) & everything
