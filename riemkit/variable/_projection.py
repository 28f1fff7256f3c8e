"""Project variables onto their manifolds, including those whose initialization Keras defers."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import keras

from riemkit.backend import Tensor, Variable, native, ops
from riemkit.backend.dtypes import as_tensor, require_float
from riemkit.backend.keras_internals import (
    in_stateless_scope,
    is_deferred,
    map_deferred_value,
    stored_dtype,
)
from riemkit.manifolds import Manifold
from riemkit.numerics._norms import every
from riemkit.numerics._refusal import refuse_where
from riemkit.updates import shapes_agree
from riemkit.variable._large_tables import holds_for_all, is_large
from riemkit.variable._tags import confining_manifold, described, is_unchecked, mark_unchecked

When = Literal["now", "before training", "never"]
# When a value that is assigned to a tagged variable is compared with its manifold.
checks: contextvars.ContextVar[When] = contextvars.ContextVar("checks", default="now")


@contextlib.contextmanager
def unchecked_assignments(check: When = "never") -> Iterator[None]:
    """A context in which `assign` stores a value as it is, for code that keeps to the manifold."""
    token = checks.set(check)
    try:
        yield
    finally:
        checks.reset(token)


def can_project(var: Variable) -> bool:
    """Whether `project_all` can handle `var` now.

    It cannot while Keras infers shapes, which discards assignments, nor for a variable that a
    `tf.function` is creating. A deferred variable is projected through its initializer.
    """
    return is_deferred(var) or (not in_stateless_scope() and native.has_value(var))


def project_all(pairs: Iterable[tuple[Variable, Manifold]]) -> None:
    """Project each variable onto its manifold. If one is not finite, raise and change none."""
    pairs = list(pairs)
    for var, manifold in pairs:
        manifold.require_shape(tuple(var.shape), described(var))
    with native.outside_trace():
        points = [None if is_deferred(var) else _projected(var, m, var) for var, m in pairs]
        for (var, manifold), x in zip(pairs, points, strict=True):
            if is_deferred(var):
                map_deferred_value(var, manifold.ensure_on_manifold)
            elif x is not None:
                native.replicas.assign(var, x)
            mark_unchecked(var, False)


def project_unchecked(variables: Iterable[Variable]) -> None:
    """Project the variables that have a value which has not been compared with their manifold."""
    if due := [v for v in variables if is_unchecked(v) and not is_deferred(v) and can_project(v)]:
        project_all((v, m) for v in due if (m := confining_manifold(v)))


def is_float(var: Variable) -> bool:
    """Whether `var` holds floats. No other variable is ever projected."""
    return keras.backend.is_float_dtype(stored_dtype(var))


def on_manifold_of(var: Variable, value: Any) -> Any:
    """`value` for `var`, with the points that are off its manifold projected and the rest intact.

    A point that is not finite raises ValueError, or is NaN in traced code.
    """
    manifold = confining_manifold(var)
    if manifold is None or not is_float(var):
        return value
    value = native.read(as_tensor(value, stored_dtype(var)))
    if not shapes_agree(tuple(value.shape), tuple(var.shape)):
        return value  # Keras has its own error for that.
    points = _projected(var, manifold, value)
    return value if points is None else points


def _projected(var: Variable, manifold: Manifold, value: Any) -> Tensor | None:
    """`value` moved onto `manifold`, or None if it is known to be on it."""
    x = native.read(as_tensor(value, require_float(stored_dtype(var), described(var))))
    if value is var:
        x = ops.stop_gradient(x)

    def is_point(rows: Tensor) -> Tensor:
        return manifold.check_each_point(rows) & every(ops.isfinite(rows), manifold.ndims)

    if is_large(manifold, tuple(x.shape)) and native.is_concrete(x) and holds_for_all(is_point, x):
        return None
    subject = described(var) if value is var else f"The value for {described(var)}"
    x = refuse_where(
        ~every(ops.isfinite(x), manifold.ndims),
        x,
        lambda _: f"{subject} holds NaN or infinity, so it has no nearest point on {manifold!r}.",
    )
    is_on = manifold.check_each_point(x)
    if native.is_concrete(is_on) and ops.all(is_on):
        return None
    return ops.where(is_on | ops.isnan(x), x, manifold.projx(x))
