"""The result of a `Solver`."""

from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, native
from riemkit.solvers._result import message_of


class Solution(NamedTuple):
    """The outcome of a `Solver`, in tensors. A compiled function can return it.

    With `batched=True`, each number has an entry for each problem.

    Attributes:
        x: The best point, in the form of `x0`. It has a derivative in `args`.
        cost: The cost there. It has a derivative in `args`.
        grad_norm: The length of the Riemannian gradient there.
        iterations: How many were taken.
        converged: Whether the run ended with `grad_norm <= tol`, at a point that passed the tests
            for a minimum.
        tol: The tolerance that was given, or the default as last measured.
        status: An integer that stands for the `message`.
    """

    x: Any
    cost: Tensor
    grad_norm: Tensor
    iterations: Tensor
    converged: Tensor
    tol: Tensor
    status: Tensor

    @property
    def message(self) -> Any:
        """Why the run ended, or a list of that for a batch. It cannot be read in a trace."""
        if not native.is_concrete(self.status):
            raise TypeError("`message` needs values. Return the solution from the traced function.")
        return message_of(np.asarray(native.to_numpy(self.status)))
