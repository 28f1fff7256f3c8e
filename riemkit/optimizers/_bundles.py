"""Work on many small variables as one, so that a geometry is compiled and dispatched once."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._rule import State

Pointwise: TypeAlias = Callable[[Weight, State], State]  # Treats each point on its own.

_LARGEST = 2**16  # A larger variable has more to lose by being copied than to gain.


def each_bundle(
    plan: Plan, indices: Iterable[int], states: dict[int, State], function: Pointwise
) -> dict[int, State]:
    """`function` of each of these weights and its state, in as few calls as possible."""
    bundles: dict[Hashable, list[int]] = {}
    for i in indices:
        bundles.setdefault(_kind(plan, plan.weights[i]) or i, []).append(i)
    results = (_together(plan, bundle, states, function) for bundle in bundles.values())
    return {i: state for result in results for i, state in result.items()}


def _kind(plan: Plan, weight: Weight) -> Hashable:
    """What the weights of a bundle have in common, or None for one that stays alone."""
    if weight.manifold and plan.is_all_own(weight) and 0 < math.prod(weight.shape) <= _LARGEST:
        return weight.manifold, _point_shape(weight), weight.dtype, weight.rate_factor
    return None


def _together(
    plan: Plan, bundle: list[int], states: dict[int, State], function: Pointwise
) -> dict[int, State]:
    first, *others = (plan.weights[i] for i in bundle)
    if not others:
        return {bundle[0]: function(first, states[bundle[0]])}
    batches = [w.shape[: len(w.shape) - w.rule_ndims] for w in (first, *others)]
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
            return ops.unstack(ops.reshape(whole, (len(bundle), *batches[0], *point)))
        parts = ops.split(whole, list(itertools.accumulate(counts))[:-1])
        return [ops.reshape(p, (*batch, *point)) for p, batch in zip(parts, batches, strict=True)]

    joined = {name: join([states[i][name] for i in bundle]) for name in states[bundle[0]]}
    weight = dataclasses.replace(first, shape=(sum(counts), *_point_shape(first)))
    new = {name: split(whole) for name, whole in function(weight, joined).items()}
    return {i: {name: new[name][k] for name in new} for k, i in enumerate(bundle)}


def _point_shape(weight: Weight) -> tuple[int, ...]:
    return weight.shape[len(weight.shape) - weight.rule_ndims :]
