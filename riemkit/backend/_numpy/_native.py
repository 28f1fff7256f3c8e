"""What formulas ask of `native`, on NumPy arrays. See `Backend` for each method's meaning."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from riemkit.backend._shortcuts import Shortcuts
from riemkit.backend._types import Tensor


class Native(Shortcuts):
    """It has no derivatives, random numbers or variables, and serves no fused kernel."""

    compiles = has_rough_eigh = False
    asinh, sinh = np.arcsinh, np.sinh

    def transpose(self, a: Tensor) -> Tensor:
        return a.swapaxes(-1, -2)

    def subtract_product(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> Tensor:
        return c - a @ (b if factor == 1 else factor * b)

    def result_dtype(self, dtype: str, like: Tensor) -> str:
        return dtype

    def refuse_derivative(self, result: Tensor, x: Tensor, message: str) -> Tensor:
        return result

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        for i in range(int(count)):
            value = body(i, value)
        return value

    def cond(self, condition: Tensor, function: Callable[[Any], Any], state: Any) -> Any:
        return function(state) if condition else state

    def clear_low_bits(self, integers: Tensor, count: int) -> Tensor:
        return integers & -(1 << count)

    def squared_norm_gap(self, x: Tensor, bound: float) -> Tensor:
        wide = x.astype("float64")
        return (bound - (wide * wide).sum(axis=-1, keepdims=True)).astype(x.dtype)

    # New arrays

    def full(self, shape: Any, value: float, like: Tensor, dtype: str | None = None) -> Tensor:
        return np.full(shape, value, dtype or like.dtype)

    def eye(self, rows: int, columns: int, like: Tensor) -> Tensor:
        return np.eye(rows, columns, dtype=like.dtype)

    def arange(self, size: Any, like: Tensor) -> Tensor:
        return np.arange(size, dtype="int32")

    def generic(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return np.random.default_rng(0).uniform(-1, 1, shape).astype(like.dtype)

    # Rows of tables

    def take_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids]

    def put_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        table[ids] = rows
        return table

    def sum_rows(self, rows: Tensor, positions: Tensor, size: int) -> Tensor:
        sums = np.zeros((size, *rows.shape[1:]), rows.dtype)
        np.add.at(sums, positions[positions >= 0], rows[positions >= 0])
        return sums

    # Factorisations

    def factorize(self, function: Callable[..., Any], *matrices: Tensor) -> Any:
        """NumPy raises for a whole batch. Here only the matrices that fail give NaN."""
        with contextlib.suppress(np.linalg.LinAlgError):
            return function(*matrices)
        batch = np.broadcast_shapes(*(a.shape[:-2] for a in matrices))
        whole = [np.broadcast_to(a, (*batch, *a.shape[-2:])) for a in matrices]
        results = np.full_like(whole[-1], np.nan)
        for index in np.ndindex(batch):
            with contextlib.suppress(np.linalg.LinAlgError):
                results[index] = function(*(a[index] for a in whole))
        return results

    def cholesky(self, a: Tensor) -> Tensor:
        return self.factorize(np.linalg.cholesky, a)

    def invert_lower(self, lower: Tensor) -> Tensor:
        # An upper triangular matrix needs no pivoting, so this is plain back substitution.
        return self.factorize(np.linalg.inv, lower.mT).mT

    def is_positive_definite(self, a: Tensor) -> Tensor:
        return self.cholesky(a)[..., -1:, -1:] > 0

    def orthogonal_det(self, q: Tensor) -> Tensor:
        return np.linalg.det(q)

    # Every array has values, which cost nothing to read

    def is_known(self, condition: Tensor) -> bool:
        return condition.size > 0 and bool(condition.all())

    def is_known_between(self, x: Tensor, low: float, high: float) -> bool:
        return x.size > 0 and bool(low <= x.min() and x.max() <= high)

    def is_concrete(self, x: Tensor) -> bool:
        return True

    can_branch_on = is_cheap_to_read = is_constant = has_quick_float64 = is_concrete

    def is_on_cpu(self, like: Tensor | None) -> bool:
        return True

    def host_arrays(self, *arrays: Tensor) -> list[Tensor]:
        return list(arrays)

    def is_tracing_python(self) -> bool:
        return False

    def is_variable(self, candidate: object) -> bool:
        return False

    def read(self, value: Any) -> Tensor:
        return value

    fusion_barrier = read

    def shared_dtype(self, values: Sequence[Any]) -> str | None:
        return None

    def constant_folding(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
