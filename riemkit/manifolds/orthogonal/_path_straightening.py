"""The initial guess for the Stiefel logarithm, by path straightening.

Shooting converges to any geodesic, or to none if it starts far from one. Descent on the energy of a
discrete path always makes progress, and ends near a geodesic that is locally the shortest.
"""

import math

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.manifolds.orthogonal._frames import stiefel_tangent
from riemkit.numerics._matrix import matmul, reorthonormalize, skew, sym, tmatmul, transpose
from riemkit.numerics._norms import length
from riemkit.numerics.linalg._fields import REAL, Field
from riemkit.numerics.linalg._orthonormal import polar_form, rotation_factor
from riemkit.numerics.linalg._schur import RealSchur, rotation_log

_SEGMENTS = 12
_DESCENT_STEPS = 200
_SHORT_CHORD = 1.5  # Up to this chord, the first path is good enough.


def initial_velocity(target: Tensor, metric: str, field: Field) -> tuple[Tensor, Tensor]:
    """Two velocities from `[I; 0]` towards `[I; 0] + target`.

    The first ends near it. The second is that of a rotation of space which ends on it, so its
    length bounds the distance.
    """
    size, p = target.shape[-2:]
    eye, is_canonical = native.eye(size, size, target), metric == "canonical"
    end = eye[:, :p] + target
    # The rotation nearest to I that takes start to end. The free columns are halved, so that it
    # is among them that a reflection is undone.
    free = (eye - matmul(end, transpose(end)))[..., p:] / 2
    square = ops.concatenate([end, free], axis=-1)
    rotation = rotation_factor(square) if field is REAL else polar_form(square, field)
    generator = rotation_log(sym(rotation), skew(rotation), field)
    z = generator[..., :p]
    is_long = length(target, 2) > _SHORT_CHORD * math.sqrt(field.width)

    def by_straightening(z: Tensor) -> Tensor:
        path = _straighten(_initial_path(generator, p, field), is_canonical, field)
        first, second = (path[..., i, :, :] - eye[:, :p] for i in (1, 2))
        velocity = stiefel_tangent(eye[:, :p], 2 * first - second / 2) * _SEGMENTS
        return ops.where(is_long, velocity, z)

    return (z if size == p else native.cond(ops.any(is_long), by_straightening, z)), z


def _initial_path(generator: Tensor, p: int, field: Field) -> Tensor:
    """Frames along the rotation, with fixed noise so that descent does not stop at a saddle."""
    size, times = generator.shape[-1], np.linspace(0, 1, _SEGMENTS + 1)[:, None, None]
    path = RealSchur.of(generator[..., None, :, :]).expm1(constant(times, generator))[..., :p]
    path = path + native.eye(size, p, path)
    noise = np.random.default_rng(0).standard_normal((size, p)) * times * (1 - times)
    noise = field.nearest_form(constant(noise / math.sqrt(size) / 2, path))
    return reorthonormalize(reorthonormalize(path + stiefel_tangent(path, noise)))


def _straighten(path: Tensor, is_canonical: bool, field: Field) -> Tensor:
    """Gradient descent, with momentum, on the sum of the squared lengths of the segments."""

    def descend(rounds: Tensor, nodes: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whole = ops.concatenate([path[..., :1, :, :], nodes, path[..., -1:, :, :]], axis=-3)
        force = 0
        for neighbour in (whole[..., :-2, :, :], whole[..., 2:, :, :]):
            force = force + neighbour
            if is_canonical:
                force = force - matmul(neighbour, skew(tmatmul(nodes, neighbour))) / 2
        step = stiefel_tangent(nodes, 0.875 * step + force / 2)
        return rounds + 1, reorthonormalize(field.nearest_form(nodes + step)), step

    inside = path[..., 1:-1, :, :]
    start = native.full((), 0, path, "int32"), inside, ops.zeros_like(inside)
    nodes = ops.while_loop(lambda rounds, *_: rounds < _DESCENT_STEPS, descend, start)[1]
    return ops.concatenate([path[..., :1, :, :], nodes], axis=-3)
