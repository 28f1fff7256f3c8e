"""Shortcuts for eager code, where every operation has a cost.

A formula asks whether its data is ordinary, and then leaves out a guard that would change nothing.
"""

from riemkit.backend._ops import ops
from riemkit.backend._types import Tensor


class Shortcuts:
    """A part of `Backend`. A backend that compiles keeps these defaults, and takes no shortcut."""

    def can_branch_on(self, x: Tensor) -> bool:
        """Whether shortcuts pay, and Python can read `x` without waiting for a device."""
        return False

    def is_known(self, condition: Tensor) -> bool:
        """True only if `condition` holds everywhere, and Python `can_branch_on` it."""
        return False

    def is_known_between(self, x: Tensor, low: float, high: float) -> bool:
        """`is_known` for `low <= x <= high`."""
        return False

    def is_constant(self, x: Tensor) -> bool:
        """True only if `x` has values, and nothing is differentiating, batching or tracing it."""
        return False

    def has_quick_float64(self, x: Tensor) -> bool:
        """Whether to work on the float32 `x` in float64, in place of compensated arithmetic."""
        return False

    def pair(self, a: Tensor, b: Tensor, axis: int) -> Tensor:
        """Two batches of matrices, stacked along a negative `axis`. It keeps `batch_last`."""
        return ops.stack([a, b], axis)

    def batch_last(self, matrices: Tensor) -> Tensor:
        """The same matrices, perhaps with the batch innermost in memory, for quicker products.

        The batch is one axis. Complex matrices have a fourth axis, for their two parts.
        """
        return matrices
