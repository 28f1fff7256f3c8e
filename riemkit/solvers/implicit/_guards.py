"""Tests that a derivative of a minimum needs beside its linear system. They run on tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from riemkit.backend import Tensor, native, ops
from riemkit.manifolds import (
    ComplexGrassmannian,
    FixedRank,
    Grassmannian,
    Product,
    PSDFixedRank,
    Reshaped,
)
from riemkit.numerics._batches import expand_like, ravel
from riemkit.solvers._control import finite_or, repeat, select
from riemkit.solvers._space import Factor, Space
from riemkit.solvers.implicit._adjoint import Adjoint

_MAY_BE_QUOTIENTS = Grassmannian, ComplexGrassmannian, FixedRank, PSDFixedRank, Product, Reshaped
_MOST_VERTICAL = {"float32": 2.0**-10, "float64": 2.0**-24}  # As a share of the cotangent.
# The lengths of a difference of gradients, as fractions of the reach. Rounding may spoil a short
# one, and a sharp bend of the cost a long one.
_DIFFERENCES = {"float32": (2.0**-10, 2.0**-13, 2.0**-6), "float64": (2.0**-20, 2.0**-28, 2.0**-12)}


def depends_on_representative(space: Space, x: Tensor, cotangent: Tensor) -> Tensor:
    """Whether a loss changes between the arrays that stand for one point of a quotient.

    The derivative of `projx` reaches all the arrays near x, and `proju` drops just those changes.
    """

    def vertical(factor: Factor, point: Tensor, v: Tensor) -> Tensor:
        manifold = factor.manifold
        if manifold.is_builtin and not isinstance(manifold, _MAY_BE_QUOTIENTS):
            return ops.zeros_like(v)
        (horizontal,) = native.calls.gradients(lambda u: manifold.proju(point, u) * v, [v])
        return native.calls.gradients(lambda y: manifold.projx(y) * (v - horizontal), [point])[0]

    found = space.full(False, "bool")
    for factor, shape, point, v in zip(
        space.factors, _shapes(space), space.split(x), space.split(cotangent), strict=True
    ):
        part, whole = (space.length(ravel([u], [shape])) for u in (vertical(factor, point, v), v))
        found = found | (part > _MOST_VERTICAL[space.dtype] * whole)
    return found


class _Comparison(NamedTuple):
    count: Tensor  # Even at the start of a step, and odd at its end.
    first: list[Tensor]  # The derivatives at the last point, in x and in the data,
    second: list[Tensor]  # and theirs along the step.
    hessian_is_wrong: Tensor  # For each problem, in all differences so far.
    mixed_is_wrong: Tensor  # For the batch, which may share its data.


def has_wrong_second_derivative(
    space: Space, cost: Callable[..., Tensor], found: Adjoint, data: Sequence[Tensor]
) -> Tensor:
    """Whether the second derivatives of `cost(x, *data)` along `z` belie its first derivatives.

    A derivative rule that is written for the first order alone gives wrong ones, with no error. The
    change of a gradient over a short step must lie between those that the two ends predict.
    """
    x, units, ends = found.x, found.units, _step_ends(space, found)
    moves = space.largest(abs(found.z)) > 0
    noise = 16 * space.epsilon * units.curvature * units.size * units.size
    noise, count = select(moves, noise, space.full(0)), 2 * ends.shape[0]

    def compare(old: _Comparison) -> _Comparison:
        is_start, is_last = old.count % 2 < 1, old.count + 1 >= count
        y = select(moves, _projected(space, ops.take(ends, old.count // 2, axis=0)), x)
        step, inputs = y - x, [ops.where(is_start, x, y), *data]
        first = native.calls.gradients(cost, inputs)
        second = native.calls.gradients(functools.partial(slope, cost, step), inputs)
        excess = []
        for i, value in enumerate([x, *data]):
            derivatives = [first[i], old.first[i], second[i], old.second[i]]
            after, before, end, start = (ops.cast(each, space.dtype) for each in derivatives)
            change, bend = after - before, end - start
            terms = change - (start + end) / 2, bend, change / 32, 16 * space.epsilon * before
            if i == 0:
                error, bend, *slack = (space.norm(x, space.egrad2rgrad(x, t)) for t in terms)
                slack += [noise / units.size]
            else:
                error, bend, *slack = map(_size, terms)
                slack += [_size(noise) / _size(ops.cast(value, space.dtype))]
            allowed = functools.reduce(operator.add, slack)
            # The last step may be far too long, so neither a bend nor an overflow excuses it.
            excess.append(ops.where(is_last, ~(error <= allowed), error > allowed + bend))
        return _Comparison(
            old.count + 1,
            first,
            second,
            old.hessian_is_wrong & (is_start | excess[0]),
            old.mixed_is_wrong & (is_start | ops.any(ops.stack(excess[1:]))),
        )

    def goes_on(state: _Comparison) -> Tensor:
        return (ops.any(state.hessian_is_wrong) | state.mixed_is_wrong) & (state.count < count)

    zeros = [ops.zeros_like(value) for value in (x, *data)]
    first = _Comparison(native.full((), 0, x, "int32"), zeros, zeros, moves, ops.any(moves))
    last = repeat(goes_on, compare, first)
    return last.hessian_is_wrong | (moves & last.mixed_is_wrong)


def _step_ends(space: Space, found: Adjoint) -> Tensor:
    """A stack of points along `z`, to try in turn.

    Near 0 the size of x may be within the rounding of the data, as that of a centred mean is. So
    the last step is in units of 1, or of the length over which the cost doubles.
    """
    x, units, zero = found.x, found.units, space.full(0)
    u = found.z / select((peak := space.largest(abs(found.z))) > 0, peak, space.full(1))
    norm, fractions = space.norm(x, u), _DIFFERENCES[space.dtype]
    own = finite_or(units.reach(space, u, norm), zero)
    wide = ops.maximum(finite_or(units.doubling / norm, zero), space.full(1))
    return ops.stack([*(x + t * own * u for t in fractions), x + fractions[0] * wide * u])


def _projected(space: Space, x: Tensor) -> Tensor:
    """`x` on its manifolds, as a cost may refuse any other point."""
    pairs = zip(space.factors, space.split(x), strict=True)
    return ravel([factor.manifold.projx(part) for factor, part in pairs], _shapes(space))


def _shapes(space: Space) -> list[tuple[int, ...]]:
    return [factor.shape[len(space.batch) :] for factor in space.factors]


def slope(cost: Callable[..., Tensor], u: Tensor, x: Tensor, *data: Tensor) -> Tensor:
    """The terms of the derivative of `cost(x, *data)` along `u`."""
    return native.calls.gradients(lambda y: cost(y, *data), [x])[0] * u


def with_stand_ins(
    space: Space, cost: Callable[..., Tensor], has_failed: Tensor, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """The arguments of `cost`, with the rows of a sound problem for those of each failed one.

    Zero times NaN is NaN, which would reach the gradient of whatever the problems share. A shared
    tensor may have as many rows as there are problems by chance. That shows in the costs of the
    sound problems, and then only the entries that are not finite are replaced.
    """
    if not space.batch or 0 in space.batch or native.is_known(~has_failed):
        return list(tensors)
    has_failed = has_failed[:, 0]
    count, sound = ops.shape(has_failed)[0], ops.argmax(ops.cast(~has_failed, "int32"))

    def replaced(tensor: Tensor, is_whole: Tensor) -> Tensor:
        sizes = {*tensor.shape[:1], has_failed.shape[0]} - {None}
        if (
            not len(tensor.shape)
            or len(sizes) > 1
            or 0 in sizes
            or "float" not in str(tensor.dtype)
        ):
            return tensor
        rows = ops.shape(tensor)[0]  # A trace may not know whether it has one for each problem.
        fails = ops.take(has_failed, native.arange(rows, tensor) % count, axis=0) & (rows == count)
        is_replaced = expand_like(fails, tensor) & (~ops.isfinite(tensor) | is_whole)
        return ops.where(is_replaced, ops.take(tensor, sound[None] % rows, axis=0), tensor)

    is_same = ops.equal(cost(*tensors), cost(*(replaced(tensor, True) for tensor in tensors)))
    return [replaced(tensor, ops.all(is_same | has_failed)) for tensor in tensors]


def _size(tensor: Tensor) -> Tensor:
    """The largest of the absolute values, or 0 if there are none."""
    return ops.max(ops.concatenate([ops.reshape(abs(tensor), (-1,)), native.full((1,), 0, tensor)]))
