"""The user's cost, as a function of a vector of the space."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor, dtype_of
from riemkit.solvers._space import Space

Cost: TypeAlias = Callable[[Any], Tensor]


def require_cost(cost: Any) -> None:
    if not callable(cost):
        raise TypeError(f"`cost` must be a function of the point; got {type(cost).__name__}.")


def value(cost: Cost, space: Space, x: Tensor) -> Tensor:
    """The cost of each problem, as a number of the space."""
    result = cost(space.packed(space.manifold.unchecked().split(x)))
    if not hasattr(result, "shape") and not np.isscalar(result):
        raise TypeError(
            f"`cost` must return one scalar tensor for a problem; got {type(result).__name__}."
        )
    shape = tuple(np.shape(result) if np.isscalar(result) else result.shape)
    if shape != space.batch:
        wanted = f"one value for each problem, the shape {space.batch}"
        advice = "" if space.batch else " Sum it, or pass batched=True for independent problems."
        raise ValueError(
            f"`cost` must return {wanted if space.batch else 'a scalar'}; got the shape {shape}."
            f"{advice}"
        )
    if not ops.is_tensor(result):
        result = as_tensor(result, space.dtype)
    if "complex" in dtype_of(result):
        raise TypeError(f"`cost` must return a real number; got {dtype_of(result)}.")
    return ops.cast(result, space.dtype)[..., None]


def value_and_gradient(cost: Cost, space: Space, x: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with its Euclidean gradient."""
    result, gradient = native.value_and_gradient(lambda x: value(cost, space, x), x)
    if gradient is None:
        raise ValueError(
            "`cost` does not depend on x, or not through operations that have a derivative. "
            "Compute it from its argument with keras.ops or the backend's functions, not NumPy's."
        )
    return result, gradient
