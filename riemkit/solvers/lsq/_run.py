"""A run of `least_squares`: takes or rejects each step, and decides when to end."""

import dataclasses
import math
from typing import Any

import numpy as np

from riemkit.solvers._result import Result, make_result
from riemkit.solvers._termination import Status
from riemkit.solvers.lsq._levenberg_marquardt import GOOD_GAIN, LevenbergMarquardt, Step
from riemkit.solvers.lsq._saddles import lower_point
from riemkit.solvers.lsq._tolerance import Tolerance
from riemkit.solvers.lsq._wrong_jacobian import require_right_jacobians
from riemkit.solvers.lsq.problem._point import Point, starting_point
from riemkit.solvers.lsq.problem._problem import Problem
from riemkit.solvers.lsq.problem._vectors import dot

_PATIENCE = 5  # Iterations in a row that may improve neither the cost nor the gradient.
_MESSAGES = {
    Status.MAX_ITERATIONS: (
        "Stopped at the maximum number of iterations, `max_iterations`. Raise it, or start closer."
    ),
    Status.STALLED: (
        "Stalled: no step lowers the cost, but the gradient is not within the tolerance. That is "
        "below what the dtype can resolve, or the residuals are not smooth or not finite nearby."
    ),
}


class Run:
    """The state of a run.

    Attributes:
        point: The best point so far.
        step_length: That of the step which led there.
    """

    def __init__(self, problem: Problem, tol: float | None, max_iterations: int) -> None:
        self.point = start = starting_point(problem)
        self.method, self.step_length = LevenbergMarquardt(start), 0.0
        self._tolerance, self._max_iterations = Tolerance(start, tol), max_iterations
        self._predicted = 0.0  # By the last step that was proposed.
        self._history = [(start.cost, start.grad_norm)]
        self._status = Status.STEPPING if problem.size else Status.CONVERGED
        # Whether the least damping has been tried since the cost last fell by much.
        self._has_tried_undamped = True

    @property
    def is_running(self) -> bool:
        return self._status == Status.STEPPING

    @property
    def iterations(self) -> int:
        return len(self._history) - 1

    def advance(self, is_watched: bool) -> None:
        """Take one step that lowers the cost, or end the run."""
        point, method, tolerance, failures = self.point, self.method, self._tolerance, 0
        while not tolerance.is_met(point):
            step = method.propose(point)
            self._predicted = step.predicted
            if method.is_fresh:
                tolerance.measure(point)
            if tolerance.is_negligible(point, step) or self._is_stagnant():
                # Damping or an old factorisation may be all that makes the step short.
                if method.is_fresh and (self._has_tried_undamped or not method.damping):
                    return self._end(tolerance.accepts(point, method.scale(point)))
                self._has_tried_undamped = True
                method.restart()
                continue
            if self.iterations >= self._max_iterations:
                return self.stop(True, Status.MAX_ITERATIONS)
            step, end, gain = self._try(step)
            if gain > 1e-4:
                method.accept(step, point, end, gain)
                self._has_tried_undamped &= point.cost - end.cost <= tolerance.decrease(point)
                return self._move(end, math.sqrt(dot(step.vector, step.vector)))
            failures += method.is_fresh
            if failures > 24:  # By now the step has been halved 300 times.
                return self._end(tolerance.accepts(point, method.scale(point)))
            method.reject(step, point, failures)
        return self._end(True)

    def stop(self, stops: Any, status: Status) -> None:
        if stops and self.is_running:
            self._status = status

    def finish(self) -> None:
        if self._status != Status.STOPPED and self.point.problem.size:
            with np.errstate(all="ignore"):
                require_right_jacobians(self.point)

    def result(self) -> Result:
        x, rows = self.point.problem.to_tensors(self.point.arrays), np.array(self._history)
        with np.errstate(all="ignore"):
            tol = self._tolerance.on_gradient(self.point, self._predicted)
        tol = max(tol, self.point.grad_norm) if self._status == Status.CONVERGED else tol
        result = make_result(x, rows, self._status, self.iterations, tol)
        return dataclasses.replace(result, message=_MESSAGES.get(self._status, result.message))

    def _try(self, step: Step) -> tuple[Step, Point, float]:
        """The step, its end and its gain; or those of its correction, if that is better."""
        end = self.point.moved(step.vector)
        if self.method.overreaches(step, self.point, end):
            return step, end, -math.inf
        trials = [(step, end, self._gain(step, end))]
        if trials[0][2] < GOOD_GAIN and (bent := self.method.corrected(step, self.point, end)):
            end = self.point.moved(bent.vector)
            trials.append((bent, end, self._gain(bent, end)))
        return max(trials, key=lambda trial: trial[2])

    def _gain(self, step: Step, end: Point) -> float:
        """The decrease of the cost over the predicted one. −∞ if the end is not finite."""
        start, rounding = self.point, self._tolerance.cost_rounding(self.point)
        decrease = start.cost - end.cost
        if not end.is_finite:
            return -math.inf
        if -rounding <= decrease and max(decrease, step.predicted) <= 4 * rounding:
            # Rounding hides the decrease, but the slopes at the two ends still tell it.
            decrease = -dot(start.gradient + end.gradient, step.vector) / 2
        return decrease / step.predicted

    def _is_stagnant(self) -> bool:
        """Whether the last steps have only followed rounding errors."""
        if self.iterations <= _PATIENCE:
            return False
        rows = np.array(self._history)
        (cost, norm), (old_cost, old_norm) = rows[-_PATIENCE:].min(0), rows[:-_PATIENCE].min(0)
        return norm >= old_norm and cost >= old_cost - self._tolerance.cost_rounding(self.point)

    def _end(self, is_stationary: bool) -> None:
        self._tolerance.measure(self.point)
        if not is_stationary:
            self._status = Status.STALLED
        elif (found := lower_point(self.point, self._tolerance.rounding)) is None:
            self._status = Status.CONVERGED
        elif self.iterations >= self._max_iterations:
            self._status = Status.MAX_ITERATIONS
        else:
            self._move(*found)
            self.method.restart()

    def _move(self, end: Point, length: float) -> None:
        self._history.append((end.cost, end.grad_norm))
        self.point, self.step_length = end, length
