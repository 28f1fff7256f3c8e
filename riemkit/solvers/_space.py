"""The search space: the product of the manifolds of all unknowns, with vectors as its points."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, epsilon
from riemkit.manifolds import Manifold, Product
from riemkit.numerics._batches import flatten_last, ravel
from riemkit.numerics._memoize import memoized, prepared, reusing
from riemkit.numerics._norms import length

_PERIOD = 1021  # Of `generic_vector`, so that a large problem compiles no large constant.


class Factor(NamedTuple):
    """One array of the unknowns. `dtype` is the precision that its values were given in."""

    manifold: Manifold
    shape: tuple[int, ...]
    dtype: str

    def contains(self, part: Tensor) -> Tensor:
        """Whether each point of `part` is on the manifold, to that precision."""
        return self.manifold.check_each_point(ops.cast(part, self.dtype))


class Space:
    """The geometry that a method sees, on tensors. `NumPySpace` is the same on NumPy arrays.

    A vector has the shape `[*batch, size]`. A number is a scalar, or `[count, 1]` in a batch.

    Attributes:
        xp: The module of array functions: `ops` or NumPy.
        factors: The arrays of the unknowns, in the order that they have in a vector.
        batch: `(count,)` for independent problems, and `()` for one.
        dtype: That of all vectors and numbers.
        like: On PyTorch, a tensor on the device that is to be used.
        size: The number of coordinates of one problem.
        is_builtin: Whether all the manifolds are riemkit's own.
        has_ambient_metric: Whether the inner product is the dot product.
        factorizes: Whether it pays to keep the factorisations of a point.
        needs_transport: Whether the step and a method's memory are transported, or just kept.
        damps_steps: Whether a geometry may shorten a step, in `damp_step`.
        has_units: Whether a geometry gives the units of its coordinates.
    """

    xp: Any = ops

    def __init__(
        self, factors: Sequence[Factor], batch: tuple[int, ...], dtype: str, like: Tensor = None
    ) -> None:
        self.factors, self.batch, self.dtype, self.like = tuple(factors), batch, dtype, like
        self._shapes = [factor.shape[len(batch) :] for factor in factors]
        self._ends = list(itertools.accumulate(map(math.prod, self._shapes), initial=0))
        self.size, self.epsilon = self._ends[-1], epsilon(dtype)
        manifolds = [factor.manifold for factor in factors]
        self.is_builtin = all(m.is_builtin for m in manifolds)
        self.has_ambient_metric = all(m.has_ambient_metric for m in manifolds)
        is_of_matrices = any(m.ndims > 1 for m in manifolds)
        self.factorizes = is_of_matrices and self.is_builtin and not self.has_ambient_metric
        self.needs_transport = any(m.needs_transport for m in manifolds)
        self.damps_steps = any(m.implements("damp_step") for m in manifolds)
        self.has_units = any(m.implements("coordinate_units") for m in manifolds)

    @functools.cached_property
    def manifold(self) -> Product:
        return Product(*((f.manifold, s) for f, s in zip(self.factors, self._shapes, strict=True)))

    @functools.cached_property
    def _unchecked(self) -> list[Manifold]:
        """The start is checked once, and every later point is the end of a retraction."""
        return [factor.manifold.unchecked() for factor in self.factors]

    def join(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        """The vector of a point, and whether all its parts are on their manifolds.

        A part that was given in a narrower dtype is projected.
        """
        pairs = list(zip(self.factors, parts, strict=True))
        projected = [part if f.dtype == self.dtype else f.manifold.projx(part) for f, part in pairs]
        checks = [ops.all(factor.contains(part)) for factor, part in pairs]
        return ravel(projected, self._shapes), ops.all(ops.stack(checks))

    def split(self, x: Tensor) -> list[Tensor]:
        """The array of each factor, from a tensor or a NumPy array. It may be a stack."""
        reshape = np.ndarray.reshape if isinstance(x, np.ndarray) else ops.reshape
        # In a `Solver`, a trace may not know the number of problems.
        stack = (ops.shape(x) if self.batch == (-1,) else x.shape)[:-1]
        if len(self.factors) == 1:
            return [reshape(x, (*stack, *self._shapes[0]))]
        cuts = zip(itertools.pairwise(self._ends), self._shapes, strict=True)
        return [reshape(x[..., a:b], (*stack, *shape)) for (a, b), shape in cuts]

    def factors_at(self, x: Tensor) -> Mapping[Any, Any]:
        """The factorisations of `x` that the geometry's methods share, for `reusing`."""
        return prepared(lambda: self.metric(x, x, self.proju(x, x)))

    def factorizing(self, x: Tensor) -> contextlib.AbstractContextManager[None]:
        """A context in which the geometry factorises `x` once, for all its methods.

        That saves most of the time, and of the compiling, where a point is a matrix.
        """
        return reusing(self.factors_at(x)) if self.factorizes else contextlib.nullcontext()

    # The manifolds' own operations

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._ravel(self._each("proju", x, u))

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        return self._ravel(self._each("egrad2rgrad", x, g))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        return self._ravel(self._each("ehess2rhess", x, egrad, ehess, u))

    def retr_transp(self, x: Tensor, stack: Tensor) -> tuple[Tensor, Tensor]:
        """The end of a step, and a stack of tangents there.

        The stack holds the step, the gradient and any others. The step is projected and damped. One
        that is not finite ends at `x`, as such a point might make the cost raise for a whole batch.
        """
        moves = ops.all(ops.isfinite(stack[0]), axis=-1, keepdims=True)
        step = self.proju(x, ops.where(moves, stack[0], ops.zeros_like(x)))
        if self.damps_steps:
            step = self._ravel(self._each("damp_step", x, step))
        if self.needs_transport:
            moved = self._each("retr_transp", x, step, ops.concatenate([step[None], stack[1:]]))
            end, stack = map(self._ravel, zip(*moved, strict=True))
        else:  # Were the gradient kept too, the growth of a factor would pass for curvature.
            end = self._ravel(self._each("retr", x, step))
            gradient = self._ravel(self._each("transp", x, end, stack[1]))
            stack = ops.concatenate([step[None], gradient[None], stack[2:]])
        return ops.where(moves, end, x), stack

    def tangent_basis(self, x: Tensor) -> Tensor:
        """A stack of orthonormal tangents that span the tangent space."""
        return ops.moveaxis(self.manifold.unchecked().tangent_basis(x), -2, 0)

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        products = self._by_copy(self._each("inner", x, u, v))
        return ops.sum(products, axis=-1, keepdims=bool(self.batch))

    def metric_norm(self, x: Tensor, u: Tensor) -> Tensor:
        norms = self._by_copy(self._each("norm", x, u))
        norm = norms if norms.shape[-1] == 1 else length(norms)
        return norm if self.batch else norm[..., 0]

    def given_units(self, x: Tensor) -> Tensor:
        """The unit of each coordinate as its geometry gives it, or 0."""
        return self._ravel(self._each("coordinate_units", x))

    def size_along(self, x: Tensor, u: Tensor) -> Tensor:
        """`Σ |x| |u|` in the metric, over the points whose geometries give units."""
        norms = zip(
            self._unchecked, self._each("norm", x, x), self._each("norm", x, u), strict=True
        )
        sizes = [a * b if m.implements("coordinate_units") else 0 * b for m, a, b in norms]
        return ops.sum(self._by_copy(sizes), axis=-1, keepdims=bool(self.batch))

    def _each(self, method: str, x: Tensor, *vectors: Tensor) -> list[Any]:
        """The results of each manifold's `method` for its parts of these vectors."""
        parts = zip(self._unchecked, self._split_point(x), *map(self.split, vectors), strict=True)
        return [getattr(manifold, method)(*arrays) for manifold, *arrays in parts]

    @memoized  # So that the parts are the same objects each time, and are factorised once.
    def _split_point(self, x: Tensor) -> list[Tensor]:
        return self.split(x)

    def _ravel(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return flatten_last(parts[0], self._shapes[0])
        return ravel(parts, self._shapes)

    def _by_copy(self, numbers: Sequence[Tensor]) -> Tensor:
        """A number for each copy of each manifold, along one last axis."""
        pairs = zip(self._unchecked, self._shapes, strict=True)
        return ravel(numbers, [shape[: len(shape) - m.ndims] for m, shape in pairs])

    # Arrays that need no manifold

    def full(self, value: float, dtype: str | None = None) -> Tensor:
        """The same number for each problem."""
        shape = (*self.batch, 1) if self.batch else ()
        return native.full(shape, value, self.like, dtype or self.dtype)

    def zeros(self, count: int, like: Tensor) -> Tensor:
        """A stack of `count` vectors or numbers that are 0."""
        return native.full((count, *like.shape), 0, like)

    def dot(self, u: Tensor, v: Tensor) -> Tensor:
        return ops.sum(u * v, axis=-1, keepdims=bool(self.batch))

    def dots(self, *pairs: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
        """The dot product of each pair, in one sum."""
        products = ops.stack([u * v for u, v in pairs])
        return ops.unstack(ops.sum(products, axis=-1, keepdims=bool(self.batch)))

    def length(self, u: Tensor) -> Tensor:
        """The Euclidean norm, which neither overflows nor underflows."""
        return length(u) if self.batch else length(u)[0]

    def largest(self, u: Tensor) -> Tensor:
        initial = -math.inf if 0 in self.batch or self.xp is np else None
        return self.xp.max(u, axis=-1, keepdims=bool(self.batch), initial=initial)

    def generic_vector(self, like: Tensor) -> Tensor:
        """A fixed vector of pseudorandom numbers, of either sign and of sizes from 1/2 to 3/2."""
        period = constant(generic_period()[: self.size], like)
        if self.size <= _PERIOD:
            return period
        return ops.take(period, native.arange(self.size, like) % _PERIOD, axis=0)

    # What follows from those

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.dot(u, v) if self.has_ambient_metric else self.metric(x, u, v)

    def inners(self, x: Tensor, *pairs: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
        """The inner product of each pair of tangents. The metric at `x` is computed once."""
        if self.has_ambient_metric:
            return self.dots(*pairs)
        products = self.metric(x, *(self.xp.stack(side) for side in zip(*pairs, strict=True)))
        return [products[i] for i in range(len(pairs))]

    def norm(self, x: Tensor, u: Tensor) -> Tensor:
        return self.length(u) if self.has_ambient_metric else self.metric_norm(x, u)

    def lower(self, x: Tensor, u: Tensor) -> Tensor:
        """The metric times `u`: a vector whose dot product with a tangent is their inner one."""
        if self.has_ambient_metric:
            return u
        return native.value_and_gradient(lambda v: self.metric(x, u, v), ops.zeros_like(u))[1]

    def units(self, x: Tensor, least: Tensor) -> Tensor:
        """The unit of each coordinate: the given one, or else its size, but at least `least`."""
        own = self.xp.maximum(abs(x), least)
        if not self.has_units:
            return own
        return self.xp.where((given := self.given_units(x)) > 0, given, own)

    def size_of(self, x: Tensor, units: Tensor) -> Tensor:
        """The length of a tangent that changes each coordinate by about its entry in `units`."""
        return self.norm(x, self.proju(x, self.generic_vector(x) * units))

    def generic_tangent(self, x: Tensor) -> Tensor:
        """A fixed pseudorandom tangent, with components of similar size in the metric."""
        xp, noise = self.xp, self.generic_vector(x) + self.xp.zeros_like(x)
        if self.has_ambient_metric:
            return self.proju(x, noise)
        # For a diagonal metric G this is |noise| / √G, less its normal part.
        sizes = xp.sqrt(abs(self.egrad2rgrad(x, noise))) * xp.sqrt(abs(noise))
        return self.proju(x, xp.sign(noise) * sizes)


@functools.cache
def generic_period() -> Any:
    """The numbers that `Space.generic_vector` repeats."""
    noise = np.random.default_rng(0).uniform(-1, 1, _PERIOD)
    return noise + np.sign(noise) / 2


# The methods of `Space` that call a manifold. A subclass replaces them with other functions.
OPERATIONS = (
    "proju",
    "egrad2rgrad",
    "ehess2rhess",
    "retr_transp",
    "tangent_basis",
    "metric",
    "metric_norm",
    "given_units",
    "size_along",
)
