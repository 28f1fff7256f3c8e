"""`minimize`: checks its arguments, runs the loop in chunks, and calls the callback between."""

import functools
import math
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import as_tensor, is_integer
from riemkit.solvers._compile import Run
from riemkit.solvers._problem import Cost, Problem, Unknowns, require_cost
from riemkit.solvers._result import Report, Result, make_result, summary
from riemkit.solvers._review import Reviewer
from riemkit.solvers._termination import Status
from riemkit.solvers.methods import METHODS

# Compiled code returns to Python about this often, so that Ctrl-C works and progress shows.
_CHUNK_SECONDS = 0.2
# Each return frees the loop's working memory, and mapping it anew can cost as much as an iteration.
# So slow iterations get longer chunks.
_FEW_ITERATIONS, _LONG_CHUNK_SECONDS = 16, 2.0


def minimize(
    cost: Cost,
    x0: Any,
    manifold: Any,
    method: str = "lbfgs",
    tol: float | None = None,
    max_iterations: int = 1000,
    callback: Callable[[Result], Any] | None = None,
    batched: bool = False,
    *,
    verbose: bool = False,
) -> Result:
    """Find a local minimum of a smooth function on a manifold.

    A run converges where the gradient is small and no negative curvature can be found, so a start
    at a saddle or a maximum is left.

    Each call traces `cost`, and so sees the data that it reads now. The compiled loop is used again
    for any cost that does the same operations on data of the same shapes. A cost that cannot be
    compiled is called from Python, with a warning.

    Args:
        cost: A function from a point to a scalar, written with backend tensors.
        x0: The start, on the manifold: an array, or a tuple or dict of them, which is how `cost`
            receives it. Leading axes are one point of a product of copies. On a complex manifold
            it may be complex, and `cost` and the result then have complex tensors too.
        manifold: A geometry, or a tuple or dict of them that matches `x0`.
        method: `"lbfgs"`, `"cg"`, `"trust-region"` or `"gradient-descent"`.
        tol: The bound on the norm of the Riemannian gradient. The default is measured: a
            gradient that would vanish within a step downhill of 2e-6 of the size of `x` in float32,
            or 1e-9 in float64. It is 100 times as much once the cost falls no further. The
            default also requires a short Newton step, which an ill-conditioned problem may lack.
        max_iterations: The most iterations for a problem.
        callback: Called after each iteration with the `Result` so far. To stop the run, return
            `True` or raise `StopIteration`. In a batch it may return a boolean for each problem.
        batched: Whether the first axis holds independent problems. `cost` then returns a value for
            each, and each has its own steps and its own end.
        verbose: Whether to print progress.

    Returns:
        The best point, with its cost, why the run ended, and its history. A run that does not
            converge raises nothing: look at `converged`.

    Raises:
        ValueError: If `x0` is off the manifold or does not match it, or the cost is not a scalar,
            does not depend on the point, is not finite at the start, or has a wrong gradient, as
            when a part of it is computed in NumPy.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> result = minimize(lambda x: 3 * x[0] + 4 * x[1], [1.0, 0.0], Sphere())
        >>> result.converged, round(result.cost, 4)
        (True, -5.0)
    """
    require_cost(cost)
    _check_options(method, tol, max_iterations, callback)
    unknowns = Unknowns(x0, manifold, "x0", batched)
    problem = Problem(cost, unknowns)
    run = Run(problem, METHODS[method], _tolerance(tol, unknowns.space.dtype))
    max_iterations, count = min(max_iterations, 2**30), math.prod(unknowns.space.batch)
    reviewer = Reviewer(run, count, tol is not None, max_iterations)
    for result in _results(run, reviewer, unknowns, max_iterations, callback):
        if verbose:
            print(f"\r{method}: {summary(result)}".ljust(80), end="", flush=True)
    if count > 1:
        parts = [ops.convert_to_numpy(part).reshape(count, -1) for part in run.parts]
        problem.check_independence(ops.convert_to_numpy(run.start), np.concatenate(parts, axis=1))
    if verbose:
        print("" if batched else f"\n{result.message}")
    return result


def _results(
    run: Run,
    reviewer: Reviewer,
    unknowns: Unknowns,
    max_iterations: int,
    callback: Callable[[Result], Any] | None,
) -> Iterator[Result]:
    """Yield the result so far after each chunk of iterations, until every problem has ended."""
    history, batch = None, unknowns.space.batch
    first, is_stopped = np.zeros(batch, int), np.zeros(batch, bool)
    while True:
        chunk, began = run.pace.iterations if callback is None else 1, time.perf_counter()
        pause = np.where(is_stopped, 0, first + chunk)
        report = run.advance(first, pause, max_iterations, tests_early=callback is not None)
        taken = int((report.iterations - first).max(initial=0))
        if taken and callback is None:
            rate = taken / (time.perf_counter() - began)
            fitting = max(rate * _CHUNK_SECONDS, min(rate * _LONG_CHUNK_SECONDS, _FEW_ITERATIONS))
            run.pace.iterations = int(np.clip(fitting, 1, run.max_chunk))
        history = _extended(history, report, first)
        _require_finite_start(report)
        reviewer.check_gradient_early(report)
        # A batch is reviewed all at once, unless a callback would see an end before its review.
        if callback is not None or not np.any(report.status == Status.STEPPING):
            status = reviewer.review(report, is_stopped)
        else:
            status = reviewer.pending(report)
        x, report = (
            unknowns.unflatten(report.parts),
            report._replace(status=status, history=history),
        )
        if callback is not None and taken:
            is_stopped = is_stopped | _asks_to_stop(callback, make_result(x, report, is_stopped))
        yield make_result(x, report, is_stopped)
        if not np.any(~is_stopped & (status == Status.STEPPING)):
            return
        if (resumes := reviewer.take_resumed(is_stopped)).any():
            run.resume(resumes, reviewer.x)
        first = report.iterations


def _extended(history: Any, report: Report, first: Any) -> Any:
    """`history` with the rows of a chunk, which each problem began at its iteration `first`."""
    count = int(report.iterations.max(initial=0)) + 1
    if history is None:
        return report.history[:count]
    rows = np.arange(count).reshape(-1, *[1] * (history.ndim - 1))
    new = np.take_along_axis(report.history, np.clip(rows - first, 0, len(report.history) - 1), 0)
    new[: len(history)] = np.where(rows[: len(history)] > first, new[: len(history)], history)
    return new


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


def _require_finite_start(report: Report) -> None:
    """Raise if no problem is finite at its start. While one is, the others fail alone."""
    if report.status.size and np.all(report.status == Status.NOT_FINITE_AT_START):
        cost = report.history.flat[0]
        subject = "The gradient of the cost" if np.isfinite(cost) else "The cost"
        place = "the start `x0`" + " of any problem" * (report.status.size > 1)
        raise ValueError(f"{subject} is not finite at {place}; the cost is {cost}.")


@functools.lru_cache(maxsize=64)
def _tolerance(tol: float | None, dtype: str) -> Tensor:
    """`tol` rounded down, or −1 for the default."""
    kind = np.dtype(dtype).type
    bound = kind(-1 if tol is None else min(tol, float(np.finfo(kind).max)))
    if tol is not None and float(bound) > tol:
        bound = np.nextafter(bound, kind(0))
    return as_tensor(bound, dtype)


def _check_options(method: Any, tol: Any, max_iterations: Any, callback: Any) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"Unknown `method` {method!r}. It must be one of {list(METHODS)}.")
    is_number = isinstance(tol, numbers.Real) and not isinstance(tol, bool)
    if tol is not None and not (is_number and tol >= 0):
        raise ValueError(f"`tol` must be None or a non-negative number; got {tol!r}.")
    if not is_integer(max_iterations, least=0):
        raise ValueError(
            f"`max_iterations` must be a non-negative integer; got {max_iterations!r}."
        )
    if callback is not None and not callable(callback):
        raise TypeError(f"`callback` must be a function or None; got {callback!r}.")
