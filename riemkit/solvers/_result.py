"""The result of `minimize`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor
from riemkit.solvers._termination import Status

_MESSAGES: dict[int, str] = {
    Status.STEPPING: "Running.",
    Status.TESTING: "Running.",
    Status.UNCERTIFIED: "Running.",
    Status.CONVERGED: (
        "Converged: the gradient norm is within the tolerance, and no curvature is negative."
    ),
    Status.MAX_ITERATIONS: (
        "Stopped at the maximum number of iterations, `max_iterations`. Raise it; or, if the "
        'problem is ill-conditioned, rescale the unknowns or try method="trust-region".'
    ),
    Status.STALLED: (
        "Stalled: no step lowers the cost or the gradient. The tolerance is below what the dtype "
        "can resolve, or the problem is too ill-conditioned for it, or the cost is not smooth "
        "here, or its gradient is wrong."
    ),
    Status.NOT_FINITE_DOWNHILL: (
        "Stalled: downhill of this point, the cost or its gradient is not finite."
    ),
    Status.NOT_FINITE_AT_START: "Failed: the cost or its gradient is not finite at the start.",
    Status.STOPPED: "Stopped by the callback.",
    Status.ILL_CONDITIONED: (
        "Stalled: the problem is too ill-conditioned for its dtype. The gradient is small, but so "
        "is the curvature in some direction, and the minimum may be far. Rescale the unknowns, use "
        "float64, or give `tol` to accept a small gradient."
    ),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The outcome of `minimize`.

    With `batched=True`, each number is a NumPy array with an entry for each problem, and `message`
    is a list.

    Attributes:
        x: The best point, as backend tensors in the form of `x0`.
        cost: The cost there.
        grad_norm: The length of the Riemannian gradient there.
        iterations: How many were taken.
        converged: Whether the run ended with `grad_norm <= tol`, at a point that passed the tests
            for a minimum.
        message: Why it ended.
        tol: The tolerance that was given, or the default as last measured.
        history: A NumPy record array with the fields `cost` and `grad_norm`, and a row for the
            start and for each iteration. A batch has a column for each problem, which repeats its
            last values once it has ended.
    """

    x: Any
    cost: Any
    grad_norm: Any
    iterations: Any
    converged: Any
    message: Any
    tol: Any
    history: np.recarray[Any, Any]

    def __repr__(self) -> str:
        if np.ndim(self.cost):
            return f"Result({summary(self)})"
        return f"Result({summary(self)}: {self.message!r})"


class Report(NamedTuple):
    """What the loop returns to Python. Its numbers have the shape of the batch."""

    parts: list[Tensor]  # The arrays of the best point.
    status: Any
    iterations: Any
    tol: Any
    history: Any  # [iteration, cost or gradient norm, *batch]


def make_result(x: Any, report: Report, is_stopped: Any) -> Result:
    """The result at `x`, for a report whose history begins at the start.

    `is_stopped` marks the problems for which the callback has returned True.
    """
    _, status, iterations, tol, rows = report
    status = np.where(is_stopped & (status == Status.STEPPING), Status.STOPPED, status)
    fields = [("cost", rows.dtype), ("grad_norm", rows.dtype)]
    history = np.rec.fromarrays([rows[:, 0], rows[:, 1]], dtype=fields)
    numbers = map(np.array, [*rows[-1], iterations, status == Status.CONVERGED, tol])
    cost, norm, iterations, converged, tol = (n if n.ndim else n.item() for n in numbers)
    message = [_MESSAGES[s] for s in status.tolist()] if status.ndim else _MESSAGES[int(status)]
    return Result(x, cost, norm, iterations, converged, message, tol, history)


def summary(result: Result) -> str:
    """One line on where a run stands."""
    count = len(result.history) - 1
    if np.ndim(result.cost):
        done, size = np.sum(result.converged), len(result.converged)
        return f"iteration {count}, {done} of {size} problems converged"
    return f"iteration {count}, cost {result.cost:.9g}, gradient norm {result.grad_norm:.2e}"
