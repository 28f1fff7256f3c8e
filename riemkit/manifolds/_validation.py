"""Convert and check the arguments of a public call, so that formulas need not.

The formula then runs on the manifold's `unchecked` copy, whose calls to itself cost nothing more.
"""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of, require_float, working_dtype
from riemkit.backend.keras_internals import unrounded
from riemkit.manifolds._symbolic import is_symbolic, record
from riemkit.numerics._batches import ones_for
from riemkit.numerics._refusal import poison, raise_if_any

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class validated:
    """A decorator that converts and checks the arguments of a manifold's method.

    Attributes:
        takes: A letter for each leading argument. `p` is a batch of points or tangents, `t` a
            table of points whose last batch axis does not broadcast, `n` a number for each point,
            `v` a vector, `c` the coordinates of a tangent, and `m` a matrix that acts on points.
        gives_point: Whether the result, or the first of several, is a point.
        needs_points: Whether the arguments named `x`, `y`, `xs` and `ys` must be on the manifold.
    """

    takes: str
    gives_point: bool = False
    needs_points: bool = True

    def __call__(self, method: F) -> F:
        signature = inspect.signature(method)
        names = list(signature.parameters)[1 : 1 + len(self.takes)]

        @functools.wraps(method)
        def checked(manifold: Any, *args: Any, **kwargs: Any) -> Any:
            if not manifold._validates:
                return method(manifold, *args, **kwargs)
            if len(args) < len(names):
                bound = signature.bind(manifold, *args, **kwargs)
                args, kwargs = bound.args[1:], bound.kwargs
            if is_symbolic(args):
                return record(manifold, method.__name__, *args, **kwargs)
            tensors, dtype = convert(manifold, dict(zip(names, args, strict=False)), self.takes)
            given = dict(zip(names, tensors, strict=True))
            bound, tensors = self._align(manifold, names, tensors)
            off = _points_off(bound, given, dtype) if self.needs_points else []
            result = method(bound, *tensors, *args[len(names) :], **kwargs)
            if off:
                result = self._poison(result, off, tensors, manifold.ndims)
            return (
                result if dtype == working_dtype(dtype) else self._narrow(manifold, result, dtype)
            )

        return cast(F, native.no_autograph(checked))

    def _align(
        self, manifold: Any, names: list[str], tensors: list[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        """Check the shapes. Return the manifold to run on, and the arguments as it wants them."""
        ndims = manifold.ndims
        tensors = [
            _with_point_axes(tensor, ndims) if kind == "n" else tensor
            for kind, tensor in zip(self.takes, tensors, strict=True)
        ]
        shapes = dict(zip(names, map(shape_of, tensors), strict=True))
        require_compatible(manifold, shapes, self.takes)
        if set(self.takes) == {"p"}:
            # A formula may ignore its base point, but its result still has the whole batch.
            for other in tensors[:-1]:
                if not _covers(shape_of(tensors[-1]), shape_of(other)):
                    tensors[-1] = tensors[-1] + ops.zeros_like(other)
        if self.takes == "pc":
            _require_dim(manifold, *shapes.values())
            tensors[1] = tensors[1] * ones_for(tensors[0], ndims)[..., None]
        return manifold._bind(dict(zip(names, tensors, strict=True)), self.takes)

    def _poison(self, result: Any, off: list[Tensor], tensors: list[Tensor], ndims: int) -> Any:
        """`result` with NaN wherever it depends on one of the points that `off` marks."""
        if self.takes == "tt":
            return poison(off[0][..., :, None] | off[1][..., None, :], result)
        pairs = zip(tensors, self.takes, strict=True)
        batch_rank = max(len(tensor.shape) - _own_axes(kind, ndims) for tensor, kind in pairs)
        is_off = functools.reduce(operator.or_, off)
        if self.gives_point and isinstance(result, tuple):
            # The point of `retr_transp` lacks the batch axes that only the transported vector has.
            ranks = [len(part.shape) - ndims - len(is_off.shape) for part in result]
            return tuple(poison(is_off[(None,) * r], p) for r, p in zip(ranks, result, strict=True))
        is_off = is_off[(None,) * (batch_rank - len(is_off.shape))]
        return keras.tree.map_structure(functools.partial(poison, is_off), result)

    def _narrow(self, manifold: Any, result: Any, dtype: str) -> Any:
        """Cast a result that was computed in float32 to the caller's 16-bit `dtype`."""
        parts = [ops.cast(part, dtype) for part in keras.tree.flatten(result)]
        if self.gives_point:
            parts[0] = manifold.cast_point(keras.tree.flatten(result)[0], dtype)
        return keras.tree.pack_sequence_as(result, parts)


# The methods of `Manifold`. Their overrides need no decorator, also in a user's subclass.
_METHODS = {
    "projx": validated("p", gives_point=True, needs_points=False),
    "proju": validated("pp"),
    "egrad2rgrad": validated("pp"),
    "inner": validated("ppp"),
    "norm": validated("pp"),
    "retr": validated("pp", gives_point=True),
    "transp": validated("ppp"),
    "retr_transp": validated("ppp", gives_point=True),
    "exp": validated("pp", gives_point=True),
    "log": validated("pp"),
    "ptransp": validated("ppp"),
    "geodesic": validated("ppn", gives_point=True),
    "pairmean": validated("pp", gives_point=True),
    "dist": validated("pp"),
    "dist2": validated("pp"),
    "pairwise_dist": validated("tt"),
    "tangent_basis": validated("p"),
    "to_coordinates": validated("pp"),
    "from_coordinates": validated("pc"),
    "random_tangent": validated("p"),
}


def add_validation(cls: type) -> None:
    """Decorate the standard methods that `cls` itself defines."""
    for name, decorator in _METHODS.items():
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, decorator(method))


def _points_off(manifold: Any, arguments: dict[str, Tensor], dtype: str) -> list[Tensor]:
    """Raise for a point that is far off the manifold.

    Returns:
        In traced code, which cannot raise, a boolean for each point of each argument.
    """
    points = {name: x for name, x in arguments.items() if name in ("x", "y", "xs", "ys")}
    flags = {name: manifold.is_far_off(x, dtype) for name, x in points.items()}
    if any(off is None for off in flags.values()):
        return []
    are_read = [
        raise_if_any(off, functools.partial(manifold.off_message, name))
        for name, off in flags.items()
    ]
    return [] if all(are_read) else list(flags.values())


def convert(manifold: Any, values: dict[str, Any], takes: str) -> tuple[list[Tensor], str]:
    """The values as tensors of one working type, and the float type that results should have.

    Tensors and variables decide that type; without any, NumPy arrays do; else `floatx`.
    """
    candidates: list[tuple[bool, bool, bool, str, str]] = []
    for (name, value), kind in zip(values.items(), takes, strict=True):
        if value is None:
            raise TypeError(f"{manifold!r}: `{name}` must be a tensor, array or list; got None.")
        parts = keras.tree.flatten(value) if isinstance(value, list | tuple) else [value]
        for part in parts:
            dtype = dtype_of(part) if hasattr(part, "dtype") else "int32"
            if "complex" in dtype:
                require_float(dtype, f"{manifold!r}: `{name}`")
            if "float" in dtype and kind != "n":
                is_tensor = not isinstance(part, np.ndarray | np.generic)
                candidates.append((is_tensor, dtype == "float64", dtype == "float32", dtype, name))
    *_, dtype, name = max(candidates, default=(keras.config.floatx(), "floatx"))
    if dtype != "float32":
        require_float(dtype, f"{manifold!r}: `{name}`")
    given = map(unrounded, values.values())
    return [native.read(as_tensor(value, working_dtype(dtype))) for value in given], dtype


def shape_of(tensor: Tensor) -> Shape:
    """The shape of a tensor, with None for each size that is not known yet."""
    return static_shape(tensor.shape)


def static_shape(sizes: Iterable[Any]) -> Shape:
    """A shape with None for each size that is symbolic or known only at run time."""
    return tuple(int(size) if isinstance(size, int | np.integer) else None for size in sizes)


def as_static_shape(shape_or_tensor: Any) -> Shape:
    """The shape of a tensor or of nested lists. A list of integers is itself the shape."""
    if hasattr(shape_or_tensor, "shape"):
        return shape_of(shape_or_tensor)
    if np.iterable(shape_or_tensor) and all(
        size is None or isinstance(size, int | np.integer) for size in shape_or_tensor
    ):
        return static_shape(shape_or_tensor)
    return np.shape(shape_or_tensor)


def require_compatible(manifold: Any, shapes: dict[str, Shape], takes: str) -> None:
    """Raise unless all points have one valid shape and all batches broadcast."""
    ndims = manifold.ndims
    points, batches = [], []
    for (name, shape), kind in zip(shapes.items(), takes, strict=True):
        own_axes = _own_axes(kind, ndims)
        if kind in "pt":
            manifold.require_shape(shape, f"`{name}`")
            points.append(shape[len(shape) - ndims :])
        if kind in "tvcm" and len(shape) < own_axes:
            raise ValueError(
                f"{manifold!r}: `{name}` has shape {shape}, but needs at least {own_axes} axes."
            )
        batches.append(shape[: max(len(shape) - own_axes, 0)])
    if _disagree(points, ignore={None}):
        rule = f"the last {ndims} axes hold one point, and must be equal"
    elif _disagree(batches, ignore={None, 1}):
        rule = "the batch axes must broadcast"
    else:
        return
    given = ", ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
    raise ValueError(f"{manifold!r}: {given}, but {rule}.")


def _own_axes(kind: str, ndims: int) -> int:
    """How many of the last axes of an argument are not batch axes."""
    return {"p": ndims, "t": ndims + 1, "n": ndims, "v": 1, "c": 1, "m": 2}[kind]


def _require_dim(manifold: Any, x_shape: Shape, c_shape: Shape) -> None:
    dim = manifold._point_dim(x_shape[len(x_shape) - manifold.ndims :])
    if c_shape[-1] not in (None, dim):
        raise ValueError(
            f"{manifold!r}: `c` has shape {c_shape}, but needs a last axis of {dim}, the dimension "
            f"for `x` of shape {x_shape}."
        )


def _disagree(shapes: Sequence[Shape], ignore: set[int | None]) -> bool:
    """Whether an axis, counted from the end, has two different sizes outside `ignore`."""
    axes = itertools.zip_longest(*map(reversed, shapes))
    return any(len(set(sizes) - ignore) > 1 for sizes in axes)


def _covers(shape: Shape, other: Shape) -> bool:
    """Whether broadcasting with `other` is sure to leave `shape` as it is."""
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return len(shape) >= len(other) and all(b == 1 or a not in (None, 1) for a, b in pairs)


def _with_point_axes(numbers: Tensor, ndims: int) -> Tensor:
    """Give a batch of numbers the axes of a point, unless it ends in such axes of size 1."""
    shape = shape_of(numbers)
    if shape[len(shape) - ndims :] == (1,) * ndims:
        return numbers
    return numbers[(..., *[None] * ndims)]
