"""When a problem stops, and why. It is the same for every method."""

import enum
import math
from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers._batch import select
from riemkit.solvers._method import Point, Scale, Verdict
from riemkit.solvers._space import Space

# A problem is spent after this many iterations without progress, and a quarter of all it has had.
_PATIENCE = 15
# The scale is measured again once the gradient has fallen by this factor, and for the default
# tolerance also at this period.
_OUTDATED, _PERIOD = 1024, 32


class Status(enum.IntEnum):
    """What the next round does for a problem, or why it has ended."""

    BEGINNING = enum.auto()  # Evaluate the start.
    SCALING = enum.auto()  # Probe. This always comes between a setback and the end.
    STEPPING = enum.auto()
    CONVERGED = enum.auto()
    EXHAUSTED = enum.auto()
    STALLED = enum.auto()
    BLOCKED = enum.auto()
    UNDEFINED = enum.auto()
    STOPPED = enum.auto()


class Limits(NamedTuple):
    """Tensors, so that they can change without compiling."""

    most: Tensor  # Iterations in all.
    pause: Tensor  # The iteration at which to return to Python.


class Watch(NamedTuple):
    tol: Tensor  # As given; negative for the default.
    iterations: Tensor
    progressed: Tensor  # The last iteration that lowered the cost or the gradient.
    cheapened: Tensor  # The last that lowered the cost.
    least_cost: Tensor  # As of such an iteration.
    least_norm: Tensor
    setbacks: Tensor  # How often the method has been stuck since.
    is_blocked: Tensor  # Whether the cost has been other than finite since.
    restarts: Tensor  # Whether the method is to start anew after the next probe.
    scaled_norm: Tensor  # The gradient's at the last probe.


def new_watch(space: Space, tol: Tensor) -> Watch:
    zero, high = space.full(0, "int32"), space.full(math.inf)
    return Watch(
        tol=space.full(0) + tol,
        iterations=zero,
        progressed=zero,
        cheapened=zero,
        least_cost=high,
        least_norm=high,
        setbacks=zero,
        is_blocked=space.full(False, "bool"),
        restarts=space.full(True, "bool"),
        scaled_norm=high,
    )


def watched(watch: Watch, point: Point, rounding: Tensor, verdict: Verdict) -> Watch:
    """After a verdict, which has left the problem at `point`."""
    iterations = watch.iterations + ops.cast(verdict.counts, "int32")
    is_cheaper = point.cost < watch.least_cost - rounding
    is_better = is_cheaper | (point.norm < watch.least_norm * 0.9375)
    has_gained = verdict.moves & is_better
    setbacks = select(has_gained, ops.zeros_like(watch.setbacks), watch.setbacks)
    return watch._replace(
        iterations=iterations,
        progressed=select(has_gained, iterations, watch.progressed),
        cheapened=select(is_cheaper, iterations, watch.cheapened),
        least_cost=select(is_cheaper, point.cost, watch.least_cost),
        least_norm=select(is_better, point.norm, watch.least_norm),
        setbacks=setbacks + ops.cast(verdict.is_stuck, "int32"),
        is_blocked=watch.is_blocked & ~has_gained,
        restarts=verdict.is_stuck,
    )


def is_lenient(watch: Watch) -> Tensor:
    """Whether the default tolerance gives way: when the cost has stood still for half the run."""
    is_level = watch.iterations > 2 * watch.cheapened + _PATIENCE
    return (watch.tol < 0) & (_is_spent(watch) | is_level)


def after_step(
    watch: Watch, point: Point, scale: Scale, verdict: Verdict, limits: Limits
) -> Tensor:
    """The status. A default tolerance counts only at the point where it was measured."""
    has_fallen = point.norm <= ops.maximum(scale.tol, watch.scaled_norm / _OUTDATED)
    is_old = (watch.tol < 0) & ops.equal(watch.iterations % _PERIOD, 0)
    is_due = verdict.moves & (has_fallen | is_old)
    return _first(
        watch,
        limits,
        (point.norm <= watch.tol, Status.CONVERGED),
        (is_due | verdict.is_stuck | _is_spent(watch), Status.SCALING),
    )


def after_probe(watch: Watch, point: Point, scale: Scale, limits: Limits) -> Tensor:
    spent = _is_spent(watch)
    return _first(
        watch,
        limits,
        (point.norm <= scale.tol, Status.CONVERGED),
        (spent & watch.is_blocked, Status.BLOCKED),
        (spent, Status.STALLED),
    )


def _is_spent(watch: Watch) -> Tensor:
    """Whether a restart has not helped, or the steps lead nowhere."""
    idle = watch.iterations - watch.progressed
    return (watch.setbacks > 1) | (idle > _PATIENCE + watch.iterations // 4)


def _first(watch: Watch, limits: Limits, *cases: tuple[Tensor, Status]) -> Tensor:
    """The status of the first case that holds. Without one, a problem steps while it may."""
    zero = ops.zeros_like(watch.iterations)
    status = zero + int(Status.STEPPING)
    for holds, case in reversed([*cases, (watch.iterations >= limits.most, Status.EXHAUSTED)]):
        status = select(holds, zero + int(case), status)
    return status
