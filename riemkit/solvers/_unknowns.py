"""The unknowns as the user gave them: checks them, and converts them from and to one vector."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of, require_float, working_dtype
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold, convert, is_symbolic, shape_of
from riemkit.numerics._complex import as_complex, is_complex, pairs_of
from riemkit.solvers._space import Factor, Space


class Unknowns:
    """A point as the user gave it: one array, or a pytree of them with a manifold for each.

    With `may_be_empty`, the first axis of an array may have no entries.

    Attributes:
        parts: The arrays, as tensors of one dtype. Complex ones are real pairs.
        is_complex: Whether each was complex.
        space: The product of their manifolds.
    """

    def __init__(
        self, point: Any, manifold: Any, name: str, batched: bool, may_be_empty: bool = False
    ) -> None:
        leaves: dict[str, tuple[Any, Manifold]] = {}
        self._structure = _match(point, manifold, name, leaves)
        self._names = list(leaves)
        self.is_complex = [m.is_complex and is_complex(value) for value, m in leaves.values()]
        for (key, (value, geometry)), is_pairs in zip(leaves.items(), self.is_complex, strict=True):
            leaves[key] = pairs_of(value) if is_pairs else value, geometry
        values = {name: value for name, (value, _) in leaves.items()}
        if not values:
            raise ValueError(f"`{name}` holds no array.")
        if is_symbolic(list(values.values())):
            raise TypeError(f"`{name}` must have values; got a symbolic input of a Keras model.")
        tensors, widest = convert(manifold, values, "p" * len(values))
        require_float(widest, f"`{name}`", in_keras=True)  # Or a cost in `keras.ops` is narrowed.
        dtype, factors, self.parts = working_dtype(widest), {}, []
        for (name, (value, geometry)), tensor in zip(leaves.items(), tensors, strict=True):
            geometry.require_shape(shape_of(tensor), f"`{name}`")
            own = dtype_of(value) if hasattr(value, "dtype") else widest
            given = own if "float" in own and own != "float64" else dtype
            factors[name] = Factor(geometry, _sizes(tensor, name, batched), given)
            self.parts.append(
                tensor if isinstance(value, np.ndarray) else ops.stop_gradient(tensor)
            )
        like = None if native.compiles else self.parts[0]
        self.space = Space(
            list(factors.values()), _batch_shape(factors, batched, may_be_empty), dtype, like
        )

    @property
    def signature(self) -> Hashable:
        """Equal for two points of the same manifolds that differ only in their values."""
        arrays = tuple((f.shape, f.dtype) for f in self.space.factors)
        device = getattr(self.space.like, "device", None)
        return repr(self._structure), tuple(self.is_complex), arrays, self.space.dtype, device

    def unflatten(self, parts: Sequence[Tensor]) -> Any:
        """A point in the user's structure, from its tensors."""
        return self._fill(
            [as_complex(p) if c else p for p, c in zip(parts, self.is_complex, strict=True)]
        )

    def to_tensors(self, x: Any) -> Any:
        """A point in the user's structure, from its vector in NumPy."""
        like = self.parts[0]
        return self.unflatten([native.from_numpy(p.copy(), like) for p in self.space.split(x)])

    def to_arrays(self, x: Any) -> Any:
        """The same as NumPy arrays. They are copies, which the user's code may overwrite."""
        pairs = zip(self.space.split(x), self.is_complex, strict=True)
        return self._fill([p[..., 0] + 1j * p[..., 1] if c else p.copy() for p, c in pairs])

    def from_arrays(
        self, result: Any, function: str, reduce: Callable[[Any, Any], Any] | None = None
    ) -> Any:
        """The NumPy vector of what the user's `function` has returned in the form of a point.

        Each of its arrays is first passed to `reduce`, with the shape that it should then have.
        """
        found: dict[int, Any] = {}
        _gather(self._structure, result, function, found)
        space, parts = self.space, []
        for i, (factor, is_pairs) in enumerate(zip(space.factors, self.is_complex, strict=True)):
            place = f" for `{self._names[i]}`" * (len(found) > 1)
            shape = factor.shape[: len(factor.shape) - is_pairs]
            part = as_array(reduce(found[i], shape) if reduce else found[i], function)
            if part.shape != shape:
                raise ValueError(
                    f"`{function}` must return the shape of the point{place}, {shape}; got "
                    f"{part.shape}."
                )
            if np.iscomplexobj(part) and not is_pairs:
                raise TypeError(f"`{function}` must be real for a real point; got {part.dtype}.")
            part = pairs_of(part) if is_pairs else part
            parts.append(part.reshape(*space.batch, math.prod(factor.shape[len(space.batch) :])))
        return np.concatenate(parts, axis=-1, dtype=space.dtype)

    def require_concrete(self) -> None:
        """Raise a `TypeError` if the point is being traced."""
        for name, part in zip(self._names, self.parts, strict=True):
            require_concrete(part, f"`{name}`")

    def require_on_manifold(self) -> None:
        """Raise a `ValueError` that names the first point that is off its manifold."""
        for name, factor, part in zip(self._names, self.space.factors, self.parts, strict=True):
            outside = np.argwhere(~native.to_numpy(factor.contains(part)))
            if len(outside):
                index = outside[0][: len(factor.shape) - factor.manifold.ndims].tolist()
                is_finite = np.isfinite(native.to_numpy(part)[tuple(index)]).all()
                hint = "Its `projx` gives the nearest point." if is_finite else "It is not finite."
                raise ValueError(
                    f"`{name}{index or ''}` is not on the manifold {factor.manifold!r}, to the "
                    f"precision of {factor.dtype}. {hint}"
                )

    def _fill(self, leaves: list[Any]) -> Any:
        if isinstance(self._structure, int):
            return leaves[0]
        return keras.tree.map_structure(leaves.__getitem__, self._structure)


def as_array(result: Any, function: str) -> Any:
    """What the user's `function` has returned, as a NumPy array of numbers."""
    array = np.asarray(native.to_numpy(result) if ops.is_tensor(result) else result)
    if array.dtype.kind not in "fciu":
        raise TypeError(
            f"`{function}` must return a number or a dense array; got {type(result).__name__}."
        )
    return array


def require_concrete(tensor: Tensor, subject: str) -> None:
    if not native.is_concrete(tensor):
        raise TypeError(
            f"{subject} is being traced. Make this call outside tf.function, jax.jit and "
            "jax.grad, or use a riemkit.Solver, which works there."
        )


def _gather(structure: Any, result: Any, function: str, found: dict[int, Any]) -> None:
    """Add each leaf of `result` to `found`, under the index that `structure` has in its place."""
    if isinstance(structure, int):
        found[structure] = result
        return
    is_dict = isinstance(structure, Mapping)
    if is_dict:
        fits = isinstance(result, Mapping) and set(result) == set(structure)
    else:
        fits = isinstance(result, tuple | list) and len(result) == len(structure)
    if not fits:
        raise ValueError(
            f"`{function}` must return the form of the point, {_form(structure, '')}; got "
            f"{_form(result, type(result).__name__)}."
        )
    for key in structure if is_dict else range(len(structure)):
        _gather(structure[key], result[key], function, found)


def _match(point: Any, manifold: Any, name: str, leaves: dict[str, Any]) -> Any:
    """Add each array and its manifold to `leaves`. Returns `point` with their indices as leaves.

    `keras.tree` cannot pair them: a list may be one array, and a tuple matches a list.
    """
    if isinstance(manifold, Mapping) and "class_name" not in manifold:
        if not isinstance(point, Mapping) or set(point) != set(manifold):
            raise _mismatch(name, point, manifold)
        return {key: _match(point[key], manifold[key], f"{name}[{key!r}]", leaves) for key in point}
    if isinstance(manifold, tuple | list):
        if not isinstance(point, tuple | list) or len(point) != len(manifold):
            raise _mismatch(name, point, manifold)
        members = [_match(p, manifold[i], f"{name}[{i}]", leaves) for i, p in enumerate(point)]
        if hasattr(point, "_fields"):
            return type(point)(*members)
        return members if isinstance(point, list) else tuple(members)
    geometry = as_manifold(manifold, constant=False)
    holds_arrays = isinstance(point, tuple) and any(getattr(p, "shape", ()) for p in point)
    if holds_arrays or isinstance(point, Mapping):
        raise _mismatch(name, point, manifold)
    if _nested_shape(point) is None:
        raise ValueError(
            f"`{name}` is ragged: its members differ in shape, so it is not one array. For "
            "several arrays, give `manifold` as a tuple or list with a manifold for each."
        )
    leaves[name] = point, geometry
    return len(leaves) - 1


def _nested_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array or of lists of them, or None if the lists are ragged."""
    if not isinstance(value, tuple | list):
        return tuple(np.shape(value))
    shape, *others = {_nested_shape(member) for member in value} or {()}
    return None if shape is None or others else (len(value), *shape)


def _mismatch(name: str, point: Any, manifold: Any) -> ValueError:
    return ValueError(
        f"`{name}` and `manifold` must match, with a manifold for each array; got "
        f"{_form(point, 'one array')} and {_form(manifold, 'one manifold')}."
    )


def _form(value: Any, single: str) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    is_sequence = isinstance(value, tuple | list)
    return f"a {type(value).__name__} of {len(value)}" if is_sequence else single


def _sizes(tensor: Tensor, name: str, batched: bool) -> tuple[int, ...]:
    """The shape of an array, with −1 for a number of problems that a trace does not know."""
    shape = shape_of(tensor)
    if None in shape[batched:]:
        raise ValueError(
            f"`{name}` has the shape {shape}, but only the number of problems of a batch, with "
            "batched=True, may be unknown."
        )
    return tuple(-1 if size is None else int(size) for size in shape)


def _batch_shape(factors: dict[str, Factor], batched: bool, may_be_empty: bool) -> tuple[int, ...]:
    """`(count,)` for independent problems, or `()`. Each factor must have unknowns beyond it."""
    shapes = {name: factor.shape for name, factor in factors.items()}
    batch = next(iter(shapes.values()))[:1] if batched else ()
    for name, (manifold, shape, _) in factors.items():
        if batched and (len(shape) <= manifold.ndims or shape[:1] != batch):
            raise ValueError(
                "With batched=True, each array needs the same first axis of problems before the "
                f"axes of a point; got {shapes}."
            )
        if 0 in shape[len(batch) + may_be_empty :]:
            raise ValueError(f"`{name}` has shape {shape}, and so no unknowns.")
    return batch
