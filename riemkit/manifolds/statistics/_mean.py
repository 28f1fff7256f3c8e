"""Weighted Fréchet means."""

from typing import Any

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds.statistics._centre import Statistic, centre, weighted_centre
from riemkit.manifolds.statistics._implicit import iterative_mean
from riemkit.numerics._batches import expand_like, masked, max_weight_entry, ones_for
from riemkit.numerics._scalar import nonzero


@native.no_autograph
def frechet_mean(manifold: Manifold, points: Tensor, weights: Any = None, axis: int = 0) -> Tensor:
    """The point that minimises the weighted sum of squared distances to `points`.

    It is differentiable in the points and the weights. Unless the geometry has a formula for it, a
    second derivative raises `NotImplementedError`. On a circle it is the global minimum. Where
    widely spread points have several minima in more dimensions, as on a sphere, it is the one that
    descent from their flat average reaches.

    Args:
        manifold: A geometry that has `log`.
        points: A batch of points.
        weights: Non-negative numbers, which need not sum to 1: one for each place on `axis`, or an
            array with all the batch axes of `points`, of their size or 1. A point of weight 0 may
            be padding of any value.
        axis: The batch axis to average over. A negative one counts from the end of `points.shape`.

    Returns:
        The means, in the shape of `points` without `axis`.

    Raises:
        NotImplementedError: If the geometry has no `log`.
        ValueError: If a shape does not fit, a point is off the manifold or not finite, a weight is
            negative or not finite, all those of a mean are 0, or the search does not converge. In
            a trace, all but the first give NaN for that mean.

    Examples:
        >>> from riemkit.manifolds import Positive
        >>> round(float(frechet_mean(Positive(), [1.0, 8.0], weights=[2, 1])), 4)
        2.0
    """
    return centre(_MEAN, manifold, points, weights, axis)


def masked_mean(manifold: Manifold, points: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the first axis of the points that `mask` keeps; the origin if it keeps none."""
    weights = ones_for(points, manifold.ndims)
    if mask is not None:
        weights = weights * ops.cast(mask, dtype_of(points))
        is_empty = ops.equal(ops.sum(weights, axis=0), 0)
        filler = max_weight_entry(weights, points)
        filler = ops.where(expand_like(is_empty, filler), manifold.origin_like(filler), filler)
        points = masked(points, mask, ops.stop_gradient(filler))
        weights = nonzero(weights, is_empty)
    return weighted_centre(_MEAN, manifold, points, weights)


_MEAN = Statistic(
    "mean",
    lambda manifold, points, weights: manifold._mean(points, weights, iterative_mean),
    lambda manifold, *sample: manifold._eager_mean(*sample),
    "Use riemkit.layers.FrechetPooling, or make the call in a layer.",
)
