"""Review each problem whose descent has ended: confirm its end, refuse it, or move it on."""

import math

import numpy as np

from riemkit.solvers import _termination
from riemkit.solvers._loop import State
from riemkit.solvers._objective import Objective, Oracle
from riemkit.solvers._problem import GRADIENT_REMEDY
from riemkit.solvers._termination import MAX_NEWTON_STEPS, Status
from riemkit.solvers.optimality._certificate import (
    LARGE,
    MAX_PRODUCTS,
    PRECISIONS,
    TINY_UNIT,
    UNIT_RATIO,
)
from riemkit.solvers.optimality._escape import escape
from riemkit.solvers.optimality._sampling import Array, Neighbourhood
from riemkit.solvers.optimality._second_order import Findings, examine
from riemkit.solvers.optimality._wrong_gradient import has_wrong_gradient
from riemkit.solvers.optimality._wrong_hessian import has_right_hessian, nearby_point

# So many products find a negative curvature of about this share of the largest.
_ESCAPE_PRODUCTS, _RESOLUTION = (100, MAX_PRODUCTS), 1 / 200
_ESCAPE_NUMBERS = 2**24  # Within those bounds, it gets as many products as have this many numbers.

# Ends with a small gradient, or with the least that the method can reach.
_STATIONARY = Status.UNCERTIFIED, Status.STALLED
_REVIEWED = *_STATIONARY, Status.MAX_ITERATIONS, Status.NOT_FINITE_DOWNHILL


class Reviewer:
    """The verdicts on the problems of one run. Its arrays have a first axis even for one problem.

    Args:
        oracle: The cost, for NumPy arrays.
        max_iterations: That of the run.
        has_grad: Whether the gradient is the user's `grad`.
    """

    def __init__(self, oracle: Oracle, max_iterations: int, has_grad: bool) -> None:
        self._oracle, self._max_iterations, self._has_grad = oracle, max_iterations, has_grad
        self._count = math.prod(oracle.space.batch)
        self._is_reviewed = np.zeros(self._count, bool)
        self._newton_steps = np.zeros(self._count, int)

    def review(self, state: State) -> tuple[Array, Array]:
        """The status of each problem after the review of those that have newly ended, and a point.

        One that has become `PROBING` is to start anew from that point, which is lower.
        """
        status, x = np.ravel(state.status), state.best.x
        if (is_due := np.isin(status, _REVIEWED) & ~self._is_reviewed).any():
            verdicts, lower = self._judge(state, is_due)
            status, x = np.where(is_due, verdicts, status), lower.astype(x.dtype).reshape(x.shape)
            self._is_reviewed |= is_due & (verdicts != Status.PROBING)
        return status.astype("int32").reshape(np.shape(state.status))[()], x

    def check_gradient(self, state: State) -> None:
        """Refuse a wrong gradient in a run that is under way."""
        x, generic, given, _, unit = self._place(state)
        near = Neighbourhood(self._oracle, x, unit, given, generic)
        self._require_right_gradient(near, np.ravel(state.status) <= Status.STEPPING)

    def _place(self, state: State) -> list[Array]:
        """With a row for each problem: its best point, a generic tangent, and three units."""
        space, x = self._oracle.space, state.best.x
        own = _termination.own_unit(space, x, state.least_size)
        given = space.given_units(x) if space.has_units else np.zeros_like(x)
        felt = _termination.felt_unit(space, x, own, state.scale)
        arrays = x, space.generic_tangent(x), given, own, felt
        return [np.asarray(a, "float64").reshape(self._count, -1) for a in arrays]

    def _judge(self, state: State, is_due: Array) -> tuple[Array, Array]:
        status, place = np.ravel(state.status), self._place(state)
        x, generic, given, _, unit = place
        near = Neighbourhood(self._oracle, x, unit, given, generic)
        self._require_right_gradient(near, is_due)
        findings, is_stationary = Findings(x), is_due & np.isin(status, _STATIONARY)
        # A given tolerance says how close is close enough, and a stalled run claims nothing.
        bounds_error = (status == Status.UNCERTIFIED) & (np.ravel(state.progress.tol) < 0)
        is_large = self._oracle.space.size > LARGE
        if is_stationary.any() and not is_large:
            self._examine(state, findings, is_stationary, bounds_error, near, place)
        # Lanczos's method has no preconditioner, which shows curvature that is otherwise too small.
        is_open = is_stationary & ~findings.has_lower
        if is_open.any() and (is_large or self._oracle.precondition is not None):
            self._escape(state, findings, is_open, bounds_error, unit)

        self._newton_steps += findings.is_far
        is_endless = self._newton_steps > MAX_NEWTON_STEPS
        has_time = np.ravel(state.progress.iterations) < self._max_iterations
        cases = {
            Status.ILL_CONDITIONED: findings.is_far & (~findings.has_lower | is_endless),
            Status.PROBING: findings.has_lower & has_time,
            Status.MAX_ITERATIONS: findings.has_lower,
            Status.CONVERGED: status == Status.UNCERTIFIED,
        }
        return np.select(list(cases.values()), list(cases), status), findings.x

    def _examine(
        self,
        state: State,
        findings: Findings,
        active: Array,
        bounds_error: Array,
        near: Neighbourhood,
        place: list[Array],
    ) -> None:
        """Add what Lanczos's method finds to `findings`."""
        (x, generic, given, own, unit), norm = place, np.ravel(state.best.grad_norm).astype(float)
        examine(near, findings, active, norm, bounds_error, trusts_model=True)
        # A coordinate near 0 does not show its unit: it may be tiny, or 1, or that of the rest.
        largest, least = np.abs(x).max(axis=1, keepdims=True).clip(1), near.units.min(axis=1)
        for other, applies, checks_gradient in (
            (np.where(own > 0, own, TINY_UNIT), UNIT_RATIO * own < unit, own > 0),
            (largest, largest > UNIT_RATIO * least[:, None], False),
        ):
            is_tried = active & ~findings.has_lower & applies[:, 0] & ~given.all(axis=1)
            if is_tried.any():
                near = Neighbourhood(self._oracle, x, other, given, generic)
                if (is_checked := is_tried & np.ravel(checks_gradient)).any():
                    self._require_right_gradient(near, is_checked)
                examine(near, findings, is_tried, norm, bounds_error, trusts_model=False)

    def _escape(
        self, state: State, findings: Findings, active: Array, bounds_error: Array, unit: Array
    ) -> None:
        """Add what conjugate gradients find to `findings`."""
        is_due, has_tol, unit = (
            a.reshape(np.shape(state.status))[()]
            for a in (active, ~bounds_error, unit.astype(self._oracle.space.dtype))
        )
        objective = Objective(
            self._trusted_oracle(state), state.scale, state.best.least_cost, is_due
        )
        most = int(np.clip(_ESCAPE_NUMBERS // self._oracle.space.size, *_ESCAPE_PRODUCTS))
        found = escape(objective, state.point, unit, has_tol, most)
        findings.add(active & np.ravel(found.has_lower), found.point.x.reshape(self._count, -1))
        findings.is_far |= active & np.ravel(found.is_far)

    def _trusted_oracle(self, state: State) -> Oracle:
        """The oracle, less its Hessian products if they might hide negative curvature here."""
        oracle, space = self._oracle, self._oracle.space
        if oracle.hessian is None:
            return oracle
        share = max(_RESOLUTION / math.sqrt(space.size), 8 * PRECISIONS[space.dtype].difference)
        is_right = has_right_hessian(oracle, state.point, nearby_point(oracle, state.point), share)
        return oracle if is_right else oracle._replace(hessian=None)

    def _require_right_gradient(self, near: Neighbourhood, active: Array) -> None:
        is_wrong, is_batch = has_wrong_gradient(near, active), bool(self._oracle.space.batch)
        if not is_wrong.any():
            return
        cause = (
            "`grad` must return the Euclidean gradient, and riemkit.check_gradient tests it."
            if self._has_grad
            else "What passes through NumPy, SciPy, float(), .numpy(), .detach() or stop_gradient "
            f"is missing from it. {GRADIENT_REMEDY}"
        )
        place = f" in problem {np.argmax(is_wrong)}" * is_batch
        raise ValueError(
            f"The gradient of `cost` is wrong{place}: it does not match the change of the cost. "
            + cause
            + " In a batch, each value must also depend on its own problem alone." * is_batch
        )
