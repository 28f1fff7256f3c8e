"""Review each problem whose descent has ended: confirm its end, refuse it, or move it on."""

import numpy as np

from riemkit.solvers._certificate import TINY_UNIT
from riemkit.solvers._compile import Run
from riemkit.solvers._problem import GRADIENT_REMEDY
from riemkit.solvers._result import Report
from riemkit.solvers._sampling import Array, Neighbourhood
from riemkit.solvers._second_order import Findings, examine
from riemkit.solvers._termination import Status
from riemkit.solvers._wrong_gradient import has_wrong_gradient

_MAX_NEWTON_STEPS = 24  # A problem that needs more is too ill-conditioned for its dtype.
_UNIT_RATIO = 1024  # Two possible units that differ by more than this are both tried.

# Ends with a small gradient, or with the least that the method can reach.
_STATIONARY = Status.UNCERTIFIED, Status.STALLED
_REVIEWED = *_STATIONARY, Status.MAX_ITERATIONS, Status.NOT_FINITE_DOWNHILL


class Reviewer:
    """The verdicts on the problems of one run. Its arrays have a first axis even for one problem.

    Attributes:
        x: The points from which problems go on after the last review.
    """

    def __init__(self, run: Run, count: int, has_tol: bool, max_iterations: int) -> None:
        self._run, self._has_tol, self._max_iterations = run, has_tol, max_iterations
        self._verdicts, self._newton_steps = np.zeros((2, count), int)
        self._has_checked_early = False
        self.x: Array = None

    def review(self, report: Report, is_stopped: Array) -> Array:
        """The status of each problem, after the review of those that have newly ended."""
        status = report.status.ravel()
        is_due = np.isin(status, _REVIEWED) & (self._verdicts == 0) & ~is_stopped.ravel()
        if is_due.any():
            with np.errstate(all="ignore"):  # Inactive problems give 0 / 0, and a cost may be NaN.
                verdicts = self._judge(report, is_due)
            self._verdicts = np.where(is_due, verdicts, self._verdicts)
        return self.pending(report)

    def check_gradient_early(self, report: Report) -> None:
        """Refuse a wrong gradient now, if a cost that is called from Python takes many trials.

        With such a gradient each line search runs to its limit, and the run would take minutes.
        """
        expected = 100 + 4 * report.iterations.max(initial=0)
        if self._has_checked_early or self._run.python_calls <= expected:
            return
        self._has_checked_early = True
        x, generic, given, _, unit = (a.astype("float64") for a in self._run.place())
        with np.errstate(all="ignore"):
            near = Neighbourhood(
                self._run.sample, x, report.history.dtype.name, unit, given, generic
            )
            _require_right_gradient(near, report.status.ravel() == Status.STEPPING, report)

    def pending(self, report: Report) -> Array:
        """The status of each problem, as far as it has been reviewed."""
        verdicts = self._verdicts.reshape(report.status.shape)
        return np.where(verdicts > 0, verdicts, report.status)

    def take_resumed(self, is_stopped: Array) -> Array:
        """The problems that now go on. Each is reviewed again when it next ends."""
        resumes = (self._verdicts == Status.STEPPING) & ~is_stopped.ravel()
        self._verdicts[resumes] = 0
        return resumes

    def _judge(self, report: Report, is_due: Array) -> Array:
        status, dtype = report.status.ravel(), report.history.dtype.name
        x, generic, given, own, unit = (a.astype("float64") for a in self._run.place())
        grad_norm = report.history[-1, 1].ravel().astype("float64")
        near = Neighbourhood(self._run.sample, x, dtype, unit, given, generic)
        _require_right_gradient(near, is_due, report)

        findings, is_stationary = Findings(x), is_due & np.isin(status, _STATIONARY)
        # A given tolerance says how close is close enough, and a stalled run claims nothing.
        bounds_error = (status == Status.UNCERTIFIED) & (not self._has_tol)
        if is_stationary.any():
            examine(near, findings, is_stationary, grad_norm, bounds_error, trusts_model=True)
        # A coordinate near 0 does not show its unit: it may be tiny, or 1, or that of the rest.
        largest, least = np.abs(x).max(axis=1, keepdims=True).clip(1), near.units.min(axis=1)
        for other, applies, checks_gradient in (
            (np.where(own > 0, own, TINY_UNIT), _UNIT_RATIO * own < unit, own > 0),
            (
                largest,
                largest > _UNIT_RATIO * least[:, None],
                False,
            ),
        ):
            is_tried = is_stationary & ~findings.has_lower & applies[:, 0] & ~given.all(axis=1)
            if is_tried.any():
                near = Neighbourhood(self._run.sample, x, dtype, other, given, generic)
                if (is_checked := is_tried & np.ravel(checks_gradient)).any():
                    _require_right_gradient(near, is_checked, report)
                examine(near, findings, is_tried, grad_norm, bounds_error, trusts_model=False)

        self._newton_steps += findings.is_far
        gives_up = findings.is_far & (
            ~findings.has_lower | (self._newton_steps > _MAX_NEWTON_STEPS)
        )
        has_time = report.iterations.ravel() < self._max_iterations
        self.x = findings.x
        cases = [
            gives_up,
            findings.has_lower & has_time,
            findings.has_lower,
            status == Status.UNCERTIFIED,
        ]
        verdicts = [
            Status.ILL_CONDITIONED,
            Status.STEPPING,
            Status.MAX_ITERATIONS,
            Status.CONVERGED,
        ]
        return np.select(cases, verdicts, status)


def _require_right_gradient(near: Neighbourhood, active: Array, report: Report) -> None:
    is_wrong, is_batch = has_wrong_gradient(near, active), report.status.ndim > 0
    if is_wrong.any():
        place = f" in problem {np.argmax(is_wrong)}" * is_batch
        raise ValueError(
            f"The gradient of `cost` is wrong{place}: it does not match the change of the cost. "
            "What passes through NumPy, SciPy, float(), .numpy(), .detach() or stop_gradient is "
            f"missing from it. {GRADIENT_REMEDY}"
            + " In a batch, each value must also depend on its own problem alone."
            * is_batch
        )
