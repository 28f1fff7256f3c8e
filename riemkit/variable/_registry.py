"""Which variables each live optimizer has built state for. Their manifolds are then fixed."""

import weakref
from typing import Any

from riemkit.backend import Variable, native
from riemkit.manifolds import Euclidean, Manifold
from riemkit.variable._projection import can_project, project_all
from riemkit.variable._tags import described, has_lora, skips_projection, tagged_manifold

# {optimizer: {id of a variable: its manifold when the state was built}}
_built: weakref.WeakKeyDictionary[Any, dict[int, Manifold | None]] = weakref.WeakKeyDictionary()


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


def require_assignable(var: Variable, manifold: Manifold) -> None:
    """Raise ValueError if `var` has LoRA, or a live optimizer's state for another manifold."""
    if has_lora(var) and not isinstance(manifold, Euclidean):
        raise ValueError(
            f"LoRA adds a low-rank term to {described(var)}, which would take it off "
            f"{manifold!r}. Load the layer's saved weights into one without LoRA, and tag that."
        )
    keys = [id(alias) for alias in native.aliases(var)]
    if any(built.get(key, manifold) != manifold for built in _built.values() for key in keys):
        raise ValueError(
            f"A Riemannian optimizer has already built its state for {described(var)} of shape "
            f"{tuple(var.shape)}. Assign manifolds before the first step, or drop that optimizer "
            "first: compile with a new one, or use load_model(..., compile=False)."
        )
