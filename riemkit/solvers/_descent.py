"""A whole run as one pure function, for a `Solver`."""

from riemkit.backend import Tensor
from riemkit.solvers import _loop
from riemkit.solvers._control import repeat
from riemkit.solvers._objective import Oracle
from riemkit.solvers.methods._method import Method


def descend(
    method: Method, oracle: Oracle, x: Tensor, tol: Tensor, max_iterations: int
) -> _loop.State:
    """The last state of a run from `x`, on tensors or on NumPy arrays. It raises nothing.

    Its `best` is the point to report, and its `status` says why it has ended. A negative `tol`
    stands for the default.
    """
    xp, state = oracle.space.xp, _loop.start(method, oracle, oracle.point(x), tol)
    state = repeat(
        lambda state: xp.any(_loop.is_descending(state)),
        lambda state: _loop.iterate(method, oracle, state, max_iterations),
        state,
    )
    return _loop.finish(oracle, state, False)
