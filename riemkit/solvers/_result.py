"""The result of `minimize` or `least_squares`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from riemkit.solvers._termination import Status

_MESSAGES: dict[int, str] = {
    Status.PROBING: "Running.",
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
    Status.INTERRUPTED: "Stopped by an interrupt.",
    Status.ILL_CONDITIONED: (
        "Stalled: the problem is too ill-conditioned for its dtype. The gradient is small, but so "
        "is the curvature in some direction, and the minimum may be far. Rescale the unknowns, use "
        "float64, or give `tol` to accept a small gradient."
    ),
    Status.INFEASIBLE: (
        "Failed: the constraints seem infeasible, as no point near this one violates them less. "
        "If they are not convex, another start may succeed."
    ),
}
_MESSAGES_WITHOUT_GRADIENT: dict[int, str] = _MESSAGES | {
    Status.CONVERGED: (
        "Converged: the method's search has narrowed to the tolerance, and finds no lower cost. "
        "No gradient was tested."
    ),
    Status.MAX_ITERATIONS: (
        "Stopped at the maximum number of iterations, `max_iterations`. Raise it; or, if the cost "
        "is smooth, use a method with a gradient."
    ),
    Status.STALLED: "Stalled: the method lowers the cost no further, but has not converged.",
    Status.NOT_FINITE_DOWNHILL: "Stalled: next to this point, the cost is not finite.",
    Status.NOT_FINITE_AT_START: "Failed: the cost is not finite at the start.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The outcome of `minimize` or `least_squares`.

    With `batched=True`, each number is a NumPy array with an entry for each problem, and `message`
    is a list.

    Attributes:
        x: The best point, in the form of `x0`: tensors, or NumPy arrays if the cost took those.
        cost: The cost there.
        grad_norm: The length of the Riemannian gradient there, or NaN if the method uses none.
            With constraints it is that of the Lagrangian, for `multipliers`.
        iterations: How many were taken.
        converged: Whether the run ended with `grad_norm <= tol`, at a point that passed the tests
            for a minimum. A method that uses no gradient has a test of its own. With constraints
            the point must be feasible too.
        message: Why it ended.
        tol: The tolerance that was given, or the default as last measured.
        history: A NumPy record array with the fields `cost` and `grad_norm`, and a row for the
            start and for each iteration. A batch has a column for each problem, which repeats its
            last values once it has ended.
        violation: The largest violation of a constraint at `x`, in that constraint's own units.
        multipliers: A list with a NumPy array for each constraint, in the shape of its values. At
            a minimum the gradient of the cost is the sum of theirs times these Lagrange
            multipliers, which for an inequality are not negative.
    """

    x: Any
    cost: Any
    grad_norm: Any
    iterations: Any
    converged: Any
    message: Any
    tol: Any
    history: np.recarray[Any, Any]
    violation: Any = 0.0
    multipliers: list[Any] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before constraints lacks their fields."""
        vars(self).update({"violation": _no_violation(state["cost"]), "multipliers": []} | state)

    def __repr__(self) -> str:
        if np.ndim(self.cost):
            return f"Result({summary(self)})"
        return f"Result({summary(self)}: {self.message!r})"


class History:
    """The cost and the gradient norm of each problem after each of its iterations.

    It is made of snapshots, each the iteration, cost and gradient norm of every problem.
    """

    def __init__(self, start: Sequence[Any]) -> None:
        self._batch, self._new = np.shape(start[1])[:-1], [start]
        self._rows = np.zeros((0, 2, np.size(start[1])), start[1].dtype)

    def add(self, *snapshots: Sequence[Any]) -> None:
        self._new.extend(snapshots)

    def rows(self, iterations: Any) -> Any:
        """`[iteration, cost or gradient norm, *batch]`. A problem's last row fills its column."""
        count, last = self._rows.shape[-1], np.ravel(iterations)
        new, length = np.reshape(self._new, (len(self._new), 3, count)), last.max(initial=0) + 1
        places = new[:, 0].astype(int)
        if (missing := max(length, places.max(initial=0) + 1) - len(self._rows)) > 0:
            self._rows = np.pad(self._rows, [(0, missing + len(self._rows)), (0, 0), (0, 0)])
        self._rows[places, :, np.arange(count)] = new[:, 1:].swapaxes(1, 2)
        self._new = []
        index = np.minimum(np.arange(length)[:, None, None], last)
        return np.take_along_axis(self._rows, index, 0).reshape(length, 2, *self._batch)


def make_result(
    x: Any, rows: Any, status: Any, iterations: Any, tol: Any, has_gradient: bool = True
) -> Result:
    """The result at `x`, from the rows of a `History` and the numbers of the loop."""
    if not has_gradient:
        rows = np.stack([rows[:, 0], np.full_like(rows[:, 1], np.nan)], axis=1)
    status, iterations, tol = (np.reshape(n, rows.shape[2:]) for n in (status, iterations, tol))
    fields = [("cost", rows.dtype), ("grad_norm", rows.dtype)]
    history = np.rec.fromarrays([rows[:, 0], rows[:, 1]], dtype=fields)
    numbers = map(np.array, [*rows[-1], iterations, status == Status.CONVERGED, tol])
    cost, norm, iterations, converged, tol = (n if n.ndim else n.item() for n in numbers)
    message = message_of(status, has_gradient)
    return Result(x, cost, norm, iterations, converged, message, tol, history, _no_violation(cost))


def with_constraints(result: Result, violation: Any, multipliers: list[Any]) -> Result:
    """`result` with the fields for constraints, and a message that gives the violation."""
    pairs = zip(np.ravel(result.message), np.ravel(violation), strict=True)
    messages = [f"{message} The largest violation is {largest:.3g}." for message, largest in pairs]
    violation, message = (
        (violation, messages) if violation.ndim else (violation.item(), messages[0])
    )
    return dataclasses.replace(
        result, message=message, violation=violation, multipliers=multipliers
    )


def _no_violation(cost: Any) -> Any:
    return np.zeros_like(cost) if np.ndim(cost) else 0.0


def message_of(status: Any, has_gradient: bool = True) -> Any:
    """Why a run has ended, or a list of that for a batch."""
    messages = _MESSAGES if has_gradient else _MESSAGES_WITHOUT_GRADIENT
    return [messages[s] for s in status.tolist()] if status.ndim else messages[int(status)]


def summary(result: Result) -> str:
    """One line on where a run stands."""
    count = len(result.history) - 1
    if np.ndim(result.cost):
        done, size = np.sum(result.converged), len(result.converged)
        return f"iteration {count}, {done} of {size} problems converged"
    norm = "" if np.isnan(result.grad_norm) else f", gradient norm {result.grad_norm:.2e}"
    violation = f", violation {result.violation:.2e}" if result.multipliers else ""
    return f"iteration {count}, cost {result.cost:.9g}{norm}{violation}"
