"""A variable's manifold is fixed once an optimizer has built state for it."""

import gc
import weakref
from typing import Any

from riemkit.backend import Variable, native
from riemkit.variable._projection import can_project, project_all
from riemkit.variable._tags import described, is_settled, require_fit, tagged_manifold

# For each live optimizer, the ids of the variables whose state it has built.
_built: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def claim(optimizer: Any, variables: list[Variable]) -> set[int]:
    """Project the variables that still await it, and fix the manifold of every variable.

    Returns the ids of those that have no value yet, which the first step has to project.
    """
    waiting = [
        (var, manifold)
        for var in variables
        if (manifold := tagged_manifold(var)) and not is_settled(var)
    ]
    for var, manifold in waiting:
        require_fit(var, manifold)
    late = {id(var) for var, _ in waiting if not can_project(var)}
    project_all(pair for pair in waiting if id(pair[0]) not in late)
    _built[optimizer] = {id(alias) for var in variables for alias in native.aliases(var)}
    return late


def require_unbuilt(var: Variable) -> None:
    def is_claimed() -> bool:
        return any(id(alias) in ids for ids in _built.values() for alias in native.aliases(var))

    if not is_claimed():
        return
    gc.collect()  # An optimizer that has been dropped lingers in its own reference cycles.
    if is_claimed():
        raise ValueError(
            f"A Riemannian optimizer has already built its state for {described(var)} of shape "
            f"{tuple(var.shape)}. Assign manifolds before the first step, or drop that optimizer "
            "first: compile with a new one, or use load_model(..., compile=False)."
        )
