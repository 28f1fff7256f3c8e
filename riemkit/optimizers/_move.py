"""Move the points of one variable: gather, propose, guard, write back."""

import functools
import operator

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, working_dtype
from riemkit.numerics._memoize import memoizing
from riemkit.numerics._norms import total
from riemkit.optimizers._blocks import at_once, in_blocks
from riemkit.optimizers._gradients import Gradient, is_touched
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._proposal import propose
from riemkit.optimizers._rule import State
from riemkit.optimizers._shortcut import by_shortcut, has_shortcut


def move(
    plan: Plan, weight: Weight, stored: State, gradient: Gradient, rate: Tensor, count: Tensor
) -> tuple[State, Tensor]:
    """The next value and slots of a variable, and the number of its points that were skipped.

    Args:
        stored: The variable under the key `"value"`, and the rule's slots.
    """
    ids = gradient.ids
    state = {name: stored[name] for name in ("value", *plan.slots)}
    # The scalars of a layer belong to all its rows together.
    by_row = ["value", *plan.tangent_slots] if weight.is_layer else list(state)
    rate, count = (ops.cast(number, dtype_of(gradient.values)) for number in (rate, count))
    rate = rate * constant(weight.rate_factor, rate)
    is_selective = weight.manifold is not None or gradient.is_lazy

    def update(old: State, grad: Tensor, touched: Tensor) -> tuple[State, Tensor]:
        seen = old
        if gradient.is_lazy:
            touched = touched & is_touched(grad)
            if weight.is_layer:  # Its norms must not count the rows that pad a batch.
                seen = old | {n: ops.where(touched, old[n], ops.zeros_like(old[n])) for n in by_row}
        with memoizing(plan.is_all_own(weight)):
            new, grad_norm2 = propose(plan, weight, seen, grad, rate, count, stored["value"])
        if not is_selective:
            return new, ops.zeros((), "int32")
        skipped = ops.zeros((), "bool")
        if weight.manifold:
            sound = _all_finite([grad, grad_norm2, *new.values()], weight.manifold.ndims)
            skipped = touched & ~sound
        moves = touched & ~skipped
        new = {n: ops.where(moves if n in by_row else ops.any(moves), new[n], old[n]) for n in old}
        return new, ops.sum(ops.cast(skipped, "int32"))

    if ids is not None:
        inside = ops.minimum(ids, weight.shape[0] - 1)
        state |= {name: native.take_rows(state[name], inside) for name in by_row}
    # Plain arithmetic is one fused pass already, and has nothing to gain from blocks.
    run = in_blocks if weight.has_rows and is_selective and not weight.is_layer else at_once
    in_full = functools.partial(run, update, grad=gradient.values)
    if has_shortcut(plan, weight, gradient.values):
        state, skipped = by_shortcut(plan, weight, state, gradient, rate, count, in_full)
    else:
        state, skipped = in_full(state)
    if ids is not None:
        state |= {name: native.put_rows(stored[name], ids, state[name]) for name in by_row}
    return stored | state, skipped


def stabilized(plan: Plan, weight: Weight, stored: State) -> State:
    """Project a whole variable on its manifold, and its tangent slots on its tangent spaces."""
    x = weight.geometry.projx(stored["value"])
    tangents = {name: weight.geometry.proju(x, stored[name]) for name in plan.tangent_slots}
    new = tangents | {"value": x}
    # As the last use of every old table, this guard also lets JAX write them in place. If it
    # could not, it would copy them on each step that does not stabilise.
    sound = _all_finite(list(new.values()), weight.geometry.ndims)
    return stored | {name: ops.where(sound, new[name], stored[name]) for name in new}


def _all_finite(tensors: list[Tensor], ndims: int) -> Tensor:
    """For each point, whether all of `tensors` are finite there.

    A sum carries NaN and infinity along, and compiles to one pass where `all(isfinite)` is three.
    """
    dtype = working_dtype(dtype_of(tensors[0]))
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for tensor in tensors:
        point_shape = tuple(tensor.shape)[len(tensor.shape) - ndims :]
        by_shape.setdefault(point_shape, []).append(ops.cast(tensor, dtype))
    add = functools.partial(functools.reduce, operator.add)
    return ops.isfinite(add(total(add(group), ndims) for group in by_shape.values()))
