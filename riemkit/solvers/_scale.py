"""Measure a problem's units with one probe, so that nothing depends on those of x or the cost.

The probe goes downhill by a small fraction of the size of x. The change of the gradient gives a
first step, and the default tolerance: a gradient that would vanish within a far smaller fraction.
Any other direction would let a stiff or large unknown excuse the gradient of the rest.
"""

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.numerics._norms import dot, length
from riemkit.solvers._batch import select
from riemkit.solvers._method import Point, Scale
from riemkit.solvers._space import Space, finite_or
from riemkit.solvers._trial import Move

_ACCURACY = {"float32": 2e-6, "float64": 1e-9}
# The probe is far longer, so that the jump of the gradient at a kink does not pass for curvature.
_PROBE = {"float32": 2.0**-11, "float64": 2.0**-20}
# Once the cost falls no further, both are this many times as long, and the size is at least 1:
# the rounding of a gradient also depends on data that cannot be seen from here.
_LENIENCE = 100.0


def least_size(x0: Tensor) -> Tensor:
    """The size that x counts as at least, or a minimum at 0 would be chased for ever."""
    return ops.minimum(length(x0), constant(1, x0))


def probe(space: Space, point: Point, least: Tensor, is_lenient: Tensor) -> Tensor:
    """The step that `scale_from` needs."""
    x, downhill = point.x, -point.gradient / point.norm
    # The size of all of x, and of the coordinates that the gradient would change.
    whole = space.norm(x, space.manifold.proju(x, space.pattern() * x))
    moved = dot(ops.abs(x), ops.abs(downhill)) / dot(downhill, downhill)
    floor = select(whole > least, least * least / whole, least)  # It is meant for all of x.
    size = ops.maximum(ops.minimum(whole, moved), select(is_lenient, space.full(1), floor))
    return downhill * (size * _PROBE[space.dtype] * _lenience(space, is_lenient))


def scale_from(space: Space, point: Point, move: Move, end: Point, is_lenient: Tensor) -> Scale:
    """The scale at `point`, with the default tolerance."""
    distance = finite_or(space.norm(point.x, move.step), 0)
    size = distance / (_PROBE[space.dtype] * _lenience(space, is_lenient))
    step, swing = move.arrived_step(), move.swing(end)
    slope_gain = finite_or(space.inner(end.x, step / distance, swing), 0)
    vanishing = slope_gain * (_ACCURACY[space.dtype] / _PROBE[space.dtype])
    # The Euclidean gradient may be far larger, if it is normal to the manifold or points at its
    # edge. Then a share of it is what remains.
    accuracy = space.full(_LENIENCE * _ACCURACY[space.dtype])
    share = select(is_lenient, accuracy, space.full(8 * space.epsilon))
    remaining = (
        share * point.leverage / ops.maximum(ops.maximum(size, length(point.x)), space.full(1))
    )
    curvature = finite_or(space.norm(end.x, swing) / distance, 0)
    return Scale(size, curvature, tol=ops.maximum(vanishing, finite_or(remaining, 0)))


def first_length(space: Space, point: Point, scale: Scale) -> Tensor:
    """How far to go downhill when nothing else is known."""
    return ops.minimum(point.norm / scale.curvature, ops.maximum(scale.size, space.full(1)))


def _lenience(space: Space, is_lenient: Tensor) -> Tensor:
    return select(is_lenient, space.full(_LENIENCE), space.full(1))
