"""One compiled step of the leaves that are on manifolds, as updates to add to them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from riemkit import manifolds, updates
from riemkit.backend import native
from riemkit.backend.dtypes import working_dtype
from riemkit.optax._leaves import Specs
from riemkit.optax._start import projected, refuse_outside
from riemkit.optax._state import MASTER
from riemkit.updates import (
    Hyperparameters,
    MasterStep,
    ParameterSpec,
    Rule,
    Slots,
    State,
    TangentSlot,
    foreach,
)

Arrays = dict[int, jax.Array]

_START, _END = "<start>", "<end>"
# The rounding of `x + (y − x)` takes no point off these: they are bounded, or all of space.
_ALWAYS_REACHED = (
    manifolds.Euclidean,
    manifolds.Grassmannian,
    manifolds.Poincare,
    manifolds.SpecialOrthogonal,
    manifolds.Sphere,
    manifolds.Stiefel,
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """What a step is compiled for. `inject_hyperparams` makes a new transformation for each step.

    Attributes:
        identities: Those of the user's own manifolds, whose configs may not tell them apart.
        settings: The rule and the hyperparameters, with None in place of each array.
    """

    identities: tuple[int, ...]
    specs: tuple[tuple[int, ParameterSpec], ...]
    settings: tuple[Any, ...]


def step(
    rule: Rule, specs: Specs, params: Arrays, grads: Arrays, state: State, hyper: Hyperparameters
) -> tuple[Arrays, State]:
    """`updates.step`, but it returns what `optax.apply_updates` must add to `params`."""
    arrays = [{k: v for k, v in vars(s).items() if isinstance(v, jax.Array)} for s in (rule, hyper)]
    static = _Static(
        tuple(id(spec.manifold) for spec in specs.values() if not spec.geometry.is_builtin),
        tuple(specs.items()),
        tuple(
            dataclasses.replace(settings, **dict.fromkeys(names))
            for settings, names in zip((rule, hyper), arrays, strict=True)
        ),
    )
    compiled = functools.partial(_step, static, arrays)
    meshes = (jax.typeof(x).sharding.mesh for x in params.values())
    if (mesh := next((mesh for mesh in meshes if not mesh.empty), None)) is None:
        return compiled(params, grads, state)
    if mesh.explicit_axes:  # The geometries' formulas do not declare their results' shardings.
        layout = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (params, state))
        compiled = jax.sharding.auto_axes(compiled, out_sharding=layout)
    with jax.sharding.use_abstract_mesh(mesh):
        return compiled(params, grads, state)


@native.compile_constant
def _step(
    static: _Static, arrays: list[Slots], params: Arrays, grads: Arrays, state: State
) -> tuple[Arrays, State]:
    specs = dict(static.specs)
    rule, hyper = map(lambda s, a: dataclasses.replace(s, **a), static.settings, arrays)
    # An option that is traced is NaN if it is out of range, and a rate of NaN refuses the step.
    is_refused = jnp.any(jnp.array([jnp.isnan(a) for a in jax.tree.leaves(arrays)]))
    rate = jnp.where(is_refused, jnp.nan, hyper.learning_rate)
    period = None if hyper.stabilize is None else jnp.asarray(hyper.stabilize).astype("int32")
    hyper = dataclasses.replace(hyper, learning_rate=rate, stabilize=period)

    # Not in `init`, which cannot change the parameters, and may see only their shapes.
    tables = {i: {_START: x} for i, x in params.items()}
    tables = native.cond(state["count"] == 0, lambda t: foreach(_project, rule, specs, t), tables)

    slots = {i: dict(own) for i, own in state["slots"].items()}
    masters = {
        i: MasterStep(specs[i].geometry, tables[i][_START], own.pop(MASTER), None)
        for i, own in slots.items()
        if MASTER in own
    }
    specs = {i: dataclasses.replace(s, dtype=working_dtype(s.dtype)) for i, s in specs.items()}
    starts = {i: masters[i].start if i in masters else tables[i][_START] for i in specs}
    grads = {i: grads[i].astype(spec.dtype) for i, spec in specs.items()}
    ends, state = updates.step(rule, specs, starts, grads, state | {"slots": slots}, hyper)

    tables = {
        i: state["slots"][i] | {_START: starts[i], _END: ends[i]}
        for i, spec in specs.items()
        if type(spec.manifold) not in _ALWAYS_REACHED
    }
    for i, new in foreach(functools.partial(_within_reach, rule), rule, specs, tables).items():
        ends[i], state["slots"][i] = new.pop(_END), new
    for i, master in masters.items():
        state["slots"][i][MASTER], ends[i] = ends[i], master.weight_after(ends[i])
    return {i: ends[i].astype(s.dtype) - params[i].astype(s.dtype) for i, s in specs.items()}, state


def _project(key: int, spec: ParameterSpec, tensors: Slots) -> Slots:
    return {_START: projected(spec, tensors[_START])}


def _within_reach(rule: Rule, key: int, spec: ParameterSpec, tensors: Slots) -> Slots:
    """The end `y` and the slots of a step from `x`, such that `x + (y − x)` is on the manifold.

    That sum has the rounding error of `x`, which ruins a much smaller `y`: after a long step in
    from far out on the hyperboloid, say. Such a step stops a sixteenth of the chord short.
    """
    manifold, x = spec.geometry, tensors.pop(_START)
    is_on = manifold.check_each_point
    is_reached = is_on(x + (tensors[_END] - x))

    def shorten(old: Slots) -> Slots:
        y = old[_END]
        z = manifold.projx(y + (x - y) / 16)
        new = {name: manifold.transp(y, z, old[name]) for name in rule.slot_names(TangentSlot)}
        is_lost = ~is_reached & is_on(x) & is_on(y)
        new = {name: jnp.where(is_lost, v, old[name]) for name, v in (new | {_END: z}).items()}
        return old | new | {_END: refuse_outside(spec, x, new[_END])}

    return native.cond(~jnp.all(is_reached), shorten, tensors)
