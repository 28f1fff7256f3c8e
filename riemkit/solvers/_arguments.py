"""A point as the user gives it: one array, or tuples and dicts of them with matching manifolds."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of, working_dtype
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold, convert, is_symbolic, shape_of


@dataclasses.dataclass(frozen=True)
class Factor:
    """One array of a point. `dtype` is the precision that its values were given in."""

    name: str
    manifold: Manifold
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Nest:
    """A tuple, list or dict, without its values. None stands for an array."""

    kind: type
    members: tuple[tuple[Any, "Nest | None"], ...]


@native.no_autograph
def unpack(
    point: Any, manifold: Any, name: str
) -> tuple[Nest | None, tuple[Factor, ...], list[Tensor]]:
    """The form of the argument `name`, its factors, and their values as tensors of one dtype."""
    found: dict[str, tuple[Any, Manifold]] = {}
    nest = _walk(point, manifold, name, found)
    if not found:
        raise ValueError(f"`{name}` holds no array.")
    values = {name: value for name, (value, _) in found.items()}
    if is_symbolic(list(values.values())):
        raise TypeError(f"`{name}` must have values; got a symbolic input of a Keras model.")
    tensors, dtype = convert(manifold, values, "p" * len(values))
    factors = []
    for (name, (value, geometry)), tensor in zip(found.items(), tensors, strict=True):
        if not native.is_concrete(tensor):
            raise TypeError(
                f"`{name}` is being traced. Make this call outside tf.function, jax.jit and "
                "jax.grad: it compiles what it needs, and has no derivative."
            )
        geometry.require_shape(shape_of(tensor), f"`{name}`")
        own = dtype_of(value) if hasattr(value, "dtype") else dtype
        is_narrower = "float" in own and own not in ("float64", working_dtype(dtype))
        given = own if is_narrower else working_dtype(dtype)
        factors.append(Factor(name, geometry, tuple(map(int, tensor.shape)), given))
    pairs = zip(values.values(), tensors, strict=True)
    parts = [t if isinstance(value, np.ndarray) else ops.stop_gradient(t) for value, t in pairs]
    return nest, tuple(factors), parts


def pack(nest: Nest | None, parts: Iterator[Tensor]) -> Any:
    """The next of `parts` in the form that the user gave."""
    if nest is None:
        return next(parts)
    members = {key: pack(member, parts) for key, member in nest.members}
    if nest.kind is dict:
        return members
    is_named = hasattr(nest.kind, "_fields")
    return nest.kind(*members.values()) if is_named else nest.kind(members.values())


def members(factor: Factor, part: Tensor) -> Tensor:
    """Whether each point of `part` is on its manifold, to the precision that it was given in."""
    return factor.manifold.check_each_point(ops.cast(part, factor.dtype))


def require_on_manifold(factors: tuple[Factor, ...], parts: Sequence[Tensor]) -> None:
    for factor, part in zip(factors, parts, strict=True):
        outside = np.argwhere(~ops.convert_to_numpy(members(factor, part)))
        if len(outside):
            index = outside[0][: len(factor.shape) - factor.manifold.ndims].tolist()
            is_finite = np.isfinite(ops.convert_to_numpy(part)[tuple(index)]).all()
            advice = "Its `projx` gives the nearest point." if is_finite else "It is not finite."
            raise ValueError(
                f"`{factor.name}{index or ''}` is not on the manifold {factor.manifold!r}, to the "
                f"precision of {factor.dtype}. {advice}"
            )


def _walk(point: Any, manifold: Any, name: str, found: dict[str, Any]) -> Nest | None:
    kind: type
    keys: list[Any]
    if isinstance(manifold, Mapping) and "class_name" not in manifold:
        if not isinstance(point, Mapping) or set(point) != set(manifold):
            raise _mismatch(name, point, manifold)
        kind, keys = dict, list(point)
    elif isinstance(manifold, tuple | list):
        if not isinstance(point, tuple | list) or len(point) != len(manifold):
            raise _mismatch(name, point, manifold)
        kind, keys = type(point), list(range(len(point)))
    else:
        geometry = as_manifold(manifold, constant=False)
        holds_arrays = isinstance(point, tuple) and any(getattr(p, "shape", ()) for p in point)
        if holds_arrays or isinstance(point, Mapping):
            raise _mismatch(name, point, manifold)
        if _nested_shape(point) is None:
            raise ValueError(
                f"`{name}` is ragged: its members differ in shape, so it is not one array. For "
                "several arrays, give `manifold` as a tuple or list with a manifold for each."
            )
        found[name] = point, geometry
        return None
    nests = [_walk(point[key], manifold[key], f"{name}[{key!r}]", found) for key in keys]
    return Nest(kind, tuple(zip(keys, nests, strict=True)))


def _nested_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array or of lists of them, or None if the lists are ragged."""
    if not isinstance(value, tuple | list):
        return tuple(np.shape(value))
    shape, *others = {_nested_shape(member) for member in value} or {()}
    return None if shape is None or others else (len(value), *shape)


def _mismatch(name: str, point: Any, manifold: Any) -> ValueError:
    def form(value: Any, single: str) -> str:
        if isinstance(value, Mapping):
            return f"a dict with the keys {list(value)}"
        is_sequence = isinstance(value, tuple | list)
        return f"a {type(value).__name__} of {len(value)}" if is_sequence else single

    return ValueError(
        f"`{name}` and `manifold` must match, with a manifold for each array; got "
        f"{form(point, 'one array')} and {form(manifold, 'one manifold')}."
    )
