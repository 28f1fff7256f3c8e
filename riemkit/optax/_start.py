"""Start parameters on their manifolds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from riemkit.backend.dtypes import working_dtype
from riemkit.backend.keras_internals import keeping_64_bits
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.numerics._refusal import refuse_where
from riemkit.optax._leaves import PyTree, find_specs
from riemkit.updates import ParameterSpec


def initializer(manifold: Manifold) -> Callable[..., jax.Array]:
    """A function `(key, shape, dtype=float32)` that draws `manifold.random`, as for Flax.

    Examples:
        >>> from riemkit.manifolds import Stiefel
        >>> kernel = initializer(Stiefel())(jax.random.key(0), (8, 3))
        >>> bool(Stiefel().check_point_on_manifold(kernel))
        True
    """
    manifold = as_manifold(manifold)

    @keeping_64_bits()
    def initialize(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
        dtype = jnp.zeros((), dtype).dtype  # As JAX understands it.
        return manifold.random(shape, dtype.name, seed=jax.random.bits(key, (2,), "uint32"))

    return initialize


@keeping_64_bits()
def project(params: PyTree, manifolds: PyTree) -> PyTree:
    """`params`, with the points that are off their manifolds projected on them.

    An optimizer's first step does the same. A value outside an open set, such as the ball or the
    SPD matrices, has no nearest point: it raises `ValueError`, or becomes NaN under `jit`.

    Args:
        params: A tree of arrays.
        manifolds: As for the optimizers.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> project({"w": jnp.array([0.0, 2.0])}, {"w": Sphere()})["w"].tolist()
        [0.0, 1.0]
    """
    leaves, structure = jax.tree.flatten(params)
    for index, spec in find_specs(params, manifolds).items():
        leaves[index] = projected(spec, jnp.asarray(leaves[index]))
    return structure.unflatten(leaves)


def projected(spec: ParameterSpec, x: jax.Array) -> jax.Array:
    """`project` for one leaf."""
    return spec.geometry.ensure_on_manifold(refuse_outside(spec, x, x))


def refuse_outside(spec: ParameterSpec, x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which is refused at the points of `x` that have no projection."""
    outside = spec.geometry.has_no_projection(x.astype(working_dtype(spec.dtype)))
    if outside is None:
        return value
    return refuse_where(
        outside,
        value,
        lambda index: (
            f"{spec.geometry.off_message(spec.name, index)} "
            "`riemkit.optax.initializer(manifold)` draws points to start from."
        ),
    )
