"""A Keras initializer that draws random points of a manifold."""

import numbers
import random
from typing import Any

import keras

from riemkit._config import config_of
from riemkit.backend import Tensor
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldInitializer(keras.initializers.Initializer):
    """Initialize a weight with random points of a manifold, from `manifold.random`.

    As with Keras's initializers, one instance gives the same values each time, and
    `keras.utils.set_random_seed` decides them if there is no `seed`.

    Args:
        manifold: A manifold or its serialized config.
        seed: The random seed.

    Examples:
        >>> from riemkit.manifolds import Stiefel
        >>> layer = keras.layers.Dense(8, kernel_initializer=ManifoldInitializer(Stiefel()))
    """

    def __init__(self, manifold: Manifold | dict[str, Any], *, seed: int | None = None) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"`seed` must be an integer or None; got {seed!r}.")
        self.manifold = as_manifold(manifold)
        self.seed = None if seed is None else int(seed)
        self._seed = random.randrange(2**30) if self.seed is None else self.seed

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.manifold.random(shape, dtype=dtype, seed=self._seed)

    def get_config(self) -> dict[str, Any]:
        return config_of(self, ["manifold", "seed"])
