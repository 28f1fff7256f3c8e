"""Move the points of one variable: rule, retraction, guard, write back."""

import functools
import operator

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds import Manifold
from riemkit.numerics._norms import total
from riemkit.optimizers._blocks import at_once, in_blocks
from riemkit.optimizers._gradients import Gradient
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._rule import Context, State


def move(
    plan: Plan, weight: Weight, stored: State, gradient: Gradient, rate: Tensor, count: Tensor
) -> tuple[State, Tensor]:
    """The next value and slots of a variable, and the number of its points that were skipped.

    Args:
        stored: The variable under the key `"value"`, and the rule's slots.
    """
    ids = gradient.ids
    state = {name: stored[name] for name in ("value", *plan.slots)}
    rate, count = (ops.cast(number, dtype_of(gradient.values)) for number in (rate, count))
    is_selective = weight.manifold is not None or gradient.is_lazy

    def update(old: State, grad: Tensor, touched: Tensor) -> tuple[State, Tensor]:
        new, grad_norm2 = _proposal(plan, weight, old, grad, rate, count)
        if not is_selective:
            return new, ops.zeros((), "int32")
        if gradient.is_lazy:
            touched = touched & ops.not_equal(total(ops.abs(grad), len(weight.shape) - 1), 0)
        skipped = ops.zeros((), "bool")
        if weight.manifold:
            sound = _all_finite([grad, grad_norm2, *new.values()], weight.manifold.ndims)
            skipped = touched & ~sound
        new = {name: ops.where(touched & ~skipped, new[name], old[name]) for name in old}
        return new, ops.sum(ops.cast(skipped, "int32"))

    if ids is not None:
        inside = ops.minimum(ids, weight.shape[0] - 1)
        state = {name: native.take_rows(table, inside) for name, table in state.items()}
    # Plain arithmetic is one fused pass already, and has nothing to gain from blocks.
    run = in_blocks if weight.has_rows and is_selective else at_once
    state, skipped = run(update, state, gradient.values)
    if ids is not None:
        state = {name: native.put_rows(stored[name], ids, rows) for name, rows in state.items()}
    return stored | state, skipped


def stabilized(plan: Plan, manifold: Manifold, stored: State) -> State:
    """Project a whole variable on its manifold, and its tangent slots on its tangent spaces."""
    x = manifold.projx(stored["value"])
    tangents = {name: manifold.proju(x, stored[name]) for name in plan.tangent_slots}
    return stored | tangents | {"value": x}


def _proposal(
    plan: Plan, weight: Weight, old: State, grad: Tensor, rate: Tensor, count: Tensor
) -> tuple[State, Tensor]:
    """Where the rule takes each point and its slots, and the squared length of its gradient."""
    manifold = weight.geometry
    x = ops.cast(old["value"], dtype_of(grad))
    if weight.decays and plan.options.weight_decay:
        x = x - x * constant(plan.options.weight_decay, x) * rate
    grad = manifold.egrad2rgrad(x, grad)
    grad_norm2 = manifold.inner(x, grad, grad, keepdims=True)

    def norm2(u: Tensor) -> Tensor:
        return grad_norm2 if u is grad else manifold.inner(x, u, u, keepdims=True)

    state = {name: old[name] for name in plan.slots}
    step, state = plan.rule(grad, state, Context(rate, count, norm2))
    if plan.tangent_slots:
        first, *others = plan.tangent_slots
        y, carried = manifold.retr_transp(x, step, state[first])
        state = state | {first: carried} | {n: manifold.transp(x, y, state[n]) for n in others}
    else:
        y = manifold.retr(x, step)
    return state | {"value": manifold._round_point(y, weight.dtype)}, grad_norm2


def _all_finite(tensors: list[Tensor], ndims: int) -> Tensor:
    """For each point, whether all of `tensors` are finite there.

    A sum carries NaN and infinity along, and compiles to one pass where `all(isfinite)` is three.
    """
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for tensor in tensors:
        point_shape = tuple(tensor.shape)[len(tensor.shape) - ndims :]
        by_shape.setdefault(point_shape, []).append(ops.cast(tensor, dtype_of(tensors[0])))
    add = functools.partial(functools.reduce, operator.add)
    return ops.isfinite(add(total(add(group), ndims) for group in by_shape.values()))
