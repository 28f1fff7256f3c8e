"""Checks of the vectors that stand for elements of a group's Lie algebra, or that it moves."""

from typing import Any

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._validation import shape_of
from riemkit.numerics._matrix import transpose
from riemkit.numerics._norms import largest
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics.linalg._rotations import skew_size


def matrix_size(group: Manifold, w: Tensor, coordinates: str) -> int:
    """The size of the matrices `hat(w)`. `coordinates` says in an error how many there must be."""
    count = shape_of(w)[-1]
    size = None if count is None else skew_size(count)
    if size is None or not group.check_shape((size, size)):
        raise ValueError(
            f"{group!r}: `w` has shape {shape_of(w)}, but needs a last axis of {coordinates}. "
            "`vee` gives them for a matrix."
        )
    return size


def refuse_matrices(group: Any, w: Tensor) -> Tensor:
    """`w`, unless it holds results of `hat`: one of 3 x 3 has the shape of three vectors.

    A matrix that does not turn cannot be told from vectors that are mostly 0, and passes.
    """
    shape = shape_of(w)
    if len(shape) < 2 or shape[-2] != shape[-1] or shape[-1] in (None, 0, 1):
        return w
    a = ops.stop_gradient(w)
    rounding = 64 * epsilon(dtype_of(a)) * largest(ops.abs(a), 2)
    fits = ops.all(ops.abs(a - group.hat(group.vee(a))) <= rounding)
    turns = ops.any((a > rounding) & (transpose(a) < -rounding))
    return refuse_where(
        fits & turns,
        w,
        lambda _: (
            f"{group!r}: `w`, of shape {shape}, holds matrices such as `hat` gives, but "
            "`group_exp` takes their coordinates. Pass `vee(w)`. If each row is meant as a vector "
            "of coordinates, pass `w[..., None, :]`."
        ),
    )


def require_vectors(group: Manifold, v: Tensor, n: int) -> None:
    """Raise unless `v` holds vectors of the `n` dimensions that the group acts on."""
    if shape_of(v)[-1] not in (n, None):
        raise ValueError(
            f"{group!r}: `v` has shape {shape_of(v)}, but needs a last axis of {n}, as `x` moves "
            f"vectors of {n} dimensions."
        )
