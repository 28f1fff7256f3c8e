"""A Keras initializer that draws random points of a manifold, and projection of any other."""

import copy
import numbers
import random
from typing import Any

import keras
import numpy as np

from riemkit._config import config_of
from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import as_tensor, require_float
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.variable._large_tables import drawn, is_large, mapped


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldInitializer(keras.initializers.Initializer):
    """Initialize a weight with random points of a manifold, from `manifold.random`.

    As with Keras's initializers, one instance gives the same values each time, and
    `keras.utils.set_random_seed` decides them if there is no `seed`. A table of 2²³ numbers or more
    is drawn in chunks, each with a seed of its own.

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
        def draw(shape: Any, seed: Any) -> Tensor:
            return self.manifold.random(shape, dtype=dtype, seed=seed)

        if isinstance(shape, int) or not is_large(self.manifold, tuple(shape)):
            return draw(shape, self._seed)
        dtype = require_float(dtype or keras.config.floatx(), f"{self.manifold!r}: `dtype`")
        return drawn(draw, tuple(shape), dtype, self._seed)

    def get_config(self) -> dict[str, Any]:
        return config_of(self, ["manifold", "seed"])


# Keras's initializers whose entries do not depend on each other or on the shape.
_RANDOM = (
    keras.initializers.RandomUniform,
    keras.initializers.RandomNormal,
    keras.initializers.TruncatedNormal,
)
_CONSTANT = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)


class Projected(keras.initializers.Initializer):
    """The values of `initializer`, with the points that are off `manifold` projected."""

    def __init__(self, manifold: Manifold, initializer: Any) -> None:
        self.manifold, self.initializer = manifold, initializer

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        manifold, initializer = self.manifold, self.initializer
        shape = tuple(shape)
        if not is_large(manifold, shape):
            return manifold.ensure_on_manifold(as_tensor(initializer(shape, dtype=dtype), dtype))
        if type(initializer) is ManifoldInitializer and initializer.manifold == manifold:
            return initializer(shape, dtype=dtype)
        if type(initializer) in _CONSTANT and np.isscalar(getattr(initializer, "value", 0)):
            # Not within the compiled loop, where XLA would fold a projection of 0 to NaN.
            row = manifold.ensure_on_manifold(initializer((1, *shape[1:]), dtype=dtype))
            return drawn(lambda shape, _: ops.broadcast_to(row, shape), shape, dtype, 0)
        if not (type(initializer) in _RANDOM and isinstance(initializer.seed, int)):
            table = as_tensor(initializer(shape, dtype=dtype), dtype)
            return mapped(manifold.ensure_on_manifold, table, dtype)

        def draw(shape: tuple[int, ...], generator: Any) -> Tensor:
            reseeded = copy.copy(initializer)
            reseeded.seed = generator
            return manifold.ensure_on_manifold(reseeded(shape, dtype=dtype))

        return drawn(draw, shape, dtype, initializer.seed)
