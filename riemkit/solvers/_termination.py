"""When a problem stops and why, and the default tolerance. It is the same for every method.

The default tolerance must not depend on the units of x or of the cost, so it is measured by a
*probe*: a short step along the negative gradient, over which the change of the gradient gives the
curvature. A gradient is small enough if it would vanish within a far shorter step. A probe in any
other direction would let a stiff or large unknown excuse the gradient of the rest.
"""

import enum
import math
from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.solvers._control import finite_or, select
from riemkit.solvers._objective import Objective, Point, Scale
from riemkit.solvers._space import Space
from riemkit.solvers.methods._method import Step

# As fractions of the size of x: the step within which the gradient must vanish, and the probe. The
# probe is far longer, so that the jump of the gradient at a kink does not pass for curvature.
_ACCURACY = {"float32": 2e-6, "float64": 1e-9}
_PROBE = {"float32": 2.0**-11, "float64": 2.0**-20}
# Once the cost falls no further, both are this many times as long, and the size is at least 1:
# the rounding of a gradient also depends on data that cannot be seen from here.
_RELAXATION = 100.0
# A problem has stalled after this many iterations without progress, plus a quarter of all so far.
_PATIENCE = 15
# A probe is due once the gradient has fallen by this factor, and for the default tolerance also
# after this many iterations.
_PROBE_FALL, _PROBE_PERIOD = 1024, 32
# A problem that needs more Newton steps after its descent is too ill-conditioned for its dtype.
MAX_NEWTON_STEPS = 24


class Status(enum.IntEnum):
    """What the loop does next for a problem, or why the problem has ended."""

    PROBING = enum.auto()  # This always comes between a failure of the method and the end.
    STEPPING = enum.auto()
    TESTING = enum.auto()  # The gradient is small: try to certify a minimum.
    UNCERTIFIED = enum.auto()  # That has failed, and the review must decide.
    CONVERGED = enum.auto()
    MAX_ITERATIONS = enum.auto()
    STALLED = enum.auto()
    NOT_FINITE_DOWNHILL = enum.auto()
    NOT_FINITE_AT_START = enum.auto()
    STOPPED = enum.auto()
    ILL_CONDITIONED = enum.auto()
    INTERRUPTED = enum.auto()
    INFEASIBLE = enum.auto()


class Progress(NamedTuple):
    """What the stopping criteria remember of a run."""

    tol: Tensor  # As given; negative for the default.
    iterations: Tensor
    last_progress: Tensor  # The last iteration that lowered the cost or the gradient norm.
    last_decrease: Tensor  # The last iteration that lowered the cost.
    least_cost: Tensor  # As of `last_decrease`.
    least_norm: Tensor  # As of `last_progress`.
    failures: Tensor  # How often the method has failed since `last_progress`.
    met_non_finite: Tensor  # Whether a trial has not been finite since `last_progress`.
    restarts: Tensor  # Whether the method starts anew after the next probe.
    probed_norm: Tensor  # The gradient norm at the last probe.


def init_progress(space: Space, tol: Tensor) -> Progress:
    zero, high = space.full(0, "int32"), space.full(math.inf)
    no, yes = space.full(False, "bool"), space.full(True, "bool")
    return Progress(space.full(0) + tol, zero, zero, zero, high, high, zero, no, yes, high)


def update_progress(
    old: Progress, point: Point, rounding: Tensor, has_moved: Tensor, step: Step
) -> Progress:
    """The progress after a step that has left the problem at `point`. A failure is no iteration."""
    iterations = select(step.has_failed, old.iterations, old.iterations + 1)
    is_cheaper = point.cost < old.least_cost - rounding
    is_better = is_cheaper | (point.grad_norm < old.least_norm * 0.9375)
    has_gained = has_moved & is_better
    failures = select(has_gained, 0 * old.failures, old.failures)
    return Progress(
        tol=old.tol,
        iterations=iterations,
        last_progress=select(has_gained, iterations, old.last_progress),
        last_decrease=select(is_cheaper, iterations, old.last_decrease),
        least_cost=select(is_cheaper, point.cost, old.least_cost),
        least_norm=select(is_better, point.grad_norm, old.least_norm),
        failures=select(step.has_failed, failures + 1, failures),
        met_non_finite=(old.met_non_finite | step.met_non_finite) & ~has_gained,
        restarts=step.has_failed,
        probed_norm=old.probed_norm,
    )


def status_after_step(
    objective: Objective, progress: Progress, point: Point, has_moved: Tensor, limit: Tensor
) -> Tensor:
    """A given tolerance is tested here. The default holds only where a probe has measured it."""
    norm = point.grad_norm
    has_fallen = (norm <= objective.scale.tol) | (norm <= progress.probed_norm / _PROBE_FALL)
    is_old = (progress.tol < 0) & (progress.iterations % _PROBE_PERIOD < 1)
    is_due = has_moved & (has_fallen | is_old)
    return first_status(
        objective.space,
        (norm <= progress.tol, Status.TESTING),
        (is_due | progress.restarts | _has_stalled(progress), Status.PROBING),
        (progress.iterations >= limit, Status.MAX_ITERATIONS),
    )


def status_after_probe(
    objective: Objective, progress: Progress, point: Point, limit: Tensor
) -> Tensor:
    has_stalled = _has_stalled(progress)
    return first_status(
        objective.space,
        (point.grad_norm <= objective.scale.tol, Status.TESTING),
        (has_stalled & progress.met_non_finite, Status.NOT_FINITE_DOWNHILL),
        (has_stalled, Status.STALLED),
        (progress.iterations >= limit, Status.MAX_ITERATIONS),
    )


def status_without_gradient(space: Space, progress: Progress, step: Step, limit: Tensor) -> Tensor:
    """The method itself says when it has converged."""
    has_stalled = progress.failures > 1
    return first_status(
        space,
        (space.full(False, "bool") | step.has_converged, Status.CONVERGED),
        (has_stalled & progress.met_non_finite, Status.NOT_FINITE_DOWNHILL),
        (has_stalled, Status.STALLED),
        (progress.iterations >= limit, Status.MAX_ITERATIONS),
    )


def scale_without_gradient(space: Space, x: Tensor, least: Tensor, tol: Tensor) -> Scale:
    """The size of `x`, and a tolerance that is a length: by default, a fraction of that size."""
    size = space.xp.maximum(space.size_of(x, x), select(least > 0, least, space.full(1)))
    size = finite_or(size, space.largest(abs(x)))  # A cost with no lower bound leads that far.
    return Scale(size, space.full(0), select(tol < 0, _ACCURACY[space.dtype] * size, tol))


def least_size(space: Space, x0: Tensor) -> Tensor:
    """A lower bound on the size of x, without which a minimum at 0 would never be reached."""
    return space.xp.minimum(space.length(x0), space.full(1))


def own_unit(space: Space, x: Tensor, least: Tensor) -> Tensor:
    """The unit of a small coordinate, as `x` and the `least_size` of the start show it."""
    return space.xp.minimum(space.xp.maximum(space.largest(abs(x)), least), space.full(1))


def felt_unit(space: Space, x: Tensor, own: Tensor, scale: Scale) -> Tensor:
    """`own`, or up to 1 if it is 0 or the probes had to be longer, as when the cost adds 1 to x."""
    xp, one = space.xp, space.full(1)
    excess = finite_or(scale.size / space.size_of(x, xp.maximum(abs(x), own)), one)
    return select(own > 0, xp.minimum(own * xp.maximum(excess, one), one), one)


def measure_scale(objective: Objective, point: Point, least: Tensor, progress: Progress) -> Scale:
    """The scale at `point`, where `least` is the `least_size` of the start."""
    space, xp, is_relaxed = objective.space, objective.space.xp, _is_relaxed(progress)
    downhill = -point.gradient / point.grad_norm
    scale = _probe(objective, point, downhill, least, is_relaxed)
    if objective.is_preconditioned:  # The gradient must vanish as soon along the way it will take.
        way = objective.precondition(point, downhill)
        way = way / space.norm(point.x, way)
        bound = _probe(objective, point, way, least, is_relaxed).tol
        bound = finite_or(bound / space.inner(point.x, way, downhill), scale.tol)
        scale = scale._replace(tol=select(is_relaxed, scale.tol, xp.minimum(scale.tol, bound)))
    return scale._replace(tol=select(progress.tol < 0, scale.tol, progress.tol))


def _probe(
    objective: Objective, point: Point, direction: Tensor, least: Tensor, is_relaxed: Tensor
) -> Scale:
    """The scale along a tangent of norm 1, with the default tolerance."""
    space, xp, zero = objective.space, objective.space.xp, objective.space.full(0)
    fraction = _PROBE[space.dtype] * select(is_relaxed, space.full(_RELAXATION), space.full(1))
    step = direction * (_size_along(space, point.x, direction, least, is_relaxed) * fraction)
    probe = objective.trial(point, step)
    end, distance = probe.point.x, finite_or(space.norm(point.x, step), zero)
    size = distance / fraction
    slope_change = finite_or(space.inner(end, probe.step / distance, probe.gradient_change), zero)
    if space.damps_steps:  # As if `damp_step` had not shortened the probe.
        shortening = distance / space.norm(end, probe.step)
        slope_change = finite_or(slope_change * shortening * shortening, zero)
    vanishing = slope_change * (_ACCURACY[space.dtype] / _PROBE[space.dtype])
    # The Euclidean gradient may be far larger, if it is normal to the manifold or points at its
    # boundary. Then a share of it remains in the Riemannian one, as rounding.
    accuracy = space.full(_RELAXATION * _ACCURACY[space.dtype])
    share = select(is_relaxed, accuracy, space.full(8 * space.epsilon))
    extent = xp.maximum(xp.maximum(size, space.length(point.x)), space.full(1))
    default = xp.maximum(vanishing, finite_or(share * point.sensitivity / extent, zero))
    return Scale(size, finite_or(space.norm(end, probe.gradient_change) / distance, zero), default)


def _size_along(
    space: Space, x: Tensor, direction: Tensor, least: Tensor, is_relaxed: Tensor
) -> Tensor:
    """The lesser of the size of all of x, and that of the coordinates that `direction` changes."""
    xp, whole = space.xp, space.size_of(x, x)
    moved = space.dot(abs(x), abs(direction)) / space.dot(direction, direction)
    floor = select(whole > least, least * least / whole, least)  # `least` is meant for all of x.
    floor = select(is_relaxed, space.full(1), floor)
    if space.has_units:  # Then a length in coordinates may be far shorter in the metric.
        floor = floor / xp.maximum(space.length(direction), space.full(1))
        moved = xp.maximum(moved, space.size_along(x, direction))
    return xp.maximum(xp.minimum(whole, moved), floor)


def _is_relaxed(progress: Progress) -> Tensor:
    """Whether the default tolerance is relaxed: on stalling, or after half a run at one cost."""
    is_level = progress.iterations > 2 * progress.last_decrease + _PATIENCE
    return (progress.tol < 0) & (_has_stalled(progress) | is_level)


def _has_stalled(progress: Progress) -> Tensor:
    """Whether the method has failed again after a restart, or its steps make no progress."""
    idle = progress.iterations - progress.last_progress
    return (progress.failures > 1) | (idle > _PATIENCE + progress.iterations // 4)


def first_status(
    space: Space, *cases: tuple[Tensor, int], default: int = Status.STEPPING
) -> Tensor:
    """The status of the first case that holds, or `default`."""
    status = space.full(int(default), "int32")
    for holds, case in reversed(cases):
        status = select(holds, space.full(int(case), "int32"), status)
    return status
