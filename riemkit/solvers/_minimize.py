"""`minimize`: checks its arguments, and starts a run."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from riemkit.solvers._driver import drive, is_first_failure, require_callback, require_limits
from riemkit.solvers._problem import Function, Problem, require_cost
from riemkit.solvers._result import Result, summary
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.constraints._constraint import named_constraints
from riemkit.solvers.constraints._run import ConstrainedRun
from riemkit.solvers.methods import as_method
from riemkit.solvers.methods._method import Method
from riemkit.solvers.running._run import Run


def minimize(
    cost: Function,
    x0: Any,
    manifold: Any,
    method: str | Method = "lbfgs",
    tol: float | None = None,
    max_iterations: int = 1000,
    callback: Callable[[Result], Any] | None = None,
    batched: bool = False,
    *,
    args: Any = (),
    grad: Function | None = None,
    hessp: Function | None = None,
    preconditioner: Function | None = None,
    constraints: Any = (),
    verbose: bool = False,
) -> Result:
    """Find a local minimum of a smooth function on a manifold.

    A run converges where the gradient is small and no negative curvature can be found, so a start
    at a saddle or a maximum is left.

    Each call sees the data that `cost` reads now. Compiled code is used again for any cost that
    does the same operations on data of the same shapes, be they in `args` or in a closure.

    Args:
        cost: `cost(x, *args)`, a scalar. It takes backend tensors, unless `grad` is given.
        x0: The start, on the manifold: an array, or a tuple or dict of them, which is how `cost`
            receives it. Leading axes are one point of a product of copies. On a complex manifold
            it may be complex, and `cost` and the result then have complex tensors too.
        manifold: A geometry, or a tuple or dict of them that matches `x0`.
        method: `"lbfgs"`, `"cg"`, `"trust-region"`, `"gradient-descent"` or `"nelder-mead"`; or a
            `Method`, such as `riemkit.solvers.LBFGS(memory=20)`. Nelder–Mead only calls the cost,
            which need not be smooth, and ignores `grad`, `hessp` and `preconditioner`.
        tol: The bound on the norm of the Riemannian gradient. The default is measured: a
            gradient that would vanish within a step downhill of 2e-6 of the size of `x` in float32,
            or 1e-9 in float64. It is 100 times as much once the cost falls no further. The
            default also requires a short Newton step, which an ill-conditioned problem may lack.
            For Nelder–Mead it bounds the size of the simplex, by default to that share of `x`.
        max_iterations: The most iterations for a problem.
        callback: Called after each iteration with the `Result` so far. To stop the run, return
            `True` or raise `StopIteration`. In a batch it may return a boolean for each problem.
        batched: Whether the first axis holds independent problems. `cost` then returns a value for
            each, and each has its own steps and its own end.
        args: Further arguments for the cost and the three functions below. A cost of tensors gets
            each NumPy array among them as a tensor, with floats in the precision of `x0`.
        grad: `grad(x, *args)`, the Euclidean gradient in the form of `x`. It and `cost` then
            get NumPy arrays and are never traced, and the result has NumPy arrays too.
        hessp: `hessp(x, u, *args)`, the Euclidean Hessian times `u`, on NumPy arrays. The trust
            region uses it, and adds the curvature of the manifold.
        preconditioner: `preconditioner(x, u, *args)`, on NumPy arrays: a positive definite
            approximation of the inverse Hessian, times the tangent `u`. Its result is projected.
        constraints: A dict as in SciPy, or a list of them: `{"type": "eq", "fun": f}` for
            `f(x) == 0`, or with `"ineq"` for `f(x) >= 0`. `f` returns an array of any shape, and
            takes `x` as `cost` does, followed by the dict's own `"args"`. With a `"jac"`, its
            Jacobian, both take NumPy arrays. An iteration is then a whole minimisation of an
            augmented Lagrangian, and `max_iterations` bounds their number and the steps of each.
        verbose: Whether to print progress.

    Returns:
        The best point, with its cost, why the run ended, and its history. A run that does not
            converge raises nothing: look at `converged`.

    Raises:
        ValueError: If `x0` is off the manifold or does not match it, or the cost is not a scalar,
            does not depend on the point, is not finite at the start, or has a wrong gradient, as
            when a part of it is computed in NumPy. Also if `grad`, `hessp` or `preconditioner`
            returns a wrong shape, or the last is not positive definite; or if a constraint is
            malformed, has no derivative, or is not finite at the start.
        KeyboardInterrupt: On Ctrl-C. Its attribute `result` is the result so far.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> result = minimize(lambda x: 3 * x[0] + 4 * x[1], [1.0, 0.0], Sphere())
        >>> result.converged, round(result.cost, 4)
        (True, -5.0)
    """
    require_cost(cost)
    name, method = method if isinstance(method, str) else type(method).__name__, as_method(method)
    require_limits(tol, max_iterations)
    require_callback(callback)
    problem = Problem(
        cost, Unknowns(x0, manifold, "x0", batched), args, grad, hessp, preconditioner
    )
    title = name if verbose else ""
    return solve(problem, method, tol, min(max_iterations, 2**24), callback, title, constraints)


def solve(
    problem: Problem,
    method: Method,
    tol: float | None,
    max_iterations: int,
    callback: Callable[[Result], Any] | None,
    title: str,
    constraints: Any = (),
) -> Result:
    """`minimize` for checked arguments. It prints progress under `title`, unless that is empty."""
    with np.errstate(all="ignore"):  # A trial may overflow, and a problem that has ended be NaN.
        named, options = named_constraints(constraints), (method, tol, max_iterations)
        run = ConstrainedRun(problem, named, *options) if named else Run(problem, *options)
    if run.compile_failure and is_first_failure(problem.cost):
        subject = "this cost with its constraints" if named else "this cost"
        message = f"minimize cannot compile {subject}, and calls it from Python, which is slower."
        warnings.warn(f"{message} {run.compile_failure}", stacklevel=3)

    def report() -> None:
        print(f"\r{title}: {summary(run.result())}".ljust(80), end="", flush=True)

    result = drive(run, callback, report if title else None)
    if title:
        print("" if np.ndim(result.cost) else f"\n{result.message}")
    return result
