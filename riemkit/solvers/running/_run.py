"""One run of the loop, which returns to Python between chunks of iterations.

The loop starts in Python, on NumPy arrays, where only single evaluations are compiled. Compiling it
whole takes seconds and makes a small problem several times as fast, so that waits for enough work.
"""

import math
import time
from typing import Any

import numpy as np

from riemkit.backend import native
from riemkit.solvers import _loop, _termination
from riemkit.solvers._problem import Problem
from riemkit.solvers._result import History, Result, make_result
from riemkit.solvers._termination import Status
from riemkit.solvers.methods._method import Method
from riemkit.solvers.optimality._review import Reviewer
from riemkit.solvers.running._compile import CompiledLoop
from riemkit.solvers.running._oracles import Oracles

# The loop is compiled once earlier runs on a graph, or this run, have done so much `Oracles.work`.
_EARLIER_WORK, _OWN_WORK = 1500, 10_000
# It is compiled at once for a batch of so many problems, or for so many unknowns on an accelerator.
_MANY_PROBLEMS, _MANY_UNKNOWNS = 16, 2**16
# A chunk takes about this long, so that Ctrl-C works and progress shows.
_CHUNK_SECONDS = 0.2
# Each return frees a compiled loop's working memory, and mapping it anew can cost as much as an
# iteration. So slow iterations get longer chunks.
_FEW_ITERATIONS, _LONG_CHUNK_SECONDS = 16, 2.0


class Run:
    """One problem, or one batch, on its way to a minimum.

    Attributes:
        state: The state of the loop, in NumPy arrays.
        compile_failure: Why a cost of tensors could not be compiled, if so.
    """

    def __init__(
        self, problem: Problem, method: Method, tol: float | None, max_iterations: int
    ) -> None:
        self._oracles = oracles = Oracles(problem, method)
        self._problem, self._method, self._max_iterations = oracles.problem, method, max_iterations
        bound = rounded_down(tol, problem.unknowns.space.dtype)
        self.state = _loop.start(method, oracles.numpy, oracles.start, bound)
        self._history = History(_loop.snapshot(self.state))
        self._reviewer = Reviewer(oracles.numpy, max_iterations, problem.is_in_numpy)
        self._compiled: tuple[CompiledLoop, Any] | None = None
        self._may_compile = oracles.can_compile
        self._has_checked_gradient = not method.uses_gradient
        self._lower: Any = None
        self.compile_failure = oracles.compile_failure

    @property
    def is_running(self) -> bool:
        return bool(np.any(self.state.status <= Status.TESTING))

    @property
    def iterations(self) -> Any:
        return self.state.progress.iterations

    def continue_from(self, x0: Any, tol: Any) -> None:
        """Make a new run a later stage of one from `x0`, with a tolerance for each problem."""
        space, state = self._oracles.numpy.space, self.state
        bound = rounded_down(np.reshape(tol, np.shape(state.status)), space.dtype)
        progress, least_size = (
            state.progress._replace(tol=bound),
            _termination.least_size(space, x0),
        )
        self.state = state._replace(progress=progress, least_size=least_size)

    def advance(self, is_watched: bool) -> None:
        """Take a chunk of iterations, or just one if a callback watches, and review what ends."""
        if self._may_compile and self._pays_to_compile():
            self._compiled, self._may_compile = self._oracles.compiled_loop(self.state), False
        if self._lower is not None:
            self._resume()
        elif self._compiled is None:
            self._advance_in_python(is_watched)
        else:
            self._advance_compiled(is_watched)
        # A batch is reviewed all at once, unless a callback would see an end before its review.
        if self._method.uses_gradient and (is_watched or not self.is_running):
            status, x = self._reviewer.review(self.state)
            resumes = (status != self.state.status) & (status == Status.PROBING)
            self._lower = (resumes, x) if resumes.any() else None
            self.state = self.state._replace(status=status)

    def stop(self, stops: Any, reason: Status) -> None:
        """End those of the problems in `stops` that are still running."""
        status = self.state.status
        stops = np.reshape(stops, np.shape(status) if np.ndim(stops) else ())
        is_stopped = stops & (status <= Status.UNCERTIFIED)
        self.state = self.state._replace(status=np.where(is_stopped, np.int32(reason), status)[()])

    def finish(self) -> None:
        """Note the work that has been done, and check that a batch's problems are independent."""
        self._oracles.count_work()
        if np.size(self.state.status) > 1:
            self._problem.check_independence(self._oracles.start.x, self.state.best.x)

    def result(self) -> Result:
        """The result so far."""
        unknowns, state = self._problem.unknowns, self.state
        convert = unknowns.to_arrays if self._problem.is_in_numpy else unknowns.to_tensors
        rows = self._history.rows(state.progress.iterations)
        numbers = state.status, state.progress.iterations, state.scale.tol
        return make_result(convert(state.best.x), rows, *numbers, self._method.uses_gradient)

    def _pays_to_compile(self) -> bool:
        oracles, space = self._oracles, self._problem.unknowns.space
        count = math.prod(space.batch)
        if count * space.size >= _MANY_UNKNOWNS and not native.is_on_cpu(space.like):
            return True
        has_worked = oracles.earlier_work >= _EARLIER_WORK or oracles.work >= _OWN_WORK
        return native.compiles and (has_worked or count >= _MANY_PROBLEMS)

    def _advance_in_python(self, is_watched: bool) -> None:
        oracles, deadline = self._oracles, time.perf_counter() + _CHUNK_SECONDS
        while _loop.is_descending(self.state).any():
            state = _loop.iterate(self._method, oracles.numpy, self.state, self._max_iterations)
            self._history.add(_loop.snapshot(state))
            self.state = state
            # With a wrong gradient each line search runs to its limit, and a run takes minutes.
            if not self._has_checked_gradient and self._takes_many_trials():
                self._has_checked_gradient = True
                self._reviewer.check_gradient(state)
            is_hot = self._may_compile and self._pays_to_compile()
            if is_watched or is_hot or time.perf_counter() > deadline:
                break
        self.state = _loop.finish(oracles.numpy, self.state, is_watched)

    def _advance_compiled(self, is_watched: bool) -> None:
        assert self._compiled is not None
        (loop, data), began = self._compiled, time.perf_counter()
        count = 1 if is_watched else loop.pace
        state, log = loop(data, self.state, count, self._max_iterations, is_watched)
        self._history.add(*log)
        self.state = state
        if len(log) and not is_watched:
            rate = len(log) / (time.perf_counter() - began)
            fitting = max(rate * _CHUNK_SECONDS, min(rate * _LONG_CHUNK_SECONDS, _FEW_ITERATIONS))
            loop.pace = int(np.clip(fitting, 1, loop.max_chunk))

    def _takes_many_trials(self) -> bool:
        trials = self._oracles.evaluations
        return trials > 100 and trials > 100 + 4 * self.state.progress.iterations.max()

    def _resume(self) -> None:
        """Start anew from the lower points that the review has found, unless stopped since."""
        (resumes, x), oracle, self._lower = self._lower, self._oracles.numpy, None
        resumes = resumes & (self.state.status == Status.PROBING)
        state = _loop.resume(oracle.space, self.state, resumes, oracle.point(x))
        self._history.add(_loop.snapshot(state))
        self.state = state


def rounded_down(tol: Any, dtype: str) -> Any:
    """`tol` in this dtype, or −1 for the default."""
    exact = np.minimum(np.asarray(-1 if tol is None else tol, "float64"), np.finfo(dtype).max)
    bound = exact.astype(dtype)
    return np.where(bound > exact, np.nextafter(bound, np.zeros_like(bound)), bound)[()]
