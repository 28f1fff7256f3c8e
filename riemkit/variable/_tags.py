"""What riemkit records on a variable, and how messages name one."""

from typing import Any

import keras

from riemkit.backend import Variable, native
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds import Manifold
from riemkit.variable._stock import OnManifold

_TAG = "_riemkit_manifold"
_SETTLED = "_riemkit_is_settled"
_TABLE = "_riemkit_is_table"


def tag(var: Variable, manifold: Manifold, *, settled: bool = False) -> None:
    for alias in native.aliases(var):
        setattr(alias, _TAG, manifold)
        setattr(alias, _SETTLED, settled)
    is_float = keras.backend.is_float_dtype(dtype_of(var))
    if is_float and isinstance(var, keras.Variable) and not other_constraint(var):
        var.constraint = OnManifold(manifold)  # For stock optimizers.


def is_settled(var: Variable) -> bool:
    """Whether `var` has been projected already, or is not to be."""
    return getattr(var, _SETTLED, False)


def mark_table(var: Variable) -> None:
    """Have the rows of `var` with an all-zero gradient left alone, as a sparse gradient would."""
    setattr(var, _TABLE, True)


def is_table(var: Variable) -> bool:
    return getattr(var, _TABLE, False)


def tagged_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var`, or None for a plain variable."""
    declared = var.constraint.manifold if isinstance(var.constraint, OnManifold) else None
    return assigned_manifold(var) or declared


def assigned_manifold(var: Variable) -> Manifold | None:
    """The manifold that `assign_to_manifold` gave `var`, which no layer's config records."""
    found = (getattr(alias, _TAG, None) for alias in native.aliases(var))
    return next((manifold for manifold in found if manifold is not None), None)


def other_constraint(var: Variable) -> Any:
    return None if isinstance(var.constraint, OnManifold) else var.constraint


def require_fit(var: Variable, manifold: Manifold) -> None:
    manifold.require_shape(tuple(var.shape), described(var))


def name_of(var: Variable) -> str:
    return getattr(var, "path", var.name)


def described(var: Variable) -> str:
    return f"variable {name_of(var)!r}"
