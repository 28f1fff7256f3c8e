"""The problems of Pymanopt's twelve examples, posed for riemkit, each with its optimum.

The list, the sizes and the choice of manifold and method are those of the eleven scripts and the
notebook in the `examples` folder of Pymanopt 2.2.1 (Townsend, Koep and Weichwald, JMLR 2016). The
optima come from NumPy and SciPy alone. All is in float64, which JAX and PyTorch need turned on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
from keras import ops
from scipy.spatial.transform import Rotation

from riemkit import manifolds
from riemkit.solvers import ConjugateGradient, Method

Generator = np.random.Generator

SMOOTHING = 0.005  # How far the packing's cost is from a maximum.


class Example(NamedTuple):
    """The arguments of `minimize(cost, x0, manifold, method, args=args)`, and what it should find.

    Attributes:
        least: The least cost.
        answer: What a point, in NumPy arrays, stands for. Equivalent points have one answer, as
            two bases of a subspace have one projector.
        optimum: The answer at the minimum.
    """

    cost: Callable[..., Any]
    x0: Any
    manifold: Any
    method: str | Method
    args: tuple[Any, ...]
    least: float
    answer: Callable[[Any], Any]
    optimum: Any


def unit_columns(rng: Generator) -> Example:
    """The nearest matrix with columns of length 1."""
    target, x0 = rng.standard_normal((5, 8)), _unit(rng.standard_normal((5, 8)), 0)

    def cost(x: Any, target: Any) -> Any:
        return _squares(x - target) / 2

    oblique = manifolds.Reshaped(manifolds.Sphere(), (5, 8), transpose=True)
    method = ConjugateGradient("fletcher-reeves")
    least = np.sum((np.linalg.norm(target, axis=0) - 1) ** 2) / 2
    return Example(cost, x0, oblique, method, (target,), least, np.asarray, _unit(target, 0))


def eigenvector(rng: Generator) -> Example:
    """The eigenvector of the largest eigenvalue of a symmetric matrix."""
    a, x0 = _hermitian(rng.standard_normal((128, 128))), _unit(rng.standard_normal(128), 0)
    least, projector = _dominant(a, 1)
    sphere, method = manifolds.Sphere(), "gradient-descent"
    return Example(_negated_trace, x0, sphere, method, (a,), least, _gram, projector)


def subspace(rng: Generator) -> Example:
    """The invariant subspace of the three largest eigenvalues of a symmetric matrix."""
    a, x0 = _hermitian(rng.standard_normal((128, 128))), _frame(rng.standard_normal((128, 3)))
    least, projector = _dominant(a, 3)
    grassmannian = manifolds.Grassmannian()
    return Example(_negated_trace, x0, grassmannian, "trust-region", (a,), least, _gram, projector)


def complex_subspace(rng: Generator) -> Example:
    """The same for a Hermitian matrix."""
    noise, x0 = (rng.standard_normal((128, n, 2)) @ [1, 1j] for n in (128, 3))
    a, grassmannian = _hermitian(noise), manifolds.ComplexGrassmannian()

    def cost(z: Any, a: Any) -> Any:
        return -ops.real(ops.sum(ops.conj(z) * ops.matmul(a, z)))

    least, projector = _dominant(a, 3)
    return Example(cost, _frame(x0), grassmannian, "trust-region", (a,), least, _gram, projector)


def low_rank(rng: Generator) -> Example:
    """The nearest matrix of rank 2, which is the truncated singular value decomposition."""
    target, x0, fixed_rank = rng.standard_normal((5, 4)), rng.random((9, 2)), manifolds.FixedRank(5)

    def cost(x: Any, target: Any) -> Any:
        return _squares(fixed_rank.to_matrix(x) - target)

    def matrix(x: Any) -> Any:
        return x[:5] @ x[5:].T

    u, s, vt = np.linalg.svd(target)
    method, optimum = ConjugateGradient("polak-ribiere"), u[:, :2] * s[:2] @ vt[:2]
    return Example(cost, x0, fixed_rank, method, (target,), s[2:] @ s[2:], matrix, optimum)


def low_rank_psd(rng: Generator) -> Example:
    """A factor of a positive semidefinite matrix of size 1,000 and rank 5."""
    factor, x0 = rng.standard_normal((2, 1000, 5))
    target, psd = _gram(factor), manifolds.PSDFixedRank()

    def cost(y: Any, target: Any) -> Any:
        return _squares(y @ ops.transpose(y) - target)

    return Example(cost, x0, psd, "trust-region", (target,), 0.0, _gram, target)


def regression(rng: Generator) -> Example:
    """Linear least squares, with 200 observations and three weights."""
    inputs, outputs = rng.standard_normal((200, 3)), rng.standard_normal(200)
    x0 = rng.standard_normal(3)

    def cost(weights: Any, inputs: Any, outputs: Any) -> Any:
        return _squares(ops.matmul(inputs, weights) - outputs)

    weights, (least,), *_ = np.linalg.lstsq(inputs, outputs)
    flat, args = manifolds.Euclidean(1), (inputs, outputs)
    return Example(cost, x0, flat, "trust-region", args, least, np.asarray, weights)


def rotations(rng: Generator) -> Example:
    """Ten rotations as one point, each of which best turns ten vectors to ten others."""
    images, vectors = rng.standard_normal((2, 10, 10, 3))
    products, x0 = images.mT @ vectors, Rotation.random(10, rng).as_matrix()

    def cost(x: Any, products: Any) -> Any:
        return -ops.sum(x * products)

    fits = map(Rotation.align_vectors, images, vectors)
    optimum = np.stack([rotation.as_matrix() for rotation, _ in fits])
    group, least = manifolds.SpecialOrthogonal(), -np.sum(optimum * products)
    return Example(cost, x0, group, "gradient-descent", (products,), least, np.asarray, optimum)


def packing(rng: Generator) -> Example:
    """24 points on a sphere, as far apart as can be: a smooth maximum of their cosines is least.

    The best packing is the snub cube of Sloane's tables (neilsloane.com/packings), one orbit of the
    cube's rotations. SciPy finds the orbit that is best for the smooth cost. There are other local
    minima, to which some starts lead.
    """
    x0, pairs = _unit(rng.standard_normal((24, 3)), 1), np.triu_indices(24, 1)

    def cost(x: Any, pairs: Any) -> Any:
        cosines = ops.take(ops.ravel(x @ ops.transpose(x)), pairs)
        return SMOOTHING * ops.logsumexp(cosines / SMOOTHING)

    def cosines(x: Any) -> Any:
        return np.sort(_gram(x)[pairs])

    def orbit(coordinates: Any) -> Any:
        return cosines(Rotation.create_group("O").apply(_unit(np.append(coordinates, 1), 0)))

    found = scipy.optimize.minimize(
        lambda coordinates: SMOOTHING * scipy.special.logsumexp(orbit(coordinates) / SMOOTHING),
        [0.3, 0.55],
        method="Nelder-Mead",
        tol=1e-10,
    )
    args = (np.ravel_multi_index(pairs, (24, 24)),)
    return Example(cost, x0, manifolds.Sphere(), "cg", args, found.fun, cosines, orbit(found.x))


def pca(rng: Generator) -> Example:
    """The plane that keeps most of 200 centred points in space, as an orthonormal frame."""
    samples, x0 = rng.normal(0, [3, 2, 1], (200, 3)), _frame(rng.standard_normal((3, 2)))
    samples -= samples.mean(0)

    def cost(x: Any, samples: Any) -> Any:
        return _squares(samples @ x @ ops.transpose(x) - samples)

    _, s, vt = np.linalg.svd(samples, full_matrices=False)
    stiefel, projector = manifolds.Stiefel(retraction="qr"), _gram(vt[:2].T)
    return Example(cost, x0, stiefel, "trust-region", (samples,), s[2] ** 2, _gram, projector)


def correlation(rng: Generator) -> Example:
    """The nearest correlation matrix of rank 3, as the products of ten unit columns.

    Without the unit diagonal, the nearest matrix to `target + diag(λ)` keeps its three largest
    eigenvalues. If some multipliers λ give that matrix a unit diagonal, it is the global minimum,
    by Lagrangian duality. SciPy solves for them. Not every target has such multipliers.
    """
    target, x0 = _hermitian(rng.standard_normal((10, 10))), _unit(rng.standard_normal((3, 10)), 0)

    def cost(x: Any, target: Any) -> Any:
        return _squares(ops.transpose(x) @ x - target) / 4

    def nearest(multipliers: Any) -> Any:
        values, vectors = np.linalg.eigh(target + np.diag(multipliers))
        return _gram(vectors[:, -3:] * np.sqrt(np.maximum(values[-3:], 0)))

    found = scipy.optimize.root(lambda m: np.diag(nearest(m)) - 1, np.zeros(10), tol=1e-13)
    if np.max(abs(found.fun)) > 1e-10:
        raise ValueError("No multipliers certify the minimum for this target.")
    oblique = manifolds.Reshaped(manifolds.Sphere(), (3, 10), transpose=True)
    optimum = nearest(found.x)
    least = np.sum((optimum - target) ** 2) / 4
    return Example(cost, x0, oblique, "trust-region", (target,), least, lambda x: x.T @ x, optimum)


def mixture(rng: Generator) -> Example:
    """The most likely mixture of three Gaussians, for 1,000 points in the plane.

    As Hosseini and Sra propose, each point gains a coordinate of 1, and a component is a centred
    Gaussian with the covariance `[[Σ + μμᵀ, μ], [μᵀ, 1]]`. The weights are the softmax of two
    logits and a 0. The optimum is where expectation maximisation ends, from the true labels.
    """
    means = np.array([[-4.0, 1], [0, 0], [2, -1]])
    roots = np.linalg.cholesky(np.array([[[3, 0], [0, 1]], [[1, 1], [1, 3]], np.eye(2) / 2]))
    labels = rng.choice(3, 1000, p=[0.1, 0.6, 0.3])
    points = means[labels] + (roots[labels] @ rng.standard_normal((1000, 2, 1)))[..., 0]
    lifted = np.vstack([points.T, np.ones(1000)])
    axes = _frame(rng.standard_normal((3, 3, 3)))
    x0 = _hermitian(axes * rng.uniform(1, 2, (3, 1, 3)) @ axes.mT), rng.standard_normal(2)

    def cost(x: Any, lifted: Any) -> Any:
        covariances, logits = x
        lower, log_weights = ops.cholesky(covariances), ops.log_softmax(ops.pad(logits, [[0, 1]]))
        white = ops.solve_triangular(lower, ops.stack([lifted] * 3), lower=True)
        offsets = log_weights - ops.sum(ops.log(ops.diagonal(lower, axis1=1, axis2=2)), axis=1)
        return -ops.sum(ops.logsumexp(offsets[:, None] - ops.sum(white**2, axis=1) / 2, axis=0))

    def components(x: Any) -> Any:
        """A row for each, by rising weight: the weight, then the covariance."""
        weights = scipy.special.softmax(np.append(x[1], 0))
        return np.column_stack([weights, x[0].reshape(3, 9)])[np.argsort(weights)]

    least, fitted = _expectation_maximisation(lifted, np.eye(3)[labels].T)
    product = manifolds.SPDAffineInvariant(), manifolds.Euclidean(1)
    method, optimum = "gradient-descent", components(fitted)
    return Example(cost, x0, product, method, (lifted,), least, components, optimum)


EXAMPLES = {
    "closest unit-norm columns": unit_columns,
    "dominant eigenvector": eigenvector,
    "dominant invariant subspace": subspace,
    "dominant complex subspace": complex_subspace,
    "low-rank approximation": low_rank,
    "low-rank PSD approximation": low_rank_psd,
    "linear regression": regression,
    "optimal rotations": rotations,
    "packing on the sphere": packing,
    "PCA": pca,
    "rank-k correlation matrix": correlation,
    "mixture of Gaussians": mixture,
}


def _squares(x: Any) -> Any:
    return ops.sum(ops.square(x))


def _negated_trace(x: Any, a: Any) -> Any:
    return -ops.sum(x * ops.matmul(a, x))


def _unit(x: Any, axis: int) -> Any:
    return x / np.linalg.norm(x, axis=axis, keepdims=True)


def _frame(x: Any) -> Any:
    return np.linalg.qr(x).Q


def _hermitian(a: Any) -> Any:
    return (a + a.conj().mT) / 2


def _gram(x: Any) -> Any:
    """The products of the rows of a matrix, or of the entries of a vector."""
    rows = x.reshape(len(x), -1)
    return rows @ rows.conj().T


def _dominant(a: Any, count: int) -> tuple[float, Any]:
    """The negated sum of the largest eigenvalues, and the projector on their eigenvectors."""
    values, vectors = np.linalg.eigh(a)
    return -values[-count:].sum(), _gram(vectors[:, -count:])


def _expectation_maximisation(lifted: Any, shares: Any) -> tuple[float, tuple[Any, Any]]:
    """The least cost of `mixture` and its point, from each component's share of each sample."""
    change = np.inf
    while change > 1e-12:
        counts = shares.sum(1)
        covariances = (shares / counts[:, None])[:, None] * lifted @ lifted.T
        densities = [scipy.stats.multivariate_normal(cov=c).pdf(lifted.T) for c in covariances]
        joint = counts[:, None] / counts.sum() * densities * (2 * np.pi) ** 1.5
        shares, before = joint / joint.sum(0), shares
        change = np.max(abs(shares - before))
    return -np.log(joint.sum(0)).sum(), (covariances, np.log(counts[:2] / counts[2]))
