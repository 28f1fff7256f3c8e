"""The user's problem: checks the unknowns, and makes the cost a function of one vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, Trace, native
from riemkit.backend.dtypes import as_tensor, dtype_of, require_float, working_dtype
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import as_manifold, convert, is_symbolic, shape_of
from riemkit.numerics._complex import as_complex, is_complex, pairs_of
from riemkit.solvers._space import Factor, Space

Cost: TypeAlias = Callable[[Any], Tensor]

GRADIENT_REMEDY = (
    "Compute the whole cost from x with keras.ops or the backend's functions, converting a SciPy "
    "matrix to a tensor first, or give that part a right keras.ops.custom_gradient."
)


class Unknowns:
    """A point as the user gave it: one array, or a pytree of them with a manifold for each.

    Attributes:
        parts: The arrays, as tensors of one dtype. Complex ones are real pairs.
        space: The product of their manifolds.
    """

    def __init__(self, point: Any, manifold: Any, name: str, batched: bool) -> None:
        leaves: dict[str, tuple[Any, Manifold]] = {}
        self._structure = _match(point, manifold, name, leaves)
        self._names = list(leaves)
        self._is_complex = [m.is_complex and is_complex(value) for value, m in leaves.values()]
        for (key, (value, geometry)), is_pairs in zip(
            leaves.items(), self._is_complex, strict=True
        ):
            leaves[key] = pairs_of(value) if is_pairs else value, geometry
        values = {name: value for name, (value, _) in leaves.items()}
        if not values:
            raise ValueError(f"`{name}` holds no array.")
        if is_symbolic(list(values.values())):
            raise TypeError(f"`{name}` must have values; got a symbolic input of a Keras model.")
        tensors, widest = convert(manifold, values, "p" * len(values))
        require_float(widest, f"`{name}`", in_keras=True)  # The loop is written in `keras.ops`.
        dtype, factors, self.parts = working_dtype(widest), {}, []
        for (name, (value, geometry)), tensor in zip(leaves.items(), tensors, strict=True):
            _require_concrete(tensor, f"`{name}`")
            geometry.require_shape(shape_of(tensor), f"`{name}`")
            own = dtype_of(value) if hasattr(value, "dtype") else widest
            given = own if "float" in own and own != "float64" else dtype
            factors[name] = Factor(geometry, tuple(map(int, tensor.shape)), given)
            self.parts.append(
                tensor if isinstance(value, np.ndarray) else ops.stop_gradient(tensor)
            )
        self.space = Space(list(factors.values()), _batch_shape(factors, batched), dtype)

    def unflatten(self, parts: Sequence[Tensor]) -> Any:
        """A point in the user's structure, from its arrays."""
        return keras.tree.map_structure(
            lambda i: as_complex(parts[i]) if self._is_complex[i] else parts[i], self._structure
        )

    def require_on_manifold(self) -> None:
        """Raise a `ValueError` that names the first point that is off its manifold."""
        for name, factor, part in zip(self._names, self.space.factors, self.parts, strict=True):
            outside = np.argwhere(~ops.convert_to_numpy(factor.contains(part)))
            if len(outside):
                index = outside[0][: len(factor.shape) - factor.manifold.ndims].tolist()
                is_finite = np.isfinite(ops.convert_to_numpy(part)[tuple(index)]).all()
                hint = "Its `projx` gives the nearest point." if is_finite else "It is not finite."
                raise ValueError(
                    f"`{name}{index or ''}` is not on the manifold {factor.manifold!r}, to the "
                    f"precision of {factor.dtype}. {hint}"
                )


class Problem(NamedTuple):
    """A cost and its unknowns. The methods take a vector of `unknowns.space`."""

    cost: Cost
    unknowns: Unknowns

    def value(self, x: Tensor) -> Tensor:
        """The cost of each problem, in the shape of the batch."""
        space = self.unknowns.space
        result = self.cost(self.unknowns.unflatten(space.split(x)))
        if not hasattr(result, "shape") and not np.isscalar(result):
            raise TypeError(
                f"`cost` must return one scalar tensor for a problem; got {type(result).__name__}."
            )
        shape = tuple(np.shape(result) if np.isscalar(result) else result.shape)
        if shape != space.batch:
            wanted = f"one value for each problem, the shape {space.batch}"
            hint = "" if space.batch else " Sum it, or pass batched=True for independent problems."
            raise ValueError(
                f"`cost` must return {wanted if space.batch else 'a scalar'}; got the shape "
                f"{shape}.{hint}"
            )
        if not ops.is_tensor(result):
            result = as_tensor(result, space.dtype)
        if "complex" in dtype_of(result):
            raise TypeError(
                f"`cost` must return a real number; got {dtype_of(result)}. If its imaginary part "
                "is only rounding, return its real part."
            )
        return ops.cast(result, space.dtype)

    def value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The cost of each problem, and its Euclidean gradient."""
        return require_gradient(*native.value_and_gradient(self.value, x))

    def check(self, x: Tensor) -> None:
        """Call the cost once, uncompiled.

        A mistake in it then has a plain traceback. And whatever it builds on first use, such as the
        weights of a model, holds values rather than the symbolic tensors of a trace.
        """
        _require_concrete(self.value(x), "Data that `cost` reads")

    def check_derivative(self, x: Tensor) -> None:
        """Differentiate the cost once, uncompiled, and explain why if only that fails."""
        try:
            self.value_and_gradient(x)
        except NotImplementedError:
            raise
        except (TypeError, RuntimeError) as error:  # As JAX and PyTorch refuse a call of NumPy.
            self.value(x)
            raise ValueError(
                "The gradient of `cost` cannot be computed, though its value can. The usual cause "
                f"is that x is passed to NumPy, SciPy or float(). {GRADIENT_REMEDY}"
            ) from error

    def check_independence(self, start: Any, end: Any) -> None:
        """Raise if moving some problems of a batch changes the costs of the others.

        `start` and `end` are two vectors, in NumPy.
        """
        space = self.unknowns.space
        moves = np.random.default_rng(0).permutation(len(start)) % 2 == 0
        before, after = (
            ops.convert_to_numpy(self.value(as_tensor(x, space.dtype)))[~moves]
            for x in (start, np.where(moves[:, None], end, start))
        )
        with np.errstate(invalid="ignore"):  # A problem that has failed may be infinite.
            changes = np.abs(after - before) > math.sqrt(space.epsilon) * np.abs(before)
        if changes.any():
            raise ValueError(
                "With batched=True, each value of `cost` must depend on its own problem alone, but "
                f"that of problem {np.flatnonzero(~moves)[changes][0]} changes with the others. "
                "Look for a sum, mean or norm without `axis`, or solve them as one problem."
            )

    def trace(self, x: Tensor) -> Trace:
        """The cost and its gradient, as a graph and the data that the cost reads now."""
        return native.trace_value_and_gradient(self.value, x)


def require_cost(cost: Any) -> None:
    if not callable(cost):
        raise TypeError(f"`cost` must be a function of the point; got {type(cost).__name__}.")


def require_gradient(value: Tensor, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    if gradient is None:
        raise ValueError(
            "`cost` does not depend on x, or not through operations that have a derivative. "
            "Compute it from its argument with keras.ops or the backend's functions, not NumPy's."
        )
    return value, gradient


def _require_concrete(tensor: Tensor, subject: str) -> None:
    if not native.is_concrete(tensor):
        raise TypeError(
            f"{subject} is being traced. Make this call outside tf.function, jax.jit and "
            "jax.grad: it compiles what it needs, and has no derivative."
        )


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
    def form(value: Any, single: str) -> str:
        if isinstance(value, Mapping):
            return f"a dict with the keys {list(value)}"
        is_sequence = isinstance(value, tuple | list)
        return f"a {type(value).__name__} of {len(value)}" if is_sequence else single

    return ValueError(
        f"`{name}` and `manifold` must match, with a manifold for each array; got "
        f"{form(point, 'one array')} and {form(manifold, 'one manifold')}."
    )


def _batch_shape(factors: dict[str, Factor], batched: bool) -> tuple[int, ...]:
    """`(count,)` for independent problems, or `()`. Each factor must have unknowns beyond it."""
    shapes = {name: factor.shape for name, factor in factors.items()}
    batch = next(iter(shapes.values()))[:1] if batched else ()
    for name, (manifold, shape, _) in factors.items():
        if batched and (len(shape) <= manifold.ndims or shape[:1] != batch):
            raise ValueError(
                "With batched=True, each array needs the same first axis of problems before the "
                f"axes of a point; got {shapes}."
            )
        if 0 in shape[len(batch) :]:
            raise ValueError(f"`{name}` has shape {shape}, and so no unknowns.")
    return batch
