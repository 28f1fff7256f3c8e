"""A whole run as one pure function, for a `Solver`."""

from typing import NamedTuple

from riemkit.backend import Tensor
from riemkit.solvers import _loop, _termination
from riemkit.solvers._control import repeat, select
from riemkit.solvers._objective import Oracle
from riemkit.solvers._space import Space
from riemkit.solvers._termination import MAX_NEWTON_STEPS, Status, first_status
from riemkit.solvers.methods._method import Method
from riemkit.solvers.optimality._certificate import TINY_UNIT, UNIT_RATIO
from riemkit.solvers.optimality._escape import escape


class _Run(NamedTuple):
    state: _loop.State
    has_ended: Tensor
    newton_steps: Tensor
    retests: Tensor  # Whether the point has passed in one unit, and is due in a second.


def descend(
    method: Method, oracle: Oracle, x: Tensor, tol: Tensor, max_iterations: int
) -> _loop.State:
    """The last state of a run from `x`, on tensors or on NumPy arrays. It raises nothing.

    Its `best` is the point to report, and its `status` says why it has ended. A negative `tol`
    stands for the default.
    """
    space, xp = oracle.space, oracle.space.xp

    def descend_and_test(run: _Run) -> _Run:
        state = repeat(
            lambda state: xp.any(_loop.is_descending(state)),
            lambda state: _loop.iterate(method, oracle, state, max_iterations),
            run.state,
        )
        objective = _loop.objective_of(oracle, state, Status.TESTING)
        is_small, is_stalled = objective.active, xp.equal(state.status, int(Status.STALLED))
        objective = objective._replace(active=(is_small | is_stalled) & ~run.has_ended)
        unit, other, is_in_doubt = _units(space, state)
        skips_newton = (state.progress.tol >= 0) | is_stalled | run.retests
        with space.factorizing(state.point.x):
            found = escape(objective, state.point, select(run.retests, other, unit), skips_newton)

        newton_steps = select(found.is_far, run.newton_steps + 1, run.newton_steps)
        has_lower, is_endless = objective.active & found.has_lower, newton_steps > MAX_NEWTON_STEPS
        resumes = has_lower & ~is_endless & (state.progress.iterations < max_iterations)
        verdict = first_status(
            space,
            (has_lower & is_endless, Status.ILL_CONDITIONED),
            (has_lower, Status.MAX_ITERATIONS),
            (is_small, Status.CONVERGED),
            (is_stalled, Status.STALLED),
        )
        retests = objective.active & ~has_lower & is_in_doubt & ~run.retests
        state = state._replace(status=select(objective.active & ~retests, verdict, state.status))
        state = _loop.resume(space, state, resumes, found.point)
        return _Run(state, ~(resumes | retests), newton_steps, retests)

    first = _loop.start(method, oracle, oracle.point(x), tol)
    run = _Run(first, no := space.full(False, "bool"), space.full(0), no)
    return repeat(lambda run: ~xp.all(run.has_ended), descend_and_test, run).state


def _units(space: Space, state: _loop.State) -> tuple[Tensor, Tensor, Tensor]:
    """The unit of a small coordinate, another that a point near 0 may have, and whether it may."""
    own = _termination.own_unit(space, state.point.x, state.least_size)
    unit = _termination.felt_unit(space, state.point.x, own, state.scale)
    tiny = select(own > 0, own, space.full(TINY_UNIT))
    return unit, select(UNIT_RATIO * unit < 1, space.full(1), tiny), UNIT_RATIO * own < 1
