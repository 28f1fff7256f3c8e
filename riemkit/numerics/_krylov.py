"""Linear systems that are given as a function."""

from collections.abc import Callable

from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import dtype_of
from riemkit.numerics._norms import dot, range_scale
from riemkit.numerics._scalar import nonzero


def conjugate_gradient(
    operator: Callable[[Tensor], Tensor], b: Tensor, tolerance: Tensor, most_rounds: int
) -> Tensor:
    """The matrices `z` with `operator(z) = b`, for a positive semidefinite operator.

    Each matrix of the batch stops on its own, once its residual is `tolerance` times its first.
    """
    scale = range_scale(b, 2)
    b = b * scale
    enough = dot(b, b, 2) * tolerance * tolerance

    def is_unfinished(rounds: Tensor, _z: Tensor, residual: Tensor, _d: Tensor) -> Tensor:
        return (rounds < most_rounds) & ops.any(dot(residual, residual, 2) > enough)

    def improve(rounds: Tensor, z: Tensor, residual: Tensor, d: Tensor) -> tuple[Tensor, ...]:
        image, before = operator(d), dot(residual, residual, 2)
        curvature = dot(d, image, 2)
        rests = (before <= enough) | (curvature <= 0)
        moves = ops.cast(~rests, dtype_of(b))
        step = moves * before / nonzero(curvature, rests)
        residual = moves * (residual - step * image)
        turn = dot(residual, residual, 2) / nonzero(before, rests)
        return rounds + 1, z + step * d, residual, residual + turn * d

    start = ops.zeros((), "int32"), 0 * b, b, b
    return ops.while_loop(is_unfinished, improve, start)[1] / scale
