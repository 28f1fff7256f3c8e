"""The `OnManifold` constraint, which is the one record of a variable's manifold: its tag."""

from collections.abc import Callable
from typing import Any

import keras

from riemkit._config import config_of
from riemkit.backend import Tensor, Variable, native
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds.protocol import as_manifold

# The attributes that riemkit sets on a variable. Pickled variables hold these names.
_SKIPS_PROJECTION = "_riemkit_is_settled"  # Present only on a variable that `tag` was called on.
_IS_TABLE = "_riemkit_is_table"
_IS_UNCHECKED = "_riemkit_is_unchecked"
_HAS_LORA = "_riemkit_has_lora"
_MANIFOLD_OF_0_1 = "_riemkit_manifold"


@keras.saving.register_keras_serializable(package="riemkit")
class OnManifold(keras.constraints.Constraint):
    """A constraint that puts the weight of any Keras layer on a manifold, and is saved with it.

    The weight's initial value is projected on the manifold, and so is any that is assigned to it.
    A Riemannian optimizer moves it along the manifold. Any other projects it after every step.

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

    It is projected before it is trained, unless `skip_projection` is set.
    """
    constraint = OnManifold(manifold)
    constraint._other = other_constraint(var)
    set_tag(var, constraint, skip_projection=skip_projection)


def set_tag(var: Variable, constraint: OnManifold, *, skip_projection: bool) -> None:
    """`tag` with a given constraint, which replaces any other."""
    if hasattr(var, _MANIFOLD_OF_0_1):
        delattr(var, _MANIFOLD_OF_0_1)
    native.set_constraint(var, constraint)
    for alias in native.aliases(var):
        setattr(alias, _SKIPS_PROJECTION, skip_projection)
    mark_unchecked(var, not skip_projection and confining_manifold(var) is not None)


def mark_constructed(var: Variable) -> None:
    """Note that the layer of `var` gave it its tag, and so will again when it is loaded."""
    for alias in _tagged_aliases(var):
        delattr(alias, _SKIPS_PROJECTION)


def tagged_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var`, or None for a plain variable."""
    if (manifold := getattr(var, _MANIFOLD_OF_0_1, None)) is not None:  # From an old pickle.
        tag(var, manifold, skip_projection=skips_projection(var))
    aliases = native.aliases(var)
    if len(aliases) == 1:  # An optimizer may ask at every step.
        constraint = native.constraint(var)
        return constraint.manifold if isinstance(constraint, OnManifold) else None
    constraints = [native.constraint(alias) for alias in aliases]
    tags = [constraint for constraint in constraints if isinstance(constraint, OnManifold)]
    if not tags:
        return None
    # The backend's variable within a Keras variable may have been tagged by itself.
    if any(constraint is not tags[-1] for constraint in constraints):
        native.set_constraint(var, tags[-1])
    return tags[-1].manifold


def confining_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var` if a value can be off it, as none is off `Euclidean`."""
    manifold = tagged_manifold(var)
    return None if type(manifold) is Euclidean else manifold


def assigned_manifold(var: Variable) -> Manifold | None:
    """The manifold of `var` if it was assigned later, and not given when `var` was created."""
    return tagged_manifold(var) if _tagged_aliases(var) else None


def _tagged_aliases(var: Variable) -> list[Variable]:
    return [alias for alias in native.aliases(var) if hasattr(alias, _SKIPS_PROJECTION)]


def other_constraint(var: Variable) -> Callable[[Tensor], Tensor] | None:
    """The constraint of `var` apart from its manifold, which an optimizer applies after a step."""
    constraint = native.constraint(var)
    return constraint._other if isinstance(constraint, OnManifold) else constraint


def skips_projection(var: Variable) -> bool:
    """Whether `var` has been projected already, or was assigned with `project=False`."""
    return getattr(var, _SKIPS_PROJECTION, False)


def mark_table(var: Variable) -> None:
    """Make optimizers skip the rows of `var` whose gradient is zero, as with a sparse gradient."""
    for alias in native.aliases(var):
        setattr(alias, _IS_TABLE, True)


def is_table(var: Variable) -> bool:
    """Whether `mark_table` was called on `var`."""
    return getattr(var, _IS_TABLE, False)


def mark_unchecked(var: Variable, is_unchecked: bool = True) -> None:
    """Note whether `var` holds a value that is to be projected before it is next trained."""
    for alias in native.aliases(var):
        setattr(alias, _IS_UNCHECKED, is_unchecked)


def is_unchecked(var: Variable) -> bool:
    """What `mark_unchecked` last noted."""
    return getattr(var, _IS_UNCHECKED, False)


def mark_lora(var: Variable) -> None:
    """Note that the layer of `var` adds a low-rank term to it."""
    for alias in native.aliases(var):
        setattr(alias, _HAS_LORA, True)


def has_lora(var: Variable) -> bool:
    """Whether `mark_lora` was called on `var`."""
    return getattr(var, _HAS_LORA, False)


def name_of(var: Variable) -> str:
    """The path of a Keras variable, or the name of a `tf.Variable`."""
    return getattr(var, "path", var.name)


def described(var: Variable) -> str:
    """How error messages refer to `var`."""
    if native.is_parameter(var):
        return f"the parameter of shape {tuple(var.shape)}"
    return f"variable {name_of(var)!r}"
