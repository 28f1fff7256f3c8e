"""One whole optimizer step, as a pure function that a backend compiles."""

import dataclasses
import functools
from typing import Any, TypeAlias

from keras import ops

from riemkit.backend import SparseRows, Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, working_dtype
from riemkit.optimizers._bundles import each_bundle
from riemkit.optimizers._gradients import Gradient, clipped, summed
from riemkit.optimizers._move import move, stabilized
from riemkit.optimizers._plan import Plan, Weight
from riemkit.optimizers._rule import GRADIENT, State

# {"calls": ..., "skipped": ..., "weights": {index: State}}. The state of a weight has its "value",
# the rule's slots and, under the Keras options that need them, "average" and "accumulated".
Store: TypeAlias = dict[str, Any]


def step(plan: Plan, store: Store, grads: dict[int, Tensor | SparseRows], rate: Tensor) -> Store:
    """The store after one call of `apply`."""
    period = plan.options.gradient_accumulation_steps
    calls = store["calls"] + 1
    count = store["calls"] // (period or 1) + 1
    first = ops.equal(calls, 1)
    late = [i for i in store["weights"] if plan.weights[i].is_unprojected]
    started = each_bundle(plan, late, store["weights"], functools.partial(_started, first))
    store = store | {"weights": store["weights"] | started}
    gradients = {
        i: _unscaled(plan, i, summed(grad, plan.weights[i], dense=bool(period)))
        for i, grad in grads.items()
    }
    if period:
        store = _accumulate(plan, store, gradients)
        store = native.cond(
            ops.equal(calls % period, 0),
            lambda store: _descend(plan, *_release(plan, store, gradients, period), rate, count),
            store,
        )
    else:
        store = _descend(plan, store, gradients, rate, count)
    weights = store["weights"]
    with_average = [i for i, state in weights.items() if "average" in state]
    averaged = each_bundle(plan, with_average, weights, functools.partial(_averaged, plan, count))
    return store | {"calls": calls, "weights": weights | averaged}


def _started(first: Tensor, weight: Weight, stored: State) -> State:
    project = weight.geometry.ensure_on_manifold
    return stored | {"value": native.cond(first, project, stored["value"])}


def _unscaled(plan: Plan, index: int, gradient: Gradient) -> Gradient:
    scale, values = plan.options.loss_scale_factor, gradient.values
    if scale is None or plan.weights[index].is_overwritten:
        return gradient
    return dataclasses.replace(gradient, values=values / constant(scale, values))


def _descend(
    plan: Plan, store: Store, gradients: dict[int, Gradient], rate: Tensor, count: Tensor
) -> Store:
    weights, skipped = dict(store["weights"]), store["skipped"]
    trained = {i: g.values for i, g in gradients.items() if not plan.weights[i].is_overwritten}
    for i in gradients.keys() - trained.keys():
        weights[i] = weights[i] | {"value": ops.cast(gradients[i].values, plan.weights[i].dtype)}
    gradients = {
        i: dataclasses.replace(gradients[i], values=values)
        for i, values in clipped(trained, plan.weights, plan.options).items()
    }
    moved, points = _move_all(plan, weights, gradients, rate, count)
    weights |= moved

    curved = [i for i in trained if plan.weights[i].manifold]
    if plan.options.stabilize and curved:
        weights |= native.cond_in_place(
            ops.equal(count % plan.options.stabilize, 0),
            lambda states: each_bundle(plan, curved, states, functools.partial(stabilized, plan)),
            {i: weights[i] for i in curved},
        )
    return store | {"weights": weights, "skipped": skipped + ops.cast(points, dtype_of(skipped))}


def _move_all(
    plan: Plan,
    states: dict[int, State],
    gradients: dict[int, Gradient],
    rate: Tensor,
    count: Tensor,
) -> tuple[dict[int, State], Tensor]:
    """The moved states, and the number of points that were skipped."""
    skipped: list[Tensor] = []

    def move_one(weight: Weight, stored: State, gradient: Gradient) -> State:
        new, points = move(plan, weight, stored, gradient, rate, count)
        skipped.append(points)
        return new

    def move_dense(weight: Weight, stored: State) -> State:
        gradient = Gradient(stored.pop(GRADIENT), ids=None, is_lazy=False)
        return move_one(weight, stored, gradient)

    dense = {i: states[i] | {GRADIENT: g.values} for i, g in gradients.items() if not g.is_lazy}
    moved = each_bundle(plan, dense, dense, move_dense) | {
        i: move_one(plan.weights[i], states[i], g) for i, g in gradients.items() if g.is_lazy
    }
    return moved, sum(skipped)


def _accumulate(plan: Plan, store: Store, gradients: dict[int, Gradient]) -> Store:
    weights = dict(store["weights"])
    for i, gradient in gradients.items():
        combine = ops.maximum if plan.weights[i].is_overwritten else ops.add
        total = combine(weights[i]["accumulated"], gradient.values)
        weights[i] = weights[i] | {"accumulated": ops.cast(total, plan.weights[i].dtype)}
    return store | {"weights": weights}


def _release(
    plan: Plan, store: Store, gradients: dict[int, Gradient], period: int
) -> tuple[Store, dict[int, Gradient]]:
    """The store with emptied accumulators, and the mean gradients that they held."""
    weights = {
        i: state | {"accumulated": ops.zeros_like(state["accumulated"])}
        for i, state in store["weights"].items()
    }
    means = {}
    for i, gradient in gradients.items():
        total = store["weights"][i]["accumulated"]
        divisor = 1 if plan.weights[i].is_overwritten else period
        mean = ops.cast(total, dtype_of(gradient.values)) / divisor
        means[i] = dataclasses.replace(gradient, values=mean)
    return store | {"weights": weights}, means


def _averaged(plan: Plan, count: Tensor, weight: Weight, stored: State) -> State:
    """Update the moving average. It is kept on the manifold, as callbacks swap it in directly."""
    dtype = working_dtype(weight.dtype)
    x, average = ops.cast(stored["value"], dtype), ops.cast(stored["average"], dtype)
    average = ops.where(count > 1, x + (average - x) * constant(plan.options.ema_momentum, x), x)
    average = weight.geometry.cast_point(weight.geometry.projx(average), weight.dtype)
    value = stored["value"]
    if period := plan.options.ema_overwrite_frequency:
        due = ops.equal(count % period, 0)
        value = ops.where(due, average, value)
        if weight.manifold:
            stored = stored | {
                name: ops.where(due, weight.manifold.proju(value, stored[name]), stored[name])
                for name in plan.tangent_slots
            }
    return stored | {"value": value, "average": average}
