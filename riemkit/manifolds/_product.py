"""Products of manifolds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.manifolds._composite import Composite, Part, Shapes, as_shape, ends_in
from riemkit.manifolds._manifold import FactorStep, Manifold, Named, as_manifold
from riemkit.manifolds._symbolic import is_symbolic, record
from riemkit.manifolds._validation import (
    as_static_shape,
    convert,
    require_compatible,
    shape_of,
    validated,
)
from riemkit.numerics._batches import broadcast, flatten_last, ravel, unravel


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Product(Composite):
    """Several manifolds side by side: a point is its factors, flattened and joined on one axis.

    Optimizers keep second moments for each factor, so it trains as it would in a variable of its
    own.

    Args:
        *factors: Pairs of a manifold and the shape of its part. Axes beyond the manifold's `ndims`
            are independent copies, each a factor, so a vector as one factor is `Euclidean(1)`.

    Examples:
        >>> from riemkit.manifolds import Poincare, Sphere
        >>> mixed = Product((Sphere(), (3,)), (Poincare(), (4, 2)))
        >>> [tuple(part.shape) for part in mixed.split(mixed.random((5, 11), seed=0))]
        [(5, 3), (5, 4, 2)]
    """

    factors: tuple[tuple[Manifold, tuple[int, ...]], ...]
    ndims = 1

    def __init__(self, *factors: tuple[Manifold, int | Sequence[int]]) -> None:
        if not factors:
            raise ValueError("Product needs at least one factor, a pair (manifold, shape).")
        object.__setattr__(self, "factors", tuple(map(_checked, factors)))

    @validated("p", needs_points=False)
    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """The factors of a batch of points or tangents, each in its own shape."""
        return tuple(self._split(x))

    @native.no_autograph
    def join(self, *parts: Tensor) -> Tensor:
        """The inverse of `split`. The parts, or one sequence of them, broadcast over the batch."""
        if len(parts) == 1 and isinstance(parts[0], list | tuple):
            is_data = len(self.factors) == 1 and not all(hasattr(p, "shape") for p in parts[0])
            parts = parts if is_data else tuple(parts[0])
        if len(parts) != len(self.factors):
            raise ValueError(f"{self!r}: `join` needs {len(self.factors)} parts; got {len(parts)}.")
        if is_symbolic(parts):
            return record(self, "join", *parts)
        names = [f"parts[{i}]" for i in range(len(parts))]
        tensors, dtype = convert(self, dict(zip(names, parts, strict=True)), "p" * len(parts))
        for name, tensor, shape in zip(names, tensors, self._shapes, strict=True):
            if not ends_in(shape_of(tensor), shape):
                raise ValueError(
                    f"{self!r}: `{name}` has shape {shape_of(tensor)}, but must end in {shape}."
                )
        flat = list(map(flatten_last, tensors, self._shapes))
        require_compatible(
            self, dict(zip(names, map(shape_of, flat), strict=True)), "v" * len(flat)
        )
        zero = broadcast(*(ops.zeros_like(part[..., :1]) for part in flat))[0]
        joined = ops.concatenate([part + zero for part in flat], axis=-1)
        return ops.cast(joined, native.result_dtype(dtype, joined))

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the last axis has the size of all the factors together."""
        return ends_in(as_static_shape(shape_or_tensor), (_size(self._shapes),))

    def get_config(self) -> dict[str, Any]:
        """`factors`, as a list of pairs of a serialized manifold and a shape."""
        return {"factors": [[m, list(shape)] for m, shape in super().get_config()["factors"]]}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.factors))})"

    def _arguments(self) -> dict[str, Any]:
        return {"factors": self.factors}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(*arguments["factors"])

    @property
    def shape_requirement(self) -> str:
        return f"a last axis of {_size(self._shapes)}, the size of all its factors together"

    @property
    def _shapes(self) -> Shapes:
        return [shape for _, shape in self.factors]

    @property
    def _parts(self) -> Sequence[Part]:
        return [Part(manifold, len(shape) - manifold.ndims) for manifold, shape in self.factors]

    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return self._shapes

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return unravel(x, self._shapes)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        return ravel(parts, self._shapes)

    @property
    def _scalar_shapes(self) -> Shapes:
        return [shape[: len(shape) - m.ndims] + m.factor_shape for m, shape in self.factors]

    @property
    def factor_shape(self) -> tuple[int, ...]:
        return (_size(self._scalar_shapes),)

    def map_factors(self, step: FactorStep, ambient: Named, scalars: Named) -> tuple[Named, Named]:
        layouts = self._shapes, self._scalar_shapes
        pieces = [
            {name: unravel(tensor, shapes) for name, tensor in named.items()}
            for named, shapes in zip((ambient, scalars), layouts, strict=True)
        ]
        results = [
            manifold.unchecked().map_factors(
                step, *({n: cut[i] for n, cut in p.items()} for p in pieces)
            )
            for i, (manifold, _) in enumerate(self.factors)
        ]
        ambient, scalars = (
            {name: ravel([named[name] for named in group], shapes) for name in group[0]}
            for group, shapes in zip(zip(*results, strict=True), layouts, strict=True)
        )
        return ambient, scalars


def _checked(factor: Any) -> tuple[Manifold, tuple[int, ...]]:
    is_pair = isinstance(factor, list | tuple) and len(factor) == 2
    if not is_pair or isinstance(factor[0], list | tuple):
        raise TypeError(
            f"Each argument of Product must be a pair (manifold, shape); got {factor!r}."
        )
    manifold, shape = as_manifold(factor[0], constant=False), as_shape(factor[1], "Product")
    manifold.require_shape(shape, "its factor of a Product")
    return manifold, shape


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
