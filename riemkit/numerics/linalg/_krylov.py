"""Linear systems that are given as a function."""

import functools
from collections.abc import Callable

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of
from riemkit.numerics._norms import dot, range_scale
from riemkit.numerics._scalar import nonzero


def conjugate_gradient(
    operator: Callable[[Tensor], Tensor],
    b: Tensor,
    tolerance: Tensor,
    most_rounds: int,
    *,
    ndims: int = 2,
    inner: Callable[[Tensor, Tensor], Tensor] | None = None,
    least_curvature: Tensor | None = None,
) -> Tensor:
    """The `z` with `operator(z) = b`, for an operator that is positive semidefinite in `inner`.

    The last `ndims` axes are one system, whose inner product is Euclidean by default. Each system
    of the batch stops on its own, once its residual is `tolerance` times its first, or once it
    meets a direction in which the operator is no more than `least_curvature`, or 0.
    """
    product = inner or functools.partial(dot, ndims=ndims)
    scale = range_scale(b, ndims)
    b = b * scale
    first = product(b, b)
    enough = first * tolerance * tolerance

    def is_unfinished(rounds: Tensor, _z: Tensor, _r: Tensor, _d: Tensor, left: Tensor) -> Tensor:
        return (rounds < most_rounds) & ops.any(left > enough)

    def improve(
        rounds: Tensor, z: Tensor, residual: Tensor, d: Tensor, before: Tensor
    ) -> tuple[Tensor, ...]:
        image = operator(d)
        curvature = product(d, image)
        flat = 0 if least_curvature is None else least_curvature * product(d, d)
        rests = (before <= enough) | (curvature <= flat)
        moves = ops.cast(~rests, dtype_of(b))
        step = moves * before / nonzero(curvature, rests)
        residual = moves * (residual - step * image)
        left = product(residual, residual)
        turn = left / nonzero(before, rests)
        return rounds + 1, z + step * d, residual, residual + turn * d, left

    start = ops.zeros((), "int32"), 0 * b, b, b, first
    return ops.while_loop(is_unfinished, improve, start)[1] / scale
