"""Measure a problem's units with one probe, so that nothing depends on those of x or the cost.

The probe moves each coordinate by a small fraction of itself, as rounding does. The change of the
gradient gives a first step, the noise in the cost, and the default tolerance.
"""

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.numerics._norms import length
from riemkit.solvers._batch import select
from riemkit.solvers._method import Point, Scale
from riemkit.solvers._space import Space, finite_or
from riemkit.solvers._trial import Move

# The default tolerance is the change of the gradient over this fraction of the size of x.
_ACCURACY = {"float32": 2e-6, "float64": 1e-9}
# The probe is far longer, so that the jump of the gradient at a kink does not pass for rounding.
_PROBE = {"float32": 2.0**-11, "float64": 2.0**-20}
# Both are this many times as long for a problem that can get no further.
_LENIENCE = 100.0


def least_size(x0: Tensor) -> Tensor:
    """The size that x counts as at least, or a minimum at 0 would be chased for ever."""
    return ops.minimum(length(x0), constant(1, x0))


def probe(space: Space, x: Tensor, least: Tensor, is_lenient: Tensor) -> Tensor:
    """The step at whose end `scale_from` wants the gradient."""
    tangents = space.manifold.proju(x, ops.stack([space.pattern(0) * x, space.pattern(1) + 0 * x]))
    relative, generic = ops.unstack(tangents)
    least = select(is_lenient, space.full(1), least)
    whole = relative + generic * finite_or(least / space.norm(x, generic), 0)
    return _PROBE[space.dtype] * select(is_lenient, _LENIENCE * whole, whole)


def scale_from(space: Space, point: Point, move: Move, end: Point, is_lenient: Tensor) -> Scale:
    """The scale at `point`, with the default tolerance."""
    accuracy, distance = _ACCURACY[space.dtype], space.norm(point.x, move.step)
    swing = finite_or(space.norm(end.x, end.gradient - move.arrived[1]), 0)
    size = finite_or(distance / _PROBE[space.dtype], 0)
    # The Euclidean gradient may be far larger, if it is normal to the manifold or points at its
    # edge. Then its rounding is what remains.
    share = select(is_lenient, space.full(_LENIENCE * accuracy), space.full(8 * space.epsilon))
    own_size = select(is_lenient, size / _LENIENCE, size)
    extent = ops.maximum(ops.maximum(own_size, length(point.x)), space.full(1))
    remnant = finite_or(share * point.leverage / extent, 0)
    tol = ops.maximum(swing * (accuracy / _PROBE[space.dtype]), remnant)
    return Scale(size, finite_or(swing / distance, 0), tol)


def cautious_length(space: Space, scale: Scale) -> Tensor:
    """How far to go when little is known."""
    return select(scale.size > 0, scale.size, space.full(1)) / 4
