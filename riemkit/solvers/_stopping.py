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
# The scale is measured again once the gradient has fallen by this factor.
_OUTDATED = 128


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
    least_cost: Tensor  # As of such an iteration.
    least_norm: Tensor
    setbacks: Tensor  # How often the method has been stuck since.
    is_blocked: Tensor  # Whether the cost has been other than finite since.
    restarts: Tensor  # Whether the method is to start anew after the next probe.
    scaled_norm: Tensor  # The gradient's at the last probe.


def new_watch(space: Space, tol: Tensor) -> Watch:
    none, high = space.full(0, "int32"), space.full(math.inf)
    return Watch(space.full(0) + tol, none, none, high, high, none, none > 0, none < 1, high)


def watched(watch: Watch, point: Point, blur: Tensor, verdict: Verdict) -> Watch:
    """After a verdict, which has left the problem at `point`."""
    iterations = watch.iterations + ops.cast(verdict.counts, "int32")
    is_cheaper, is_flatter = (
        point.cost < watch.least_cost - blur,
        point.norm < watch.least_norm * 0.9375,
    )
    has_gained = verdict.moves & (is_cheaper | is_flatter)
    return Watch(
        watch.tol,
        iterations,
        select(has_gained, iterations, watch.progressed),
        select(is_cheaper, point.cost, watch.least_cost),
        select(is_cheaper | is_flatter, point.norm, watch.least_norm),
        watch.setbacks * ops.cast(~has_gained, "int32") + ops.cast(verdict.is_stuck, "int32"),
        watch.is_blocked & ~has_gained,
        verdict.is_stuck,
        watch.scaled_norm,
    )


def is_spent(watch: Watch) -> Tensor:
    """Whether a restart has not helped, or the steps lead nowhere."""
    idle = watch.iterations - watch.progressed
    return (watch.setbacks > 1) | (idle > _PATIENCE + watch.iterations // 4)


def after_step(
    watch: Watch, point: Point, scale: Scale, verdict: Verdict, limits: Limits
) -> Tensor:
    """The status. A default tolerance counts only at the point where it was measured."""
    is_due = verdict.moves & (point.norm <= ops.maximum(scale.tol, watch.scaled_norm / _OUTDATED))
    return _first(
        watch,
        limits,
        (point.norm <= watch.tol, Status.CONVERGED),
        (is_due | verdict.is_stuck | is_spent(watch), Status.SCALING),
    )


def after_probe(watch: Watch, point: Point, scale: Scale, limits: Limits) -> Tensor:
    spent = is_spent(watch)
    return _first(
        watch,
        limits,
        (point.norm <= scale.tol, Status.CONVERGED),
        (spent & watch.is_blocked, Status.BLOCKED),
        (spent, Status.STALLED),
    )


def _first(watch: Watch, limits: Limits, *cases: tuple[Tensor, Status]) -> Tensor:
    """The status of the first case that holds. Without one, a problem steps while it may."""
    zero = ops.zeros_like(watch.iterations)
    status = zero + int(Status.STEPPING)
    for holds, case in reversed([*cases, (watch.iterations >= limits.most, Status.EXHAUSTED)]):
        status = select(holds, zero + int(case), status)
    return status
