"""Check and convert the arguments of `apply` and `stateless_apply`, before anything is changed."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from keras import ops

from riemkit.backend import SparseRows, Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, working_dtype
from riemkit.updates import normalized_ids, shapes_agree
from riemkit.variable._tags import name_of

Grads: TypeAlias = list[Tensor | SparseRows | None]


def checked_gradients(grads: Sequence[Any], variables: list[Variable]) -> Grads:
    """A user's gradients as tensors of the working type, with sparse rows padded."""
    return list(map(_padded, _all_converted(grads, variables), variables))


def summed_gradients(grads: Sequence[Any], variables: list[Variable]) -> Grads:
    """`checked_gradients`, summed over the replicas. Rows are padded only after that exchange."""
    return list(
        map(_padded, native.replicas.all_reduce_sum(_all_converted(grads, variables)), variables)
    )


def require_variables(given: Iterable[Any]) -> list[Variable]:
    """`given` as a list. Raises TypeError for an array or tensor, which has no manifold."""
    variables = list(given)
    for variable in variables:
        if not native.is_variable(variable):
            raise TypeError(
                "A Riemannian optimizer trains a keras.Variable or a tf.Variable; got "
                f"{type(variable).__name__}. Give the variable itself and not its `.value`. For "
                "the parameters of a PyTorch module, use the optimizers of riemkit.torch."
            )
    return variables


def _all_converted(grads: Sequence[Any], variables: list[Variable]) -> Grads:
    require_variables(variables)
    if len(grads) != len(variables):
        raise ValueError(
            f"`grads` must hold one gradient for each of the {len(variables)} variables; "
            f"got {len(grads)}."
        )
    keys = [id(native.aliases(variable)[-1]) for variable in variables]
    if len(set(keys)) != len(keys):
        twice = next(v for v, key in zip(variables, keys, strict=True) if keys.count(key) > 1)
        raise ValueError(f"Variable {name_of(twice)!r} is given twice. Sum its gradients instead.")
    pairs = list(zip(grads, variables, strict=True))
    missing = [name_of(variable) for grad, variable in pairs if grad is None]
    if len(missing) == len(pairs):
        raise ValueError("No gradients provided for any variable.")
    gradients = [None if grad is None else _converted(grad, variable) for grad, variable in pairs]
    if missing:
        warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=4)
    return gradients


def as_rows(gradient: Any) -> SparseRows | None:
    """A sparse gradient of any kind as rows, or None for a dense one."""
    return gradient if isinstance(gradient, SparseRows) else native.as_rows(gradient)


def values_by_id(name: str, variables: list[Variable], values: Sequence[Any]) -> dict[int, Tensor]:
    """The argument `name` of `stateless_apply`, checked, by the id of each value's variable."""
    tensors = [
        native.read(as_tensor(x, dtype_of(v))) for v, x in zip(variables, values, strict=False)
    ]
    expected, given = ([tuple(x.shape) for x in group] for group in (variables, tensors))
    if len(values) != len(variables) or given != expected:
        raise ValueError(
            f"`{name}` must hold {len(variables)} tensors of shapes {expected}; "
            f"got {len(values)} of shapes {given}."
        )
    return dict(zip(map(id, variables), tensors, strict=True))


def _converted(gradient: Any, variable: Variable) -> Tensor | SparseRows:
    shape, dtype = tuple(variable.shape), working_dtype(dtype_of(variable))
    if native.is_dense(gradient, shape, dtype):
        return gradient
    rows = as_rows(gradient)
    if rows is None:
        gradient = native.read(as_tensor(gradient, dtype))
        _require_shape(variable, "The gradient", tuple(gradient.shape), shape)
        return ops.reshape(gradient, shape) if None in tuple(gradient.shape) else gradient
    if not shape:
        raise ValueError(
            f"Variable {name_of(variable)!r} is a scalar, so its gradient has no rows."
        )
    if len(getattr(gradient, "shape", ()) or ()):  # A backend's sparse type may know its table.
        _require_shape(variable, "The gradient", tuple(gradient.shape), shape)
    row_shape = shape[1:]
    ids, values = _integer_ids(rows.indices, variable), native.read(as_tensor(rows.values, dtype))
    _require_shape(variable, "The sparse rows", tuple(values.shape), (*ids.shape, *row_shape))
    if len(ids.shape) != 1 or tuple(values.shape[1:]) != row_shape:
        ids, values = ops.reshape(ids, (-1,)), ops.reshape(values, (-1, *row_shape))
    _require_inside(rows.indices, values, variable)
    return SparseRows(ids, values)


def _require_inside(ids: Any, values: Tensor, variable: Variable) -> None:
    """Raise for the first of the `stray_rows`, unless the step is being traced."""
    if ops.is_tensor(ids) and not native.is_concrete(ids):
        return
    ids = np.ravel(ops.convert_to_numpy(ids) if ops.is_tensor(ids) else ids)
    is_outside = (ids < -1) | (ids >= variable.shape[0])
    if is_outside.any() and native.is_concrete(values):
        rows = ops.convert_to_numpy(values)[is_outside]
        if len(strays := ids[is_outside][rows.reshape(len(rows), -1).any(axis=1)]):
            raise ValueError(
                f"The sparse gradient of variable {name_of(variable)!r} has the id {strays[0]}, "
                f"but the variable has {variable.shape[0]} rows. Use -1 for a row that is padding."
            )


def _integer_ids(ids: Any, variable: Variable) -> Tensor:
    is_tensor = ops.is_tensor(ids)
    ids = ids if is_tensor else np.asarray(ids, None if np.size(ids) else "int32")
    if "int" not in dtype_of(ids):
        raise ValueError(
            f"The row indices for variable {name_of(variable)!r} must be integers; "
            f"got {dtype_of(ids)}."
        )
    if is_tensor:
        return ids
    # Clipped first, or an id beyond int32 would wrap round into the table.
    count = variable.shape[0]
    return ops.convert_to_tensor(np.where((ids < -1) | (ids > count), count, ids).astype("int32"))


def _require_shape(
    variable: Variable, subject: str, shape: tuple[Any, ...], expected: tuple[Any, ...]
) -> None:
    if not shapes_agree(shape, expected):
        raise ValueError(
            f"{subject} for variable {name_of(variable)!r} of shape {tuple(variable.shape)} must "
            f"have shape {expected}; got {shape}."
        )


def _padded(gradient: Tensor | SparseRows | None, variable: Variable) -> Any:
    """Sparse rows padded to one of a few lengths, so that the step compiles for few shapes."""
    if not isinstance(gradient, SparseRows):
        return gradient
    given = gradient.indices.shape[0]
    if given is not None and native.padded_length(given) == given:
        return gradient
    return _pad_rows(*gradient, variable.shape[0])


@native.jit
def _pad_rows(ids: Tensor, values: Tensor, count: int) -> SparseRows:
    given = ops.shape(ids)[0]
    spare = native.padded_length(given) - given
    ids = ops.concatenate([normalized_ids(ids, count), ops.full((spare,), -1, "int32")])
    zeros = ops.zeros((spare, *values.shape[1:]), dtype_of(values))
    return SparseRows(ids, ops.concatenate([values, zeros]))
