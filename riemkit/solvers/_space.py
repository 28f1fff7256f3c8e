"""The search space: the product of the manifolds of all unknowns, with vectors as its points."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from riemkit.backend import Binder, Tensor, Trace, native
from riemkit.backend.dtypes import as_tensor, constant, epsilon
from riemkit.manifolds import Euclidean, Manifold, Product
from riemkit.numerics._batches import flatten_last, ravel, unravel
from riemkit.numerics._memoize import reusing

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
    """The geometry that a method sees. Vectors are `[*batch, size]`, and numbers `[*batch, 1]`.

    Attributes:
        factors: The arrays of the unknowns, in the order that they have in a vector.
        batch: `(count,)` for independent problems, and `()` for one.
        dtype: That of all vectors and numbers.
        size: The number of coordinates of one problem.
        needs_transport: Whether the step and a method's memory are transported, or just kept.
        damps_steps: Whether a geometry may shorten a step, in `damp_step`.
        has_units: Whether a geometry gives the units of its coordinates.
    """

    def __init__(self, factors: Sequence[Factor], batch: tuple[int, ...], dtype: str) -> None:
        self.factors, self.batch, self.dtype = tuple(factors), batch, dtype
        self._shapes = [factor.shape[len(batch) :] for factor in factors]
        self.size, self.epsilon = sum(map(math.prod, self._shapes)), epsilon(dtype)
        self.needs_transport = any(factor.manifold.needs_transport for factor in factors)
        self.damps_steps = any(factor.manifold.implements("damp_step") for factor in factors)
        self.has_units = any(factor.manifold.implements("coordinate_units") for factor in factors)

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
        return self.manifold.join(projected), ops.all(ops.stack(checks))

    def split(self, x: Tensor) -> list[Tensor]:
        """The array of each factor."""
        return unravel(x, self._shapes)

    def factorizing(self, *points: Tensor) -> contextlib.AbstractContextManager[None]:
        """A context in which the geometry factorises each of `points` once, for all its methods.

        That saves most of the time, and of the compiling, where a point is a matrix.
        """

        def prepare() -> None:
            for x in points:
                self.inner(x, x, self.proju(x, x))

        is_of_matrices = any(factor.manifold.ndims > 1 for factor in self.factors)
        is_builtin = all(factor.manifold.is_builtin for factor in self.factors)
        return reusing(prepare) if is_of_matrices and is_builtin else contextlib.nullcontext()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.proju(x, u)

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        return self._unchecked.egrad2rgrad(x, g)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.retr(x, u)

    def damp_step(self, x: Tensor, u: Tensor) -> Tensor:
        if not self.damps_steps:
            return u
        parts = zip(self.factors, *self._parts(x, u), strict=True)
        return ravel([f.manifold.unchecked().damp_step(*pair) for f, *pair in parts], self._shapes)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.transp(x, y, v)

    def retr_transp(self, x: Tensor, u: Tensor, tangents: Tensor) -> tuple[Tensor, Tensor]:
        return self._unchecked.retr_transp(x, u, tangents)

    def norm(self, x: Tensor, u: Tensor) -> Tensor:
        return self._unchecked.norm(x, u, keepdims=True)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.inner(x, u, v, keepdims=True)

    def inners(self, x: Tensor, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        """The inner product of each pair of tangents. The metric at `x` is computed once."""
        firsts, seconds = (ops.stack(side) for side in zip(*pairs, strict=True))
        return ops.unstack(self.inner(x, firsts, seconds))

    def lower(self, x: Tensor, u: Tensor) -> Tensor:
        """The metric times `u`: a vector whose dot product with a tangent is their inner one."""
        return native.value_and_gradient(lambda v: self.inner(x, u, v), ops.zeros_like(u))[1]

    def full(self, value: float, dtype: str | None = None) -> Tensor:
        """The same number for each problem."""
        return ops.full((*self.batch, 1), value, dtype or self.dtype)

    def generic_vector(self) -> Tensor:
        """A fixed vector of pseudorandom numbers, of either sign and of sizes from 1/2 to 3/2."""
        noise = np.random.default_rng(0).uniform(-1, 1, min(self.size, _PERIOD))
        period = as_tensor(noise + np.sign(noise) / 2, self.dtype)
        return ops.tile(period, [math.ceil(self.size / _PERIOD)])[: self.size]

    def given_units(self, x: Tensor) -> Tensor:
        """The unit of each coordinate as its geometry gives it, or 0."""
        pairs = zip(self.factors, self.split(x), strict=True)
        return ravel([f.manifold.coordinate_units(part) for f, part in pairs], self._shapes)

    def units(self, x: Tensor, least: Tensor) -> Tensor:
        """The unit of each coordinate: the given one, or else its size, but at least `least`."""
        own = ops.maximum(ops.abs(x), least)
        return ops.where((given := self.given_units(x)) > 0, given, own) if self.has_units else own

    def size_of(self, x: Tensor, units: Tensor) -> Tensor:
        """The length of a tangent that changes each coordinate by about its entry in `units`."""
        return self.norm(x, self.proju(x, self.generic_vector() * units))

    def size_along(self, x: Tensor, u: Tensor) -> Tensor:
        """`Σ |x| |u|` in the metric, over the points whose geometries give units."""
        total = self.full(0)
        for factor, point, part in zip(self.factors, *self._parts(x, u), strict=True):
            if factor.manifold.implements("coordinate_units"):
                norm = functools.partial(factor.manifold.unchecked().norm, point)
                products = norm(point) * norm(part)
                products = flatten_last(products, tuple(products.shape)[len(self.batch) :])
                total = total + ops.sum(products, axis=-1, keepdims=True)
        return total

    def _parts(self, x: Tensor, u: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The arrays of both, those of `x` as the objects that `factorizing` knows."""
        return self._unchecked.split(x), self.split(u)

    def generic_tangent(self, x: Tensor) -> Tensor:
        """A fixed pseudorandom tangent, with components of similar size in the metric."""
        noise = self.generic_vector() + ops.zeros_like(x)
        # For a diagonal metric G this is |noise| / √G, less its normal part.
        sizes = ops.sqrt(ops.abs(self.egrad2rgrad(x, noise))) * ops.sqrt(ops.abs(noise))
        return self.proju(x, ops.sign(noise) * sizes)

    def trace(self, parts: Sequence[Tensor], stack_size: int) -> Trace:
        """This space as a key and arrays, from which compiled code rebuilds it.

        Args:
            parts: A point.
            stack_size: The number of tangents that `retr_transp` is given.
        """
        if not native.compiles:
            return Trace(None, [], lambda: lambda _: self)
        if all(factor.manifold.is_builtin for factor in self.factors):
            return self._trace_parameters()
        return self._trace_operations(parts, stack_size)

    def _trace_parameters(self) -> Trace:
        """A built-in manifold depends only on its static config and its array parameters."""
        factors, batch, dtype = self.factors, self.batch, self.dtype
        key = tuple((f.manifold.static_config(), f.shape, f.dtype) for f in factors), batch, dtype
        arrays = [[_snapshot(a, dtype) for a in f.manifold.array_parameters()] for f in factors]

        def detach() -> Binder:
            copies = _with_parameters(factors, arrays)
            return lambda arrays: Space(_with_parameters(copies, arrays), batch, dtype)

        return Trace(key, arrays, detach)

    def _trace_operations(self, parts: Sequence[Tensor], stack_size: int) -> Trace:
        """A user's manifold may read any data, so each operation is traced, as the cost is."""
        batch, dtype = self.batch, self.dtype
        x, is_on_manifold = self.join(*parts)
        u = ops.zeros_like(x)
        arguments = {
            "proju": (x, u),
            "egrad2rgrad": (x, u),
            "retr": (x, u),
            "retr_transp": (x, u, ops.zeros((stack_size, *x.shape), dtype)),
            "norm": (x, u),
            "inner": (x, u, u),
            "lower": (x, u),
        }
        # Uncompiled first, so that whatever the manifold builds on first use holds values.
        for name, xs in arguments.items() if is_on_manifold else ():
            getattr(self, name)(*xs)
        arguments["join"] = tuple(parts)
        traces = {name: native.trace(getattr(self, name), *xs) for name, xs in arguments.items()}
        factors = [factor._replace(manifold=Euclidean()) for factor in self.factors]
        keys = [trace.key for trace in traces.values()]

        def detach() -> Binder:
            binders = {name: trace.detach() for name, trace in traces.items()}
            return lambda arrays: _TracedSpace(
                factors, batch, dtype, {name: bind(arrays[name]) for name, bind in binders.items()}
            )

        key = None if None in keys else (*keys, batch)
        return Trace(key, {name: trace.arrays for name, trace in traces.items()}, detach)


class _TracedSpace(Space):
    """A space whose geometric operations are replaced with traced ones, each of fixed shapes."""

    def __init__(
        self,
        factors: Sequence[Factor],
        batch: tuple[int, ...],
        dtype: str,
        operations: dict[str, Callable[..., Any]],
    ) -> None:
        super().__init__(factors, batch, dtype)
        vars(self).update(operations)

    def inners(self, x: Tensor, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [self.inner(x, u, v) for u, v in pairs]


def _snapshot(array: Any, dtype: str) -> Tensor:
    """The present value of an array or variable, which later changes to it do not reach."""
    return as_tensor(np.array(ops.convert_to_numpy(array)), dtype)


def _with_parameters(factors: Sequence[Factor], arrays: list[list[Tensor]]) -> list[Factor]:
    pairs = zip(factors, arrays, strict=True)
    return [f._replace(manifold=f.manifold.with_array_parameters(own)) for f, own in pairs]


def finite_or(value: Tensor, default: float) -> Tensor:
    return ops.where(ops.isfinite(value), value, constant(default, value))
