"""The user's functions: checks what they return, and makes them functions of one vector."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from riemkit.backend import Tensor, Trace, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.solvers._args import arrays_as_tensors, tensors_as_arrays
from riemkit.solvers._unknowns import Unknowns, as_array, require_concrete

Function: TypeAlias = Callable[..., Any]

GRADIENT_REMEDY = (
    "Compute the whole cost from x with keras.ops or the backend's functions, or keep it in NumPy "
    "and SciPy and pass its gradient as `grad`."
)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A cost, its unknowns and its data. The methods take vectors of `unknowns.space`.

    Those whose names begin with `numpy` take and return NumPy arrays, and the others tensors.
    `grad`, `hessp` and `preconditioner` are always called with NumPy arrays, and so is `cost`
    beside a `grad`, or if `takes_numpy`. A `start` is a vector to go on from, in place of `x0`.
    """

    cost: Function
    unknowns: Unknowns
    args: tuple[Any, ...] = ()
    grad: Function | None = None
    hessp: Function | None = None
    preconditioner: Function | None = None
    takes_numpy: bool = False
    start: Any = None

    def __post_init__(self) -> None:
        require_cost(self.cost)
        for name in ("grad", "hessp", "preconditioner"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(
                    f"`{name}` must be a function or None; got {type(function).__name__}."
                )
        if not isinstance(self.args, tuple):  # As SciPy does.
            object.__setattr__(self, "args", (self.args,))

    @property
    def is_in_numpy(self) -> bool:
        """Whether the cost takes NumPy arrays."""
        return self.takes_numpy or self.grad is not None

    def without_gradient(self, x: Any) -> "Problem":
        """The problem for a method that only calls the cost. Any other function is dropped.

        The cost gets NumPy arrays, unless a call at the start `x` shows that it works on tensors:
        it returns one, or takes nothing else.
        """
        arrays = Problem(self.cost, self.unknowns, self.args, takes_numpy=True)
        if self.is_in_numpy:
            return arrays
        tensors = Problem(self.cost, self.unknowns, self.args)
        try:
            result = self.cost(self.unknowns.to_arrays(x), *arrays.numpy_args)
        except Exception:  # As when PyTorch refuses to multiply a tensor by an array.
            if tensors._can_evaluate(x):
                return tensors
            raise
        return tensors if ops.is_tensor(result) and tensors._can_evaluate(x) else arrays

    @functools.cached_property
    def tensor_args(self) -> tuple[Any, ...]:
        """`args`, with each NumPy array as a tensor. Floats take the precision of the point."""
        return arrays_as_tensors(self.args, self.unknowns.space.dtype, self.unknowns.parts[0])

    @functools.cached_property
    def numpy_args(self) -> tuple[Any, ...]:
        """`args`, with each dense tensor as a NumPy array."""
        return tensors_as_arrays(self.args)

    # A cost of tensors

    def value(self, x: Tensor) -> Tensor:
        """The cost of each problem, in the shape of the batch."""
        space = self.unknowns.space
        result = self.cost(self.unknowns.unflatten(space.split(x)), *self.tensor_args)
        self._require_scalar(result)
        if not ops.is_tensor(result):
            result = as_tensor(result, space.dtype)
        _require_real(dtype_of(result))
        return ops.cast(result, space.dtype)

    def value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The cost of each problem, and its Euclidean gradient."""
        return require_gradient(*native.value_and_gradient(self.value, x))

    def hessian_product(self, x: Tensor, u: Tensor) -> Tensor:
        """The Euclidean Hessian times `u`."""
        return native.hessian_product(self.value, x, u)

    def trace(self, x: Tensor, with_hessian: bool) -> Trace:
        """The cost and its derivatives, as a graph and the data that the cost reads now."""
        return native.trace_derivatives(self.value, x, with_hessian)

    def check(self, x: Tensor) -> None:
        """Call the cost once, uncompiled.

        A mistake in it then has a plain traceback. And whatever it builds on first use, such as the
        weights of a model, holds values rather than the symbolic tensors of a trace.
        """
        require_concrete(self.value(x), "Data that `cost` reads")

    def check_derivative(self, x: Tensor) -> None:
        """Differentiate the cost once, uncompiled, and explain why if only that fails."""
        try:
            self.value_and_gradient(x)
        except NotImplementedError:
            raise
        except (TypeError, RuntimeError) as error:  # As JAX and PyTorch refuse a call of NumPy.
            self.value(x)
            raise ValueError(
                "The gradient of `cost` cannot be computed, though its value can. The usual cause "
                f"is that x is passed to NumPy, SciPy or float(). {GRADIENT_REMEDY}"
            ) from error

    # Functions of NumPy arrays

    def numpy_value(self, x: Any) -> Any:
        """`value`, for a cost of either kind."""
        if not self.is_in_numpy:
            return native.to_numpy(self.value(native.from_numpy(x.copy(), self.unknowns.parts[0])))
        with native.keeping_dtype(self.unknowns.space.dtype):
            result = self.cost(self.unknowns.to_arrays(x), *self.numpy_args)
        self._require_scalar(result)
        result = as_array(result, "cost")
        _require_real(result.dtype.name)
        return result.astype(x.dtype)

    def numpy_value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        """`cost` and `grad`. Neither is called where the other's argument has no meaning."""
        assert self.grad is not None
        nan = np.full(self.unknowns.space.batch, np.nan, x.dtype)
        value = self.numpy_value(x) if np.isfinite(x).all(axis=-1).any() else nan
        if not np.isfinite(value).any():
            return value, np.full_like(x, np.nan)
        return value, self._call("grad", x)

    def numpy_hessp(self, x: Any, u: Any) -> Any:
        """The user's `hessp`."""
        return self._call("hessp", x, u)

    def numpy_preconditioner(self, x: Any, u: Any) -> Any:
        """The user's `preconditioner`."""
        return self._call("preconditioner", x, u)

    def check_independence(self, start: Any, end: Any) -> None:
        """Raise if moving some problems of a batch from `start` to `end` changes other costs."""
        moves = np.random.default_rng(0).permutation(len(start)) % 2 == 0
        before, after = (
            self.numpy_value(x)[~moves] for x in (start, np.where(moves[:, None], end, start))
        )
        with np.errstate(invalid="ignore"):  # A problem that has failed may be infinite.
            changes = abs(after - before) > math.sqrt(self.unknowns.space.epsilon) * abs(before)
        if changes.any():
            raise ValueError(
                "With batched=True, each value of `cost` must depend on its own problem alone, but "
                f"that of problem {np.flatnonzero(~moves)[changes][0]} changes with the others. "
                "Look for a sum, mean or norm without `axis`, or solve them as one problem."
            )

    def _can_evaluate(self, x: Any) -> bool:
        try:
            self.numpy_value(x)
        except Exception:
            return False
        return True

    def _call(self, name: str, *vectors: Any) -> Any:
        result = getattr(self, name)(*map(self.unknowns.to_arrays, vectors), *self.numpy_args)
        return self.unknowns.from_arrays(result, name)

    def _require_scalar(self, result: Any) -> None:
        batch = self.unknowns.space.batch
        if not hasattr(result, "shape") and not np.isscalar(result):
            raise TypeError(
                f"`cost` must return one scalar for a problem; got {type(result).__name__}."
            )
        shape = tuple(np.shape(result) if np.isscalar(result) else result.shape)
        is_open = len(shape) == len(batch) == 1 and (batch == (-1,) or shape == (None,))
        if shape != batch and not is_open:  # A trace may not know the number of problems.
            wanted = f"one value for each problem, the shape {batch}"
            hint = "" if batch else " Sum it, or pass batched=True for independent problems."
            raise ValueError(
                f"`cost` must return {wanted if batch else 'a scalar'}; got the shape "
                f"{shape}.{hint}"
            )


def require_cost(cost: Any) -> None:
    if not callable(cost):
        raise TypeError(f"`cost` must be a function of the point; got {type(cost).__name__}.")


def require_gradient(value: Tensor, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    if gradient is None:
        raise ValueError(
            "`cost` does not depend on x, or not through operations that have a derivative. "
            f"{GRADIENT_REMEDY}"
        )
    return value, gradient


def _require_real(dtype: str) -> None:
    if "complex" in dtype:
        raise TypeError(
            f"`cost` must return a real number; got {dtype}. If its imaginary part is only "
            "rounding, return its real part."
        )
