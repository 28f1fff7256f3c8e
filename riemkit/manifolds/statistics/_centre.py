"""What the Fréchet mean and median share: their arguments, padding and errors."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.manifolds._manifold import Manifold, as_manifold
from riemkit.manifolds._symbolic import is_symbolic
from riemkit.manifolds._validation import complex_as_pairs, convert, shape_of
from riemkit.numerics._batches import expand_like, max_weight_entry, ones_for
from riemkit.numerics._complex import as_complex, is_complex
from riemkit.numerics._norms import every
from riemkit.numerics._refusal import Index, raise_if_any, refuse_where


class Statistic(NamedTuple):
    """A kind of centre.

    Attributes:
        name: "mean" or "median".
        compute: From an unchecked manifold, points along the first axis, and weights that sum to 1.
        fast_route: From the manifold, the points, the weights and the axis, to the centre or None.
        in_a_model: The advice for a call on symbolic tensors.
    """

    name: str
    compute: Callable[[Manifold, Tensor, Tensor], Tensor]
    fast_route: Callable[..., Tensor | None] = lambda *_: None
    in_a_model: str = "Make the call in a layer."


def centre(
    statistic: Statistic, manifold: Manifold, points: Tensor, weights: Any, axis: int
) -> Tensor:
    """`frechet_mean` or `frechet_median`, with their arguments."""
    caller = f"frechet_{statistic.name}"
    manifold = as_manifold(manifold, constant=False)
    require_mean(manifold, caller)
    if is_symbolic([points, weights]):
        raise TypeError(f"{caller} cannot be a node of a model. {statistic.in_a_model}")
    if pairs := complex_as_pairs(manifold, {"points": points}, "p"):
        from_end = isinstance(axis, numbers.Integral) and axis < 0
        return as_complex(
            centre(statistic, manifold, pairs["points"], weights, axis - 1 if from_end else axis)
        )
    (points,), dtype = convert(manifold, {"points": points}, "p")
    shape = shape_of(points)
    manifold.require_shape(shape, "`points`")
    place = batch_axis(axis, len(shape), manifold.ndims)
    if place is None or shape[place] == 0:
        raise ValueError(
            f"{caller}: `axis` must be a batch axis of `points` that is not empty; got "
            f"{axis!r} for the shape {shape}, whose last {manifold.ndims} axes hold one point."
        )
    all_weights = ones_for(points, manifold.ndims)
    if weights is not None:
        all_weights = all_weights * _checked_weights(caller, weights, all_weights, place)
    if (found := statistic.fast_route(manifold, points, all_weights, place)) is None:
        found = _general_centre(
            statistic, manifold, points, all_weights, place, dtype, weights is not None
        )
    return manifold.cast_point(found, native.result_dtype(dtype, found))


def _general_centre(
    statistic: Statistic,
    manifold: Manifold,
    points: Tensor,
    weights: Tensor,
    axis: int,
    dtype: str,
    may_pad: bool,
) -> Tensor:
    points = _checked_points(f"frechet_{statistic.name}", manifold, points, weights, dtype)
    points, weights = ops.moveaxis(points, axis, 0), ops.moveaxis(weights, axis, 0)
    if may_pad:
        # A true point of weight 0 stays, as the derivative in that weight depends on it.
        is_padding = expand_like(ops.equal(weights, 0), points) & ~manifold.check_each_point(points)
        points = ops.where(is_padding, ops.stop_gradient(max_weight_entry(weights, points)), points)
    return weighted_centre(statistic, manifold, points, weights)


def weighted_centre(
    statistic: Statistic, manifold: Manifold, points: Tensor, weights: Tensor
) -> Tensor:
    """The centre over the first axis. An eager call raises if the search for it has failed."""
    found = statistic.compute(manifold.unchecked(), points, weights / ops.sum(weights, axis=0))
    if native.is_concrete(found):
        # A layer passes NaN on, as Keras's do: loss scaling counts on that.
        is_given = ops.all(_is_finite(manifold, points), axis=0)
        failure = functools.partial(_failure, statistic.name, manifold)
        raise_if_any(is_given & ~_is_finite(manifold, found), failure)
    return found


def _failure(name: str, manifold: Manifold, index: Index) -> str:
    return (
        f"{manifold!r}: the search for the Fréchet {name}{f' {list(index)}' if index else ''} did "
        f"not converge. Its points are too far out or too "
        "ill-conditioned for their dtype, or too far apart for `log`. Use float64, or average "
        "points that lie closer together."
    )


def _is_finite(manifold: Manifold, x: Tensor) -> Tensor:
    return manifold._per_point(every(ops.isfinite(x), manifold.ndims), keepdims=False)


def _checked_points(
    caller: str, manifold: Manifold, points: Tensor, weights: Tensor, dtype: str
) -> Tensor:
    """`points`, unless one that has weight is not finite or is off the manifold."""
    counts = weights > 0
    points = refuse_where(
        counts & ~_is_finite(manifold, points),
        points,
        lambda index: (
            f"{caller}: `points{list(index)}` holds NaN or infinity. Remove it, or give it "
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


def _checked_weights(caller: str, weights: Any, batch: Tensor, axis: int) -> Tensor:
    """`weights` with the axes of `batch`, and at most 1. In a trace, a bad one becomes NaN."""
    if is_complex(weights):
        raise ValueError(f"{caller}: `weights` must be real; got complex numbers.")
    weights = native.read(as_tensor(weights, dtype_of(batch), batch))
    given, wanted = shape_of(weights), shape_of(batch)
    if len(given) == 1:
        weights = weights[(*[None] * axis, ..., *[None] * (len(wanted) - axis - 1))]
    sizes = zip(shape_of(weights), wanted, strict=False)
    if len(weights.shape) != len(wanted) or any(b and a not in (None, 1, b) for a, b in sizes):
        raise ValueError(
            f"{caller}: `weights` has shape {given}, but needs ({wanted[axis]},), or the "
            f"batch shape of `points`, {wanted}."
        )
    largest = ops.stop_gradient(ops.max(weights, axis=axis, keepdims=True))
    is_bad = (weights < 0) | ~ops.isfinite(weights) | (largest <= 0)
    return refuse_where(
        is_bad,
        weights / largest,
        lambda index: (
            f"{caller}: `weights` must be finite and non-negative, and not all 0 along `axis`; "
            f"got {float(ops.convert_to_numpy(weights)[index])} for `points{list(index)}`."
        ),
    )
