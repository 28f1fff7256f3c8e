"""Weighted Fréchet medians."""

import functools
from typing import Any

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds.hyperbolic._curvature import Curved
from riemkit.manifolds.statistics._centre import Statistic, centre
from riemkit.manifolds.statistics._implicit import (
    MAX_CG_ITERATIONS,
    Equation,
    mean_hessian,
    solve_equation,
)
from riemkit.manifolds.statistics._weiszfeld import (
    View,
    radial_part,
    solve_tangent,
    view_from,
    weiszfeld_descent,
)
from riemkit.numerics._batches import expand_like, max_weight_entry
from riemkit.numerics._scalar import nan_where, nonzero


@native.no_autograph
def frechet_median(
    manifold: Manifold, points: Tensor, weights: Any = None, axis: int = 0
) -> Tensor:
    """The point that minimises the weighted sum of distances to `points`. It resists outliers.

    It is often one of the points, and always so in one dimension. Where all of a segment is least,
    as between the middle two of an even number of collinear points, it is one end. On a circle it
    is the global minimum. Where widely spread points have several minima in more dimensions, as on
    a sphere, it is one of those.

    It is differentiable in the points and the weights. A median that is one of the points moves
    with that point. The derivative is NaN where the points are so nearly collinear that rounding
    hides it, and a second derivative raises `NotImplementedError`.

    Args:
        manifold: A geometry that has `log`.
        points: A batch of points.
        weights: Non-negative numbers, as for `frechet_mean`. A point of weight 0 may be padding.
        axis: The batch axis that holds the sample.

    Returns:
        The medians, in the shape of `points` without `axis`.

    Raises:
        NotImplementedError: If the geometry has no `log`.
        ValueError: As `frechet_mean` does. In a trace, that median is NaN instead.

    Examples:
        >>> from riemkit.manifolds import Euclidean
        >>> corners = [[0.0, 0.0], [2.0, 0.0], [0.0, 2.0], [1e9, 1e9]]
        >>> [round(float(z), 4) for z in frechet_median(Euclidean(1), corners)]
        [1.0, 1.0]
    """
    return centre(Statistic("median", _median), manifold, points, weights, axis)


def _median(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    if manifold.is_builtin and manifold.has_tensor_parameters and isinstance(manifold, Curved):
        manifold = type(manifold)(-manifold._c(points[0])[..., 0])  # In the shape of the medians.
    median = solve_equation(_EQUATION, manifold, points, weights)
    return manifold._aligned(max_weight_entry(weights, points), median)


def _shares(view: View, weights: Tensor) -> Tensor:
    """The weights with which the median is a mean: Weiszfeld's, or those of the points at it."""
    here = expand_like(weights, view.shares) * ops.cast(view.is_here, dtype_of(weights))
    here = here / nonzero(ops.sum(here, axis=0), ~view.is_at_point)
    return ops.where(view.is_at_point, here, view.shares)


def _residual(manifold: Manifold, median: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """`Σ share log(median, x)`, with shares that vary as `w / dist` unless it is at a point."""
    view = view_from(manifold, median, *map(ops.stop_gradient, (points, weights)))
    shares, harmonic = map(ops.stop_gradient, (_shares(view, weights), view.harmonic))
    logs, is_fixed = manifold.log(median, points), view.is_here | view.is_at_point
    directions = logs / nonzero(manifold.norm(median, logs, keepdims=True), is_fixed)
    terms = ops.where(is_fixed, shares * logs, harmonic * expand_like(weights, logs) * directions)
    return ops.sum(terms, axis=0)


def _newton_step(
    manifold: Manifold, g: Tensor, median: Tensor, points: Tensor, weights: Tensor
) -> Tensor:
    """`H⁻¹ g`, or NaN where the Hessian `H` is singular to rounding."""
    view = view_from(manifold, median, points, weights)
    shares = manifold._per_point(_shares(view, weights), keepdims=False)
    of_squares = mean_hessian(manifold, median, points, shares)

    def hessian(u: Tensor) -> Tensor:
        radial = radial_part(manifold, view, u)
        return of_squares(u) - ops.where(view.is_at_point, ops.zeros_like(radial), radial)

    b, eps = manifold.egrad2rgrad(median, g), constant(epsilon(dtype_of(g)), g)
    step = solve_tangent(manifold, median, hessian, b, 8 * eps, MAX_CG_ITERATIONS)
    norm = functools.partial(manifold.norm, median, keepdims=True)
    # The Hessian has an error of a few roundings, which its inverse multiplies.
    return nan_where(norm(hessian(step) - b) + 8 * eps * norm(step) > norm(b) / 16, step)


_EQUATION = Equation("a Fréchet median", weiszfeld_descent, _residual, _newton_step)
