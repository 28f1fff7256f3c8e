"""Which manifolds each optimizer built its state for, so that it never steps with outdated state.

Assigning another manifold makes the optimizer refuse its next step. The assignment itself cannot
be refused: an optimizer that the user has dropped stays here until Python collects its cycles.
"""

import weakref
from typing import Any

from riemkit.backend import Variable, native
from riemkit.backend.keras_internals import check_before_training
from riemkit.manifolds import Manifold
from riemkit.variable._projection import can_project, project_all
from riemkit.variable._tags import described, skips_projection, tagged_manifold

# {optimizer: {id of a variable: its manifold when the state was built}}
_built: weakref.WeakKeyDictionary[Any, dict[int, Manifold | None]] = weakref.WeakKeyDictionary()
# {optimizer: the variable whose manifold has changed since, in words}
_outdated: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def extend_keras() -> None:
    """Make `fit` refuse an outdated optimizer, even if it has compiled its step already."""
    check_before_training(require_same_manifolds)


def register(optimizer: Any, variables: list[Variable]) -> set[int]:
    """Project the variables that still need it, and note their manifolds for `optimizer`.

    Returns:
        The ids of the variables that have no value yet, which the first step has to project.
    """
    manifolds = [(var, tagged_manifold(var)) for var in variables]
    pending = [(var, m) for var, m in manifolds if m is not None and not skips_projection(var)]
    for var, manifold in pending:
        manifold.require_shape(tuple(var.shape), described(var))
    unprojected = {id(var) for var, _ in pending if not can_project(var)}
    project_all((var, m) for var, m in pending if id(var) not in unprojected)
    _built[optimizer] = {id(alias): m for var, m in manifolds for alias in native.aliases(var)}
    return unprojected


def invalidate_optimizers(var: Variable, manifold: Manifold) -> bool:
    """Mark the optimizers that built state for `var` on another manifold; True if there are any."""
    found = [
        optimizer
        for optimizer, manifolds in list(_built.items())
        if any(manifolds.get(id(alias), manifold) != manifold for alias in native.aliases(var))
    ]
    _outdated.update(dict.fromkeys(found, f"{described(var)} was assigned to {manifold!r}"))
    return bool(found)


def require_same_manifolds(optimizer: Any) -> None:
    """Raise ValueError if a variable has changed its manifold since `optimizer` was built."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # That of a loss scaler.
    if optimizer in _outdated:
        raise ValueError(
            f"{type(optimizer).__name__} had already built its state when {_outdated[optimizer]}. "
            "Train with a new optimizer, or assign manifolds before the first step."
        )
