"""The loop of all methods. A round is `propose`, one evaluation of the cost, and `update`."""

import math
from typing import Any, NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._batches import expand_like
from riemkit.numerics._norms import dot
from riemkit.solvers import _certificate, _termination
from riemkit.solvers._certificate import Certificate
from riemkit.solvers._method import Change, Decision, Method, Point, Scale, Trial
from riemkit.solvers._space import Space
from riemkit.solvers._termination import Progress, Status
from riemkit.solvers._tree import cond, cond_any, is_single, select

# A step may end where the metric is at most this many times as large. Near the boundary of an open
# set, such as the ball, every gradient is small, so a jump there would seem to have converged.
_MAX_METRIC_GROWTH = 30.0


class Best(NamedTuple):
    """The point to report. A wrong gradient may lead the current point slightly uphill of it."""

    x: Tensor
    cost: Tensor
    grad_norm: Tensor
    least_cost: Tensor


class LoopState(NamedTuple):
    status: Tensor
    point: Point
    best: Best
    method_state: Any
    scale: Scale
    least_size: Tensor
    progress: Progress
    certificate: Certificate


class Limits(NamedTuple):
    """Counts of iterations. They are tensors, so that they can change without compiling."""

    first: Tensor  # At which this chunk of the run began.
    pause: Tensor  # At which each problem returns to Python; negative for no round at all.
    max_iterations: Tensor
    tests_early: Tensor  # 1 if ends are tested at each pause, 0 if once the whole batch has ended.


class Proposal(NamedTuple):
    step: Tensor
    end: Tensor  # Where the cost is to be evaluated.
    transported: tuple[Tensor, Tensor, Tensor]  # To there: the step, the gradient, the method's.


def init(method: Method[Any], space: Space, x: Tensor, tol: Tensor) -> LoopState:
    """A state whose first round evaluates `x`. Until then its other values only have shapes."""
    nan = space.full(math.nan)
    point = Point(x, nan, ops.zeros_like(x), nan, ops.zeros_like(x), nan)
    scale = Scale(nan, nan, nan)
    return LoopState(
        space.full(int(Status.STARTING), "int32"),
        point,
        _as_best(point),
        method.init(space, point, scale),
        scale,
        _termination.least_size(x),
        _termination.init_progress(space, tol),
        _certificate.init(space, x),
    )


def resume(
    method: Method[Any], space: Space, state: LoopState, resumes: Tensor, x: Tensor
) -> LoopState:
    """Start the problems in `resumes` anew from `x`. The move there counts as an iteration."""
    fresh, count = init(method, space, x, state.progress.tol), state.progress.iterations + 1
    progress = fresh.progress._replace(iterations=count, last_progress=count, last_decrease=count)
    return select(resumes, fresh._replace(least_size=state.least_size, progress=progress), state)


def is_active(state: LoopState, limits: Limits) -> Tensor:
    """Whether any problem has more to do before its pause."""
    has_work = _is_descending(state, limits) | _is_testing(state, limits)
    return ops.any(has_work & (limits.pause >= 0))


def propose(method: Method[Any], space: Space, state: LoopState, limits: Limits) -> Proposal:
    """Retract the method's step, or that of a probe or test. A problem with none stays in place."""
    point, is_probing = state.point, _is_probing(state, limits)
    step, tangents = method.propose(space, state.method_state, state.scale)
    step = cond_any(
        is_probing,
        lambda: _termination.probe_step(space, point, state.least_size, state.progress),
        step,
    )
    is_testing = _is_testing(state, limits)
    step = cond_any(
        is_testing,
        lambda: _certificate.propose(space, state.certificate, point.x, _own_unit(state)),
        step,
    )
    # The cost is never given a point that is not finite, which might raise for the whole batch.
    moves = _is_stepping(state, limits) | is_probing | is_testing
    moves = moves & ops.all(ops.isfinite(step), axis=-1, keepdims=True)
    safe = space.damp_step(point.x, select(moves, step, ops.zeros_like(step)))
    if space.needs_transport:
        stack = ops.concatenate([safe[None], point.gradient[None], tangents])
        end, stack = space.retr_transp(point.x, safe, stack)
        transported = stack[0], stack[1], stack[2:]
    else:
        end, transported = space.retr(point.x, safe), (safe, point.gradient, tangents)
    return Proposal(step, select(moves, end, point.x), transported)


def update(
    method: Method[Any],
    space: Space,
    state: LoopState,
    limits: Limits,
    proposal: Proposal,
    cost: Tensor,
    egrad: Tensor,
) -> LoopState:
    """The next state, given the cost and its Euclidean gradient at the end of `proposal`."""
    x, gradient = proposal.end, space.egrad2rgrad(proposal.end, egrad)
    sensitivity = dot(ops.abs(x), ops.abs(egrad))
    end = Point(x, cost[..., None], gradient, space.norm(x, gradient), egrad, sensitivity)
    is_starting = _has_status(state, Status.STARTING)
    step, old_gradient, others = proposal.transported
    if not space.needs_transport:  # Or the growth of a factor would pass for curvature.
        old_gradient = space.transp(state.point.x, x, old_gradient)

    def trial() -> Trial:
        return Trial(
            end, step, gradient - old_gradient, others, lambda: _change(space, state, proposal, end)
        )

    def start_or_probe() -> LoopState:
        return cond(
            is_starting,
            lambda: _after_start(state, end),
            lambda: _after_probe(method, space, state, limits, proposal.step, trial()),
        )

    # Each is under a condition of its own, as a condition copies all that it may change.
    is_testing, certificate = _is_testing(state, limits), state.certificate
    status, certificate = cond_any(
        is_testing,
        lambda: _after_test(space, state, certificate, proposal.step, trial()),
        (state.status, certificate),
    )
    state = state._replace(certificate=())  # type: ignore[arg-type]
    state = cond(
        _is_stepping(state, limits),
        lambda: _after_step(method, space, state, limits, trial()),
        lambda: cond_any(is_starting | _is_probing(state, limits), start_or_probe, state),
    )
    return state._replace(status=select(is_testing, status, state.status), certificate=certificate)


def least_units(space: Space, state: LoopState) -> tuple[Tensor, Tensor]:
    """The unit of a small coordinate, as the point shows it, and as the cost may feel it."""
    own = _own_unit(state)
    return own, _termination.felt_unit(space, state.best.x, own, state.scale)


def _own_unit(state: LoopState) -> Tensor:
    return _termination.own_unit(state.best.x, state.least_size)


def init_history(state: LoopState, length: int) -> Tensor:
    """`[iteration from limits.first, cost or gradient norm, *batch, 1]`, all as they are now."""
    row = ops.stack([state.best.cost, state.best.grad_norm])
    return ops.broadcast_to(row, (length, *row.shape))


def update_history(history: Tensor, state: LoopState, limits: Limits) -> Tensor:
    """Write the best values in the row of each problem's iteration, and in all later rows."""
    index = expand_like(ops.arange(history.shape[0], dtype="int32"), history)
    is_due = index >= state.progress.iterations - limits.first
    return ops.where(is_due, init_history(state, 1), history)


def _after_start(state: LoopState, start: Point) -> LoopState:
    cases = Status.PROBING, Status.NOT_FINITE_AT_START
    status = select(start.is_finite(), *(ops.full_like(state.status, int(s)) for s in cases))
    return state._replace(status=status, point=start, best=_as_best(start))


def _after_probe(
    method: Method[Any], space: Space, state: LoopState, limits: Limits, step: Tensor, probe: Trial
) -> LoopState:
    point, progress = state.point, state.progress
    scale = _termination.measure_scale(space, point, step, probe, progress)
    method_state = cond(
        progress.restarts, lambda: method.init(space, point, scale), lambda: state.method_state
    )
    status = _termination.status_after_probe(progress, point, scale, limits.max_iterations)
    progress = progress._replace(probed_norm=point.grad_norm)
    return _with_status(
        state._replace(method_state=method_state, scale=scale, progress=progress), status
    )


def _after_test(
    space: Space, state: LoopState, certificate: Certificate, step: Tensor, trial: Trial
) -> tuple[Tensor, Certificate]:
    certificate, has_ended, has_passed = _certificate.update(
        space, certificate, state.point, step, trial, state.progress.tol >= 0
    )
    status = _termination.first_status(
        (~has_ended, Status.TESTING),
        (has_passed, Status.CONVERGED),
        (has_ended, Status.UNCERTIFIED),
    )
    return status, certificate


def _after_step(
    method: Method[Any], space: Space, state: LoopState, limits: Limits, trial: Trial
) -> LoopState:
    method_state, decision = method.update(
        space, state.method_state, state.point, state.scale, trial
    )
    met_non_finite = state.progress.met_non_finite | ~trial.point.is_finite()
    progress = state.progress._replace(met_non_finite=met_non_finite)
    state = state._replace(method_state=method_state, progress=progress)
    return cond(
        decision.ends_iteration | decision.has_failed,
        lambda: _after_iteration(space, state, limits, trial.point, decision),
        lambda: state,
    )


def _after_iteration(
    space: Space, state: LoopState, limits: Limits, end: Point, decision: Decision
) -> LoopState:
    point = select(decision.accepts, end, state.point)
    rounding = _rounding_error(space, point)
    least_cost = ops.minimum(point.cost, state.best.least_cost)
    is_best = point.cost <= least_cost + rounding + _cancellation_error(space, state.scale)
    best = select(is_best, _as_best(point)._replace(least_cost=least_cost), state.best)
    progress = _termination.update_progress(state.progress, point, rounding, decision)
    status = _termination.status_after_step(
        progress, point, state.scale, decision, limits.max_iterations
    )
    return _with_status(state._replace(point=point, best=best, progress=progress), status)


def _change(space: Space, state: LoopState, proposal: Proposal, end: Point) -> Change:
    """What the proposed step does to the cost, taken from the slopes where rounding hides it.

    Values resolve a minimum only to the root of epsilon, and slopes to epsilon. The idea is that of
    Hager and Zhang's approximate Wolfe conditions (2005).
    """
    start, size, step = state.point, state.scale.size, proposal.step
    first_slope, length2 = space.inners(start.x, (start.gradient, step), (step, step))
    slope, end_length2 = space.inners(end.x, (end.gradient, proposal.transported[0]), (step, step))
    by_values, by_slopes = end.cost - start.cost, (first_slope + slope) / 2
    # Over a short step the slopes are so accurate that a worse rounding can be allowed for.
    allowance = select(length2 <= size * size / 1024, space.full(64), space.full(1))
    noise = allowance * _rounding_error(space, start) + _cancellation_error(space, state.scale)
    is_hidden = (ops.abs(end.cost - state.best.least_cost) <= noise) & (ops.abs(by_slopes) <= noise)
    is_allowed = end.is_finite() & (end_length2 <= _MAX_METRIC_GROWTH**2 * length2)
    change = select(is_allowed, select(is_hidden, by_slopes, by_values), space.full(math.inf))
    # One sum each for |step| <= epsilon |x|, over the coordinates that move, and 2 |bend| > |step|.
    extent, bend = ops.abs(step), end.x - start.x - step
    is_tiny = dot(extent, extent - space.epsilon * ops.abs(start.x)) <= 0
    is_nonlinear = dot(2 * bend - step, 2 * bend + step) > 0
    return Change(change, slope, is_tiny, is_nonlinear & ~is_tiny)


def _rounding_error(space: Space, point: Point) -> Tensor:
    """The error of the cost from rounding, as far as its value and gradient show."""
    return 8 * space.epsilon * (ops.abs(point.cost) + point.sensitivity)


def _cancellation_error(space: Space, scale: Scale) -> Tensor:
    """The further error from terms of the cost that cancel."""
    return 2 * space.epsilon * scale.curvature * scale.size * scale.size


def _with_status(state: LoopState, status: Tensor) -> LoopState:
    """Set the status. A problem that has a small gradient reports the point where it has."""
    best = select(ops.equal(status, int(Status.TESTING)), _as_best(state.point), state.best)
    return state._replace(status=status, best=best)


def _as_best(point: Point) -> Best:
    return Best(point.x, point.cost, point.grad_norm, point.cost)


def _is_stepping(state: LoopState, limits: Limits) -> Tensor:
    return _has_status(state, Status.STEPPING) & (state.progress.iterations < limits.pause)


def _is_descending(state: LoopState, limits: Limits) -> Tensor:
    return (state.status < int(Status.STEPPING)) | _is_stepping(state, limits)


def _is_testing(state: LoopState, limits: Limits) -> Tensor:
    """The tests of a batch wait for its last descent, so that they share their rounds."""
    is_due = _has_status(state, Status.TESTING)
    if is_single(is_due):
        return is_due
    is_paused = _has_status(state, Status.STEPPING) & ops.equal(limits.tests_early, 0)
    return is_due & ~ops.any(_is_descending(state, limits) | is_paused)


def _is_probing(state: LoopState, limits: Limits) -> Tensor:
    """A round with probes is slower for the whole batch, so they wait until enough are due."""
    is_due = _has_status(state, Status.PROBING)
    if is_single(is_due):
        return is_due
    due, stepping = (ops.sum(ops.cast(m, "int32")) for m in (is_due, _is_stepping(state, limits)))
    return is_due & (4 * due >= stepping)


def _has_status(state: LoopState, status: Status) -> Tensor:
    return ops.equal(state.status, int(status))
