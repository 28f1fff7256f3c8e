"""Advance a run to its end from Python, and call the callback in between."""

import contextlib
import numbers
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from riemkit.backend import ops
from riemkit.backend.dtypes import is_integer
from riemkit.solvers._result import Result
from riemkit.solvers._termination import Status

_warned: weakref.WeakSet[Any] = weakref.WeakSet()  # The costs that could not be compiled.


class Drivable(Protocol):
    """A run of `minimize` or of `least_squares`."""

    @property
    def is_running(self) -> Any: ...

    @property
    def iterations(self) -> Any: ...

    def advance(self, is_watched: bool) -> None:
        """Go on: by at most one iteration if a callback is watching."""

    def stop(self, stops: Any, status: Status) -> None:
        """End the problems for which `stops` is true."""

    def finish(self) -> None:
        """Called once the run has ended, unless by an interrupt."""

    def result(self) -> Result: ...


def drive(
    run: Drivable, callback: Callable[[Result], Any] | None, report: Callable[[], None] | None
) -> Result:
    """The result of a run. `report` is called each time that it has advanced."""
    try:
        while run.is_running:
            before = run.iterations
            with np.errstate(all="ignore"):
                run.advance(is_watched=callback is not None)
            if callback is not None and np.any(run.iterations > before):
                run.stop(_asks_to_stop(callback, run.result()), Status.STOPPED)
            if report is not None:
                report()
        run.finish()
    except KeyboardInterrupt as interrupt:
        run.stop(True, Status.INTERRUPTED)
        interrupt.result = run.result()  # type: ignore[attr-defined]
        interrupt.add_note("The result so far is this exception's `result`: sys.last_value.result.")
        raise
    return run.result()


def require_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"`callback` must be a function or None; got {callback!r}.")


def require_limits(tol: Any, max_iterations: Any) -> None:
    """Raise unless these are a tolerance or None, and a number of iterations."""
    is_number = isinstance(tol, numbers.Real) and not isinstance(tol, bool)
    if tol is not None and not (is_number and tol >= 0):
        raise ValueError(f"`tol` must be None or a non-negative number; got {tol!r}.")
    if not is_integer(max_iterations, least=0):
        raise ValueError(
            f"`max_iterations` must be a non-negative integer; got {max_iterations!r}."
        )


def is_first_failure(cost: Any) -> bool:
    """Note that `cost` cannot be compiled. Returns whether that is news."""
    function = getattr(cost, "__func__", cost)  # A bound method is a new object each time.
    with contextlib.suppress(TypeError):  # Not every callable can be kept in a weak set.
        if function in _warned:
            return False
        _warned.add(function)
    return True


def _asks_to_stop(callback: Callable[[Result], Any], result: Result) -> Any:
    """Call the callback. Returns whether it stops the run, as one boolean or one a problem."""
    try:
        answer = callback(result)
    except StopIteration:
        answer = True
    if ops.is_tensor(answer) or isinstance(answer, np.ndarray):
        answer = ops.convert_to_numpy(answer).tolist()
    flat = answer if isinstance(answer, list | tuple) else [answer]
    # A lambda that logs may return anything, such as the count of characters written.
    if not flat or not all(isinstance(a, bool | np.bool_) for a in flat):
        return np.False_
    stops = np.asarray(answer)
    if stops.shape not in ((), np.shape(result.cost)):
        raise ValueError(
            "`callback` must return one boolean, or one for each problem; got the shape "
            f"{stops.shape}."
        )
    return stops
