"""Convert and check the arguments of a public call, so that formulas need not.

The formula then runs on the manifold's `unchecked` copy, whose calls to itself cost nothing more.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops, require_torch_for
from riemkit.backend.dtypes import (
    as_tensor,
    dtype_of,
    epsilon,
    first_tensor,
    is_usable_float,
    leaves,
    require_float,
    working_dtype,
)
from riemkit.backend.keras_internals import unrounded
from riemkit.manifolds._symbolic import is_symbolic, record
from riemkit.numerics._batches import ones_for
from riemkit.numerics._complex import as_complex, is_complex, pairs_of
from riemkit.numerics._refusal import poison, raise_if_any

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[int | None, ...]
_POINTS = ("x", "y", "xs", "ys")


class validated(NamedTuple):  # Unlike other objects, `torch.compile` can read it from a closure.
    """A decorator that converts and checks the arguments of a manifold's method.

    Attributes:
        takes: A letter for each leading argument. `p` is a batch of points or tangents, `t` a
            table of points whose last batch axis does not broadcast, `n` a number for each point,
            `v` a vector, `c` the coordinates of a tangent, and `m` a matrix that acts on points.
        gives_point: Whether the result, or the first of several, is a point.
        gives_numbers: Whether it is real numbers, such as lengths, even for complex arguments.
        needs_points: Whether the arguments named `x`, `y`, `xs` and `ys` must be on the manifold.
        reads_all: Whether a built-in formula uses every argument, and so has the whole batch.
    """

    takes: str
    gives_point: bool = False
    gives_numbers: bool = False
    needs_points: bool = True
    reads_all: bool = False

    def __call__(self, method: F) -> F:
        count = len(self.takes)
        names = list(inspect.signature(method).parameters)[1 : 1 + count]
        points = [(i, n) for i, n in enumerate(names) if n in _POINTS and self.needs_points]

        @functools.wraps(method)
        def checked(manifold: Any, *args: Any, **kwargs: Any) -> Any:
            if not manifold._validates:
                return method(manifold, *args, **kwargs)
            if len(args) < count:
                if any(name not in kwargs for name in names[len(args) :]):
                    inspect.signature(method).bind(manifold, *args, **kwargs)  # It raises.
                args = (*args, *[kwargs.pop(name) for name in names[len(args) :]])
            given: Sequence[Any] = args[:count]
            if shared := native.shared_dtype(given):
                dtype = coarsest = shared
            else:
                if is_symbolic(args):
                    return record(manifold, method.__name__, *args, **kwargs)
                named = dict(zip(names, given, strict=True))
                if pairs := complex_as_pairs(manifold, named, self.takes):
                    others = args[count:]
                    result = checked(manifold, *pairs.values(), *others, **kwargs)
                    return self._complex_result(result, kwargs.get("keepdims", any(others)))
                given, dtype = convert(manifold, named, self.takes)
                coarsest = _coarsest([args[i] for i, _ in points], dtype)
                dtype = native.result_dtype(dtype, given[0])
            bound, tensors = manifold._bind(
                self._align(manifold, names, list(given)), names, self.takes
            )
            off = _points_off(bound, given, points, coarsest) if points else None
            result = method(bound, *tensors, *args[count:], **kwargs)
            if off:
                result = self._poison(result, off, tensors, manifold.ndims)
            return (
                result if dtype == working_dtype(dtype) else self._narrow(manifold, result, dtype)
            )

        return cast(F, native.no_autograph(checked))

    def _align(self, manifold: Any, names: list[str], tensors: list[Tensor]) -> list[Tensor]:
        """Check the shapes, and return the arguments as the formula wants them."""
        shapes, takes = [shape_of(tensor) for tensor in tensors], self.takes
        if "n" in takes:
            place = takes.index("n")
            tensors[place] = _with_point_axes(tensors[place], manifold.ndims)
            shapes[place] = shape_of(tensors[place])
        require_compatible(manifold, dict(zip(names, shapes, strict=True)), takes)
        if _are_alike(shapes, takes):
            return tensors
        if not takes.strip("p") and not (self.reads_all and manifold.is_builtin):
            # A formula may ignore its base point, but its result still has the whole batch.
            for other in tensors[:-1]:
                if not _covers(shape_of(tensors[-1]), shape_of(other)):
                    tensors[-1] = tensors[-1] + ops.zeros_like(other)
        if takes == "pc":
            _require_dim(manifold, *shapes)
            tensors[1] = tensors[1] * ones_for(tensors[0], manifold.ndims)[..., None]
        return tensors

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
        if isinstance(result, tuple):
            return tuple(poison(is_off, part) for part in result)
        return poison(is_off, result)

    def _complex_result(self, result: Any, keepdims: bool) -> Any:
        """The result for complex arguments, from that for their real pairs."""
        if self.gives_numbers:
            return result[..., 0] if keepdims else result
        return tuple(map(as_complex, result)) if isinstance(result, tuple) else as_complex(result)

    def _narrow(self, manifold: Any, result: Any, dtype: str) -> Any:
        """Cast a result that was computed in float32 to the caller's 16-bit `dtype`."""
        first, *others = result if isinstance(result, tuple) else (result,)
        first = manifold.cast_point(first, dtype) if self.gives_point else ops.cast(first, dtype)
        others = [ops.cast(part, dtype) for part in others]
        return (first, *others) if isinstance(result, tuple) else first


# The methods of `Manifold`. Their overrides need no decorator, also in a user's subclass.
_METHODS = {
    "projx": validated("p", gives_point=True, needs_points=False),
    "proju": validated("pp"),
    "egrad2rgrad": validated("pp"),
    "ehess2rhess": validated("pppp"),
    "inner": validated("ppp", gives_numbers=True),
    "norm": validated("pp", gives_numbers=True),
    "retr": validated("pp", gives_point=True),
    "transp": validated("ppp"),
    "retr_transp": validated("ppp", gives_point=True),
    "exp": validated("pp", gives_point=True),
    "log": validated("pp"),
    "ptransp": validated("ppp"),
    "geodesic": validated("ppn", gives_point=True),
    "pairmean": validated("pp", gives_point=True),
    "dist": validated("pp", gives_numbers=True, reads_all=True),
    "dist2": validated("pp", gives_numbers=True, reads_all=True),
    "pairwise_dist": validated("tt", gives_numbers=True),
    "tangent_basis": validated("p"),
    "to_coordinates": validated("pp", gives_numbers=True),
    "from_coordinates": validated("pc"),
    "random_tangent": validated("p"),
}


def add_validation(cls: type) -> None:
    """Decorate the standard methods that `cls` itself defines."""
    for name, decorator in _METHODS.items():
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, decorator(method))


def _points_off(
    manifold: Any, arguments: Sequence[Tensor], points: list[tuple[int, str]], dtype: str
) -> list[Tensor] | None:
    """Raise for a point that is far off the manifold, after reading one value.

    Args:
        manifold: The manifold that runs the call.
        arguments: The call's tensors.
        points: The place and the name of each that holds points.
        dtype: The type to which the points were rounded.

    Returns:
        Where no value can be read, as in traced code, a boolean for each point of each argument.
    """
    if not manifold.is_builtin:
        return None
    rounding = manifold._tolerances(arguments[points[0][0]], dtype, None, None)[0]
    flags = [manifold._is_far_off(ops.stop_gradient(arguments[i]), rounding) for i, _ in points]
    if flags[0] is None:
        return None
    is_any = ops.any(flags[0])
    for off in flags[1:]:
        is_any = is_any | ops.any(off)
    is_read = native.is_cheap_to_read(is_any)
    if is_read and not is_any:
        return None
    flags = [manifold._per_point(off, keepdims=False) for off in flags]
    if is_read:
        for (_, name), off in zip(points, flags, strict=True):
            raise_if_any(off, functools.partial(manifold.off_message, name))
    return flags


def _coarsest(values: list[Any], dtype: str) -> str:
    """Of `dtype` and the float types of the tensors among `values`, that with the fewest bits."""
    for value in values:
        if ops.is_tensor(value) and "float" in (own := dtype_of(value)):
            dtype = own if epsilon(own) > epsilon(dtype) else dtype
    return dtype


def complex_as_pairs(manifold: Any, values: dict[str, Any], takes: str) -> dict[str, Any] | None:
    """The arguments as real pairs, or None unless the manifold and some points are complex.

    A real array beside a complex one may be pairs, as a weight is, or numbers with no imaginary
    part, as `np.eye(n)` is. Its shape must tell which.
    """
    if not manifold.is_complex:
        return None
    kinds = dict(zip(values, takes, strict=True))
    pairs = {n: pairs_of(v) for n, v in values.items() if kinds[n] in "pt" and is_complex(v)}
    if not pairs:
        return None
    first = next(iter(pairs))

    def fits(name: str, shape: Shape) -> bool:
        shapes = {first: _shape_of_data(pairs[first]), name: shape}
        try:
            require_compatible(manifold, shapes, kinds[first] + kinds[name])
        except ValueError:
            return False
        return True

    for name, value in values.items():
        if name in pairs or value is None:
            continue
        shape = _shape_of_data(value)
        if kinds[name] == "n" and shape:
            is_data = first_tensor(value) is None
            numbers = np.asarray(value) if is_data else convert(manifold, {name: value}, "v")[0][0]
            pairs[name] = _with_point_axes(numbers, manifold.ndims - 1)[..., None]
        elif kinds[name] in "pt" and fits(name, (*shape, 2)):
            if fits(name, shape):
                raise ValueError(
                    f"{manifold!r}: beside the complex `{first}`, the real `{name}` of shape "
                    f"{shape} could be pairs or numbers with no imaginary part. Make it complex: "
                    "by `numerics.as_complex` if it is pairs, and otherwise by a cast."
                )
            pairs[name] = pairs_of(value)
    return values | pairs


def _shape_of_data(value: Any) -> Shape:
    if isinstance(value, (list, tuple)):
        return (len(value), *(_shape_of_data(value[0]) if value else ()))
    return shape_of(value) if hasattr(value, "shape") else ()


def convert(manifold: Any, values: dict[str, Any], takes: str) -> tuple[list[Tensor], str]:
    """The values as tensors of one working type, and the float type that results should have.

    Tensors and variables decide that type; without any, NumPy arrays do; else `floatx`. On PyTorch
    a tensor of points stays on its device, and the other values join it.
    """
    dtypes: list[tuple[bool, bool, bool, str, str]] = []
    tensors: list[Tensor] = []
    for (name, value), kind in zip(values.items(), takes, strict=True):
        if value is None:
            raise TypeError(f"{manifold!r}: `{name}` must be a tensor, array or list; got None.")
        for part in leaves(value):
            if type(part) is complex:
                require_float("complex128", f"{manifold!r}: `{name}`")
            if type(part) in (int, float) or not hasattr(part, "dtype"):
                continue
            require_torch_for(part)
            dtype, is_tensor = dtype_of(part), not isinstance(part, (np.ndarray, np.generic))
            if "complex" in dtype:
                require_float(dtype, f"{manifold!r}: `{name}`")
            if is_tensor:
                tensors.insert(len(tensors) if kind == "n" else 0, part)
            if "float" in dtype and kind != "n":
                dtypes.append((is_tensor, dtype == "float64", dtype == "float32", dtype, name))
    *_, dtype, name = max(dtypes) if dtypes else (keras.config.floatx(), "floatx")
    if not is_usable_float(dtype):
        require_float(dtype, f"{manifold!r}: `{name}`")
    like = first_tensor(tensors)
    converted = []
    for value, kind in zip(map(unrounded, values.values()), takes, strict=True):
        stays = kind != "n" and ops.is_tensor(value)
        converted.append(as_tensor(value, working_dtype(dtype), None if stays else like))
    return [native.read(tensor) for tensor in converted], dtype


def shape_of(tensor: Tensor) -> Shape:
    """The shape of a tensor, with None for each size that is not known yet."""
    # PyTorch's compiler keeps a size symbolic only as long as nothing converts or hashes it.
    return static_shape(tensor.shape) if native.compiles else tuple(tensor.shape)


def static_shape(sizes: Iterable[Any]) -> Shape:
    """A shape with None for each size that is symbolic or known only at run time."""
    return tuple(int(size) if isinstance(size, int | np.integer) else None for size in sizes)


def as_static_shape(shape_or_tensor: Any) -> Shape:
    """The shape of a tensor or of nested lists. A list of integers is itself the shape.

    Complex numbers count as real pairs.
    """
    if hasattr(shape_or_tensor, "shape"):
        return shape_of(shape_or_tensor) + (2,) * is_complex(shape_or_tensor)
    if isinstance(shape_or_tensor, tuple) and all(type(size) is int for size in shape_or_tensor):
        return shape_or_tensor
    if np.iterable(shape_or_tensor) and all(
        size is None or isinstance(size, int | np.integer) for size in shape_or_tensor
    ):
        return static_shape(shape_or_tensor)
    return np.shape(shape_or_tensor) + (2,) * is_complex(shape_or_tensor)


def require_compatible(manifold: Any, shapes: dict[str, Shape], takes: str) -> None:
    """Raise unless all points have one valid shape and all batches broadcast."""
    sizes = list(shapes.values())
    if _are_alike(sizes, takes) and manifold.check_shape(sizes[0]):
        return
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
    if _disagree(points, broadcasts=False):
        rule = f"the last {ndims} axes hold one point, and must be equal"
    elif _disagree(batches, broadcasts=True):
        rule = "the batch axes must broadcast"
    else:
        return
    given = ", ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
    raise ValueError(f"{manifold!r}: {given}, but {rule}.")


def _own_axes(kind: str, ndims: int) -> int:
    """How many of the last axes of an argument are not batch axes."""
    return ndims if kind in "pn" else {"t": ndims + 1, "v": 1, "c": 1, "m": 2}[kind]


def _require_dim(manifold: Any, x_shape: Shape, c_shape: Shape) -> None:
    dim = manifold._point_dim(x_shape[len(x_shape) - manifold.ndims :])
    if c_shape[-1] not in (None, dim):
        raise ValueError(
            f"{manifold!r}: `c` has shape {c_shape}, but needs a last axis of {dim}, the dimension "
            f"for `x` of shape {x_shape}."
        )


def _are_alike(shapes: Sequence[Shape], takes: str) -> bool:
    """Whether all the arguments are points or tangents of one known shape, as most often."""
    return not takes.strip("p") and None not in shapes[0] and shapes[1:] == shapes[:-1]


def _disagree(shapes: Sequence[Shape], broadcasts: bool) -> bool:
    """Whether an axis, counted from the end, has two known sizes that do not fit."""
    for first, second in itertools.combinations(shapes, 2):
        for a, b in zip(first[::-1], second[::-1], strict=False):
            if not (a is None or b is None or (broadcasts and (a == 1 or b == 1)) or a == b):
                return True
    return False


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
