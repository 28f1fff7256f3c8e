"""The loop of all methods: `start`, then `iterate` while any problem descends, then `finish`.

The same code runs on NumPy arrays from Python, and on tensors where it is compiled whole.
"""

from typing import Any, NamedTuple

from riemkit.backend import Tensor
from riemkit.solvers import _termination
from riemkit.solvers._control import cond, cond_any, select
from riemkit.solvers._objective import Objective, Oracle, Point, Scale
from riemkit.solvers._space import Space
from riemkit.solvers._termination import Progress, Status, first_status
from riemkit.solvers.methods._method import Method, Step
from riemkit.solvers.optimality._certificate import certify


class Best(NamedTuple):
    """The point to report. A wrong gradient may lead the current point slightly uphill of it."""

    x: Tensor
    cost: Tensor
    grad_norm: Tensor
    least_cost: Tensor


class State(NamedTuple):
    status: Tensor
    point: Point
    best: Best
    method_state: Any
    scale: Scale
    least_size: Tensor
    progress: Progress


def start(method: Method, oracle: Oracle, point: Point, tol: Tensor) -> State:
    """The state at `point`. Its scale is measured, and its method started anew, by a first probe.

    A negative `tol` stands for the default.
    """
    space, is_finite = oracle.space, point.is_finite()
    scale = Scale(space.full(1), space.full(1), space.full(0) + tol)
    least_size = _termination.least_size(space, point.x)
    if not method.uses_gradient:
        scale = _termination.scale_without_gradient(space, point.x, least_size, scale.tol)
    return State(
        first_status(space, (is_finite, Status.PROBING), (~is_finite, Status.NOT_FINITE_AT_START)),
        point,
        _as_best(point),
        method.init(Objective(oracle, scale, point.cost, is_finite), point),
        scale,
        least_size,
        _termination.init_progress(space, tol),
    )


def resume(space: Space, state: State, resumes: Tensor, point: Point) -> State:
    """Start the problems in `resumes` anew from `point`. The move there counts as an iteration."""
    fresh, count = (
        _termination.init_progress(space, state.progress.tol),
        state.progress.iterations + 1,
    )
    progress = fresh._replace(iterations=count, last_progress=count, last_decrease=count)
    status = space.full(int(Status.PROBING), "int32")
    new = state._replace(status=status, point=point, best=_as_best(point), progress=progress)
    return select(resumes, new, state)


def is_descending(state: State) -> Tensor:
    """Whether each problem has more iterations to take."""
    return state.status <= int(Status.STEPPING)


def iterate(method: Method, oracle: Oracle, state: State, max_iterations: Tensor) -> State:
    """One step of the method, and a probe of the problem's scale if one is due."""
    if not method.uses_gradient:
        return _iterate_without_gradient(method, oracle, state, max_iterations)
    stepping = objective_of(oracle, state, Status.STEPPING)
    state = cond_any(stepping.active, lambda: _step(method, stepping, state, max_iterations), state)
    probing = objective_of(oracle, state, Status.PROBING)
    if oracle.space.batch:  # A probe evaluates the whole batch, so they wait until enough are due.
        space, steps = oracle.space, objective_of(oracle, state, Status.STEPPING).active
        votes = select(probing.active, space.full(4), select(steps, space.full(-1), space.full(0)))
        probing = probing._replace(active=probing.active & (space.xp.sum(votes) >= 0))
    return cond_any(probing.active, lambda: _probe(method, probing, state, max_iterations), state)


def finish(oracle: Oracle, state: State, at_once: Tensor) -> State:
    """Test each problem whose gradient is small for an isolated, well-conditioned minimum.

    Unless `at_once`, the tests of a batch wait for its last descent, and share their evaluations.
    """
    space, objective = oracle.space, objective_of(oracle, state, Status.TESTING)
    if space.batch:
        is_due = ~space.xp.any(is_descending(state)) | at_once
        objective = objective._replace(active=objective.active & is_due)

    def verdict() -> Tensor:
        unit = _termination.own_unit(space, state.point.x, state.least_size)
        with space.factorizing(state.point.x):
            passes = certify(objective, state.point, unit, state.progress.tol >= 0)
        return first_status(space, (passes, Status.CONVERGED), (~passes, Status.UNCERTIFIED))

    return state._replace(status=cond_any(objective.active, verdict, state.status))


def snapshot(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """What the history records: the iteration, and the cost and gradient norm to report."""
    return state.progress.iterations, state.best.cost, state.best.grad_norm


def objective_of(oracle: Oracle, state: State, status: Status) -> Objective:
    """The objective of the problems that have this status."""
    active = oracle.space.xp.equal(state.status, int(status))
    return Objective(oracle, state.scale, state.best.least_cost, active)


def _step(method: Method, objective: Objective, state: State, max_iterations: Tensor) -> State:
    space, old = objective.space, state.point
    with space.factorizing(old.x):
        step = Step(*method.step(objective, old, state.method_state))
    step = step._replace(has_failed=space.full(False, "bool") | step.has_failed)
    point, rounding = step.point, objective.rounding_error(step.point)
    has_moved = (abs(point.cost - old.cost) > 0) | (abs(point.grad_norm - old.grad_norm) > 0)
    progress = _termination.update_progress(state.progress, point, rounding, has_moved, step)
    status = _termination.status_after_step(objective, progress, point, has_moved, max_iterations)
    least_cost = select(point.cost < state.best.least_cost, point.cost, state.best.least_cost)
    is_best = point.cost <= least_cost + rounding + objective.cancellation_error()
    best = select(is_best, Best(point.x, point.cost, point.grad_norm, least_cost), state.best)
    state = State(status, point, best, step.state, state.scale, state.least_size, progress)
    return _reporting_its_end(objective, state)


def _probe(method: Method, objective: Objective, state: State, max_iterations: Tensor) -> State:
    point, progress = state.point, state.progress._replace(probed_norm=state.point.grad_norm)
    with objective.space.factorizing(point.x):
        scale = _termination.measure_scale(objective, point, state.least_size, progress)
        objective = objective._replace(scale=scale)
        method_state = cond(
            progress.restarts, lambda: method.init(objective, point), lambda: state.method_state
        )
    status = _termination.status_after_probe(objective, progress, point, max_iterations)
    state = state._replace(status=status, method_state=method_state, scale=scale, progress=progress)
    return _reporting_its_end(objective, state)


def _iterate_without_gradient(
    method: Method, oracle: Oracle, state: State, max_iterations: Tensor
) -> State:
    """One step, with no probe. The best point is simply the one with the least cost."""
    space, old = oracle.space, state.point
    active = is_descending(state) & (state.progress.iterations < max_iterations)
    objective = Objective(oracle, state.scale, state.best.least_cost, active)

    def stepped() -> State:
        step = Step(*method.step(objective, old, state.method_state))
        step = step._replace(has_failed=space.full(False, "bool") | step.has_failed)
        point, rounding = step.point, objective.rounding_error(step.point)
        has_moved = abs(point.cost - old.cost) > 0
        progress = _termination.update_progress(state.progress, point, rounding, has_moved, step)
        status = _termination.status_without_gradient(space, progress, step, max_iterations)
        is_best = point.is_finite() & (point.cost <= state.best.cost)
        best = select(is_best, _as_best(point), state.best)
        scale = _termination.scale_without_gradient(space, point.x, state.least_size, progress.tol)
        restarting = objective._replace(scale=scale, active=active & step.has_failed)
        kept = cond_any(restarting.active, lambda: method.init(restarting, point), step.state)
        return State(status, point, best, kept, scale, state.least_size, progress)

    out_of_time = space.full(int(Status.MAX_ITERATIONS), "int32")
    ended = select(is_descending(state), out_of_time, state.status)
    return cond_any(active, stepped, state._replace(status=ended))


def _reporting_its_end(objective: Objective, state: State) -> State:
    """A problem that has a small gradient reports the point where it has."""
    is_small = objective.space.xp.equal(state.status, int(Status.TESTING))
    return state._replace(best=select(is_small, _as_best(state.point), state.best))


def _as_best(point: Point) -> Best:
    return Best(point.x, point.cost, point.grad_norm, point.cost)
