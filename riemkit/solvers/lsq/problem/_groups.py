"""A group of residuals within a problem: checks it against the blocks, and evaluates it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.numerics._complex import is_complex, pairs_of
from riemkit.solvers._args import arrays_as_tensors
from riemkit.solvers._unknowns import require_concrete
from riemkit.solvers.lsq.problem._blocks import Block
from riemkit.solvers.lsq.problem._compile import Compiler
from riemkit.solvers.lsq.problem._derivatives import (
    FORWARD_JACOBIAN,
    GRADIENTS,
    REVERSE_JACOBIAN,
    Derivative,
)
from riemkit.solvers.lsq.problem._losses import LOSSES
from riemkit.solvers.lsq.problem._vectors import Array

_MAX_COORDINATES = 4096  # Of the points of one row, whose part of JᵀJ is dense.
JACOBIAN_REMEDY = (
    "Compute the residuals from the points with keras.ops or the backend's functions, and not "
    "through NumPy, SciPy, float() or stop_gradient. Pass NumPy data in `args`."
)


class Rows(NamedTuple):
    """A group at one point.

    Attributes:
        residuals: `[n, r]`, in float64.
        cost: The sum over the rows.
        sqrt_weights: `[n, 1]`, the root of the weight that a robust loss gives each row; or None.
    """

    residuals: Array
    cost: float
    sqrt_weights: Array | None

    def weighted(self, values: Array) -> Array:
        """A value for each residual, times the root of its weight."""
        return values if self.sqrt_weights is None else values * self.sqrt_weights


class Group:
    """One function of the points of some blocks.

    Args:
        label: What errors call it.
        origin: The user's function.
        function: That, from a tensor of points for each variable, and `args`.
        variables: For each argument that is a point, the number of its block and its indices.
        is_dense: Whether there is one row of points, from which `function` makes all residuals.
        like: A tensor of the points' dtype, on their device.
        group_count: The number of groups in the problem.
    """

    def __init__(
        self,
        label: str,
        origin: Callable[..., Any],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        loss: tuple[str, float],
        variables: Sequence[tuple[int, Array]],
        is_dense: bool,
        like: Tensor,
        group_count: int,
    ) -> None:
        self.label, self.variables, self.is_dense = label, variables, is_dense
        self._function, self._like, self.origin = function, like, origin
        with native.constant_folding():  # Out of PyTorch's inference mode.
            self._args = arrays_as_tensors(args, dtype_of(like), like)
        self._loss, self._scale = loss
        self._is_checked = False  # Whether the function has worked once.
        self._blocks = sorted({block for block, _ in variables})
        self._kernels: dict[str, Callable[..., Any]] = {}
        self.compiler = Compiler(
            label,
            origin,
            self._residuals,
            tuple(self._blocks.index(block) for block, _ in variables),
            [native.from_numpy(index.astype(np.int32), like) for _, index in variables],
            like,
            group_count,
        )

    def take_columns(self, blocks: Sequence[Block]) -> list[Array]:
        """The `[n, dim]` columns of each variable, also kept as one `[Σ dim, n]` array."""
        columns = [blocks[block].columns[index] for block, index in self.variables]
        self.columns = np.concatenate(columns, axis=1).T.copy()
        return columns

    def require_size(self, blocks: Sequence[Block]) -> None:
        """Raise unless the points of a row have few enough coordinates."""
        if (count := sum(blocks[block].dim for block, _ in self.variables)) > _MAX_COORDINATES:
            subject = "`x0` has" if self.is_dense else f"{self.label}: the points of one row have"
            raise ValueError(
                f"{subject} {count:,} dimensions, and their Jacobian is dense, so the limit is "
                f"{_MAX_COORDINATES:,}. Use `Residuals` on smaller points, or `minimize`."
            )

    def call(self, points: Sequence[Array]) -> Array:
        """The residuals, uncompiled and checked.

        A mistake then has a plain traceback. And whatever the function builds on first use, such as
        the weights of a model, holds values rather than the symbolic tensors of a trace.
        """
        xs = [
            native.from_numpy(points[block][index], self._like) for block, index in self.variables
        ]
        residuals = self.compiler.call(xs)
        require_concrete(residuals, f"Data that {self.label} reads")
        return native.to_numpy(residuals)

    def evaluate(self, points: Sequence[Array]) -> tuple[Rows, list[Array]]:
        """The residuals, and the Euclidean gradient of their cost in each variable's points."""
        scale = np.array(self._scale, points[0].dtype)
        arrays = [*(points[block] for block in self._blocks), scale]
        residuals, *gradients = self._run("gradient", [GRADIENTS[self._loss]], arrays)
        residuals, self._size = np.array(residuals, float), residuals.size
        if (loss := LOSSES[self._loss]) is None:
            return Rows(residuals, float(np.sum(np.square(residuals))) / 2, None), gradients
        squares = np.sum(np.square(residuals / self._scale), axis=1, keepdims=True)
        cost = self._scale**2 * float(np.sum(loss.value(squares))) / 2
        return Rows(residuals, cost, np.sqrt(loss.weight(np, squares))), gradients

    def jacobian(self, points: Sequence[Array], bases: Sequence[Array]) -> Array:
        """`[Σ dim, n, r]` in float64, or in the dense form `[Σ dim, 1, n r]`."""
        arrays = [each[block] for each in (points, bases) for block in self._blocks]
        modes = [FORWARD_JACOBIAN, REVERSE_JACOBIAN]  # The second serves if the first fails.
        if 2 * self._size <= self.columns.size:  # A pass in reverse costs about two.
            modes.reverse()
        return np.asarray(self._run("Jacobian", modes, arrays), float)

    def _run(self, name: str, derivatives: Sequence[Derivative], arrays: Sequence[Array]) -> Any:
        if name in self._kernels:
            return self._kernels[name](*arrays)
        try:
            self._kernels[name], result = self.compiler.kernel(derivatives, arrays)
        except Exception as error:
            raise ValueError(
                f"{self.label}: the {name} cannot be computed, though the residuals can. "
                f"{JACOBIAN_REMEDY}"
            ) from error
        return result

    def _residuals(self, *xs: Tensor) -> Tensor:
        try:
            result = self._function(*xs, *self._args)
        except Exception as error:
            if self.is_dense or self._is_checked:
                raise
            arrays = [a for a in keras.tree.flatten(self._args) if ops.is_tensor(a)]
            raise ValueError(
                f"{self.label} failed on {len(xs[0])} rows of points with the shapes "
                f"{_shapes(xs)}{f' and `args` with the shapes {_shapes(arrays)}' * bool(arrays)}. "
                f"{type(error).__name__}: {error}"
            ) from error
        self._is_checked = True
        return self._as_rows(result)

    def _as_rows(self, result: Any) -> Tensor:
        """What the function has returned, as a real `[n, r]` tensor."""
        if not (ops.is_tensor(result) or isinstance(result, np.ndarray | np.generic)):
            raise TypeError(
                f"{self.label} must return one tensor; got {type(result).__name__}. Join several "
                "with keras.ops.stack or concatenate."
            )
        shape, count = tuple(result.shape), len(self.variables[0][1])
        if self.is_dense:
            count = shape[0] if shape else 1
        elif len(shape) != 2 or shape[0] != count:
            raise ValueError(
                f"{self.label} must return the shape [{count}, r], with a row of residuals for "
                f"each row of points; got {shape}. {_shape_hint(shape, count)}"
            )
        if 0 in shape:
            raise ValueError(f"{self.label} returned no residuals: the shape is {shape}.")
        result = pairs_of(result) if is_complex(result) else result
        result = as_tensor(result, dtype_of(self._like), self._like)
        return result if len(result.shape) == 2 else ops.reshape(result, (count, -1))


def _shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)


def _shape_hint(shape: tuple[int, ...], count: int) -> str:
    if not shape:
        return "Return the residuals themselves: `least_squares` squares and sums them."
    if shape[0] < count:
        return f"Row {shape[0]} has none."
    if shape[0] > count:
        return f"Row {count} has no points."
    return f"Use keras.ops.reshape(residuals, ({count}, -1))."
