"""Problems whose minimum is known from NumPy and SciPy."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.stats
from keras import ops

from riemkit import manifolds
from tests.support import array, tensor

METHODS = ["gradient-descent", "cg", "lbfgs", "trust-region"]


class Problem(NamedTuple):
    cost: Any
    x0: Any
    manifold: Any
    least: float
    error: Any  # The distance of a point from the minimiser, in some natural sense.


def frame(rng, n, p):
    return np.linalg.qr(rng.standard_normal((n, p)))[0]


def rotations(rng, count):
    return scipy.stats.special_ortho_group.rvs(3, count, rng)


def _subspace_error(basis):
    return lambda x: np.linalg.norm(array(x) - basis @ (basis.T @ array(x)))


@functools.cache
def _digits_covariance():
    from sklearn.datasets import load_digits

    return np.cov(load_digits().data.T)


def pca(rng, dtype):
    values, vectors = np.linalg.eigh(_digits_covariance())
    c = tensor(_digits_covariance(), dtype)
    return Problem(
        lambda x: -ops.sum(x * (c @ x)),
        frame(rng, 64, 10).astype(dtype),
        manifolds.Grassmannian(),
        -values[-10:].sum(),
        _subspace_error(vectors[:, -10:]),
    )


def procrustes(rng, dtype):
    a, b = rng.standard_normal((2, 30, 5))
    u, _, vt = np.linalg.svd(a.T @ b)
    best = u * [1, 1, 1, 1, np.linalg.det(u @ vt)] @ vt
    points, targets = tensor(a, dtype), tensor(b, dtype)
    return Problem(
        lambda x: ops.sum(ops.square(points @ x - targets)),
        np.eye(5, dtype=dtype),
        manifolds.SpecialOrthogonal(),
        np.sum((a @ best - b) ** 2),
        lambda x: np.linalg.norm(array(x) - best),
    )


def brockett(rng, dtype):
    basis, values, weights = frame(rng, 20, 20), np.arange(1.0, 21), np.arange(4.0, 0, -1)
    a, n = tensor(basis * values @ basis.T, dtype), tensor(weights, dtype)
    return Problem(
        lambda x: ops.sum(x * (a @ x) * n),
        frame(rng, 20, 4).astype(dtype),
        manifolds.Stiefel(),
        values[:4] @ weights,
        lambda x: np.linalg.norm(np.abs(basis[:, :4].T @ array(x)) - np.eye(4)),
    )


def spd_mean(rng, dtype):
    a, b = (q * [0.1, 0.5, 2, 10] @ q.T for q in (frame(rng, 4, 4), frame(rng, 4, 4)))
    mean = a @ scipy.linalg.sqrtm(np.linalg.solve(a, b)).real
    spd, pair = manifolds.SPDAffineInvariant(), tensor([a, b], dtype)
    return Problem(
        lambda x: ops.sum(spd.dist2(x, pair)),
        np.eye(4, dtype=dtype),
        spd,
        np.sum(np.log(scipy.linalg.eigvalsh(a, b)) ** 2) / 2,
        lambda x: np.linalg.norm(array(x) - mean),
    )


def synchronisation(rng, dtype):
    """Eight rotations from all their ratios: one point of a product, with a least cost of 0."""
    truth = rotations(rng, 8)
    ratios = truth[:, None] @ truth.mT
    given = tensor(ratios, dtype)
    return Problem(
        lambda x: ops.sum(ops.square(ops.einsum("iab,jcb->ijac", x, x) - given)),
        rotations(rng, 8).astype(dtype),
        manifolds.SpecialOrthogonal(),
        0.0,
        lambda x: np.abs(array(x)[:, None] @ array(x).mT - ratios).max(),
    )


def affine_subspace(rng, dtype):
    """R¹² × Gr(12, 3). The faint pull on the centre makes it unique along the subspace."""
    cloud = rng.standard_normal((40, 12)) * np.geomspace(4, 0.3, 12) + rng.standard_normal(12)
    _, singular, vt = np.linalg.svd(cloud - cloud.mean(0))
    points, middle = tensor(cloud, dtype), tensor(cloud.mean(0), dtype)

    def cost(x):
        centre, basis = x
        offsets = points - centre
        lost = offsets - offsets @ basis @ ops.transpose(basis)
        return ops.sum(ops.square(lost)) + 4 * ops.sum(ops.square(centre - middle))

    return Problem(
        cost,
        (np.zeros(12, dtype), frame(rng, 12, 3).astype(dtype)),
        (manifolds.Euclidean(1), manifolds.Grassmannian()),
        np.sum(singular[3:] ** 2),
        lambda x: np.linalg.norm(array(x[0]) - cloud.mean(0)) + _subspace_error(vt[:3].T)(x[1]),
    )


PROBLEMS = [pca, procrustes, brockett, spd_mean, synchronisation, affine_subspace]
