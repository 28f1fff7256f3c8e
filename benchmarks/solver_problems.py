"""Problems stated twice: for riemkit by their cost, and for Pymanopt with derivatives by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymanopt
from keras import ops
from scipy.stats import special_ortho_group
from sklearn.datasets import load_digits

from riemkit import manifolds

MANY = 1000


class Problem(NamedTuple):
    """One problem, or a batch of them with a peer for each.

    `tol` is about 1e-6 of the first gradient. Pymanopt's line search stalls not far below that.
    """

    cost: Callable[[Any], Any]
    x0: Any
    manifold: manifolds.Manifold
    peers: list[pymanopt.Problem]
    least: Any
    tol: float

    @property
    def is_batched(self) -> bool:
        return len(self.peers) > 1


def _tensor(array: Any) -> Any:
    return ops.convert_to_tensor(array, "float64")


def _frames(rng: np.random.Generator, *shape: int) -> Any:
    return np.linalg.qr(rng.standard_normal(shape))[0]


def _quadratic(manifold: Any, a: Any, weights: Any = None) -> pymanopt.Problem:
    """`sum(x * (a x) * weights)`, for a symmetric `a`."""
    twice, wrap = 2 * a, pymanopt.function.numpy(manifold)

    def image(x: Any) -> Any:
        return twice @ x if weights is None else twice @ x * weights

    return pymanopt.Problem(
        manifold,
        wrap(lambda x: np.vdot(x, image(x)) / 2),
        euclidean_gradient=wrap(image),
        euclidean_hessian=wrap(lambda x, u: image(u)),
    )


def _linear(manifold: Any, m: Any) -> pymanopt.Problem:
    wrap, zero = pymanopt.function.numpy(manifold), np.zeros_like(m)
    return pymanopt.Problem(
        manifold,
        wrap(lambda x: np.vdot(x, m)),
        euclidean_gradient=wrap(lambda x: m),
        euclidean_hessian=wrap(lambda x, u: zero),
    )


def digits_pca(rng: np.random.Generator) -> Problem:
    negated = -np.cov(load_digits().data.T)
    a, peer = _tensor(negated), _quadratic(pymanopt.manifolds.Grassmann(64, 10), negated)
    x0, least = _frames(rng, 64, 10), np.linalg.eigvalsh(negated)[:10].sum()
    return Problem(
        lambda x: ops.sum(x * (a @ x)), x0, manifolds.Grassmannian(), [peer], least, 1e-4
    )


def brockett(rng: np.random.Generator) -> Problem:
    basis, values, weights = _frames(rng, 50, 50), np.arange(1.0, 51), np.arange(5.0, 0, -1)
    matrix = basis * values @ basis.T
    peer = _quadratic(pymanopt.manifolds.Stiefel(50, 5), matrix, weights)
    a, n, x0 = _tensor(matrix), _tensor(weights), _frames(rng, 50, 5)
    least = values[:5] @ weights
    return Problem(lambda x: ops.sum(x * (a @ x) * n), x0, manifolds.Stiefel(), [peer], least, 1e-4)


def eigenvectors(rng: np.random.Generator) -> Problem:
    noise = rng.standard_normal((MANY, 10, 10))
    matrices = (noise + noise.mT) / 2
    a, peers = _tensor(matrices), [_quadratic(pymanopt.manifolds.Sphere(10), m) for m in matrices]
    x0, least = _frames(rng, MANY, 10, 1)[..., 0], np.linalg.eigvalsh(matrices)[:, 0]

    def cost(x: Any) -> Any:
        return ops.sum(x * ops.sum(a * x[:, None, :], axis=-1), axis=-1)

    return Problem(cost, x0, manifolds.Sphere(), peers, least, 1e-6)


def alignments(rng: np.random.Generator) -> Problem:
    """Procrustes: the rotation that best turns 20 points to their noisy images."""
    points = rng.standard_normal((MANY, 20, 3))
    images = points @ special_ortho_group.rvs(3, MANY, rng) + rng.normal(0, 0.1, points.shape)
    matrices = -points.mT @ images / 20
    group = pymanopt.manifolds.SpecialOrthogonalGroup(3)
    m, peers = _tensor(matrices), [_linear(group, matrix) for matrix in matrices]
    singular = np.linalg.svdvals(matrices)
    singular[:, -1] *= np.sign(np.linalg.det(-matrices))
    x0, so = np.tile(np.eye(3), (MANY, 1, 1)), manifolds.SpecialOrthogonal()
    return Problem(lambda x: ops.sum(x * m, axis=(1, 2)), x0, so, peers, -singular.sum(1), 1e-6)


PROBLEMS = {
    "digits PCA, Gr(64, 10)": digits_pca,
    "Brockett, St(50, 5)": brockett,
    "1,000 eigenvectors in R^10": eigenvectors,
    "1,000 alignments in SO(3)": alignments,
}
