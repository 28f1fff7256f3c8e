"""`Residuals`: a group of residuals, as the user states it."""

import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from riemkit.backend import native, ops
from riemkit.solvers.lsq.problem._losses import LOSSES
from riemkit.solvers.lsq.problem._vectors import Array


class Residuals:
    """A group of residuals for `least_squares`: one function, applied to rows of points.

    The group's cost is `½ Σ scale² ρ(|r|² / scale²)`, where `r` is the residual of one row.

    Args:
        function: `function(*points, *args)`. It gets a tensor of `n` points for each entry of
            `variables`, and returns the `[n, r]` residuals, real or complex. A row of those must
            depend only on the same row of the points.
        variables: A list of pairs `(name, indices)`: a key of `x0`, and which of its points each
            row takes. One integer gives every row the same point.
        args: A tuple of further arguments. Each NumPy array among them becomes a tensor, with
            floats in the precision of `x0`.
        loss: ρ, as in SciPy: `"linear"`, `"huber"`, `"soft_l1"` or `"cauchy"`.
        scale: The length of a residual beyond which a robust loss lowers its weight.
        name: What errors call the group, beside its place in the list. By default, the function's.

    Examples:
        >>> steps = np.array([[1.0, 0.0], [0.0, 1.0]])
        >>> Residuals(lambda a, b, d: b - a - d, [("xy", [0, 1]), ("xy", [1, 2])], args=(steps,))
        Residuals(<lambda>, 2 rows, loss='linear')
    """

    def __init__(
        self,
        function: Callable[..., Any],
        variables: Sequence[tuple[Any, Any]],
        args: Any = (),
        loss: str = "linear",
        scale: float = 1.0,
        *,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"`function` must be a function; got {type(function).__name__}.")
        self.function, self.args = function, args if isinstance(args, tuple) else (args,)
        self.name = getattr(function, "__name__", type(function).__name__) if name is None else name
        self.loss, self.scale = loss, require_loss(loss, scale)
        self.variables = _as_variables(variables, f"The residuals {self.name!r}")

    def __len__(self) -> int:
        return len(self.variables[0][1])

    def __repr__(self) -> str:
        return f"Residuals({self.name}, {len(self)} rows, loss={self.loss!r})"


def require_loss(loss: Any, scale: Any) -> float:
    """Raise unless these are the name of a loss and its scale. Returns the scale."""
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"`loss` must be one of {', '.join(map(repr, LOSSES))}; got {loss!r}.")
    if isinstance(scale, bool) or not (
        isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf
    ):
        raise ValueError(f"`scale` must be a positive and finite number; got {scale!r}.")
    return float(scale)


def as_indices(value: Any, subject: str) -> Array:
    """A copy of one integer or of a sequence of them, as an array."""
    indices = np.array(native.to_numpy(value) if ops.is_tensor(value) else value)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"{subject} must be integers; got {indices.dtype}.")
    if indices.ndim > 1:
        raise ValueError(f"{subject} must have one axis; got the shape {indices.shape}.")
    return indices if indices.size else indices.astype(int)


def _as_variables(variables: Any, owner: str) -> list[tuple[Hashable, Array]]:
    """The pairs of a name and its indices, which all have the same length."""
    is_list = isinstance(variables, list | tuple) and len(variables) > 0
    if not is_list or not all(isinstance(v, list | tuple) and len(v) == 2 for v in variables):
        raise TypeError(
            f"{owner}: `variables` must be a list of pairs of a name and indices, as in "
            '[("poses", i), ("poses", j)].'
        )
    names = [name for name, _ in variables]
    indices = [as_indices(i, f"{owner}: the indices of {name!r}") for name, i in variables]
    lengths = [len(index) for index in indices if index.ndim] or [1]
    if min(lengths) != max(lengths):
        raise ValueError(
            f"{owner}: the index arrays have the lengths {lengths}, so row {min(lengths)} lacks a "
            "point."
        )
    return [(n, np.broadcast_to(i, lengths[0])) for n, i in zip(names, indices, strict=True)]
