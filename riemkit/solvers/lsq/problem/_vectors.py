"""NumPy vectors with an entry for each unknown."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def dot(u: Array, v: Array) -> float:
    """Not `np.dot`: BLAS gives a long one to several threads, which spin against the backend's."""
    return float(np.einsum("i,i->", u, v))


def with_zero(vector: Array) -> Array:
    """The vector with a last entry of 0, which is the column of every point that does not move."""
    return np.append(vector, 0.0)
