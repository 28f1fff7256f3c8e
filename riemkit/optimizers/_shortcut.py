"""Move a large table by way of its rows' dot products, with no temporary of the table's size.

A rule that is `linear` never looks inside a tangent. So it is given, for each row, two numbers in
place of each tangent: how much of the gradient it holds, and how much of the tangent slot. The
manifold's `Span` does the rest on such numbers, and says where that would not be accurate.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant
from riemkit.manifolds.protocol import FusedKernel as Span
from riemkit.manifolds.protocol import LinearCombination as Combination
from riemkit.manifolds.protocol import TangentCoefficients as Tangent
from riemkit.numerics._scalar import nan_where, nonzero, safe_sqrt
from riemkit.optimizers._gradients import Gradient, is_touched
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._proposal import capped
from riemkit.optimizers._rule import Context, State, is_linear

_LEAST_SIZE = 2**17  # A smaller table gains less than it costs to compile both routes.


def has_shortcut(plan: Plan, weight: Weight, grad: Tensor) -> bool:
    shape = tuple(grad.shape)
    return (
        weight.geometry.is_builtin
        and is_linear(plan.rule)
        and len(plan.tangent_slots) <= 1
        and weight.dtype == "float32"
        and weight.has_rows
        and None not in shape
        and math.prod(shape) >= _LEAST_SIZE
        and native.chunk_size() is not None
    )


def by_shortcut(
    plan: Plan,
    weight: Weight,
    state: State,
    gradient: Gradient,
    rate: Tensor,
    count: Tensor,
    otherwise: Callable[[State], tuple[State, Tensor]],
) -> tuple[State, Tensor]:
    """The new state and the count of skipped points: `otherwise` unless every row is sure."""
    slot, g = next(iter(plan.tangent_slots), None), gradient.values
    span = weight.geometry.fused_kernel(state["value"], g, state[slot] if slot else None)
    if span is None:
        return otherwise(state)
    old = {name: state[name] for name in plan.slots if name != slot}
    step, tangent, scalars = _ask(plan, span, old, rate, count)
    change, carried = span.retr_transp(step, tangent)
    if slot:
        change = _in_terms_of(carried, change)

    numbers = [span.rr, *change, *carried, *scalars.values()]
    sure = ops.isfinite(functools.reduce(operator.add, (n for n in numbers if n is not None)))
    touched = None
    if gradient.is_lazy:
        touched = native.map_rows(is_touched, g)
        scalars = {name: ops.where(touched, scalars[name], old[name]) for name in old}
        sure = sure | ~touched

    def write(state: State) -> State:
        x, v, new = state["value"], state[slot] if slot else None, dict(scalars)
        if slot:
            new[slot] = v = native.map_rows(_new_tangent, carried, x, g, v, touched, out=v)
        return new | {"value": native.map_rows(_new_point, change, x, g, v, touched, out=x)}

    # Not one `cond`: JAX copies a table that both of its branches write.
    is_sure = ops.all(sure)
    written = native.cond(is_sure, write, state), ops.zeros((), "int32")
    return native.cond(~is_sure, lambda written: otherwise(written[0]), written)


def _ask(
    plan: Plan, span: Span, scalars: State, rate: Tensor, count: Tensor
) -> tuple[Tangent, Tangent, State]:
    """The rule's step, its new tangent slot and its new scalars."""
    zero = ops.zeros_like(span.rr)
    grad, given = ops.unstack(constant(np.eye(2), zero)[(..., *[None] * len(zero.shape))])

    def pair(stacked: Tensor) -> Tangent:
        return Tangent(*(native.fusion_barrier(stacked[i] + zero) for i in range(2)))

    def inner(a: Tensor, b: Tensor) -> Tensor:
        return span.rr if a is grad and b is grad else span.inner(pair(a), pair(b))

    def norm(a: Tensor) -> Tensor:
        length2 = inner(a, a)
        return safe_sqrt(nan_where(ops.isinf(length2), length2))

    at = Context(
        rate=rate,
        count=count,
        point=zero,
        weight_decay=ops.zeros_like(rate),
        inner=inner,
        norm=norm,
        point_norm=lambda: ops.ones_like(rate),
    )
    step, new = plan.rule(grad, scalars | dict.fromkeys(plan.tangent_slots, given), at)
    tangent = next((new[name] for name in plan.tangent_slots), given)
    return pair(capped(plan, step, norm)), pair(tangent), {name: new[name] for name in scalars}


def _in_terms_of(carried: Combination, change: Combination) -> Combination:
    """`change` with the new tangent in place of the old, so that both can be written in place."""
    share = change.v / nonzero(carried.v, ops.equal(change.v, 0))
    x = change.x if carried.x is None else change.x - share * carried.x
    return change._replace(x=x, g=change.g - share * carried.g, v=share)


def _new_tangent(
    by: Combination, x: Tensor, g: Tensor, v: Tensor, touched: Tensor | None
) -> Tensor:
    return _finished(by.of(x, g, v), by, touched, v)


def _new_point(by: Combination, x: Tensor, g: Tensor, v: Tensor, touched: Tensor | None) -> Tensor:
    return _finished(x + by.of(x, g, v), by, touched, x)


def _finished(new: Tensor, by: Combination, touched: Tensor | None, old: Tensor) -> Tensor:
    if by.first is not None:
        is_first = constant(np.arange(new.shape[-1]) == 0, new)
        new = new * (1 - is_first) + by.first * is_first  # A `where` here is not vectorised.
    return new if touched is None else ops.where(touched, new, old)
