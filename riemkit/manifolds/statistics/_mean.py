"""Weighted Fréchet means."""

import functools
import numbers
from typing import Any

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.manifolds._manifold import Manifold, as_manifold
from riemkit.manifolds._symbolic import is_symbolic
from riemkit.manifolds._validation import complex_as_pairs, convert, shape_of
from riemkit.manifolds.statistics._implicit import iterative_mean
from riemkit.numerics._batches import expand_like, masked, max_weight_entry, ones_for
from riemkit.numerics._complex import as_complex, is_complex
from riemkit.numerics._norms import every
from riemkit.numerics._refusal import Index, raise_if_any, refuse_where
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
    manifold = as_manifold(manifold, constant=False)
    require_mean(manifold, "frechet_mean")
    if is_symbolic([points, weights]):
        raise TypeError(
            "frechet_mean cannot be a node of a model. Use riemkit.layers.FrechetPooling, or make "
            "the call in a layer."
        )
    if pairs := complex_as_pairs(manifold, {"points": points}, "p"):
        from_end = isinstance(axis, numbers.Integral) and axis < 0
        return as_complex(
            frechet_mean(manifold, pairs["points"], weights, axis - 1 if from_end else axis)
        )
    (points,), dtype = convert(manifold, {"points": points}, "p")
    shape = shape_of(points)
    manifold.require_shape(shape, "`points`")
    place = batch_axis(axis, len(shape), manifold.ndims)
    if place is None or shape[place] == 0:
        raise ValueError(
            f"frechet_mean: `axis` must be a batch axis of `points` that is not empty; got "
            f"{axis!r} for the shape {shape}, whose last {manifold.ndims} axes hold one point."
        )
    all_weights = ones_for(points, manifold.ndims)
    if weights is not None:
        all_weights = all_weights * _checked_weights(weights, all_weights, place)
    if (mean := manifold._eager_mean(points, all_weights, place)) is None:
        mean = _general_mean(manifold, points, all_weights, place, dtype, weights is not None)
    return manifold.cast_point(mean, native.result_dtype(dtype, mean))


def _general_mean(
    manifold: Manifold, points: Tensor, weights: Tensor, axis: int, dtype: str, may_pad: bool
) -> Tensor:
    points = _checked_points(manifold, points, weights, dtype)
    points, weights = ops.moveaxis(points, axis, 0), ops.moveaxis(weights, axis, 0)
    if may_pad:
        # A true point of weight 0 stays, as the derivative in that weight depends on it.
        is_padding = expand_like(ops.equal(weights, 0), points) & ~manifold.check_each_point(points)
        points = ops.where(is_padding, ops.stop_gradient(max_weight_entry(weights, points)), points)
    return _weighted_mean(manifold, points, weights)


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
    return _weighted_mean(manifold, points, weights)


def _weighted_mean(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    mean = manifold.unchecked()._mean(points, weights / ops.sum(weights, axis=0), iterative_mean)
    if native.is_concrete(mean):
        # A layer passes NaN on, as Keras's do: loss scaling counts on that.
        is_given = ops.all(_is_finite(manifold, points), axis=0)
        raise_if_any(is_given & ~_is_finite(manifold, mean), functools.partial(_failure, manifold))
    return mean


def _failure(manifold: Manifold, index: Index) -> str:
    return (
        f"{manifold!r}: the search for the Fréchet mean{f' {list(index)}' if index else ''} did "
        f"not converge. Its points are too far out or too "
        "ill-conditioned for their dtype, or too far apart for `log`. Use float64, or average "
        "points that lie closer together."
    )


def _is_finite(manifold: Manifold, x: Tensor) -> Tensor:
    return manifold._per_point(every(ops.isfinite(x), manifold.ndims), keepdims=False)


def _checked_points(manifold: Manifold, points: Tensor, weights: Tensor, dtype: str) -> Tensor:
    """`points`, unless one that has weight is not finite or is off the manifold."""
    counts = weights > 0
    points = refuse_where(
        counts & ~_is_finite(manifold, points),
        points,
        lambda index: (
            f"frechet_mean: `points{list(index)}` holds NaN or infinity. Remove it, or give it "
            "the weight 0."
        ),
    )
    is_off = manifold.is_far_off(points, dtype)
    if is_off is None:
        return points
    return refuse_where(counts & is_off, points, functools.partial(manifold.off_message, "points"))


def require_mean(manifold: Manifold, caller: str) -> None:
    """Raise a `NotImplementedError` that names `caller` unless the manifold has `log`."""
    if not manifold.implements("log"):
        raise NotImplementedError(
            f"{caller} needs geodesics, and {manifold!r} has no algorithm for log. Use "
            f"Euclidean({manifold.ndims}) for the space around it, and projx to come back."
        )


def batch_axis(axis: Any, rank: int, ndims: int) -> int | None:
    """`axis` counted from the front, or None unless it is a batch axis of a tensor of `rank`."""
    if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
        return None
    place = int(axis) + rank * (int(axis) < 0)
    return place if 0 <= place < rank - ndims else None


def _checked_weights(weights: Any, batch: Tensor, axis: int) -> Tensor:
    """`weights` with the axes of `batch`, and at most 1. In a trace, a bad one becomes NaN."""
    if is_complex(weights):
        raise ValueError("frechet_mean: `weights` must be real; got complex numbers.")
    weights = native.read(as_tensor(weights, dtype_of(batch), batch))
    given, wanted = shape_of(weights), shape_of(batch)
    if len(given) == 1:
        weights = weights[(*[None] * axis, ..., *[None] * (len(wanted) - axis - 1))]
    sizes = zip(shape_of(weights), wanted, strict=False)
    if len(weights.shape) != len(wanted) or any(b and a not in (None, 1, b) for a, b in sizes):
        raise ValueError(
            f"frechet_mean: `weights` has shape {given}, but needs ({wanted[axis]},), or the "
            f"batch shape of `points`, {wanted}."
        )
    largest = ops.stop_gradient(ops.max(weights, axis=axis, keepdims=True))
    is_bad = (weights < 0) | ~ops.isfinite(weights) | (largest <= 0)
    return refuse_where(
        is_bad,
        weights / largest,
        lambda index: (
            "frechet_mean: `weights` must be finite and non-negative, and not all 0 for one mean; "
            f"got {float(ops.convert_to_numpy(weights)[index])} for `points{list(index)}`."
        ),
    )
