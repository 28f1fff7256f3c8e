"""The simplex method of Nelder and Mead (1965), in the coordinates of a tangent space."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from riemkit.solvers._control import cond, cond_any, select, while_loop
from riemkit.solvers._objective import Objective, Point
from riemkit.solvers._space import Space
from riemkit.solvers.methods._method import Method, Step, require_between, require_count

Array: TypeAlias = Any

_EDGE = 0.25  # The edges of a new simplex, as a fraction of the size of x.
_DRIFT = 8  # The base point moves once the best vertex is this many such edges away.
_SWEEP = 4  # An iteration has this many reflections for each dimension.
_SMALL = 1000  # A small simplex is this many times as large as the way that the last one went.
_IMBALANCE = 1000  # An edge may change the cost this many times as much as another.
_SAME_PLACE = 8  # A restart has found nothing new within this many tolerances.


class _Chart(NamedTuple):
    """Coordinates `c` for the points `retr(base.x, Σ c[i] axes[i])`. Stacks have a first axis."""

    base: Point
    axes: Array  # Orthogonal tangents.
    lengths: Array  # Theirs in the metric, as a vector of coordinates.
    bounds: Array  # The same for how far each coordinate may go.


class _Simplex(NamedTuple):
    chart: _Chart
    vertices: Array  # A stack of coordinates, the best first.
    costs: Array  # Infinite where the cost is not finite.
    best: Point
    reflections: Array  # So far in this iteration.
    wall_size: Array  # The size that the simplex had when it last met a cost that is not finite.


class _State(NamedTuple):
    simplex: _Simplex
    needs_restart: Array
    restarts: Array
    collapses: Array  # How many in a row have been at this point.
    false_collapses: Array  # How often a restart has left the point of one.
    least_size: Array  # The length of the start as an array, up to 1. It stands in near 0.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NelderMead(Method):
    """The simplex method, for a cost of a few unknowns that has no gradient.

    The cost is only called, with NumPy arrays, or with tensors if it computes with those. It may
    have kinks and steps, and be NaN or infinite away from its minimum.

    The simplex lies in the tangent space at a base point, which follows it. Its coefficients adapt
    to the dimension, as in Gao and Han (2012). An iteration is a sweep of 4 reflections for each
    dimension, each of which takes one or two values of the cost.

    A simplex can collapse where there is no minimum. So once all its vertices are within `tol` of
    the best one, the method starts again from there, with a larger simplex that is turned another
    way. It has converged when such restarts find nothing lower. That is evidence and no proof: a
    sharp ridge in ten or more dimensions can stop every simplex.

    Args:
        initial_size: The length of the edges of a new simplex. The default follows the size of
            the point, and is shorter along coordinates that are small and sensitive.
        restarts: How many restarts in a row must find nothing. Each that has found something
            adds two, up to twice the dimension.
        max_dimension: A problem of a higher dimension is refused. The work grows at least as the
            square of the dimension, and the method is seldom of use beyond 30.

    Examples:
        >>> from riemkit import minimize
        >>> from riemkit.manifolds import Sphere
        >>> result = minimize(lambda x: abs(x - [0.6, 0.8]).sum(), [1, 0], Sphere(), NelderMead())
        >>> result.converged, result.x.astype(float).round(4).tolist()
        (True, [0.6, 0.8])
    """

    initial_size: float | None = None
    restarts: int = 2
    max_dimension: int = 100
    uses_gradient = False

    def __post_init__(self) -> None:
        if self.initial_size is not None:
            require_between(self, "initial_size", 0, 2.0**127)
        require_count(self, "restarts")
        require_count(self, "max_dimension")

    def init(self, objective: Objective, point: Point) -> _State:
        """An empty simplex, so that nothing is evaluated before the first iteration."""
        space = objective.space
        dim, zero, count = self._dimension(space), space.full(0), space.full(0, "int32")
        origin = np.zeros((*space.batch, dim), space.dtype)
        chart = _Chart(point, space.zeros(dim, point.x), origin, origin)
        stacks = space.zeros(dim + 1, origin), space.zeros(dim + 1, zero)
        simplex = _Simplex(chart, *stacks, point, count, zero)
        least = np.minimum(space.length(point.x), 1)
        least = select(least > 0, least, space.full(1))
        return _State(simplex, space.full(True, "bool"), count, count, count, least)

    def step(self, objective: Objective, point: Point, state: _State) -> Step:
        """Restart if that is due, reflect for a sweep, and judge a simplex that has collapsed."""
        space, dim = objective.space, len(state.simplex.chart.axes)
        if not dim:
            return Step(point, state, has_converged=True)
        starting = objective._replace(active=objective.active & state.needs_restart)
        state = cond_any(starting.active, lambda: self._restart(starting, point, state), state)

        def goes_on(simplex: _Simplex) -> Array:
            has_ended = _has_collapsed(objective, simplex) | _has_drifted(space, simplex)
            return (simplex.reflections < _SWEEP * dim) & ~has_ended

        def reflect(simplex: _Simplex) -> _Simplex:
            active = objective.active & goes_on(simplex) if space.batch else objective.active
            return _reflect(objective._replace(active=active), simplex)

        simplex = state.simplex._replace(reflections=space.full(0, "int32"))
        state = state._replace(simplex=objective.while_loop(goes_on, reflect, simplex))
        return self._judge(objective, state)

    def _judge(self, objective: Objective, state: _State) -> Step:
        """Count the restarts that find nothing, and say whether there have been enough."""
        space, simplex, near = objective.space, state.simplex, _SAME_PLACE * objective.scale.tol
        has_collapsed = _has_collapsed(objective, simplex)
        has_ended = has_collapsed | _has_drifted(space, simplex)
        base, offset = simplex.chart.base, simplex.vertices[0] * simplex.chart.lengths
        is_level = simplex.best.cost >= base.cost - objective.rounding_error(base)
        has_found = has_ended & ~is_level & (space.length(offset) > near)
        collapses = state.collapses * ~has_found + has_collapsed
        false_collapses = state.false_collapses + (has_found & (state.collapses > 0))
        needed = self.restarts + 2 * np.minimum(false_collapses, len(simplex.chart.axes))
        is_done = collapses > needed
        # A simplex that is pressed against a wall flattens, and cannot follow it to the minimum.
        is_overflowing = space.largest(abs(simplex.best.x)) > np.finfo(space.dtype).max / 4
        is_at_wall = is_done & ((simplex.wall_size <= near) | is_overflowing)
        state = state._replace(
            needs_restart=has_ended, collapses=collapses, false_collapses=false_collapses
        )
        return Step(simplex.best, state, is_at_wall, is_at_wall, is_done & ~is_at_wall)

    def _dimension(self, space: Space) -> int:
        """The dimension of one problem. It raises if that is too high."""
        # The dimension of a user's manifold takes size² operations to find.
        is_vast = not space.is_builtin and space.size > 32 * self.max_dimension
        if is_vast or (dim := space.manifold.dim(space.size)) > self.max_dimension:
            found = f"{space.size} unknowns" if is_vast else f"the dimension {dim}"
            raise ValueError(
                f"NelderMead is for problems of a dimension up to {self.max_dimension}; this one "
                f"has {found}. Use a method with a gradient, which `grad` can give for a cost in "
                "NumPy, or raise `max_dimension`."
            )
        return dim

    def _restart(self, objective: Objective, point: Point, state: _State) -> _State:
        """A simplex with a corner at `point`, and orthogonal edges in pseudorandom directions."""
        space = objective.space
        chart = _make_chart(objective, point, state.least_size, self.initial_size)
        dim, vertices = len(chart.axes), np.zeros_like(state.simplex.vertices)
        for problem, count in enumerate(np.ravel(state.restarts)):
            vertices.reshape(dim + 1, -1, dim)[1:, problem] = _rotation(dim, count)
        # On a sharp ridge a small simplex gets further, in less time. Every fourth is large.
        moved, tol = space.length(state.simplex.vertices[0]), objective.scale.tol
        small = _SMALL * np.maximum(moved, 10 * tol / space.largest(chart.lengths))
        is_small = (state.collapses > 0) & (state.restarts % 4 > 0) & (small < 1)
        vertices = select(is_small, small * vertices, vertices)
        simplex = state.simplex._replace(chart=chart, best=point, wall_size=space.full(math.inf))
        simplex = _with_vertices(objective, simplex, vertices, point.cost)
        return state._replace(simplex=simplex, restarts=state.restarts + 1)


def _rotation(dim: int, seed: int) -> Array:
    """A pseudorandom orthogonal matrix."""
    q, r = np.linalg.qr(np.random.default_rng(seed).standard_normal((dim, dim)))
    return q * np.sign(np.diag(r))


def _reflect(objective: Objective, simplex: _Simplex) -> _Simplex:
    """Replace the worst vertex with a point on its line through the centroid, or else shrink."""
    space, (_, vertices, costs, *_) = objective.space, simplex
    n, centroid = max(len(vertices) - 1, 2), vertices[:-1].sum(axis=0) / (len(vertices) - 1)
    expansion, contraction, shrinkage = 1 + 2 / n, 0.75 - 0.5 / n, 1 - 1 / n
    away = centroid - vertices[-1]
    simplex, reflected = _evaluate(objective, simplex, centroid + away)

    expands, contracts = reflected < costs[0], reflected >= costs[-2]
    inner = select(reflected < costs[-1], contraction * away, -contraction * away)
    other = centroid + select(expands, expansion * away, inner)
    again = objective._replace(active=objective.active & (expands | contracts))
    simplex, cost = cond_any(
        again.active, lambda: _evaluate(again, simplex, other), (simplex, space.full(math.inf))
    )
    is_better = cost < np.minimum(reflected, costs[-1])
    vertex, cost = select(is_better, (other, cost), (centroid + away, reflected))

    simplex = simplex._replace(reflections=simplex.reflections + 1)
    replaced = _sorted(
        simplex, np.concatenate([vertices[:-1], vertex[None]]), np.append(costs[:-1], [cost], 0)
    )
    shrinking = objective._replace(active=objective.active & contracts & ~is_better)

    def shrink() -> _Simplex:
        shrunk = vertices[0] + shrinkage * (vertices - vertices[0])
        return _with_vertices(shrinking, simplex, shrunk, costs[0])

    return cond_any(shrinking.active, shrink, replaced)


def _evaluate(objective: Objective, simplex: _Simplex, vertex: Array) -> tuple[_Simplex, Array]:
    """The cost at these coordinates, and the simplex with a note of what was found there."""
    space, chart = objective.space, simplex.chart
    end = objective.trial(chart.base, np.einsum("...i,i...j->...j", vertex, chart.axes)).point
    is_finite = np.isfinite(end.cost)
    cost = select(is_finite, end.cost, space.full(math.inf))
    distance = space.length((vertex - simplex.vertices[0]) * chart.lengths)
    wall_size = select(is_finite, simplex.wall_size, distance)
    best = select(cost < simplex.best.cost, end, simplex.best)
    return simplex._replace(best=best, wall_size=wall_size), cost


def _with_vertices(
    objective: Objective, simplex: _Simplex, vertices: Array, first_cost: Array
) -> _Simplex:
    """The simplex with new vertices, of which only the first has a known cost."""
    simplex, costs = simplex._replace(vertices=vertices), [first_cost]
    for vertex in vertices[1:]:
        simplex, cost = _evaluate(objective, simplex, vertex)
        costs.append(cost)
    return _sorted(simplex, vertices, np.stack(costs))


def _sorted(simplex: _Simplex, vertices: Array, costs: Array) -> _Simplex:
    """The simplex with these vertices in order. Of two that tie, the older comes first."""
    order = np.argsort(costs, axis=0, kind="stable")
    if costs.ndim == 1:
        return simplex._replace(vertices=vertices[order], costs=costs[order])
    vertices, costs = (np.take_along_axis(stack, order, 0) for stack in (vertices, costs))
    return simplex._replace(vertices=vertices, costs=costs)


def _has_collapsed(objective: Objective, simplex: _Simplex) -> Array:
    """Whether all vertices are within `tol` of the best, even if each axis were the longest."""
    space = objective.space
    return _size(space, simplex) * space.largest(simplex.chart.lengths) <= objective.scale.tol


def _has_drifted(space: Space, simplex: _Simplex) -> Array:
    """Whether it is so far from the base that the chart is warped, or rounding stops it."""
    offset, dim = abs(simplex.vertices[0]), len(simplex.chart.axes)
    rounding = 4 * dim**1.5 * space.epsilon * space.largest(offset)
    return (space.largest(offset - simplex.chart.bounds) > 0) | (_size(space, simplex) < rounding)


def _size(space: Space, simplex: _Simplex) -> Array:
    """The longest edge from the best vertex, in coordinates."""
    edges = simplex.vertices[1:] - simplex.vertices[0]
    return np.sqrt(space.dot(edges, edges).max(axis=0))


def _make_chart(objective: Objective, base: Point, least: Array, length: float | None) -> _Chart:
    """A chart whose axes have this length, or else lengths that suit the units of the problem."""
    space, x = objective.space, base.x
    basis = space.tangent_basis(x)
    extent = _EDGE * np.clip(space.length(x), least, np.finfo(space.dtype).max)
    longest = np.stack([_straight_length(space, x, axis, extent) for axis in basis])
    if length is None:
        lengths = _balanced_lengths(objective, base, basis, longest)
    else:
        lengths = np.full_like(longest, length)
    bounds = _DRIFT * np.maximum(longest / lengths, 1)
    axes = basis * lengths.reshape(len(basis), *space.batch, 1)
    return _Chart(base, axes, *(s.T.reshape(*space.batch, len(basis)) for s in (lengths, bounds)))


def _straight_length(space: Space, x: Array, axis: Array, extent: Array) -> Array:
    """The length of a step along `axis` that changes x by `extent`, or less if `retr` bends it."""

    def bends(length: Array) -> Array:
        step = length * axis
        bend = space.retr_transp(x, np.stack([step, step]))[0] - x - step
        is_tiny = space.dot(abs(step), abs(step) - 64 * space.epsilon * abs(x)) <= 0
        is_straight = space.length(bend * (axis != 0)) <= space.length(step) / 4
        return np.isfinite(length) & ~is_straight & ~is_tiny

    return while_loop(bends, lambda length: length / 4, extent / space.length(axis))


def _balanced_lengths(objective: Objective, base: Point, basis: Array, longest: Array) -> Array:
    """Lengths along which the cost changes by amounts that are alike, within the size of x."""
    space, x = objective.space, base.x

    def change(axis: Array, length: Array) -> Array:
        return abs(objective.trial(base, length * axis).point.cost - base.cost)

    changes = np.stack(list(map(change, basis, longest)))
    # The size of the coordinates that each axis changes. The largest sets the standard.
    own = _EDGE * space.dot(abs(basis), abs(x)) / space.dot(basis, basis)
    standard = np.take_along_axis(changes, np.argmax(own / longest, axis=0)[None], 0)[0]
    rounding = objective.rounding_error(base)

    def balanced(axis: Array, length: Array, first: Array, own: Array) -> Array:
        def is_too_long(trial: tuple[Array, Array]) -> Array:
            is_steep = (trial[1] > _IMBALANCE * np.maximum(standard, rounding)) | np.isnan(trial[1])
            return is_steep & (trial[0] > 8 * np.maximum(own, space.epsilon**2 * length))

        length = objective.while_loop(
            is_too_long, lambda trial: (trial[0] / 8, change(axis, trial[0] / 8)), (length, first)
        )[0]
        # A tiny x whose change the cost does not feel may be meant as 0, and so has no unit.
        is_unfelt = (first <= rounding) & (space.length(x) < 1)
        return cond(
            is_unfelt, lambda: _straight_length(space, x, axis, space.full(_EDGE)), lambda: length
        )

    return np.stack(list(map(balanced, basis, longest, changes, own)))
