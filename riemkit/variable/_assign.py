"""Assign a variable to a manifold, and look up its manifold."""

from typing import Any

import keras

from riemkit.backend import Variable, native, require_torch_for
from riemkit.backend.dtypes import dtype_of, require_float
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds.protocol import as_manifold
from riemkit.variable._guards import guard_tf_variable
from riemkit.variable._projection import can_project, is_float, project_all
from riemkit.variable._registry import require_assignable
from riemkit.variable._tags import described, other_constraint, tag, tagged_manifold


def assign_to_manifold(var: Variable, manifold: Manifold, project: bool = True) -> None:
    """Make optimizers keep `var` on `manifold`.

    This gives a Keras variable the constraint `OnManifold(manifold)`, which is saved with the
    model that owns the variable. Values that are assigned to it later are projected. A
    `torch.nn.Parameter` stays an ordinary one, and keeps its manifold when it is copied, pickled,
    moved or loaded.

    Args:
        var: A `keras.Variable`, a `tf.Variable` or a `torch.nn.Parameter`.
        manifold: The geometry of the last `manifold.ndims` axes of `var`.
        project: Whether to move the points of a float variable that are off the manifold onto it.

    Raises:
        ValueError: If the shape does not fit, the variable has another constraint, LoRA or a value
            that is not finite, or a live Riemannian optimizer has built its state for another
            manifold. Nothing changes then.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> w = keras.Variable([3.0, 4.0])
        >>> assign_to_manifold(w, Sphere())
        >>> get_manifold(w)
        Sphere()
    """
    _require_variable(var)
    manifold = as_manifold(manifold)
    if "complex" in dtype_of(var) and type(manifold) is not Euclidean:
        require_float(dtype_of(var), described(var))
    manifold.require_shape(tuple(var.shape), described(var))
    if other_constraint(var) and not isinstance(manifold, Euclidean):
        raise ValueError(
            f"{described(var)} has the constraint {other_constraint(var)!r}, which would take it "
            f"off {manifold!r}. Remove the constraint first."
        )
    require_assignable(var, manifold)
    pending = project and is_float(var)
    if pending and can_project(var):  # If not, the optimizer will.
        project_all([(var, manifold)])
        pending = False
    tag(var, manifold, skip_projection=not pending)
    if not (isinstance(var, keras.Variable) or native.is_parameter(var)):
        guard_tf_variable(var)


def get_manifold(var: Variable) -> Manifold:
    """The manifold of `var`, or `Euclidean()` for a variable that was never given one."""
    _require_variable(var)
    return tagged_manifold(var) or Euclidean()


def _require_variable(var: Any) -> None:
    if native.is_variable(var) or native.is_parameter(var):
        return
    require_torch_for(var)
    raise TypeError(
        "`var` must be a keras.Variable, a tf.Variable or a torch.nn.Parameter; got "
        f"{type(var).__name__}. Give the variable and not its `.value` or `.data`. A kernel under "
        "LoRA or a parametrization is computed, and has no manifold."
    )
