"""The outer loop: minimise the augmented Lagrangian, then update the multipliers and the penalty.

It is the method of Liu and Boumal (2019), with the rule for the penalty of Birgin and Martínez
(2014). Each constraint is divided by its slope, which makes its value a distance. The penalty is
then a multiple, the *stiffness*, of the curvature of the cost.

Arrays are NumPy's. A number has the shape `[*batch, 1]`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from riemkit.solvers._control import select
from riemkit.solvers._problem import Problem
from riemkit.solvers._result import History, Result, make_result, with_constraints
from riemkit.solvers._termination import Status
from riemkit.solvers.constraints._constraint import Constraint, start_vector
from riemkit.solvers.constraints._lagrangian import Lagrangian, Penalty, lagrangian
from riemkit.solvers.constraints._scaling import Sampler, Scales, rms
from riemkit.solvers.methods._method import Method
from riemkit.solvers.running._oracles import Oracles
from riemkit.solvers.running._run import Run

# The largest residual at the end, as a fraction of the largest coordinate. Where rounding keeps it
# from falling, it may be so many times as large a fraction of the whole point.
_ACCURACY, _RELAXATION = {"float32": 1e-6, "float64": 1e-11}, 100
_GRADIENT_ACCURACY = {"float32": 5e-7, "float64": 1e-10}
_FIRST_STIFFNESS, _GROWTH = 10.0, 10.0
_FALL = 1 / 4  # The stiffness grows unless an iteration leaves only this share of the residual.
_FORCING = 1 / 100  # A minimisation but the last leaves this share of its first gradient.
# A problem is infeasible once its violation has stayed level for so many iterations, and the
# penalty for it is so many times the change of the cost over the whole point.
_PATIENCE, _DOMINANCE = 3, 1e4
_MOST_EXHAUSTED = 3  # So many minimisations may run out of steps with little progress.
_MOST_RESTARTS = 3  # So often a run may go on from a distant point of less violation.


class _Iterate(NamedTuple):
    """The end of a minimisation, as it is reported."""

    x: Any
    cost: Any
    grad_norm: Any
    tol: Any
    values: Any  # Of the constraints.
    multipliers: Any


class ConstrainedRun:
    """A `Run` with constraints. One of its iterations is a whole run on the augmented Lagrangian.

    Attributes:
        iterations: How many each problem has taken.
        compile_failure: Why the augmented Lagrangian could not be compiled, if so.
    """

    def __init__(
        self,
        problem: Problem,
        constraints: Mapping[str, Any],
        method: Method,
        tol: float | None,
        max_iterations: int,
    ) -> None:
        x, self._has_gradient = start_vector(problem.unknowns), method.uses_gradient
        if not self._has_gradient:
            problem = problem.without_gradient(x)
        self._problem, self._method, self._space = problem, method, problem.unknowns.space
        self._tol, self._max_iterations = -1 if tol is None else tol, max_iterations
        self._constraints = [
            Constraint(name, given, problem, x, self._has_gradient)
            for name, given in constraints.items()
        ]
        sizes = [constraint.size for constraint in self._constraints]
        self._cuts = np.cumsum(sizes)[:-1]
        self._is_inequality = np.repeat([c.is_inequality for c in self._constraints], sizes)

        # With no penalty it is the cost alone, in the graph that all iterations will use.
        zeros, zero = np.zeros((*self._space.batch, sum(sizes))), self._number(0 * x[..., 0])
        oracles = Oracles(self._lagrangian(Penalty(*[zeros] * 5), None), method)
        start, self.compile_failure = oracles.start, oracles.compile_failure
        self._oracle, self._x0 = oracles.numpy, start.x
        self._sampler = Sampler(oracles.numpy, self._space, self._values, start.x)
        self._now = self._iterate_at(start.x, zero + self._tol)
        self._scales = self._measured(start.x)

        running = Status.STEPPING if max_iterations else Status.MAX_ITERATIONS
        is_finite = np.isfinite(self._now.cost + self._now.grad_norm)
        self._status = np.where(is_finite, running, Status.NOT_FINITE_AT_START)
        self.iterations = np.zeros(zero.shape, "int32")
        self._history = History(self._snapshot())
        self._multipliers, self._stiffness = zeros, np.full(zero.shape, _FIRST_STIFFNESS)
        self._residuals = zeros + math.inf  # In the constraints' own units.
        self._bound, self._is_last = zero + math.inf, np.zeros(zero.shape, bool)
        self._idle, self._level, self._exhausted, self._restarts = np.zeros((4, *zero.shape), int)

    @property
    def is_running(self) -> bool:
        return bool(np.any(self._status == Status.STEPPING))

    def advance(self, is_watched: bool) -> None:
        """Take one iteration."""
        before, active = self._now, self._status == Status.STEPPING
        penalty, reach = self._penalty()
        run = self._inner_run(penalty, active)
        try:
            while run.is_running:
                run.advance(is_watched=False)
            run.finish()
        except KeyboardInterrupt:
            with contextlib.suppress(KeyboardInterrupt):
                self._record(active, self._end_of(run, penalty))
            raise
        except ValueError as error:
            error.add_note(
                'With `constraints`, the cost that is minimised includes each "fun", and its '
                'gradient each "jac".'
            )
            raise
        end = self._end_of(run, penalty)
        # From half way to the wall a run may be past the barrier, so it is taken back.
        is_lost = ~(_largest(self._violations(end.values) / self._scales.slopes) <= reach / 2)
        self._record(active, select(is_lost, before, end))
        self._update(active, is_lost, penalty, before, self._number(run.state.status))

    def stop(self, stops: Any, reason: Status) -> None:
        """End those of the problems in `stops` that are still running."""
        stops = np.reshape(stops, self._status.shape if np.ndim(stops) else ())
        self._status = np.where(stops & (self._status == Status.STEPPING), reason, self._status)

    def finish(self) -> None:
        """Nothing remains to do, as each inner run has been finished."""

    def result(self) -> Result:
        """The result so far."""
        unknowns, now = self._problem.unknowns, self._now
        x = (unknowns.to_arrays if self._problem.is_in_numpy else unknowns.to_tensors)(now.x)
        rows = self._history.rows(self.iterations)
        result = make_result(x, rows, self._status, self.iterations, now.tol, self._has_gradient)
        parts = np.split(now.multipliers.astype(self._space.dtype), self._cuts, axis=-1)
        multipliers = [p.reshape(c.shape) for p, c in zip(parts, self._constraints, strict=True)]
        violation = _largest(self._violations(now.values)).astype(self._space.dtype)
        return with_constraints(result, violation[..., 0], multipliers)

    # One minimisation

    def _penalty(self) -> tuple[Penalty, Any]:
        """The penalty for the next minimisation, and the largest violation that it allows."""
        length = self._length()
        root, slopes = np.sqrt(self._stiffness * self._curvature(length)), self._scales.slopes
        weight, reach = root / slopes, np.maximum(4 * self._distance(self._now.values), length)
        shift = self._multipliers / weight
        cap, wall = np.where(self._is_inequality, shift, math.inf), root * reach + 0 * slopes
        return Penalty(
            weight, shift, cap, -wall, np.where(self._is_inequality, math.inf, wall)
        ), reach

    def _length(self) -> Any:
        """How far the point may be from its end. A start near 0 does not show that."""
        least = np.where(self.iterations > 0, 0, 1)
        return np.maximum(np.maximum(self._scales.size, least), self._distance(self._now.values))

    def _curvature(self, length: Any) -> Any:
        """That of the cost, or the curvature that would cancel its slope within `length`."""
        curvature = np.maximum(self._scales.cost_curvature, self._scales.cost_slope / length)
        return np.where(curvature > 0, curvature, 1 / (length * length))

    def _lagrangian(self, penalty: Penalty, x: Any) -> Lagrangian:
        parts = zip(*(np.split(array, self._cuts, axis=-1) for array in penalty), strict=True)
        terms = list(zip(self._constraints, map(Penalty._make, parts), strict=True))
        return lagrangian(dataclasses.replace(self._problem, start=x), terms)

    def _inner_run(self, penalty: Penalty, active: Any) -> Run:
        run = Run(self._lagrangian(penalty, self._now.x), self._method, None, self._max_iterations)
        run.stop(~active, Status.STOPPED)
        self._bound = np.minimum(self._bound, _FORCING * self._number(run.state.point.grad_norm))
        loose = np.maximum(self._bound, self._least_gradient())
        run.continue_from(
            self._x0, np.where(self._is_last | (not self._has_gradient), self._tol, loose)
        )
        return run

    def _end_of(self, run: Run, penalty: Penalty) -> _Iterate:
        best, tol = run.state.best, run.state.scale.tol if self._tol < 0 else self._now.tol
        end = self._iterate_at(best.x, tol)
        multipliers = penalty.multipliers(end.values)
        return end._replace(grad_norm=self._number(best.grad_norm), multipliers=multipliers)

    def _iterate_at(self, x: Any, tol: Any) -> _Iterate:
        """The iterate at `x` with multipliers of 0."""
        point, values = self._oracle.point(x), self._values(x)
        cost, norm, tol = map(self._number, (point.cost, point.grad_norm, tol))
        return _Iterate(x, cost, norm, tol, values, np.zeros_like(values))

    def _record(self, active: Any, end: _Iterate) -> None:
        self._now, self.iterations = select(active, end, self._now), self.iterations + active
        self._history.add(self._snapshot())

    # What follows it

    def _update(
        self, active: Any, is_lost: Any, penalty: Penalty, before: _Iterate, inner: Any
    ) -> None:
        """Choose the next multipliers and stiffness, and end the problems that are decided."""
        now, is_kept = self._now, active & ~is_lost
        self._rescale(is_kept)
        residuals = penalty.residuals(now.values) / penalty.weight
        sensitivities = self._scales.slopes * self._scales.shares
        residual, earlier = (_largest(abs(r) / sensitivities) for r in (residuals, self._residuals))
        self._multipliers = np.where(is_kept, now.multipliers, self._multipliers)
        self._residuals = np.where(is_kept, residuals, self._residuals)

        strict, relaxed = self._allowed_residuals()
        is_close = is_kept & (residual <= relaxed)
        self._idle = np.where(is_close, self._idle + (2 * residual > earlier), 0)
        is_feasible = is_close & ((residual <= strict) | (self._idle > 1))
        is_flat = (now.grad_norm <= self._least_gradient()) | (inner != Status.CONVERGED)
        has_ended = is_feasible & self._is_last
        self._is_last = is_feasible & (is_flat | (self._tol >= 0))
        self._bound = np.where(is_feasible, 0, np.where(is_kept, self._bound / 8, math.inf))

        distance = self._distance(now.values)
        is_level = is_kept & ~is_close & (distance > 0.9 * self._distance(before.values))
        self._level = np.where(is_level, self._level + 1, self._level * is_lost)
        is_at_limit = self._stiffness * self._space.epsilon**2 > 1
        dominates = self._stiffness * (distance / self._length()) ** 2 >= _DOMINANCE
        is_infeasible = is_level & (self._level >= _PATIENCE) & (dominates | is_at_limit)

        is_exhausted = active & (inner == Status.MAX_ITERATIONS)
        self._exhausted += is_exhausted & ~(now.grad_norm < _FALL * before.grad_norm)
        is_slow = (residual > _FALL * earlier) & ~is_feasible & (is_level | ~is_exhausted)
        self._stiffness = self._stiffness * np.where(active & (is_lost | is_slow), _GROWTH, 1)

        has_time = (self.iterations < self._max_iterations) & (self._exhausted < _MOST_EXHAUSTED)
        restarts = self._restart(is_infeasible & has_time & (self._restarts < _MOST_RESTARTS))
        cases = {
            Status.INFEASIBLE: is_infeasible & ~restarts,
            Status.MAX_ITERATIONS: ~has_time,
            Status.STALLED: is_at_limit & ~restarts,
        }
        status = np.select(list(cases.values()), list(cases), Status.STEPPING)
        self._status = np.where(active, np.where(has_ended, inner, status), self._status).astype(
            int
        )

    def _least_gradient(self) -> Any:
        """A gradient that is small for the cost. The default `tol` grows with the stiffness."""
        size, share = self._scales.size, self._scales.shares.min(axis=-1, keepdims=True, initial=1)
        return _GRADIENT_ACCURACY[self._space.dtype] * self._curvature(size) * size * share

    def _allowed_residuals(self) -> tuple[Any, Any]:
        """The largest residual at the end, as a length; and the same once it falls no further."""
        scales, accuracy = self._scales, _ACCURACY[self._space.dtype]
        least = np.where(rms(self._x0) > 0, np.minimum(rms(self._x0), 1), 2.0**-10)
        whole = scales.unit * math.sqrt(self._space.size)
        largest = np.maximum(_largest(abs(self._now.x)), least)
        return accuracy * scales.stretch * largest, _RELAXATION * accuracy * scales.stretch * whole

    def _restart(self, is_due: Any) -> Any:
        """Go on from a distant point that has less violation. Returns where there is one.

        The violation may be level at a point that is no minimum of it, as that of x³ = 1 is at 0.
        """
        if not is_due.any():
            return is_due
        x, least = self._now.x, (1 - 2.0**-10) * self._distance(self._now.values)
        found = np.zeros_like(is_due)
        for end, values in self._sampler.distant(self._now.x):
            is_lower = is_due & (self._distance(values) < least)
            x, least = select(is_lower, (end, self._distance(values)), (x, least))
            found |= is_lower
        new = self._iterate_at(x, self._now.tol)
        found &= np.isfinite(new.cost + new.grad_norm)
        self._record(found, new)
        self._rescale(found)
        self._multipliers = np.where(found, 0, self._multipliers)
        self._residuals = np.where(found, math.inf, self._residuals)
        self._stiffness = np.where(
            found, _FIRST_STIFFNESS * _GROWTH**self._restarts, self._stiffness
        )
        self._level, self._restarts = self._level * ~found, self._restarts + found
        return found

    def _rescale(self, active: Any) -> None:
        """Measure the scales anew where the point has moved far since."""
        x, old = self._now.x, self._scales
        if (is_due := active & (rms(x - old.x) > np.minimum(old.unit / 8, rms(x)))).any():
            new = self._measured(x)
            is_finite = np.isfinite(new.size + new.cost_curvature + _largest(new.slopes))
            curvature = self._curvature(old.size)
            self._scales = select(is_due & is_finite, new, old)
            # Where the cost has grown steeper, the stiffness may have made up for that already.
            growth = np.maximum(self._curvature(self._scales.size) / curvature, 1)
            self._stiffness = np.maximum(self._stiffness / growth, _FIRST_STIFFNESS)
            self._bound = np.where(is_due, math.inf, self._bound)

    def _measured(self, x: Any) -> Scales:
        """The scales at `x`. A large constant in the cost may hide its slope from its values."""
        scales, norm = self._sampler.measure(x), self._number(self._oracle.point(x).grad_norm)
        return scales._replace(cost_slope=np.fmax(scales.cost_slope, norm))

    # The constraints together

    def _values(self, x: Any) -> Any:
        return np.concatenate([c.numpy_values(x) for c in self._constraints], axis=-1)

    def _violations(self, values: Any) -> Any:
        return abs(np.where(self._is_inequality, np.minimum(values, 0), values))

    def _distance(self, values: Any) -> Any:
        """The norm of the violations, as a length."""
        distances = self._violations(values) / self._scales.slopes
        return np.linalg.norm(distances, axis=-1, keepdims=True)

    def _number(self, array: Any) -> Any:
        return np.reshape(array, (*self._space.batch, 1)).astype(self._space.dtype)

    def _snapshot(self) -> tuple[Any, Any, Any]:
        return self.iterations, self._now.cost, self._now.grad_norm


def _largest(array: Any) -> Any:
    return array.max(axis=-1, keepdims=True, initial=0)
