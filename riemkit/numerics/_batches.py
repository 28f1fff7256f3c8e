"""Operations on batch axes: broadcasting, masks, and weighted sums over the first axis."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from riemkit.backend import Tensor, native, ops


def broadcast(*tensors: Tensor) -> list[Tensor]:
    """The tensors at their common shape, which need not be known before run time."""
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len(shapes) == 1 and None not in shapes.pop():
        return list(tensors)
    zero = functools.reduce(operator.add, map(ops.zeros_like, tensors))
    return [tensor + zero for tensor in tensors]


def prepend_zero(a: Tensor, axis: int = -1) -> Tensor:
    """`a` with a 0 before its first entry along `axis`, which may be empty."""
    return ops.concatenate([_zeros_along(a, 1, axis), a], axis=axis)


def append_zeros(a: Tensor, count: int, axis: int) -> Tensor:
    """`a`, longer by `count` zeros along `axis`. On JAX, the float64 gradient of `pad` raises."""
    return ops.concatenate([a, _zeros_along(a, count, axis)], axis=axis)


def _zeros_along(a: Tensor, count: int, axis: int) -> Tensor:
    shape = list(ops.shape(a))
    shape[axis] = count
    return native.full(tuple(shape), 0, a)


def flatten_last(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`part`, which ends in the axes `shape`, with those axes made one."""
    return ops.reshape(part, (*ops.shape(part)[: len(part.shape) - len(shape)], math.prod(shape)))


def ravel(parts: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> Tensor:
    """Tensors that end in `shapes` after the same batch axes, joined along one last axis."""
    return ops.concatenate(list(map(flatten_last, parts, shapes)), axis=-1)


def unravel(x: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """The inverse of `ravel`."""
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    parts = [x[..., a:b] for a, b in itertools.pairwise(ends)] if len(shapes) > 1 else [x]
    batch = ops.shape(x)[:-1]
    return [ops.reshape(part, (*batch, *shape)) for part, shape in zip(parts, shapes, strict=True)]


def expand_like(numbers: Tensor, u: Tensor) -> Tensor:
    """`numbers`, whose axes are the leading ones of `u`, with axes of size 1 for the rest."""
    return numbers[(..., *[None] * (len(u.shape) - len(numbers.shape)))]


def ones_for(points: Tensor, ndims: int) -> Tensor:
    """Ones in the batch shape of `points`, whose last `ndims` axes hold one point."""
    return ops.ones_like(ops.stop_gradient(points)[(..., *[0] * ndims)])


def masked(u: Tensor, keep: Tensor | None, filler: Tensor) -> Tensor:
    """`u` with `filler` where `keep`, a mask of its leading axes, is false. None keeps all."""
    return u if keep is None else ops.where(expand_like(keep, u), u, filler)


def weighted_sum(weights: Tensor, u: Tensor) -> Tensor:
    """Σ weights[i] u[i], over the first axis."""
    return ops.sum(expand_like(weights, u) * u, axis=0)


def max_weight_entry(weights: Tensor, u: Tensor) -> Tensor:
    """The first `u[i]` of the largest weight. The other entries may be NaN."""
    if 0 in tuple(weights.shape):  # PyTorch has no maximum of an empty batch.
        return ops.sum(u, axis=0)
    is_top = weights >= ops.max(weights, axis=0)
    is_first = is_top & ops.equal(ops.cumsum(ops.cast(is_top, "int32"), axis=0), 1)
    return ops.sum(masked(u, is_first, ops.zeros_like(u)), axis=0)
