"""`least_squares`: checks its arguments, and starts a run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from riemkit.solvers._driver import drive, is_first_failure, require_callback, require_limits
from riemkit.solvers._result import Result
from riemkit.solvers.lsq._run import Run
from riemkit.solvers.lsq.problem._arguments import make_problem
from riemkit.solvers.lsq.problem._lie_block import make_block
from riemkit.solvers.lsq.problem._residuals import Residuals


def least_squares(
    residuals: Sequence[Residuals] | Residuals | Callable[..., Any],
    x0: Any,
    manifold: Any,
    *,
    fixed: Mapping[Any, Any] | None = None,
    args: Any = (),
    loss: str = "linear",
    scale: float = 1.0,
    tol: float | None = None,
    max_iterations: int = 100,
    callback: Callable[[Result], Any] | None = None,
    verbose: bool = False,
) -> Result:
    """Find a local minimum of a sum of squared residuals on manifolds, by Levenberg–Marquardt.

    The cost is `½ Σ scale² ρ(|r|² / scale²)` over the rows `r` of all residuals. Jacobians are
    automatic, and each step comes from a sparse Cholesky factorisation. Each call sees the data
    that the functions read now, and data of the same shapes compiles nothing new.

    Args:
        residuals: A list of `Residuals`. Or, in the dense form, one function `f(x, *args)` of
            tensors that returns all residuals, with a row for each along the first axis.
        x0: The start, on the manifolds. With `Residuals` it is a dict of blocks: arrays whose first
            axis counts their points. In the dense form it is anything that `minimize` takes.
        manifold: A geometry for each array of `x0`, in the same form.
        fixed: For some blocks, the points that must not move: indices, a mask, or `True` for all.
        args: In the dense form, further arguments, as for `Residuals`.
        loss: In the dense form, ρ: `"linear"`, `"huber"`, `"soft_l1"` or `"cauchy"`.
        scale: In the dense form, the scale of the loss, which SciPy calls `f_scale`.
        tol: The bound on the norm of the Riemannian gradient. By default the run ends when a step
            would lower the cost by less than 1e-8 of itself, or by still less for a small problem.
        max_iterations: The most steps to take. A step that is rejected does not count.
        callback: Called after each iteration with the `Result` so far. To stop the run, return
            `True` or raise `StopIteration`.
        verbose: Whether to print a line for each iteration.

    Returns:
        The best point, as tensors in the form of `x0`, with its cost, why the run ended, and its
            history. A run that does not converge raises nothing: look at `converged`.

    Raises:
        ValueError: If `x0` is off its manifold. And with the group and the row: if an index is out
            of range, a function returns a wrong shape, a residual or its Jacobian is not finite at
            the start, or a Jacobian is wrong, as when a part is computed in NumPy.
        KeyboardInterrupt: On Ctrl-C. Its attribute `result` is the result so far.

    Examples:
        >>> from riemkit.manifolds import Euclidean, Sphere
        >>> steps = Residuals(lambda a, b: b - a - 1, [("x", [0, 1]), ("x", [1, 2])])
        >>> x0, flat = {"x": [[5.0], [0.0], [0.0]]}, {"x": Euclidean(1)}
        >>> result = least_squares([steps], x0, flat, fixed={"x": [0]})
        >>> [round(float(x), 3) for x in result.x["x"][:, 0]]
        [5.0, 6.0, 7.0]
        >>> round(least_squares(lambda x: x - 1, [0.6, -0.8], Sphere()).cost, 4)
        0.0858
    """
    require_limits(tol, max_iterations)
    require_callback(callback)
    problem = make_problem(residuals, x0, manifold, "x0", fixed, args, loss, scale, make_block)
    with np.errstate(all="ignore"):
        run = Run(problem, tol, max_iterations)
    for group in problem.groups:
        if (failure := group.compiler.failure) and is_first_failure(group.origin):
            message = f"least_squares cannot compile {group.label}, and calls it from Python"
            warnings.warn(f"{message}, which is slower. {failure}", stacklevel=2)

    def report() -> None:
        if run.is_running or run.iterations > printed[-1]:
            printed.append(run.iterations)
            numbers = run.point.grad_norm, run.step_length, run.method.damping
            print(f"{run.iterations:9d} {run.point.cost:16.9e}", *(f"{n:9.2e}" for n in numbers))

    printed = [-1]
    if verbose:
        print(f"iteration {'cost':>16} {'gradient':>9} {'step':>9} {'damping':>9}")
        report()
    result = drive(run, callback, report if verbose else None)
    if verbose:
        print(result.message)
    return result
