"""Run an optimizer on one function, and keep the points that it visits."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

import riemkit
from riemkit.manifolds import Manifold


def descend(
    cost: Callable[[Any], Any],
    start: NDArray[Any],
    manifold: Manifold,
    optimizer: keras.optimizers.Optimizer,
    steps: int,
) -> NDArray[Any]:
    """The start and the point after each step, along the first axis."""
    x = keras.Variable(start, dtype=start.dtype.name)
    riemkit.assign_to_manifold(x, manifold)
    gradient, visited = ops.grad(cost), [start]
    for _ in range(steps):
        optimizer.apply([gradient(ops.convert_to_tensor(x))], [x])
        visited.append(x.numpy().copy())
    return np.stack(visited)
