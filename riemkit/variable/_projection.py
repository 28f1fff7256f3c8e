"""Project variables onto their manifolds, including those whose initialization Keras defers."""

from collections.abc import Iterable

from keras import ops

from riemkit.backend import Variable, native
from riemkit.backend.dtypes import as_tensor, require_float
from riemkit.backend.keras_internals import in_stateless_scope, is_deferred, map_deferred_value
from riemkit.manifolds import Manifold
from riemkit.variable._tags import described


def can_project(var: Variable) -> bool:
    """Whether `project_all` can handle `var` now.

    It cannot while Keras infers shapes, which discards assignments, nor for a variable that a
    `tf.function` is creating. A deferred variable is projected through its initializer.
    """
    return is_deferred(var) or (not in_stateless_scope() and native.has_value(var))


def project_all(pairs: Iterable[tuple[Variable, Manifold]]) -> None:
    """Project each variable onto its manifold. If one is not finite, raise and change none."""
    with native.outside_trace():
        off = [(var, m) for var, m in pairs if is_deferred(var) or _needs_projection(var, m)]
        for var, manifold in off:
            if is_deferred(var):
                map_deferred_value(var, manifold.ensure_on_manifold)
            else:
                native.replicas.assign(var, manifold.ensure_on_manifold(native.read(var)))


def _needs_projection(var: Variable, manifold: Manifold) -> bool:
    value = as_tensor(var, require_float(var.dtype, described(var)))
    if not ops.all(ops.isfinite(value)):
        raise ValueError(f"{described(var)} holds NaN or infinity, so it has no nearest point.")
    return not manifold.check_point_on_manifold(value)
