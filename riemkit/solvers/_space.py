"""The search space: the product of the manifolds of all unknowns, with vectors as its points."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, namespace, native, ops
from riemkit.backend.dtypes import constant, epsilon
from riemkit.manifolds import Manifold, Product
from riemkit.numerics._batches import flatten_last, ravel
from riemkit.numerics._memoize import reusing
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
        self.needs_transport = any(m.needs_transport for m in manifolds)
        self.damps_steps = any(m.implements("damp_step") for m in manifolds)
        self.has_units = any(m.implements("coordinate_units") for m in manifolds)

    @functools.cached_property
    def manifold(self) -> Product:
        return Product(*((f.manifold, s) for f, s in zip(self.factors, self._shapes, strict=True)))

    @functools.cached_property
    def _unchecked(self) -> Product:
        """The start is checked once, and every later point is the end of a retraction."""
        return self.manifold.unchecked()

    def join(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        """The vector of a point, and whether all its parts are on their manifolds.

        A part that was given in a narrower dtype is projected.
        """
        pairs = list(zip(self.factors, parts, strict=True))
        projected = [part if f.dtype == self.dtype else f.manifold.projx(part) for f, part in pairs]
        checks = [ops.all(factor.contains(part)) for factor, part in pairs]
        return ravel(projected, self._shapes), ops.all(ops.stack(checks))

    def split(self, x: Tensor) -> list[Tensor]:
        """The array of each factor, from a tensor or a NumPy array."""
        cuts = itertools.pairwise(self._ends)
        parts = [x[..., a:b] for a, b in cuts] if len(self.factors) > 1 else [x]
        return [namespace(x).reshape(p, f.shape) for p, f in zip(parts, self.factors, strict=True)]

    def factorizing(self, *points: Tensor) -> contextlib.AbstractContextManager[None]:
        """A context in which the geometry factorises each of `points` once, for all its methods.

        That saves most of the time, and of the compiling, where a point is a matrix.
        """

        def prepare() -> None:
            for x in points:
                self.inner(x, x, self.proju(x, x))

        is_of_matrices = any(factor.manifold.ndims > 1 for factor in self.factors)
        pays = is_of_matrices and self.is_builtin and not self.has_ambient_metric
        return reusing(prepare) if pays and self.xp is ops else contextlib.nullcontext()

    # The manifolds' own operations

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.proju(x, u)

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        return self._unchecked.egrad2rgrad(x, g)

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.ehess2rhess(x, egrad, ehess, u)

    def retr_transp(self, x: Tensor, stack: Tensor) -> tuple[Tensor, Tensor]:
        """The end of a step, and a stack of tangents there.

        The stack holds the step, the gradient and any others. The step is projected and damped. One
        that is not finite ends at `x`, as such a point might make the cost raise for a whole batch.
        """
        moves = ops.all(ops.isfinite(stack[0]), axis=-1, keepdims=True)
        step = self.proju(x, ops.where(moves, stack[0], ops.zeros_like(x)))
        if self.damps_steps:
            parts = zip(self.factors, *self._parts(x, step), strict=True)
            step = ravel([f.manifold.unchecked().damp_step(*p) for f, *p in parts], self._shapes)
        if self.needs_transport:
            stack = ops.concatenate([step[None], stack[1:]])
            end, stack = self._unchecked.retr_transp(x, step, stack)
        else:  # Were the gradient kept too, the growth of a factor would pass for curvature.
            end = self._unchecked.retr(x, step)
            gradient = self._unchecked.transp(x, end, stack[1])
            stack = ops.concatenate([step[None], gradient[None], stack[2:]])
        return ops.where(moves, end, x), stack

    def tangent_basis(self, x: Tensor) -> Tensor:
        """A stack of orthonormal tangents that span the tangent space."""
        return ops.moveaxis(self._unchecked.tangent_basis(x), -2, 0)

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.inner(x, u, v, keepdims=bool(self.batch))

    def metric_norm(self, x: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.norm(x, u, keepdims=bool(self.batch))

    def metric_times(self, x: Tensor, u: Tensor) -> Tensor:
        return native.value_and_gradient(lambda v: self.metric(x, u, v), ops.zeros_like(u))[1]

    def given_units(self, x: Tensor) -> Tensor:
        """The unit of each coordinate as its geometry gives it, or 0."""
        pairs = zip(self.factors, self.split(x), strict=True)
        return ravel([f.manifold.coordinate_units(part) for f, part in pairs], self._shapes)

    def size_along(self, x: Tensor, u: Tensor) -> Tensor:
        """`Σ |x| |u|` in the metric, over the points whose geometries give units."""
        total = self.full(0)
        for factor, point, part in zip(self.factors, *self._parts(x, u), strict=True):
            if factor.manifold.implements("coordinate_units"):
                norm = functools.partial(factor.manifold.unchecked().norm, point)
                products = norm(point) * norm(part)
                products = flatten_last(products, tuple(products.shape)[len(self.batch) :])
                total = total + ops.sum(products, axis=-1, keepdims=bool(self.batch))
        return total

    def _parts(self, x: Tensor, u: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The arrays of both, those of `x` as the objects that `factorizing` knows."""
        return self._unchecked.split(x), self.split(u)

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
            return [self.dot(u, v) for u, v in pairs]
        products = self.metric(x, *(self.xp.stack(side) for side in zip(*pairs, strict=True)))
        return [products[i] for i in range(len(pairs))]

    def norm(self, x: Tensor, u: Tensor) -> Tensor:
        return self.length(u) if self.has_ambient_metric else self.metric_norm(x, u)

    def lower(self, x: Tensor, u: Tensor) -> Tensor:
        """The metric times `u`: a vector whose dot product with a tangent is their inner one."""
        return u if self.has_ambient_metric else self.metric_times(x, u)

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


# The methods of `Space` that call a manifold. A subclass replaces them with compiled functions.
OPERATIONS = (
    "join",
    "proju",
    "egrad2rgrad",
    "ehess2rhess",
    "retr_transp",
    "tangent_basis",
    "metric",
    "metric_norm",
    "metric_times",
    "given_units",
    "size_along",
)
