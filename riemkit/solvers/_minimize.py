"""`minimize`: checks its arguments, and looks in on the loop from Python."""

import functools
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import as_tensor, is_integer
from riemkit.solvers._compiled import prepared
from riemkit.solvers._conjugate_gradient import ConjugateGradient
from riemkit.solvers._cost import Cost, require_cost
from riemkit.solvers._gradient_descent import GradientDescent
from riemkit.solvers._lbfgs import LBFGS
from riemkit.solvers._method import Method
from riemkit.solvers._parcel import Parcel
from riemkit.solvers._program import Program, Report
from riemkit.solvers._result import Result, result_of, summary
from riemkit.solvers._space import Space
from riemkit.solvers._stopping import Status
from riemkit.solvers._trust_region import TrustRegion

_METHODS: dict[str, type[Method[Any]]] = {
    "gradient-descent": GradientDescent,
    "cg": ConjugateGradient,
    "lbfgs": LBFGS,
    "trust-region": TrustRegion,
}
# Compiled code returns about this often, so that Ctrl-C works and progress shows.
_SECONDS = 0.2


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

    The loop is compiled, and used again while `cost`, the data that it reads and the shapes stay
    the same. A cost that cannot be compiled is called from Python, with a warning.

    Args:
        cost: A function from a point to a scalar, written with backend tensors.
        x0: The start, on the manifold: an array, or a tuple or dict of them, which is how `cost`
            receives it. Leading axes are one point of a product of copies.
        manifold: A geometry, or a tuple or dict of them that matches `x0`.
        method: `"lbfgs"`, `"cg"`, `"trust-region"` or `"gradient-descent"`.
        tol: The bound on the norm of the Riemannian gradient. The default is measured: a
            gradient that would vanish within a step downhill of 2e-6 of the size of `x` in float32,
            or 1e-9 in float64. It is 100 times as much once the cost falls no further.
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
            does not depend on the point, or is not finite at the start.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> result = minimize(lambda x: 3 * x[0] + 4 * x[1], [1.0, 0.0], Sphere())
        >>> result.converged, round(result.cost, 4)
        (True, -5.0)
    """
    require_cost(cost)
    _check_options(method, tol, max_iterations, callback)
    space, parts = Space.of(x0, manifold, "x0", batched)
    with prepared(cost, _METHODS[method](space), parts, _bound(tol, space.dtype)) as (program, run):
        for result in _results(program, run, min(max_iterations, 2**30), callback):
            if verbose:
                print(f"\r{method}: {summary(result)}".ljust(80), end="", flush=True)
    if verbose:
        print("" if batched else f"\n{result.message}")
    return result


def _results(
    program: Program, run: Parcel, most: int, callback: Callable[[Result], Any] | None
) -> Iterator[Result]:
    """The result so far, each time that the loop returns."""
    space = program.space
    rows = np.empty((0, 2, *space.batch), space.dtype)
    first, is_wanted = 0, np.ones(space.batch, bool)
    while True:
        stride, began = 1 if callback else program.pace, time.perf_counter()
        run, report = program.advance(run, first, np.where(is_wanted, first + stride, 0), most)
        reached = int(report.iterations.max(initial=0))
        if reached > first and not callback:
            fitting = (reached - first) * _SECONDS / (time.perf_counter() - began)
            program.pace = int(np.clip(fitting, 1, program.longest_leg))
        rows = np.concatenate([rows[:first], report.rows[: reached - first + 1]])
        report = report._replace(rows=rows)
        _require_defined(report)
        if callback and reached > first:
            is_wanted = is_wanted & ~_asks_to_stop(callback, result_of(space, report, is_wanted))
        yield result_of(space, report, is_wanted)
        if not np.any(is_wanted & (report.status == Status.STEPPING)):
            return
        first = reached


def _asks_to_stop(callback: Callable[[Result], Any], result: Result) -> Any:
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


def _require_defined(report: Report) -> None:
    """In a batch, a problem that cannot start merely fails, as long as another can."""
    if report.status.size and np.all(report.status == Status.UNDEFINED):
        cost = report.rows.flat[0]
        subject = "The gradient of the cost" if np.isfinite(cost) else "The cost"
        place = "the start `x0`" + " of any problem" * (report.status.size > 1)
        raise ValueError(f"{subject} is not finite at {place}; the cost is {cost}.")


@functools.lru_cache(maxsize=64)
def _bound(tol: float | None, dtype: str) -> Tensor:
    """`tol` rounded down, or −1 for the default."""
    kind = np.dtype(dtype).type
    bound = kind(-1 if tol is None else min(tol, float(np.finfo(kind).max)))
    if tol is not None and float(bound) > tol:
        bound = np.nextafter(bound, kind(0))
    return as_tensor(bound, dtype)


def _check_options(method: Any, tol: Any, max_iterations: Any, callback: Any) -> None:
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"Unknown `method` {method!r}. It must be one of {list(_METHODS)}.")
    is_number = isinstance(tol, numbers.Real) and not isinstance(tol, bool)
    if tol is not None and not (is_number and tol >= 0):
        raise ValueError(f"`tol` must be None or a non-negative number; got {tol!r}.")
    if not is_integer(max_iterations, least=0):
        raise ValueError(
            f"`max_iterations` must be a non-negative integer; got {max_iterations!r}."
        )
    if callback is not None and not callable(callback):
        raise TypeError(f"`callback` must be a function or None; got {callback!r}.")
