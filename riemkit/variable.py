"""Tie variables to manifolds."""

import functools
import gc
import numbers
import random
import weakref
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, require_float
from riemkit.backend.keras_internals import in_stateless_scope, is_deferred, map_deferred_value
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds._manifold import as_manifold

__all__ = ["ManifoldInitializer", "OnManifold", "assign_to_manifold", "get_manifold"]

_TAG = "_riemkit_manifold"
_SETTLED = "_riemkit_is_settled"  # Already projected, or not to be.
_TABLE = "_riemkit_is_table"

# For each live optimizer, the ids of the variables whose state it has built.
_built: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable(package="riemkit")
class OnManifold(keras.constraints.Constraint):
    """A constraint that puts the weight of a stock layer on a manifold, and is saved with it.

    A Riemannian optimizer projects the weight once, when it builds, and then moves it along the
    manifold. Any other optimizer projects it after every step.

    Example:
        >>> from riemkit.manifolds import Stiefel
        >>> layer = keras.layers.Dense(8, kernel_constraint=OnManifold(Stiefel()))
    """

    def __init__(self, manifold: Manifold | dict[str, Any]) -> None:
        self.manifold = as_manifold(manifold)

    def __call__(self, w: Tensor) -> Tensor:
        return self.manifold.projx(w)

    def get_config(self) -> dict[str, Any]:
        return {"manifold": keras.saving.serialize_keras_object(self.manifold)}


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldInitializer(keras.initializers.Initializer):
    """Start a weight at `manifold.random`.

    As with Keras's initializers, one instance gives the same values each time, and
    `keras.utils.set_random_seed` decides them if there is no `seed`.

    Example:
        >>> from riemkit.manifolds import Stiefel
        >>> layer = keras.layers.Dense(8, kernel_initializer=ManifoldInitializer(Stiefel()))
    """

    def __init__(self, manifold: Manifold | dict[str, Any], *, seed: int | None = None) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"`seed` must be an integer or None; got {seed!r}.")
        self.manifold = as_manifold(manifold)
        self.seed = None if seed is None else int(seed)
        self._seed = random.randrange(2**30) if self.seed is None else self.seed

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.manifold.random(shape, dtype=dtype, seed=self._seed)

    def get_config(self) -> dict[str, Any]:
        return {"manifold": keras.saving.serialize_keras_object(self.manifold), "seed": self.seed}


def assign_to_manifold(var: Variable, manifold: Manifold, project: bool = True) -> None:
    """Make optimizers keep `var` on `manifold`.

    Args:
        var: A `keras.Variable` or a `tf.Variable`.
        manifold: The geometry of the last `manifold.ndims` axes of `var`.
        project: Whether to move the points of a float variable that are off the manifold onto it.

    Raises:
        ValueError: If the shape does not fit, the variable has another constraint or a value that
            is not finite, or a Riemannian optimizer has built its state. Nothing changes then.

    Example:
        >>> from riemkit.manifolds import Sphere
        >>> w = keras.Variable([3.0, 4.0])
        >>> assign_to_manifold(w, Sphere())
        >>> get_manifold(w)
        Sphere()
    """
    _require_variable(var)
    manifold = as_manifold(manifold)
    _require_fit(var, manifold)
    _require_unbuilt(var)
    if _other_constraint(var) and not isinstance(manifold, Euclidean):
        raise ValueError(
            f"{_describe(var)} has the constraint {var.constraint!r}, which would take it off "
            f"{manifold!r}. Remove the constraint first."
        )
    pending = project and keras.backend.is_float_dtype(dtype_of(var))
    if pending and _can_project(var):  # If not, the optimizer will.
        _project([(var, manifold)])
        pending = False
    _tag(var, manifold, settled=not pending)


def get_manifold(var: Variable) -> Manifold:
    """The manifold of `var`, or `Euclidean()` for a variable that was never given one."""
    _require_variable(var)
    return _tagged_manifold(var) or Euclidean()


# What follows serves riemkit's optimizers and layers.


def _tag(var: Variable, manifold: Manifold, *, settled: bool = False) -> None:
    for alias in native.aliases(var):
        setattr(alias, _TAG, manifold)
        setattr(alias, _SETTLED, settled)
    is_float = keras.backend.is_float_dtype(dtype_of(var))
    if is_float and isinstance(var, keras.Variable) and not _other_constraint(var):
        var.constraint = OnManifold(manifold)  # For stock optimizers.


def _mark_table(var: Variable) -> None:
    """Have the rows of `var` with an all-zero gradient left alone, as a sparse gradient would."""
    setattr(var, _TABLE, True)


def _is_table(var: Variable) -> bool:
    return getattr(var, _TABLE, False)


def _tagged_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var`, or None for a plain variable."""
    declared = var.constraint.manifold if isinstance(var.constraint, OnManifold) else None
    return _assigned_manifold(var) or declared


def _assigned_manifold(var: Variable) -> Manifold | None:
    """The manifold that `assign_to_manifold` gave `var`, which no layer's config records."""
    tags = (getattr(alias, _TAG, None) for alias in native.aliases(var))
    return next((tag for tag in tags if tag is not None), None)


def _other_constraint(var: Variable) -> Any:
    return None if isinstance(var.constraint, OnManifold) else var.constraint


def _claim(optimizer: Any, variables: list[Variable]) -> set[int]:
    """Project the variables that still await it, and fix the manifold of every variable.

    Returns the ids of those that have no value yet, which the first step has to project.
    """
    waiting = [
        (var, manifold)
        for var in variables
        if (manifold := _tagged_manifold(var)) and not getattr(var, _SETTLED, False)
    ]
    for var, manifold in waiting:
        _require_fit(var, manifold)
    late = {id(var) for var, _ in waiting if not _can_project(var)}
    _project(pair for pair in waiting if id(pair[0]) not in late)
    _built[optimizer] = {id(alias) for var in variables for alias in native.aliases(var)}
    return late


def _can_project(var: Variable) -> bool:
    """False while Keras infers shapes, which discards assignments, and before `var` has a value."""
    return is_deferred(var) or (not in_stateless_scope() and native.has_value(var))


def _onto(manifold: Manifold, value: Tensor) -> Tensor:
    """`value` with the points that are off the manifold projected, and the rest bit for bit."""
    members = manifold._members(value)
    if native.is_concrete(members) and ops.all(members):
        return ops.copy(value)  # Steps write in place, and `value` may be the user's.
    return ops.where(members, value, manifold.projx(value))


def _project(pairs: Iterable[tuple[Variable, Manifold]]) -> None:
    """Move each variable onto its manifold, or none of them if one cannot be moved."""
    with native.outside_trace():
        off = [(var, m) for var, m in pairs if is_deferred(var) or _needs_projection(var, m)]
        for var, manifold in off:
            if is_deferred(var):
                map_deferred_value(var, functools.partial(_onto, manifold))
            else:
                native.replicas.assign(var, _onto(manifold, native.read(var)))


def _needs_projection(var: Variable, manifold: Manifold) -> bool:
    value = as_tensor(var, require_float(var.dtype, _describe(var)))
    if not ops.all(ops.isfinite(value)):
        raise ValueError(f"{_describe(var)} holds NaN or infinity, so it has no nearest point.")
    return not manifold.check_point_on_manifold(value)


def _require_variable(var: Any) -> None:
    if not native.is_variable(var):
        raise TypeError(
            f"`var` must be a keras.Variable or a tf.Variable; got {type(var).__name__}."
        )


def _require_fit(var: Variable, manifold: Manifold) -> None:
    manifold._require_shape(tuple(var.shape), _describe(var))


def _require_unbuilt(var: Variable) -> None:
    def is_claimed() -> bool:
        return any(id(alias) in ids for ids in _built.values() for alias in native.aliases(var))

    if not is_claimed():
        return
    gc.collect()  # An optimizer that has been dropped lingers in its own reference cycles.
    if is_claimed():
        raise ValueError(
            f"A Riemannian optimizer has already built its state for {_describe(var)} of shape "
            f"{tuple(var.shape)}. Assign manifolds before the first step, or drop that optimizer "
            "first: compile with a new one, or use load_model(..., compile=False)."
        )


def _name(var: Variable) -> str:
    return getattr(var, "path", var.name)


def _describe(var: Variable) -> str:
    return f"variable {_name(var)!r}"
