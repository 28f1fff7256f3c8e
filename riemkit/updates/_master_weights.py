"""Train a 16-bit weight through a float32 copy, its master, so that short steps add up.

The step moves the master, and the weight is its rounding. A point of the weight that is not the
rounding of its master has been assigned since, and replaces it. So a master may start as zeros.
"""

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of, epsilon
from riemkit.manifolds import Manifold
from riemkit.numerics._norms import every

# The spacing of a type's subnormal numbers, or for bfloat16 the size below which XLA flushes to 0.
_UNDERFLOW = {"float16": 2.0**-24, "bfloat16": 2.0**-126}


def needs_master(dtype: str) -> bool:
    """Whether a float type has 16 bits."""
    return dtype in _UNDERFLOW


class MasterStep:
    """A weight and its master during one step.

    Args:
        ids: The rows that the step can move, or None for all. They may repeat, or lie outside.

    Attributes:
        start: The master for the step to move.
    """

    def __init__(self, manifold: Manifold, weight: Tensor, master: Tensor, ids: Tensor) -> None:
        self._manifold, self._weight = manifold, weight
        count = None if ids is None else weight.shape[0]
        self._ids = None if count is None else ops.minimum(native.row_ids(ids, count), count - 1)
        x, rows = ops.cast(self._rows(weight), "float32"), self._rows(master)
        dtype = dtype_of(weight)
        # Not by rounding the master and comparing, as XLA may leave out such a rounding.
        rounding = 0.51 * epsilon(dtype) * ops.abs(x) + _UNDERFLOW[dtype]
        is_current = every(ops.abs(rows - x) <= rounding, manifold.ndims)
        x = native.cond(~ops.all(is_current), manifold.ensure_on_manifold, x)
        self._before = ops.where(is_current, rows, x)
        self.start = self._with_rows(master, ops.copy(self._before))  # A step writes in place.

    def weight_after(self, master: Tensor) -> Tensor:
        """The weight, with the rounding of each point that has moved in `master`."""
        after, old = self._rows(master), self._rows(self._weight)
        stayed = every(ops.equal(after, self._before), self._manifold.ndims)
        new = ops.where(stayed, old, self._manifold.cast_point(after, dtype_of(old)))
        return self._with_rows(self._weight, new)

    def _rows(self, table: Tensor) -> Tensor:
        return table if self._ids is None else native.take_rows(table, self._ids)

    def _with_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return rows if self._ids is None else native.put_rows(table, self._ids, rows)
