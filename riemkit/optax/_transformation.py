"""Make a `GradientTransformation` of an update rule and its namesake in Optax."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from riemkit.backend import SparseRows
from riemkit.backend.keras_internals import keeping_64_bits
from riemkit.optax._leaves import PyTree, Specs, find_specs, is_function, keep_leaves
from riemkit.optax._options import checked
from riemkit.optax._start import refuse_outside
from riemkit.optax._state import RiemannianState, initial_slots, read_slots, write_slots
from riemkit.optax._step import step
from riemkit.updates import Hyperparameters, ParameterSpec, Rule, State, checked_rate


def riemannian(
    namesake: optax.GradientTransformation,
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule | None,
    manifolds: PyTree,
    stabilize: int | None,
    max_step_norm: float | None,
    *,
    mask: PyTree = True,
    otherwise: Rule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`rule` on the leaves that `manifolds` names, and `namesake` on the others.

    On a manifold, a leaf that the Optax mask `mask` leaves out takes the rule `otherwise`, which
    has the same slots.
    """
    stabilize, max_step_norm = checked(stabilize=stabilize, max_step_norm=max_step_norm)
    if isinstance(learning_rate, jax.Array) and not learning_rate.shape:
        checked_rate(learning_rate)  # It may be the value of a schedule.
    elif learning_rate is not None and not callable(learning_rate):
        checked(learning_rate=learning_rate)

    @keeping_64_bits()
    def init(params: PyTree) -> RiemannianState:
        specs, leaves = find_specs(params, manifolds), jax.tree.leaves(params)
        if specs and learning_rate is None:
            raise ValueError("A leaf on a manifold needs a `learning_rate`; got None.")
        if leaves and not specs and not _is_masked(params):
            _warn_of_no_manifold(params, manifolds, isinstance(learning_rate, jax.Array))
        for i, spec in specs.items():
            refuse_outside(spec, jnp.asarray(leaves[i]), leaves[i])
        return RiemannianState(
            count=jnp.zeros((), "int32"),
            skipped_points=jnp.zeros((), "int32"),
            slots=initial_slots(rule, specs, params),
            plain=namesake.init(_plain(params, specs, leaves)),
        )

    @keeping_64_bits()
    def update(
        updates: PyTree, state: RiemannianState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, RiemannianState]:
        if params is None and jax.tree.leaves(manifolds):
            raise ValueError(
                "A step on a manifold needs the parameters: call `update(grads, state, params)`."
            )
        specs = find_specs(params, manifolds)
        slots, skipped = read_slots(specs, state.slots), state.skipped_points
        # A gradient of None, or sparse rows, must keep its leaf's position.
        structure = jax.tree.structure(updates if params is None else params)
        leaves, grads = jax.tree.leaves(params), structure.flatten_up_to(updates)
        like = structure.unflatten(range(structure.num_leaves))
        plain, plain_state = namesake.update(
            _plain(like, specs, grads),
            state.plain,
            None if params is None else _plain(like, specs, leaves),
        )
        if max_step_norm is not None:
            plain = jax.tree.map(lambda u: _clipped(u, max_step_norm), plain)
        positions = _plain(like, specs, jax.tree.leaves(like))
        changes = jax.tree.structure(positions).flatten_up_to(plain)
        new = dict(zip(jax.tree.leaves(positions), changes, strict=True))

        for own_rule, group in groups(specs, updates):
            before: State = {
                "count": state.count,
                "skipped": skipped,
                "slots": {i: slots[i] for i in group},
            }
            changes, after = step(
                own_rule,
                group,
                {i: leaves[i] for i in group},
                {i: _gradient(spec, grads[i]) for i, spec in group.items()},
                before,
                hyperparameters(group, state.count),
            )
            new, slots, skipped = new | changes, slots | after["slots"], after["skipped"]
        return keep_leaves(like, new), RiemannianState(
            optax.safe_increment(state.count), skipped, write_slots(slots, state.slots), plain_state
        )

    def groups(specs: Specs, tree: PyTree) -> list[tuple[Rule, Specs]]:
        """Each rule that has leaves, with them."""
        flags = mask(tree) if is_function(mask) else mask
        flags = jax.tree.leaves(jax.tree.broadcast(flags, tree)) if otherwise else None
        inside = {i: spec for i, spec in specs.items() if flags is None or flags[i]}
        outside = {i: spec for i, spec in specs.items() if i not in inside}
        return [(r, group) for r, group in [(rule, inside), (otherwise, outside)] if r and group]

    def hyperparameters(specs: Specs, count: jax.Array) -> Hyperparameters:
        rate = learning_rate(count) if callable(learning_rate) else learning_rate
        is_double = any(spec.dtype == "float64" for spec in specs.values())
        rate = checked_rate(jnp.asarray(rate, "float64" if is_double else "float32"))
        return Hyperparameters(rate, max_step_norm=max_step_norm, stabilize=stabilize)

    return optax.GradientTransformationExtraArgs(init, update)


def _plain(like: PyTree, specs: Specs, leaves: list[Any]) -> PyTree:
    """A tree of `leaves`, in which those on manifolds are masked."""
    return keep_leaves(like, {i: leaf for i, leaf in enumerate(leaves) if i not in specs})


def _warn_of_no_manifold(params: PyTree, manifolds: PyTree, may_be_injected: bool) -> None:
    """Warn of the two mistakes with a function that leave every leaf plain."""
    if is_function(manifolds):
        path = jax.tree.leaves_with_path(params)[0][0]
        hint = f"The function is given key paths, such as {path}: see `jax.tree_util.keystr`."
    elif manifolds is None and may_be_injected:
        hint = 'For a function, `inject_hyperparams` needs `static_args="manifolds"`.'
    else:
        return
    warnings.warn(f"`manifolds` puts no leaf on a manifold. {hint}", stacklevel=4)


def _is_masked(tree: PyTree) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    return len(nodes) > len(jax.tree.leaves(tree))


def _clipped(update: jax.Array, limit: Any) -> jax.Array:
    """Each entry of a plain leaf is a point, whose step is at most `limit` long."""
    return jnp.where(abs(update) <= limit, update, jnp.sign(update) * limit).astype(update.dtype)


def _gradient(spec: ParameterSpec, grad: Any) -> jax.Array:
    is_dense = grad is not None and not isinstance(grad, SparseRows)
    if not is_dense or np.shape(grad) != spec.shape:
        raise ValueError(
            f"The gradient of {spec.name} must be a dense array of the shape {spec.shape}; "
            f"got {np.shape(grad) if is_dense else type(grad).__name__}."
        )
    return grad
