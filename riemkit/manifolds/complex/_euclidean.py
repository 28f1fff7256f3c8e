"""Flat complex space."""

import dataclasses
from typing import Any

import keras

from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds.complex._base import Complex


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComplexEuclidean(Complex, Euclidean):
    """Flat space, whose points are complex numbers (`ndims=0`), vectors (1), matrices (2) or more.

    Args:
        ndims: The number of axes of one complex point. The attribute `ndims` is one more, for the
            last axis of 2 that a real variable has.

    Examples:
        >>> float(ComplexEuclidean().dist(0j, 3 + 4j))
        5.0
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ndims", self.ndims + 1)

    def get_config(self) -> dict[str, Any]:
        """`ndims`, as the constructor takes it."""
        return super().get_config() | {"ndims": self.ndims - 1}

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"ndims": self.ndims - 1}
