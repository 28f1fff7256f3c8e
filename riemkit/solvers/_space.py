"""Where a solver searches: the product of all factors, whose points and tangents are vectors."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, epsilon
from riemkit.manifolds import Product
from riemkit.solvers._arguments import Factor, Nest, pack, unpack

_PERIOD = 1021  # A pattern repeats, so that a large problem compiles no large constant.


@dataclasses.dataclass(frozen=True)
class Space:
    """A value that says all that a compiled solver depends on, apart from the cost.

    Attributes:
        batch: `(count,)` for independent problems, and `()` for one.
    """

    nest: Nest | None
    factors: tuple[Factor, ...]
    batch: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, point: Any, manifold: Any, name: str, batched: bool) -> tuple[Self, list[Tensor]]:
        """The space of the argument `name`, and the parts of that point."""
        nest, factors, parts = unpack(point, manifold, name)
        batch = factors[0].shape[:1] if batched else ()
        for factor in factors:
            if batched and (
                len(factor.shape) <= factor.manifold.ndims or factor.shape[:1] != batch
            ):
                raise ValueError(
                    f"With batched=True, each array needs the same first axis of problems before "
                    f"the axes of a point; got { ({f.name: f.shape for f in factors}) }."
                )
            if 0 in factor.shape[len(batch) :]:
                raise ValueError(f"`{factor.name}` has shape {factor.shape}, and so no unknowns.")
        return cls(nest, factors, batch, dtype_of(parts[0])), parts

    @functools.cached_property
    def manifold(self) -> Product:
        return Product(*((f.manifold, f.shape[len(self.batch) :]) for f in self.factors))

    @property
    def size(self) -> int:
        """The number of coordinates of one problem."""
        return sum(math.prod(shape) for _, shape in self.manifold.factors)

    @property
    def epsilon(self) -> float:
        return epsilon(self.dtype)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """The vector of a point. A part that was given in a narrower type is projected."""
        pairs = zip(self.factors, parts, strict=True)
        return self.manifold.join(
            [part if f.dtype == self.dtype else f.manifold.projx(part) for f, part in pairs]
        )

    def packed(self, parts: Sequence[Tensor]) -> Any:
        """A point in the user's form."""
        return pack(self.nest, iter(parts))

    def full(self, value: float, dtype: str | None = None) -> Tensor:
        """One number for each problem."""
        return ops.full((*self.batch, 1), value, dtype or self.dtype)

    def norm(self, x: Tensor, u: Tensor) -> Tensor:
        return self.manifold.norm(x, u, keepdims=True)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.manifold.inner(x, u, v, keepdims=True)

    def inners(self, x: Tensor, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Several inner products at one point, for the price of working out its metric once."""
        firsts, seconds = (ops.stack(side) for side in zip(*pairs, strict=True))
        return ops.unstack(self.inner(x, firsts, seconds))

    def pattern(self) -> Tensor:
        """A fixed vector of generic numbers, of either sign and of sizes from 1/2 to 3/2."""
        noise = np.random.default_rng(0).uniform(-1, 1, min(self.size, _PERIOD))
        period = as_tensor(noise + np.sign(noise) / 2, self.dtype)
        return ops.tile(period, [math.ceil(self.size / _PERIOD)])[: self.size]


def finite_or(value: Tensor, default: float) -> Tensor:
    return ops.where(ops.isfinite(value), value, constant(default, value))
