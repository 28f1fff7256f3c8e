"""The `OnManifold` constraint, which is the one record of a variable's manifold: its tag."""

from collections.abc import Callable
from typing import Any

import keras

from riemkit._config import config_of
from riemkit.backend import Tensor, Variable, native
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold

# The attributes that riemkit sets on a variable. Pickled variables hold these names.
_SKIPS_PROJECTION = "_riemkit_is_settled"  # Present only on a variable that `tag` was called on.
_IS_TABLE = "_riemkit_is_table"
_TF_CONSTRAINT = "_riemkit_constraint"  # The `constraint` of a `tf.Variable` is read-only.
_MANIFOLD_OF_0_1 = "_riemkit_manifold"


@keras.saving.register_keras_serializable(package="riemkit")
class OnManifold(keras.constraints.Constraint):
    """A constraint that puts the weight of any Keras layer on a manifold, and is saved with it.

    A Riemannian optimizer projects the weight once, when it builds, and then moves it along the
    manifold. Any other optimizer projects it after every step.

    Args:
        manifold: A manifold or its serialized config.

    Examples:
        >>> from riemkit.manifolds import Stiefel
        >>> layer = keras.layers.Dense(8, kernel_constraint=OnManifold(Stiefel()))
    """

    # The constraint that a variable had when it was assigned to `Euclidean`. It still applies.
    _other: Callable[[Tensor], Tensor] | None = None

    def __init__(self, manifold: Manifold | dict[str, Any]) -> None:
        self.manifold = as_manifold(manifold)

    def __call__(self, w: Tensor) -> Tensor:
        return self.manifold.projx(w) if self._other is None else self._other(w)

    def get_config(self) -> dict[str, Any]:
        return config_of(self, ["manifold"])


def tag(var: Variable, manifold: Manifold, *, skip_projection: bool = False) -> None:
    """Give `var` the constraint `OnManifold(manifold)`, without checking or changing its value.

    An optimizer projects the variable when it builds, unless `skip_projection` is set.
    """
    if hasattr(var, _MANIFOLD_OF_0_1):
        delattr(var, _MANIFOLD_OF_0_1)
    constraint = OnManifold(manifold)
    constraint._other = other_constraint(var)
    for alias in native.aliases(var):
        name = "constraint" if isinstance(alias, keras.Variable) else _TF_CONSTRAINT
        setattr(alias, name, constraint)
        setattr(alias, _SKIPS_PROJECTION, skip_projection)


def tagged_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var`, or None for a plain variable."""
    if (manifold := getattr(var, _MANIFOLD_OF_0_1, None)) is not None:  # From an old pickle.
        tag(var, manifold, skip_projection=skips_projection(var))
    holder = next(iter(_tagged_aliases(var)), var)
    constraint = getattr(holder, _TF_CONSTRAINT, holder.constraint)
    return constraint.manifold if isinstance(constraint, OnManifold) else None


def assigned_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var` if it was assigned later, and not given when `var` was created."""
    return tagged_manifold(var) if _tagged_aliases(var) else None


def _tagged_aliases(var: Variable) -> list[Variable]:
    return [alias for alias in native.aliases(var) if hasattr(alias, _SKIPS_PROJECTION)]


def other_constraint(var: Variable) -> Callable[[Tensor], Tensor] | None:
    """The constraint of `var` apart from its manifold, which an optimizer applies after a step."""
    constraint = var.constraint
    return constraint._other if isinstance(constraint, OnManifold) else constraint


def skips_projection(var: Variable) -> bool:
    """Whether `var` has been projected already, or was assigned with `project=False`."""
    return getattr(var, _SKIPS_PROJECTION, False)


def mark_table(var: Variable) -> None:
    """Make optimizers skip the rows of `var` whose gradient is zero, as with a sparse gradient."""
    setattr(var, _IS_TABLE, True)


def is_table(var: Variable) -> bool:
    """Whether `mark_table` was called on `var`."""
    return getattr(var, _IS_TABLE, False)


def name_of(var: Variable) -> str:
    """The path of a Keras variable, or the name of a `tf.Variable`."""
    return getattr(var, "path", var.name)


def described(var: Variable) -> str:
    """How error messages refer to `var`."""
    return f"variable {name_of(var)!r}"
