"""Where a rule takes some points: Riemannian gradient, step, cap, retraction, transport."""

from collections.abc import Callable

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds import Manifold
from riemkit.numerics._norms import dot, length
from riemkit.optimizers._given import shapes_agree
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._rule import GRADIENT, Context, State


def propose(
    plan: Plan, weight: Weight, old: State, grad: Tensor, rate: Tensor, count: Tensor, whole: Tensor
) -> tuple[State, Tensor]:
    """The next value and slots of each point, and the squared length of its gradient.

    Args:
        old: The points under the key `"value"`, and their slots.
        whole: The variable that the points are rows of.
    """
    manifold, options = weight.geometry, plan.options
    x = ops.cast(old["value"], dtype_of(grad))
    decay = 0 if weight.manifold or weight.is_excluded else options.weight_decay or 0
    if decay and not options.couples_weight_decay:
        x = x - x * constant(decay, x) * rate

    def ask(factor: Manifold, ambient: State, scalars: State) -> tuple[State, State]:
        x, grad = ambient["value"], ambient[GRADIENT]
        inner, norm, point_norm = _metric(weight, factor, x, whole)
        grad_norm2 = inner(grad, grad)
        at = Context(
            rate=rate,
            count=count,
            point=x,
            weight_decay=constant(decay, x),
            inner=lambda u, v: grad_norm2 if u is grad and v is grad else inner(u, v),
            norm=norm,
            point_norm=point_norm,
        )
        given = {name: (ambient | scalars)[name] for name in plan.slots}
        step, new = _ask_rule(plan, weight, grad, given, at)
        return (  # The step and |gradient|² go back in the gradient's place.
            {GRADIENT: step} | {name: new[name] for name in plan.tangent_slots},
            {GRADIENT: grad_norm2} | {name: new[name] for name in scalars},
        )

    tangents = {name: old[name] for name in plan.tangent_slots}
    tangents, scalars = manifold.map_factors(
        ask,
        {"value": x, GRADIENT: manifold.egrad2rgrad(x, grad)} | tangents,
        {name: old[name] for name in plan.slots if name not in tangents},
    )
    step, grad_norm2, state = tangents.pop(GRADIENT), scalars.pop(GRADIENT), tangents | scalars
    step = capped(plan, step, lambda u: manifold.norm(x, u, keepdims=True))
    if plan.tangent_slots:
        first, *others = plan.tangent_slots
        y, carried = manifold.retr_transp(x, step, state[first])
        state = state | {first: carried} | {n: manifold.transp(x, y, state[n]) for n in others}
    else:
        y = manifold.retr(x, step)
    return state | {"value": manifold.cast_point(y, weight.dtype)}, grad_norm2


def capped(plan: Plan, step: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
    if plan.options.max_step_norm is None:
        return step
    cap, size = constant(plan.options.max_step_norm, step), norm(step)
    return ops.where(size > cap, step / size * cap, step)


def _metric(
    weight: Weight, manifold: Manifold, x: Tensor, whole: Tensor
) -> tuple[Callable[..., Tensor], ...]:
    """The functions `inner`, `norm` and `point_norm` of a `Context`."""
    if weight.manifold:
        return (
            lambda u, v: manifold.inner(x, u, v, keepdims=True),
            lambda u: manifold.norm(x, u, keepdims=True),
            lambda: constant(1, x),
        )
    ndims = weight.rule_ndims
    return (
        lambda u, v: dot(u, v, ndims),
        lambda u: length(u, ndims),
        lambda: length(ops.cast(whole, dtype_of(x)) if weight.is_layer else x, ndims),
    )


def _ask_rule(
    plan: Plan, weight: Weight, grad: Tensor, state: State, at: Context
) -> tuple[Tensor, State]:
    """The rule's answer, checked: a wrong shape would broadcast without a word."""
    answer = plan.rule(grad, dict(state), at)
    rule = plan.rule.__qualname__
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
        raise TypeError(f"{rule} must return a step and a dict of the new state.")
    step, new = answer
    if new.keys() != state.keys():
        raise ValueError(f"{rule} must return the state {list(state)}; got {list(new)}.")
    parts = [("step", step, grad), *((f"slot {name!r}", new[name], state[name]) for name in state)]
    for part, given, expected in parts:
        if not shapes_agree(tuple(given.shape), tuple(expected.shape)):
            raise ValueError(
                f"{rule} must give the {part} of variable {weight.name!r} the shape "
                f"{tuple(expected.shape)}; got {tuple(given.shape)}."
            )
    return step, new
