"""Give any variable a manifold, and ask for it."""

from typing import Any

import keras

from riemkit.backend import Variable, native
from riemkit.backend.dtypes import dtype_of
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.variable._claims import require_unbuilt
from riemkit.variable._projection import can_project, project_all
from riemkit.variable._tags import described, other_constraint, require_fit, tag, tagged_manifold


def assign_to_manifold(var: Variable, manifold: Manifold, project: bool = True) -> None:
    """Make optimizers keep `var` on `manifold`.

    Args:
        var: A `keras.Variable` or a `tf.Variable`.
        manifold: The geometry of the last `manifold.ndims` axes of `var`.
        project: Whether to move the points of a float variable that are off the manifold onto it.

    Raises:
        ValueError: If the shape does not fit, the variable has another constraint or a value that
            is not finite, or a Riemannian optimizer has built its state. Nothing changes then.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> w = keras.Variable([3.0, 4.0])
        >>> assign_to_manifold(w, Sphere())
        >>> get_manifold(w)
        Sphere()
    """
    _require_variable(var)
    manifold = as_manifold(manifold)
    require_fit(var, manifold)
    require_unbuilt(var)
    if other_constraint(var) and not isinstance(manifold, Euclidean):
        raise ValueError(
            f"{described(var)} has the constraint {var.constraint!r}, which would take it off "
            f"{manifold!r}. Remove the constraint first."
        )
    pending = project and keras.backend.is_float_dtype(dtype_of(var))
    if pending and can_project(var):  # If not, the optimizer will.
        project_all([(var, manifold)])
        pending = False
    tag(var, manifold, settled=not pending)


def get_manifold(var: Variable) -> Manifold:
    """The manifold of `var`, or `Euclidean()` for a variable that was never given one."""
    _require_variable(var)
    return tagged_manifold(var) or Euclidean()


def _require_variable(var: Any) -> None:
    if not native.is_variable(var):
        raise TypeError(
            f"`var` must be a keras.Variable or a tf.Variable; got {type(var).__name__}."
        )
