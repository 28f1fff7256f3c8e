"""Manifolds whose points are made of points of other manifolds, with a weighted product metric."""

import abc
import functools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from riemkit._config import is_builtin_class
from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, is_integer
from riemkit.manifolds._manifold import Manifold, MeanSolver
from riemkit.manifolds._validation import Shape
from riemkit.numerics._batches import broadcast, ravel, unravel
from riemkit.numerics._norms import every, length, some, total
from riemkit.numerics._pairwise import all_pairs, pairwise_flat, wants_products

Shapes = Sequence[tuple[int, ...]]


class Part(NamedTuple):
    """A manifold, how many axes of independent copies of it a point holds, and their weight."""

    manifold: Manifold
    copy_axes: int = 0
    weight: float = 1.0  # The factor on its metric.

    def weighted(self, value: Tensor, power: float) -> Tensor:
        """`value` times a power of the weight: 1 for an inner product, and 1/2 for a length."""
        return value if self.weight == 1 else value * constant(self.weight**power, value)


class Composite(Manifold):
    """A manifold that applies each method part by part. Subclasses split and join points."""

    @property
    @abc.abstractmethod
    def _parts(self) -> Sequence[Part]:
        """The manifold of each part."""

    @abc.abstractmethod
    def _part_shapes(self, shape: tuple[int, ...]) -> Shapes:
        """The shape of each part of one point of `shape`."""

    @abc.abstractmethod
    def _split(self, x: Tensor) -> Sequence[Tensor]:
        """The parts of a point or a tangent."""

    @abc.abstractmethod
    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        """The tangent with these parts."""

    def _join_point(self, parts: Sequence[Tensor]) -> Tensor:
        return self._join(parts)

    def projx(self, x: Tensor) -> Tensor:
        """Each part of `x`, projected on its own manifold."""
        return self._join_point(self._map_parts("projx", x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Each part of `u`, projected on its own tangent space."""
        return self._join(self._map_parts("proju", x, u))

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """The Riemannian gradient of each part, over its weight."""
        return self._join(self._weighted(self._map_parts("egrad2rgrad", x, g), -1))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """The Riemannian Hessian of each part, over its weight."""
        return self._join(self._weighted(self._map_parts("ehess2rhess", x, egrad, ehess, u), -1))

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """The weighted sum of the parts' inner products."""
        return self._sum(self._map_parts("inner", x, u, v), keepdims)

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """The root of the weighted sum of the parts' squared norms."""
        return self._root_sum(self._map_parts("norm", x, u), keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Each part's own retraction."""
        return self._join_point(self._map_parts("retr", x, u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Each part's own cheap transport."""
        return self._join(self._map_parts("transp", x, y, v))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`y = retr(x, u)` and `transp(x, y, v)`, sharing their work in each part."""
        points, tangents = zip(*self._map_parts("retr_transp", x, u, v), strict=True)
        return self._join_point(points), self._join(tangents)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Each part follows its own geodesic."""
        return self._join_point(self._map_parts("exp", x, u))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Each part's own logarithm."""
        return self._join(self._map_parts("log", x, y))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Each part's own parallel transport."""
        return self._join(self._map_parts("ptransp", x, y, v))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The midpoint of each part."""
        return self._join_point(self._map_parts("pairmean", x, y))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The root of the weighted sum of the parts' squared distances."""
        return self._root_sum(self._map_parts("dist", x, y), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The weighted sum of the parts' squared distances."""
        return self._sum(self._map_parts("dist2", x, y), keepdims)

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The `[..., n, m]` table of distances, from the tables of the parts."""
        if not is_builtin_class(type(self)):  # A subclass may have another `dist`.
            return self._pairwise_directly(xs, ys)
        tables = map(_pairwise, self._parts, self._split(xs), self._split(ys))
        return _hypot(self._weighted(tables, 0.5))

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The coordinates of the parts, one after another, times the roots of their weights."""
        shapes = self._coordinate_shapes(self._point_shape(x))
        return ravel(self._weighted(self._map_parts("to_coordinates", x, u), 0.5), shapes)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent whose parts have these coordinates."""
        shapes = self._coordinate_shapes(self._point_shape(x))
        coordinates = self._weighted(unravel(c, shapes), -0.5)
        pieces = zip(self._parts, self._split(x), coordinates, strict=True)
        return self._join([p.manifold.unchecked().from_coordinates(*args) for p, *args in pieces])

    @property
    def has_tensor_parameters(self) -> bool:
        return any(part.manifold.has_tensor_parameters for part in self._parts)

    def implements(self, method: str) -> bool:
        return all(part.manifold.implements(method) for part in self._parts)

    @property
    def _inner_is_ambient(self) -> bool:
        return all(part.weight == 1 and part.manifold.has_ambient_metric for part in self._parts)

    @property
    def _recenters_by_ptransp(self) -> bool:
        return all(part.manifold._recenters_by_ptransp for part in self._parts)

    @property
    def is_builtin(self) -> bool:
        return super().is_builtin and all(part.manifold.is_builtin for part in self._parts)

    @property
    def limits_steps(self) -> bool:
        return any(part.manifold.limits_steps for part in self._parts)

    def limit_step(self, x: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            map(self._join, zip(*self._map_parts("limit_step", x, u, *momenta), strict=True))
        )

    @property
    def has_complete_exp(self) -> bool:
        return super().has_complete_exp and all(
            part.manifold.has_complete_exp for part in self._parts
        )

    def quick_dist(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self._parts, self._map_parts("quick_dist", x, y), strict=True)
        return self._root_sum([_squeeze_last(d, p.manifold.ndims) for p, d in pairs], keepdims=True)

    def damp_step(self, x: Tensor, u: Tensor) -> Tensor:
        return self._join(self._map_parts("damp_step", x, u))

    def coordinate_units(self, x: Tensor) -> Tensor:
        return self._join(self._map_parts("coordinate_units", x))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return sum(map(math.prod, self._coordinate_shapes(shape)))

    def _coordinate_shapes(self, shape: tuple[int, ...]) -> Shapes:
        """For each part, the axes of its copies and then its manifold's dimension."""
        pairs = zip(self._parts, self._part_shapes(shape), strict=True)
        return [
            (*own[:copies], manifold._point_dim(own[copies:]))
            for (manifold, copies, _), own in pairs
        ]

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        means = [
            part.manifold.unchecked()._mean(piece, weights[(..., *[None] * part.copy_axes)], solve)
            for part, piece in zip(self._parts, self._split(points), strict=True)
        ]
        return self._join_point(means)

    # A median does not go factor by factor.

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        guesses = [
            part.manifold.unchecked()._mean_guess(piece, weights[(..., *[None] * part.copy_axes)])
            for part, piece in zip(self._parts, self._split(points), strict=True)
        ]
        return self._join_point(guesses)

    def _mean_resolution(self, mean: Tensor) -> Tensor:
        pairs = zip(self._parts, self._map_parts("_mean_resolution", mean), strict=True)
        return self._root_sum([_squeeze_last(r, p.manifold.ndims) for p, r in pairs], keepdims=True)

    def _aligned(self, anchor: Tensor, x: Tensor) -> Tensor:
        return self._join_point(self._map_parts("_aligned", anchor, x))

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        pairs = zip(self._parts, self._part_shapes(shape), strict=True)
        return min(m._convexity_radius(own[copies:]) * w**0.5 for (m, copies, w), own in pairs)

    def project_input(self, x: Tensor) -> Tensor:
        return self._join_point(self._map_parts("project_input", x))

    def has_no_projection(self, x: Tensor) -> Tensor | None:
        flags = [
            _squeeze_last(some(outside, part.copy_axes), part.copy_axes)
            for part, outside in zip(
                self._parts, self._map_parts("has_no_projection", x), strict=True
            )
            if outside is not None
        ]
        return ops.any(ops.stack(flags), axis=0) if flags else None

    @property
    def needs_32_bits(self) -> bool:
        return any(part.manifold.needs_32_bits for part in self._parts)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self._join_point(self._map_parts("_from_noise", noise))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        whole = ops.abs(self._join_point(self._split(x)) - x) <= atol + rtol
        return self._all(whole, self._map_parts("_contains", x, atol=atol, rtol=rtol))

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor | None:
        flags = []
        for (manifold, copies, _), piece in zip(self._parts, self._split(x), strict=True):
            # A part with tensor parameters is never unchecked, and so tests its own points.
            off = None if manifold.has_tensor_parameters else manifold._is_far_off(piece, rounding)
            if off is not None:
                axes = copies + manifold.ndims
                flags.append(_squeeze_last(some(off, axes), axes))
        return self._with_point_axes(functools.reduce(operator.or_, flags), True) if flags else None

    def _is_tangent(self, x: Tensor, u: Tensor, atol: float, rtol: float) -> Tensor:
        whole = self._close(self._join(self._split(u)), u, atol, rtol)
        return self._all(whole, self._map_parts("_is_tangent", x, u, atol=atol, rtol=rtol))

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == dtype_of(x):
            return x
        parts = [
            ops.cast(part, dtype_of(x)) for part in self._map_parts("cast_point", x, dtype=dtype)
        ]
        return ops.cast(self._join_point(parts), dtype)

    def _map_parts(self, method: str, *tensors: Tensor, **options: Any) -> list[Any]:
        pieces = zip(self._parts, *map(self._split, tensors), strict=True)
        return [getattr(p.manifold.unchecked(), method)(*args, **options) for p, *args in pieces]

    def _weighted(self, values: Iterable[Tensor], power: float) -> list[Tensor]:
        return [part.weighted(v, power) for part, v in zip(self._parts, values, strict=True)]

    def _sum(self, values: list[Tensor], keepdims: bool) -> Tensor:
        sums = [
            part.weighted(_squeeze_last(total(value, part.copy_axes), part.copy_axes), 1)
            for part, value in zip(self._parts, values, strict=True)
        ]
        return self._with_point_axes(sum(sums[1:], sums[0]), keepdims)

    def _root_sum(self, values: list[Tensor], keepdims: bool) -> Tensor:
        pairs = zip(self._parts, values, strict=True)
        lengths = [part.weighted(_norm_over_copies(value, part), 0.5) for part, value in pairs]
        return self._with_point_axes(_hypot(lengths), keepdims)

    def _all(self, whole: Tensor, conditions: list[Tensor]) -> Tensor:
        result = every(whole, self.ndims)
        for part, condition in zip(self._parts, conditions, strict=True):
            axes = part.copy_axes + part.manifold.ndims
            result = result & self._with_point_axes(
                _squeeze_last(every(condition, axes), axes), keepdims=True
            )
        return result

    def _with_point_axes(self, values: Tensor, keepdims: bool) -> Tensor:
        return values[(..., *[None] * self.ndims)] if keepdims else values


def _pairwise(part: Part, xs: Tensor, ys: Tensor) -> Tensor:
    manifold, copies = part.manifold.unchecked(), part.copy_axes
    axes = copies + manifold.ndims

    def dist(x: Tensor, y: Tensor) -> Tensor:
        return _norm_over_copies(manifold.dist(x, y), part)

    if manifold.is_builtin and (charted := manifold._chart(xs)) is not None:
        if wants_products(xs, ys, axes):
            return pairwise_flat(charted, manifold._chart(ys), xs, ys, axes, dist)
        return dist(*all_pairs(xs, ys, axes))
    # The copies become batch axes of the table, and then go last. Their order does not matter.
    xs, ys = (ops.swapaxes(z, -axes - 1, -manifold.ndims - 1) for z in (xs, ys))
    tables = manifold.pairwise_dist(xs, ys)
    tables = ops.swapaxes(ops.swapaxes(tables, -2, -copies - 2), -1, -copies - 1)
    return _norm_over_copies(tables, part)


def _norm_over_copies(lengths: Tensor, part: Part) -> Tensor:
    return (
        _squeeze_last(length(lengths, part.copy_axes), part.copy_axes)
        if part.copy_axes
        else lengths
    )


def _hypot(lengths: list[Tensor]) -> Tensor:
    if len(lengths) == 1:
        return lengths[0]
    return length(ops.stack(broadcast(*lengths), axis=-1))[..., 0]


def _squeeze_last(kept: Tensor, axes: int) -> Tensor:
    return kept[(..., *[0] * axes)] if axes else kept


def as_shape(shape: Any, owner: str) -> tuple[int, ...]:
    """A constructor's argument `shape` as a tuple. `owner` names the class in an error."""
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(is_integer(size, least=1) for size in sizes):
        raise ValueError(f"{owner}: `shape` must be positive integers; got {shape!r}.")
    return tuple(map(int, sizes))


def is_weight(value: Any) -> bool:
    """Whether an argument can be the factor on a metric: a positive and finite number."""
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def ends_in(shape: Shape, end: tuple[int, ...]) -> bool:
    """Whether `shape` can end in `end`, given that some of its sizes may be unknown."""
    pairs = zip(reversed(shape), reversed(end), strict=False)
    return len(shape) >= len(end) and all(size in (None, wanted) for size, wanted in pairs)
