"""Where shooting for a Stiefel logarithm starts: a path to the target, pulled tight.

Shooting finds any geodesic, or none if it starts far from one. Shortening a path always makes
progress, and ends near a geodesic that no nearby path beats.
"""

import math

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds.orthogonal._frames import stiefel_tangent
from riemkit.manifolds.orthogonal._stiefel_geodesic import row_weights
from riemkit.numerics._matrix import matmul, polish, skew, sym, tmatmul, transpose
from riemkit.numerics._norms import dot, length
from riemkit.numerics.linalg._orthonormal import rotation_factor
from riemkit.numerics.linalg._schur import RealSchur, rotation_log

_SEGMENTS = 12
_PULLS = 200
_EASY = 1.5  # Up to this chord, the first path is good enough.


def first_guess(target: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    """A velocity from `[I; 0]` to about `[I; 0] + target`, and a bound on their distance."""
    size, p = target.shape[-2:]
    eye, is_canonical = ops.eye(size, dtype=dtype_of(target)), metric == "canonical"
    end = eye[:, :p] + target
    # The rotation nearest to I that takes start to end. The free columns are halved, so that it
    # is among them that a reflection is undone.
    free = (eye - matmul(end, transpose(end)))[..., p:] / 2
    turn = rotation_factor(ops.concatenate([end, free], axis=-1))
    generator = rotation_log(sym(turn), skew(turn))
    z = generator[..., :p]
    bound = ops.sqrt(dot(z, z * row_weights(z, not is_canonical), 2)) * (1 + 2.0**-10)
    is_hard = length(target, 2) > _EASY

    def tightened(z: Tensor) -> Tensor:
        path = _tight(_path(generator, p), is_canonical)
        first, second = (path[..., i, :, :] - eye[:, :p] for i in (1, 2))
        velocity = stiefel_tangent(eye[:, :p], 2 * first - second / 2) * _SEGMENTS
        return ops.where(is_hard, velocity, z)

    return (z if size == p else native.cond(ops.any(is_hard), tightened, z)), bound


def _path(generator: Tensor, p: int) -> Tensor:
    """Frames along the rotation, nudged off any symmetry that would hold them on a ridge."""
    size, times = generator.shape[-1], np.linspace(0, 1, _SEGMENTS + 1)[:, None, None]
    path = RealSchur.of(generator[..., None, :, :]).expm1(constant(times, generator))[..., :p]
    path = path + ops.eye(size, p, dtype=dtype_of(path))
    nudge = np.random.default_rng(0).standard_normal((size, p)) * times * (1 - times)
    return polish(polish(path + stiefel_tangent(path, constant(nudge / math.sqrt(size) / 2, path))))


def _tight(path: Tensor, is_canonical: bool) -> Tensor:
    """Gradient descent, with momentum, on the sum of the squared lengths of the segments."""

    def pull(rounds: Tensor, nodes: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whole = ops.concatenate([path[..., :1, :, :], nodes, path[..., -1:, :, :]], axis=-3)
        force = 0
        for neighbour in (whole[..., :-2, :, :], whole[..., 2:, :, :]):
            force = force + neighbour
            if is_canonical:
                force = force - matmul(neighbour, skew(tmatmul(nodes, neighbour))) / 2
        step = stiefel_tangent(nodes, 0.875 * step + force / 2)
        return rounds + 1, polish(nodes + step), step

    start = ops.zeros((), "int32"), path[..., 1:-1, :, :], ops.zeros_like(path[..., 1:-1, :, :])
    nodes = ops.while_loop(lambda rounds, *_: rounds < _PULLS, pull, start)[1]
    return ops.concatenate([path[..., :1, :, :], nodes], axis=-3)
