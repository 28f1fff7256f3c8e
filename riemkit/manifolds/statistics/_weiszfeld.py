"""The search for the Fréchet median: Weiszfeld's step, corrected to Newton's in a trust region.

The cost `Σ w dist` has a kink at each point, where the median often lies. So the search also tries
the point that is nearest to it. That is the median if the others pull on it by no more than its
weight, as in Vardi and Zhang, "The multivariate L1-median and associated data depth" (2000).
"""

import functools
import math
from typing import Any, NamedTuple

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.statistics._karcher import generic_direction
from riemkit.numerics._batches import expand_like, masked, max_weight_entry, weighted_sum
from riemkit.numerics._circle import median_scores
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import every, range_scale, total
from riemkit.numerics._scalar import nan_where, nonzero
from riemkit.numerics.linalg._krylov import conjugate_gradient

_MAX_ITERATIONS, _ANCHORS = 500, 8
_CG_ITERATIONS = 8  # All but one of the eigenvalues of the flat Hessian are within a factor of 2.
# The largest gradient that is put down to the rounding of `log`, when no step lowers the cost.
_NOISE = 1 / 256
# A second descent starts this fraction of the points' spread aside. For so many iterations it
# tries no point, as that would bring it back.
_PERTURBATION, _ITERATIONS_ASIDE = 1 / 32, 6


class View(NamedTuple):
    """The points as seen from one place. Numbers keep the axes of a point."""

    place: Tensor
    distances: Tensor
    directions: Tensor  # Unit tangents, and 0 for the points that are here.
    is_here: Tensor  # For each point, whether only rounding parts it from the place.
    shares: Tensor  # Weiszfeld's weights, `w / dist` over their sum; 0 for the points here.
    harmonic: Tensor  # The inverse of that sum.
    pull: Tensor  # Σ w direction.
    slope: Tensor  # The steepest descent of the cost: the length of `pull`, less the weight here.
    is_at_point: Tensor
    resolution: Tensor


class _State(NamedTuple):
    view: View
    radius: Tensor  # Of the trust region.
    stiffness: Tensor  # The ratio of the true Hessian to that of flat space, along the last step.
    is_tried: Tensor  # For each point.
    has_jumped: Tensor  # Whether the last iteration tried a point.


def view_from(manifold: Manifold, place: Tensor, points: Tensor, weights: Tensor) -> View:
    """The `View` from `place`, of points along the first axis whose weights sum to 1."""
    logs, weights = manifold.log(place, points), expand_like(weights, points)
    distances = manifold.norm(place, logs, keepdims=True)
    resolution = manifold._mean_resolution(place) / 4
    resolution = ops.where(resolution > 0, resolution, ops.zeros_like(resolution))
    is_here = every(ops.equal(points, place), manifold.ndims) | (distances <= resolution)
    zeros = ops.zeros_like(distances)
    inverses = ops.where(is_here, zeros, 1 / nonzero(distances, is_here))
    directions, stiffness = inverses * logs, ops.sum(weights * inverses, axis=0)
    harmonic = 1 / nonzero(stiffness, ops.equal(stiffness, 0))
    pull = ops.sum(weights * directions, axis=0)
    weight_here = ops.sum(ops.where(is_here, weights + zeros, zeros), axis=0)
    slope = manifold.norm(place, pull, keepdims=True) - weight_here
    shares = weights * inverses * harmonic
    return View(
        place,
        distances,
        directions,
        is_here,
        shares,
        harmonic,
        pull,
        slope,
        weight_here > 0,
        resolution,
    )


def radial_part(manifold: Manifold, view: View, u: Tensor) -> Tensor:
    """`Σ share ⟨direction, u⟩ direction`: what the Hessian of `dist` lacks, beside `dist²`."""
    along = manifold.inner(view.place, view.directions, u, keepdims=True)
    return ops.sum(view.shares * along * view.directions, axis=0)


def solve_tangent(
    manifold: Manifold, x: Tensor, hessian: Linear, b: Tensor, tolerance: Tensor, iterations: int
) -> Tensor:
    """`hessian⁻¹ b` by conjugate gradients, which stop at a direction that is flat to rounding."""
    size = manifold.norm(x, b, keepdims=True)
    b = b / nonzero(size, ops.equal(size, 0))
    scale = range_scale(b, manifold.ndims)  # Neither the entries nor the norm may leave the range.

    def inner(u: Tensor, v: Tensor) -> Tensor:
        return manifold.inner(x, u / scale, v / scale, keepdims=True)

    least = constant(2 * epsilon(dtype_of(b)), b)
    return (size / scale) * conjugate_gradient(
        hessian,
        b * scale,
        tolerance,
        iterations,
        ndims=manifold.ndims,
        inner=inner,
        least_curvature=least,
    )


def weiszfeld_descent(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """The median of `points` over their first axis, or NaN where the descent has not reached it.

    A descent may end early at a saddle, opposite a point, or among points that are a few roundings
    apart. So where the points are widely spread, or the end is not flat, a second descent starts a
    little aside, and the lower end counts.
    """
    shape, heaviest = manifold._point_shape(points), max_weight_entry(weights, points)
    if manifold.is_builtin and manifold._point_dim(shape) == 1:
        return _median_on_curve(manifold, heaviest, points, weights)
    guess = manifold._mean_guess(points, weights)
    start = ops.where(manifold.check_each_point(guess), guess, heaviest)
    radius, false = manifold._convexity_radius(shape), total(start, manifold.ndims) > math.inf
    eps = constant(epsilon(dtype_of(points)), points)

    def descend(count: Tensor, is_due: Tensor, start: Tensor, best: Tensor, least: Tensor) -> Any:
        end, view = _descend(manifold, start, is_due, count * _ITERATIONS_ASIDE, points, weights)
        cost = weighted_sum(weights, view.distances)
        is_lower = is_due & (cost < least * (1 - 16 * eps))
        is_lower = is_lower & every(ops.isfinite(end), manifold.ndims)
        is_far = (view.distances > constant(radius, cost)) & expand_like(weights > 0, points)
        is_wide, length = ops.any(is_far, axis=0), _PERTURBATION * _spread(view, weights)
        pull = weighted_sum(weights, masked(view.directions, view.distances > length, 0 * start))
        pull = pull / manifold.norm(view.place, pull, keepdims=True)
        is_pulled = ~is_wide & every(ops.isfinite(pull), manifold.ndims)
        aside = length * ops.where(is_pulled, pull, generic_direction(manifold, view.place))
        return (
            count + 1,
            is_wide | (view.slope > ops.sqrt(eps)),
            _move(manifold, view.place, aside),
            ops.where(is_lower, end, best),
            ops.where(is_lower, cost, least),
        )

    infinite = ops.cast(false, dtype_of(start)) + math.inf
    first = native.full((), 0, start, "int32"), ~false, start, start + math.nan, infinite
    *_, best, _ = ops.while_loop(
        lambda count, is_due, *_: (count < 2) & ops.any(is_due), descend, first
    )
    return best


def _median_on_curve(manifold: Manifold, anchor: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """On a line or a circle one of the points is a global median, and sorting finds it."""

    def from_anchor(count: Tensor, _: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        places = manifold.to_coordinates(anchor, manifold.log(anchor, points))[..., 0]
        ends = max_weight_entry(-places, points), max_weight_entry(places, points)
        median = max_weight_entry(median_scores(places, weights, manifold.dist(*ends)), points)
        has_failed = ops.any(ops.isnan(places + weights), axis=0)
        median = nan_where(expand_like(has_failed, median), median)
        return count + 1, ops.any(ops.abs(median - anchor) > 0), median

    # From an outlier the other points may round to one place, so the result is the next anchor.
    first = native.full((), 0, anchor, "int32"), native.full((), True, anchor, "bool"), anchor
    return ops.while_loop(lambda count, moved, _: (count < _ANCHORS) & moved, from_anchor, first)[2]


def _descend(
    manifold: Manifold, start: Tensor, is_due: Tensor, wait: Any, points: Tensor, weights: Tensor
) -> tuple[Tensor, View]:
    """The end, or NaN, and the view from there. No point is tried for `wait` iterations."""
    flat = constant(8 * epsilon(dtype_of(start)), start)
    with memoizing(True):
        view = view_from(manifold, start, points, weights)
    is_tried = view.distances < 0
    first = _State(view, _spread(view, weights), ops.ones_like(view.slope), is_tried, is_due)

    def is_stalled(state: _State) -> Tensor:
        least = ops.maximum(state.view.resolution / 4, flat / 8 * state.view.harmonic)
        return ~((state.view.slope > flat) & (state.radius > least))

    def iterate(iteration: Tensor, is_active: Tensor, old: _State) -> tuple[Tensor, Tensor, _State]:
        may_jump = is_stalled(old) | (~old.has_jumped & (iteration >= wait))
        state = _choose(is_active, _advance(manifold, old, may_jump, points, weights), old)
        is_done = is_stalled(state) & ~ops.any(_untried_nearest(state, weights), axis=0)
        return iteration + 1, is_active & ~is_done, state

    _, ran_out, last = ops.while_loop(
        lambda iteration, is_active, _: (iteration < _MAX_ITERATIONS) & ops.any(is_active),
        iterate,
        (native.full((), 0, start, "int32"), is_due, first),
    )
    view = last.view
    # One rounding of the place turns each direction by its length over that point's distance.
    rounding = 4 * manifold._mean_resolution(view.place) / view.harmonic
    noise = ops.where(ran_out, ops.sqrt(flat / 8), constant(_NOISE, start))
    has_converged = (view.slope <= flat) | (view.slope <= noise + rounding)
    return nan_where(~has_converged, view.place), view


@memoizing(True)
def _advance(
    manifold: Manifold, state: _State, may_jump: Tensor, points: Tensor, weights: Tensor
) -> _State:
    """Try the nearest point if it is new, and else a step. Stay, unless that lowers the cost."""
    old, eps = state.view, constant(epsilon(dtype_of(points)), points)
    is_nearest = _untried_nearest(state, weights)
    jumps = may_jump & ops.any(is_nearest, axis=0)
    target = max_weight_entry(ops.cast(is_nearest, dtype_of(points)), points)
    step = _newton_step(manifold, state)
    new = view_from(
        manifold, ops.where(jumps, target, _move(manifold, old.place, step)), points, weights
    )

    forth, back = manifold.log(old.place, new.place), manifold.log(new.place, old.place)
    length = manifold.norm(old.place, forth, keepdims=True)
    forth, back = (u / nonzero(length, ops.equal(length, 0)) for u in (forth, back))
    # How fast each distance falls at the two ends of the step. For a far point their average is
    # more accurate than the difference of the distances, which an outlier would swamp.
    before = manifold.inner(old.place, old.directions, forth, keepdims=True)
    after = -manifold.inner(new.place, new.directions, back, keepdims=True)
    is_far = length < ops.power(eps, constant(1 / 3, eps)) * old.distances
    falls = ops.where(is_far, (before + after) / 2 * length, old.distances - new.distances)
    fall = weighted_sum(weights, falls)
    # A point wins a tie, as between the middle two of collinear points.
    is_lower = fall > ops.where(jumps, -64 * eps, 2 * eps) * length
    accepts = (is_lower | (jumps & ops.isnan(old.slope))) & ~ops.isnan(new.slope)

    in_flat_space = ops.sum(old.shares * (1 - before * before), axis=0) * length / old.harmonic
    ratio = weighted_sum(weights, before - after) / in_flat_space
    ratio = ops.minimum(ops.maximum(ratio, state.stiffness / 4), 4 * state.stiffness)
    is_smooth = ~(jumps | old.is_at_point | new.is_at_point) & (in_flat_space > 16 * eps)
    is_smooth = is_smooth & (length > 16 * old.resolution)
    tried = ops.minimum(state.radius, manifold.norm(old.place, step, keepdims=True))
    # A fall that may be rounding must not keep the search going.
    grown = ops.where(fall > 64 * eps * length, 4 * state.radius, state.radius / 2)
    spread = _spread(new, weights)
    return _State(
        _choose(accepts, new, old),
        ops.where(
            accepts,
            ops.where(jumps, spread, ops.minimum(grown, spread)),
            ops.where(jumps, state.radius, tried / 4),
        ),
        ops.where(is_smooth & ~ops.isnan(ratio), ratio, state.stiffness),
        state.is_tried | (jumps & (is_nearest | new.is_here)),
        jumps,
    )


def _newton_step(manifold: Manifold, state: _State) -> Tensor:
    """Newton's step for the flat Hessian, damped to the radius. From a point, the steepest one."""
    view, eps = state.view, constant(epsilon(dtype_of(state.radius)), state.radius)
    stiffness = ops.where(view.is_at_point, ops.zeros_like(state.stiffness), state.stiffness)
    size = manifold.norm(view.place, view.pull, keepdims=True)
    damping = size * view.harmonic / state.radius + 4 * eps * stiffness

    def hessian(u: Tensor) -> Tensor:  # In units of the sum of Weiszfeld's weights.
        return stiffness * (u - radial_part(manifold, view, u)) + damping * u

    with memoizing(False):
        u = solve_tangent(manifold, view.place, hessian, view.pull, ops.sqrt(eps), _CG_ITERATIONS)
    step = manifold.proju(view.place, view.harmonic * u)
    return ops.where(ops.isfinite(step), step, ops.zeros_like(step))


def _move(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    return manifold.exp(x, u) if manifold.implements("exp") else manifold.retr(x, u)


def _untried_nearest(state: _State, weights: Tensor) -> Tensor:
    """A mask of the first of the nearest points that have weight, unless it has been tried."""
    distances = state.view.distances
    counts = expand_like(weights > 0, distances)
    distances = ops.where(counts, distances, constant(math.inf, distances))
    is_nearest = counts & ~(distances > ops.min(distances, axis=0))
    is_first = ops.equal(ops.cumsum(ops.cast(is_nearest, "int32"), axis=0), 1)
    return is_nearest & is_first & ~state.is_tried


def _spread(view: View, weights: Tensor) -> Tensor:
    """The geometric mean of the distances to the other points, which outliers hardly change."""
    weights = expand_like(weights, view.distances) * ops.cast(~view.is_here, dtype_of(weights))
    others = ops.sum(weights, axis=0)
    logs = ops.sum(weights * ops.log(nonzero(view.distances, view.is_here)), axis=0)
    return ops.where(others > 0, ops.exp(logs / nonzero(others, others <= 0)), others)


def _choose(condition: Tensor, new: Any, old: Any) -> Any:
    return keras.tree.map_structure(functools.partial(ops.where, condition), new, old)
