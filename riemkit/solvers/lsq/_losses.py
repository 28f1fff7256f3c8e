"""The loss functions ρ of SciPy's `least_squares`, of a squared length z in units of the scale."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def _huber(z: Array) -> tuple[Array, Array]:
    root = np.sqrt(np.maximum(z, 1))
    return np.where(z <= 1, z, 2 * root - 1), 1 / root


def _soft_l1(z: Array) -> tuple[Array, Array]:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root  # 2 (root − 1) would cancel.


def _cauchy(z: Array) -> tuple[Array, Array]:
    return np.log1p(z), 1 / (1 + z)


# Each gives ρ(z), and its derivative, which is the weight of the row.
ROBUST_LOSSES: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": _cauchy,
}
LOSSES = ("linear", *ROBUST_LOSSES)
