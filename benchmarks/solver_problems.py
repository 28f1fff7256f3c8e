"""Problems stated twice: for riemkit by their cost, and for Pymanopt with derivatives by hand."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import pymanopt
import scipy.sparse
import scipy.sparse.linalg
from keras import ops
from scipy.stats import special_ortho_group
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import riemkit
from riemkit import manifolds

MANY = 1000


class Peer(NamedTuple):
    """A problem as Pymanopt takes it, and the start in the form of its manifold."""

    problem: pymanopt.Problem
    start: Any


class Problem(NamedTuple):
    """One problem, or a batch of them with a peer for each.

    Attributes:
        least: The least cost, known by other means.
        tol: The gradient norm to reach. Pymanopt's line search stalls not far below it.
        options: Further keywords for `minimize`.
    """

    cost: Callable[..., Any]
    x0: Any
    manifold: Any
    peers: list[Peer]
    least: Any
    tol: float
    options: Mapping[str, Any] = {}

    @property
    def is_batched(self) -> bool:
        return len(self.peers) > 1

    def minimize(self, method: Any, max_iterations: int = 1000) -> riemkit.solvers.Result:
        options = {"batched": self.is_batched, **self.options}
        return riemkit.minimize(
            self.cost, self.x0, self.manifold, method, self.tol, max_iterations, **options
        )

    def is_least(self, costs: Any) -> bool:
        """Whether each is the minimum to nine digits, or within `tol²` of it, as for one of 0."""
        return np.allclose(costs, self.least, rtol=1e-9, atol=self.tol**2)


def configure() -> None:
    """Set up a process for these problems."""
    if keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_enable_x64", False)  # Importing Pymanopt has turned it on.
    keras.config.set_x64_mode("explicit_x64")
    threadpool_limits(1, "blas")  # Threads only slow NumPy down at these sizes.


def by_hand(
    manifold: Any, cost: Any, grad: Any, hessp: Any = None, preconditioner: Any = None
) -> pymanopt.Problem:
    """Pymanopt's problem, from NumPy functions with Euclidean derivatives."""
    wrap = pymanopt.function.numpy(manifold)
    return pymanopt.Problem(
        manifold,
        wrap(cost),
        euclidean_gradient=wrap(grad),
        euclidean_hessian=hessp and wrap(hessp),
        preconditioner=preconditioner,
    )


def quadratic(manifold: Any, a: Any, weights: Any = None) -> pymanopt.Problem:
    """`sum(conj(x) * (a x) * weights)`, for a Hermitian `a`."""
    twice = 2 * a

    def image(x: Any) -> Any:
        return twice @ x if weights is None else twice @ x * weights

    return by_hand(manifold, lambda x: np.vdot(x, image(x)).real / 2, image, lambda x, u: image(u))


def linear(manifold: Any, m: Any) -> pymanopt.Problem:
    """`sum(x * m)`."""
    zero = np.zeros_like(m)
    return by_hand(manifold, lambda x: np.vdot(x, m), lambda x: m, lambda x, u: zero)


def rayleigh_quotients(rng: np.random.Generator, count: int, size: int) -> tuple[Any, Any, Any]:
    """Symmetric matrices, a start on the sphere for each, and their least eigenvalues."""
    noise = rng.standard_normal((count, size, size))
    matrices = (noise + noise.mT) / 2
    return matrices, _frames(rng, count, size, 1)[..., 0], np.linalg.eigvalsh(matrices)[:, 0]


def digits_pca(rng: np.random.Generator) -> Problem:
    """The ten principal components of the digits, on Gr(64, 10)."""
    negated, x0 = -np.cov(load_digits().data.T), _frames(rng, 64, 10)
    peer = Peer(quadratic(pymanopt.manifolds.Grassmann(64, 10), negated), x0)
    a, least = _tensor(negated), np.linalg.eigvalsh(negated)[:10].sum()
    return Problem(
        lambda x: ops.sum(x * (a @ x)), x0, manifolds.Grassmannian(), [peer], least, 1e-4
    )


def brockett(rng: np.random.Generator) -> Problem:
    """Five eigenvectors in their order, on St(50, 5)."""
    basis, values, weights = _frames(rng, 50, 50), np.arange(1.0, 51), np.arange(5.0, 0, -1)
    matrix, x0 = basis * values @ basis.T, _frames(rng, 50, 5)
    peer = Peer(quadratic(pymanopt.manifolds.Stiefel(50, 5), matrix, weights), x0)
    a, n, least = _tensor(matrix), _tensor(weights), values[:5] @ weights
    return Problem(lambda x: ops.sum(x * (a @ x) * n), x0, manifolds.Stiefel(), [peer], least, 1e-4)


def eigenvectors(rng: np.random.Generator) -> Problem:
    """A batch of Rayleigh quotients in ten dimensions."""
    matrices, x0, least = rayleigh_quotients(rng, MANY, 10)
    a, sphere = _tensor(matrices), pymanopt.manifolds.Sphere(10)
    peers = [Peer(quadratic(sphere, m), start) for m, start in zip(matrices, x0, strict=True)]

    def cost(x: Any) -> Any:
        return ops.sum(x * ops.sum(a * x[:, None, :], axis=-1), axis=-1)

    return Problem(cost, x0, manifolds.Sphere(), peers, least, 1e-6)


def alignments(rng: np.random.Generator) -> Problem:
    """A batch of Procrustes problems: the rotation that best turns 20 points to noisy images."""
    points = rng.standard_normal((MANY, 20, 3))
    images = points @ special_ortho_group.rvs(3, MANY, rng) + rng.normal(0, 0.1, points.shape)
    matrices = -points.mT @ images / 20
    group = pymanopt.manifolds.SpecialOrthogonalGroup(3)
    m, peers = _tensor(matrices), [Peer(linear(group, matrix), np.eye(3)) for matrix in matrices]
    singular = np.linalg.svdvals(matrices)
    singular[:, -1] *= np.sign(np.linalg.det(-matrices))
    x0, so = np.tile(np.eye(3), (MANY, 1, 1)), manifolds.SpecialOrthogonal()
    return Problem(lambda x: ops.sum(x * m, axis=(1, 2)), x0, so, peers, -singular.sum(1), 1e-6)


def laplacian(rng: np.random.Generator) -> Problem:
    """The three lowest modes of a string, from its sparse Laplacian of condition number 1.6e6.

    Both libraries get the same SciPy functions, and a sparse LU factorisation as preconditioner.
    """
    size, count = 2000, 3
    scale = (size + 1) ** 2
    bands = [-scale, 2.0 * scale, -scale]
    a = scipy.sparse.diags_array(bands, offsets=[-1, 0, 1], shape=(size, size), format="csc")
    inverse = scipy.sparse.linalg.splu(2 * a).solve

    def cost(x: Any) -> Any:
        return np.vdot(x, a @ x)

    callbacks = {
        "grad": lambda x: 2 * (a @ x),
        "hessp": lambda x, u: 2 * (a @ u),
        # Pymanopt leaves it to the user to project the result.
        "preconditioner": lambda x, u: (v := inverse(u)) - x @ (x.T @ v),
    }
    x0, grassmann = _frames(rng, size, count), pymanopt.manifolds.Grassmann(size, count)
    peer = Peer(by_hand(grassmann, cost, **callbacks), x0)
    least = 4 * scale * np.sum(np.sin(np.arange(1, count + 1) * np.pi / (2 * size + 2)) ** 2)
    return Problem(cost, x0, manifolds.Grassmannian(), [peer], least, 1e-3, callbacks)


def _tensor(array: Any) -> Any:
    return ops.convert_to_tensor(array, "float64")


def _frames(rng: np.random.Generator, *shape: int) -> Any:
    return np.linalg.qr(rng.standard_normal(shape))[0]
