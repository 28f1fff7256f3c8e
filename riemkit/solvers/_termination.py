"""When a problem stops and why, and the default tolerance. It is the same for every method.

The default tolerance must not depend on the units of x or of the cost, so it is measured by a
*probe*: a short step along the negative gradient, over which the change of the gradient gives the
curvature. A gradient is small enough if it would vanish within a far shorter step. A probe in any
other direction would let a stiff or large unknown excuse the gradient of the rest.
"""

import enum
import math
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.numerics._norms import dot, largest, length
from riemkit.solvers._method import Decision, Point, Scale, Trial
from riemkit.solvers._space import Space, finite_or
from riemkit.solvers._tree import select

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


class Status(enum.IntEnum):
    """What the next round does for a problem, or why the problem has ended."""

    STARTING = enum.auto()  # Evaluate the start.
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


def update_progress(old: Progress, point: Point, rounding: Tensor, decision: Decision) -> Progress:
    """The progress after a decision that has left the problem at `point`."""
    iterations = old.iterations + ops.cast(decision.ends_iteration, "int32")
    is_cheaper = point.cost < old.least_cost - rounding
    is_better = is_cheaper | (point.grad_norm < old.least_norm * 0.9375)
    has_gained = decision.accepts & is_better
    failures = select(has_gained, ops.zeros_like(old.failures), old.failures)
    return old._replace(
        iterations=iterations,
        last_progress=select(has_gained, iterations, old.last_progress),
        last_decrease=select(is_cheaper, iterations, old.last_decrease),
        least_cost=select(is_cheaper, point.cost, old.least_cost),
        least_norm=select(is_better, point.grad_norm, old.least_norm),
        failures=failures + ops.cast(decision.has_failed, "int32"),
        met_non_finite=old.met_non_finite & ~has_gained,
        restarts=decision.has_failed,
    )


def status_after_step(
    progress: Progress, point: Point, scale: Scale, decision: Decision, max_iterations: Tensor
) -> Tensor:
    """A given tolerance is tested here. The default holds only where a probe has measured it."""
    has_fallen = point.grad_norm <= ops.maximum(scale.tol, progress.probed_norm / _PROBE_FALL)
    is_old = (progress.tol < 0) & ops.equal(progress.iterations % _PROBE_PERIOD, 0)
    is_due = decision.accepts & (has_fallen | is_old)
    return first_status(
        (point.grad_norm <= progress.tol, Status.TESTING),
        (is_due | decision.has_failed | _has_stalled(progress), Status.PROBING),
        (progress.iterations >= max_iterations, Status.MAX_ITERATIONS),
    )


def status_after_probe(
    progress: Progress, point: Point, scale: Scale, max_iterations: Tensor
) -> Tensor:
    has_stalled = _has_stalled(progress)
    return first_status(
        (point.grad_norm <= scale.tol, Status.TESTING),
        (has_stalled & progress.met_non_finite, Status.NOT_FINITE_DOWNHILL),
        (has_stalled, Status.STALLED),
        (progress.iterations >= max_iterations, Status.MAX_ITERATIONS),
    )


def least_size(x0: Tensor) -> Tensor:
    """A lower bound on the size of x, without which a minimum at 0 would never be reached."""
    return ops.minimum(length(x0), constant(1, x0))


def own_unit(x: Tensor, least: Tensor) -> Tensor:
    """The unit of a small coordinate, as `x` and the `least_size` of the start show it."""
    return ops.minimum(ops.maximum(largest(ops.abs(x)), least), constant(1, x))


def felt_unit(space: Space, x: Tensor, own: Tensor, scale: Scale) -> Tensor:
    """`own`, or up to 1 if it is 0 or the probes had to be longer, as when the cost adds 1 to x."""
    one = ops.ones_like(own)
    excess = finite_or(scale.size / space.size_of(x, ops.maximum(ops.abs(x), own)), 1)
    return select(own > 0, ops.minimum(own * ops.maximum(excess, one), one), one)


def probe_step(space: Space, point: Point, least: Tensor, progress: Progress) -> Tensor:
    """The step of a probe from `point`, where `least` is the `least_size` of the start."""
    x, downhill, is_relaxed = point.x, -point.gradient / point.grad_norm, _is_relaxed(progress)
    # The size of all of x, and of the coordinates that the gradient would change.
    whole = space.size_of(x, x)
    moved = dot(ops.abs(x), ops.abs(downhill)) / dot(downhill, downhill)
    floor = select(whole > least, least * least / whole, least)  # `least` is meant for all of x.
    floor = select(is_relaxed, space.full(1), floor)
    if space.has_units:  # Then a length in coordinates may be far shorter in the metric.
        floor = floor / ops.maximum(length(downhill), space.full(1))
        moved = ops.maximum(moved, space.size_along(x, downhill))
    size = ops.maximum(ops.minimum(whole, moved), floor)
    return downhill * (size * _probe_fraction(space, is_relaxed))


def measure_scale(
    space: Space, point: Point, step: Tensor, probe: Trial, progress: Progress
) -> Scale:
    """The scale at `point`, from the probe at the end of `step`."""
    end, is_relaxed = probe.point.x, _is_relaxed(progress)
    distance = finite_or(space.norm(point.x, step), 0)
    size = distance / _probe_fraction(space, is_relaxed)
    slope_change = finite_or(space.inner(end, probe.step / distance, probe.gradient_change), 0)
    if space.damps_steps:  # As if `damp_step` had not shortened the probe.
        slope_change = finite_or(
            slope_change * ops.square(distance / space.norm(end, probe.step)), 0
        )
    vanishing = slope_change * (_ACCURACY[space.dtype] / _PROBE[space.dtype])
    # The Euclidean gradient may be far larger, if it is normal to the manifold or points at its
    # boundary. Then a share of it remains in the Riemannian one, as rounding.
    accuracy = space.full(_RELAXATION * _ACCURACY[space.dtype])
    share = select(is_relaxed, accuracy, space.full(8 * space.epsilon))
    extent = ops.maximum(ops.maximum(size, length(point.x)), space.full(1))
    default = ops.maximum(vanishing, finite_or(share * point.sensitivity / extent, 0))
    curvature = finite_or(space.norm(end, probe.gradient_change) / distance, 0)
    return Scale(size, curvature, select(progress.tol < 0, default, progress.tol))


def _probe_fraction(space: Space, is_relaxed: Tensor) -> Tensor:
    return _PROBE[space.dtype] * select(is_relaxed, space.full(_RELAXATION), space.full(1))


def _is_relaxed(progress: Progress) -> Tensor:
    """Whether the default tolerance is relaxed: on stalling, or after half a run at one cost."""
    is_level = progress.iterations > 2 * progress.last_decrease + _PATIENCE
    return (progress.tol < 0) & (_has_stalled(progress) | is_level)


def _has_stalled(progress: Progress) -> Tensor:
    """Whether the method has failed again after a restart, or its steps make no progress."""
    idle = progress.iterations - progress.last_progress
    return (progress.failures > 1) | (idle > _PATIENCE + progress.iterations // 4)


def first_status(*cases: tuple[Tensor, Status]) -> Tensor:
    """The status of the first case that holds, or `STEPPING`."""
    zero = ops.zeros_like(cases[0][0], "int32")
    status = zero + int(Status.STEPPING)
    for holds, case in reversed(cases):
        status = select(holds, zero + int(case), status)
    return status
