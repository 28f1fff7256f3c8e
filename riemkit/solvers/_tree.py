"""Operations on a solver's state, which is a pytree of tensors.

In a batch each problem takes its own branches. A number has the shape `[*batch, 1]`, so that it
broadcasts against a vector.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of

T = TypeVar("T")


def select(mask: Tensor, chosen: T, other: T) -> T:
    """The pytree `chosen` for the problems in `mask`, and `other` for the rest."""
    if is_single(mask) and native.is_concrete(mask):
        return chosen if mask[0] else other
    return keras.tree.map_structure(
        lambda a, b: a if a is b else ops.where(mask, a, b), chosen, other
    )


def cond(mask: Tensor, chosen: Callable[[], T], other: Callable[[], T]) -> T:
    """Like `select`, but a single problem computes only the side that it takes."""
    if not is_single(mask):
        return select(mask, chosen(), other())
    if native.is_concrete(mask):
        return chosen() if mask[0] else other()
    return ops.cond(mask[0], chosen, other)


def cond_any(mask: Tensor, chosen: Callable[[], T], other: T) -> T:
    """Like `cond`, but a batch too computes `chosen` only if one of its problems takes it."""
    if is_single(mask):
        return cond(mask, chosen, lambda: other)
    return ops.cond(ops.any(mask), lambda: select(mask, chosen(), other), lambda: other)


def is_single(mask: Tensor) -> bool:
    """Whether `mask` is that of one problem, not of a batch."""
    return len(mask.shape) == 1


def ravel(tree: Any) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """A pytree as a vector of floats and one of integers, and the function that restores it.

    TensorFlow spends 50 µs on each argument of a compiled call, and a state has about 45 leaves.
    """
    like = keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, dtype_of(t)), tree)
    leaves = [ops.reshape(leaf, (-1,)) for leaf in keras.tree.flatten(tree)]
    floats = [leaf for leaf in leaves if "float" in dtype_of(leaf)]
    integers = [ops.cast(leaf, "int32") for leaf in leaves if "float" not in dtype_of(leaf)]

    def unravel(vectors: list[Tensor]) -> Any:
        ends = [0, 0]

        def take(leaf: keras.KerasTensor) -> Tensor:
            i = "float" not in leaf.dtype
            start, ends[i] = ends[i], ends[i] + math.prod(leaf.shape)
            return ops.cast(ops.reshape(vectors[i][start : ends[i]], leaf.shape), leaf.dtype)

        return keras.tree.map_structure(take, like)

    return [ops.concatenate(floats), ops.concatenate(integers)], unravel
