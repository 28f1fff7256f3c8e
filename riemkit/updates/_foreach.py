"""Join small parameters into one batch, so that their geometry is compiled and dispatched once."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

from riemkit.backend import Tensor, native, ops
from riemkit.updates._rule import Rule, Slots
from riemkit.updates._spec import Key, ParameterSpec

Pointwise: TypeAlias = Callable[[Key, ParameterSpec, Slots], Slots]

_LARGEST = 2**16  # A larger parameter has more to lose by being copied than to gain.


def foreach(
    function: Pointwise, rule: Rule, specs: Mapping[Key, ParameterSpec], tensors: dict[Key, Slots]
) -> dict[Key, Slots]:
    """`function(key, spec, tensors[key])` for each key, in as few calls as possible.

    `function` must treat each point by itself. For a batch it gets the key of the first member.
    """
    groups: dict[Hashable, list[Key]] = {}
    for key in tensors:
        groups.setdefault(_signature(rule, specs[key]) or key, []).append(key)
    results: dict[Key, Slots] = {}
    for first, *others in groups.values():
        if others:
            results |= _batched(function, [first, *others], specs, tensors)
        else:
            results[first] = function(first, specs[first], tensors[first])
    return results


def _signature(rule: Rule, spec: ParameterSpec) -> Hashable:
    """What the members of a batch have in common, or None for a parameter that stays alone."""
    # A user's rule or manifold may count on seeing one variable as it is.
    is_pointwise = rule.is_pointwise and spec.manifold and spec.manifold.is_builtin
    if is_pointwise and 0 < math.prod(spec.shape) <= _LARGEST:
        return spec.manifold, _split_shape(spec)[1], spec.dtype, spec.rate_factor
    return None


def _batched(
    function: Pointwise,
    keys: list[Key],
    specs: Mapping[Key, ParameterSpec],
    tensors: dict[Key, Slots],
) -> dict[Key, Slots]:
    batches, point_shapes = zip(*(_split_shape(specs[key]) for key in keys), strict=True)
    counts = list(map(math.prod, batches))
    # Equal shapes are stacked, which is one operation to trace in place of one for each.
    is_even = len(set(batches)) == 1

    def join(parts: list[Tensor]) -> Tensor:
        point = tuple(parts[0].shape)[len(batches[0]) :]
        if is_even:
            return ops.reshape(ops.stack(parts), (sum(counts), *point))
        return ops.concatenate([ops.reshape(part, (-1, *point)) for part in parts])

    def split(whole: Tensor) -> list[Tensor]:
        whole, point = native.fusion_barrier(whole), tuple(whole.shape)[1:]
        if is_even:
            return ops.unstack(ops.reshape(whole, (len(keys), *batches[0], *point)))
        parts = ops.split(whole, list(itertools.accumulate(counts))[:-1])
        return [ops.reshape(p, (*batch, *point)) for p, batch in zip(parts, batches, strict=True)]

    joined = {name: join([tensors[key][name] for key in keys]) for name in tensors[keys[0]]}
    spec = dataclasses.replace(specs[keys[0]], shape=(sum(counts), *point_shapes[0]))
    new = {name: split(whole) for name, whole in function(keys[0], spec, joined).items()}
    return {key: {name: new[name][i] for name in new} for i, key in enumerate(keys)}


def _split_shape(spec: ParameterSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch axes, and the axes of a point."""
    rank = len(spec.shape) - spec.geometry.ndims
    return spec.shape[:rank], spec.shape[rank:]
