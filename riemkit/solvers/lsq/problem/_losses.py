"""The loss functions ρ of SciPy's `least_squares`, of a squared length z in units of the scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from riemkit.solvers.lsq.problem._vectors import Array


class Loss(NamedTuple):
    """A robust loss.

    Attributes:
        value: ρ(z), in NumPy.
        weight: ρ′(z), the weight of a row. It takes the module of array functions first.
    """

    value: Callable[[Array], Array]
    weight: Callable[[Any, Any], Any]


LOSSES: dict[str, Loss | None] = {
    "linear": None,
    "huber": Loss(
        lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        lambda xp, z: 1 / xp.sqrt(xp.maximum(z, xp.ones_like(z))),
    ),
    # Its usual form, 2 (√(1 + z) − 1), cancels.
    "soft_l1": Loss(lambda z: 2 * z / (np.sqrt(1 + z) + 1), lambda xp, z: 1 / xp.sqrt(1 + z)),
    "cauchy": Loss(np.log1p, lambda _, z: 1 / (1 + z)),
}
