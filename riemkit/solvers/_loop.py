"""The one loop of all methods. A round is `depart`, one evaluation of the cost, and `arrive`."""

import math
from typing import Any, NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.solvers import _stopping
from riemkit.solvers._batch import branch, is_single, select, when
from riemkit.solvers._method import Method, Point, Scale, Verdict
from riemkit.solvers._scale import least_size, probe, scale_from
from riemkit.solvers._stopping import Limits, Status, Watch
from riemkit.solvers._trial import Move, cancellation, is_finite, measured, rounding, trial_of


class Best(NamedTuple):
    """The point to report. Slopes may lead the current one slightly uphill, if they are wrong."""

    x: Tensor
    cost: Tensor
    norm: Tensor
    least_cost: Tensor


class Run(NamedTuple):
    status: Tensor
    point: Point
    best: Best
    state: Any  # The method's.
    scale: Scale
    least_size: Tensor
    watch: Watch


def begin(method: Method[Any], x: Tensor, tol: Tensor) -> Run:
    """A run whose first round will evaluate `x`. Its other values only have their shapes."""
    space, unknown = method.space, method.space.full(math.nan)
    point, scale = Point(x, unknown, ops.zeros_like(x), unknown, unknown), Scale(*[unknown] * 3)
    status, state = space.full(int(Status.BEGINNING), "int32"), method.start(point, scale)
    return Run(
        status, point, _as_best(point), state, scale, least_size(x), _stopping.new_watch(space, tol)
    )


def is_active(run: Run, limits: Limits) -> Tensor:
    """Whether each problem has more to do before the pause."""
    return (run.status < int(Status.STEPPING)) | _steps(run, limits)


def depart(method: Method[Any], run: Run, limits: Limits) -> Move:
    space, x = method.space, run.point.x
    step, carried = method.ask(run.state, run.point, run.scale)
    step = when(
        _probes(run, limits),
        lambda: probe(space, run.point, run.least_size, _stopping.is_lenient(run.watch)),
        step,
    )
    # No cost is ever shown a point that is not finite, which might raise for the whole batch.
    goes = _steps(run, limits) | _probes(run, limits)
    goes = goes & ops.all(ops.isfinite(step), axis=-1, keepdims=True)
    safe = select(goes, step, ops.zeros_like(step))
    tangents = ops.concatenate([safe[None], run.point.gradient[None], carried])
    end, arrived = space.manifold.retr_transp(x, safe, tangents)
    return Move(step, select(goes, end, x), arrived)


def arrive(
    method: Method[Any], run: Run, limits: Limits, move: Move, cost: Tensor, egrad: Tensor
) -> Run:
    end = measured(method.space, move.end, cost, egrad)
    is_new = _is(run, Status.BEGINNING)

    def prepared() -> Run:
        return branch(
            is_new, lambda: _begun(run, end), lambda: _scaled(method, run, limits, move, end)
        )

    return branch(
        _steps(run, limits),
        lambda: _stepped(method, run, limits, move, end),
        lambda: when(is_new | _probes(run, limits), prepared, run),
    )


def _begun(run: Run, start: Point) -> Run:
    cases = (ops.full_like(run.status, int(s)) for s in (Status.SCALING, Status.UNDEFINED))
    return run._replace(status=select(is_finite(start), *cases), point=start, best=_as_best(start))


def _scaled(method: Method[Any], run: Run, limits: Limits, move: Move, end: Point) -> Run:
    point, given = run.point, run.watch.tol
    scale = scale_from(method.space, point, move, end, _stopping.is_lenient(run.watch))
    scale = scale._replace(tol=select(given < 0, scale.tol, given))
    return _with_status(
        run._replace(
            state=branch(run.watch.restarts, lambda: method.start(point, scale), lambda: run.state),
            scale=scale,
            watch=run.watch._replace(scaled_norm=point.norm),
        ),
        _stopping.after_probe(run.watch, point, scale, limits),
    )


def _stepped(method: Method[Any], run: Run, limits: Limits, move: Move, end: Point) -> Run:
    trial = trial_of(method.space, run.point, run.scale, run.best.least_cost, move, end)
    state, verdict = method.tell(run.state, run.point, run.scale, trial)
    is_blocked = run.watch.is_blocked | ~is_finite(end)
    run = run._replace(state=state, watch=run.watch._replace(is_blocked=is_blocked))
    is_news = verdict.counts | verdict.is_stuck
    return branch(is_news, lambda: _judged(method, run, limits, end, verdict), lambda: run)


def _judged(method: Method[Any], run: Run, limits: Limits, end: Point, verdict: Verdict) -> Run:
    point = select(verdict.moves, end, run.point)
    noise = rounding(method.space, point)
    least_cost = ops.minimum(point.cost, run.best.least_cost)
    is_best = point.cost <= least_cost + noise + cancellation(method.space, run.scale)
    best = select(is_best, _as_best(point, least_cost), run.best)
    watch = _stopping.watched(run.watch, point, noise, verdict)
    status = _stopping.after_step(watch, point, run.scale, verdict, limits)
    return _with_status(run._replace(point=point, best=best, watch=watch), status)


def _with_status(run: Run, status: Tensor) -> Run:
    run = run._replace(status=status)
    return run._replace(best=select(_is(run, Status.CONVERGED), _as_best(run.point), run.best))


def _as_best(point: Point, least_cost: Tensor = None) -> Best:
    return Best(point.x, point.cost, point.norm, point.cost if least_cost is None else least_cost)


def _steps(run: Run, limits: Limits) -> Tensor:
    return _is(run, Status.STEPPING) & (run.watch.iterations < limits.pause)


def _probes(run: Run, limits: Limits) -> Tensor:
    """A round with probes costs the whole batch more, so they wait until enough are due."""
    is_due = _is(run, Status.SCALING)
    if is_single(is_due):
        return is_due
    due, stepping = (ops.sum(ops.cast(mask, "int32")) for mask in (is_due, _steps(run, limits)))
    return is_due & (4 * due >= stepping)


def _is(run: Run, status: Status) -> Tensor:
    return ops.equal(run.status, int(status))
