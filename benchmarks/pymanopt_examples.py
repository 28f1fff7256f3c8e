"""Solve the problems of Pymanopt's twelve examples with both libraries.

`examples/pymanopt_problems.py` poses them for riemkit. Here each gets Pymanopt's manifold and
optimizer, and derivatives by hand in NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pymanopt_problems as problems
import scipy.special
from pymanopt import manifolds, optimizers
from solver_problems import Peer, Problem, by_hand, linear, quadratic
from solver_race import Case, main


def unit_columns(x0: Any, target: Any) -> Peer:
    def cost(x: Any) -> Any:
        return _squares(x - target) / 2

    return Peer(by_hand(manifolds.Oblique(*x0.shape), cost, lambda x: x - target), x0)


def dominant(manifold: Any, x0: Any, a: Any) -> Peer:
    return Peer(quadratic(manifold(*x0.shape), -a), x0)


def low_rank(x0: Any, target: Any) -> Peer:
    """Pymanopt's point is a singular value decomposition."""
    rows, rank = len(target), x0.shape[1]

    def cost(u: Any, s: Any, vt: Any) -> Any:
        return _squares(u * s @ vt - target)

    def grad(u: Any, s: Any, vt: Any) -> Any:
        twice = 2 * (u * s @ vt - target)
        right = twice @ vt.T
        return right * s, np.sum(u * right, axis=0), (u * s).T @ twice

    u, s, vt = np.linalg.svd(x0[:rows] @ x0[rows:].T)
    manifold = manifolds.FixedRankEmbedded(*target.shape, rank)
    return Peer(by_hand(manifold, cost, grad), (u[:, :rank], s[:rank], vt[:rank]))


def gram_fit(target: Any) -> tuple[Any, Any, Any]:
    """`|y yᵀ − target|²` and its derivatives, which form no matrix of the target's size."""

    def hessp(y: Any, u: Any) -> Any:
        return 4 * (u @ (y.T @ y) + y @ (u.T @ y + y.T @ u) - target @ u)

    return lambda y: _squares(y @ y.T - target), lambda y: 4 * (y @ (y.T @ y) - target @ y), hessp


def low_rank_psd(x0: Any, target: Any) -> Peer:
    return Peer(by_hand(manifolds.PSDFixedRank(*x0.shape), *gram_fit(target)), x0)


def regression(x0: Any, inputs: Any, outputs: Any) -> Peer:
    problem = by_hand(
        manifolds.Euclidean(*x0.shape),
        lambda x: _squares(inputs @ x - outputs),
        lambda x: 2 * (inputs @ x - outputs) @ inputs,
        lambda x, u: 2 * (inputs @ u) @ inputs,
    )
    return Peer(problem, x0)


def rotations(x0: Any, products: Any) -> Peer:
    return Peer(linear(manifolds.SpecialOrthogonalGroup(3, k=len(x0)), -products), x0)


def packing(x0: Any, pairs: Any) -> Peer:
    def scaled_cosines(x: Any) -> Any:
        return (x @ x.T).take(pairs) / problems.SMOOTHING

    def cost(x: Any) -> Any:
        return problems.SMOOTHING * _logsumexp(scaled_cosines(x))

    def grad(x: Any) -> Any:
        weights = np.zeros((len(x), len(x)))
        weights.put(pairs, scipy.special.softmax(scaled_cosines(x)))
        return (weights + weights.T) @ x

    return Peer(by_hand(manifolds.Elliptope(*x0.shape), cost, grad), x0)


def pca(x0: Any, samples: Any) -> Peer:
    """On frames, the squared residual is the whole sum of squares less the part that is kept."""
    scatter = samples.T @ samples
    problem = by_hand(
        manifolds.Stiefel(*x0.shape),
        lambda x: _squares(samples @ x @ x.T - samples),
        lambda x: -2 * scatter @ x,
        lambda x, u: -2 * scatter @ u,
    )
    return Peer(problem, x0)


def correlation(x0: Any, target: Any) -> Peer:
    cost, grad, hessp = gram_fit(target)
    problem = by_hand(
        manifolds.Oblique(*x0.shape),
        lambda x: cost(x.T) / 4,
        lambda x: grad(x.T).T / 4,
        lambda x, u: hessp(x.T, u.T).T / 4,
    )
    return Peer(problem, x0)


def mixture(x0: Any, lifted: Any) -> Peer:
    def terms(covariances: Any, logits: Any) -> tuple[Any, Any, Any, Any]:
        """The weights, the inverses, their products with the samples, and the log-densities."""
        weights, inverses = scipy.special.softmax(np.append(logits, 0)), np.linalg.inv(covariances)
        solved, offsets = inverses @ lifted, np.log(weights) - np.linalg.slogdet(covariances)[1] / 2
        return weights, inverses, solved, offsets[:, None] - np.sum(lifted * solved, axis=1) / 2

    def cost(covariances: Any, logits: Any) -> Any:
        return -_logsumexp(terms(covariances, logits)[-1]).sum()

    def grad(covariances: Any, logits: Any) -> Any:
        weights, inverses, solved, logs = terms(covariances, logits)
        shares = scipy.special.softmax(logs, axis=0)
        counts = shares.sum(1)
        scatter = shares[:, None] * solved @ solved.mT
        return (counts[:, None, None] * inverses - scatter) / 2, (counts.sum() * weights - counts)[
            :2
        ]

    parts = [manifolds.SymmetricPositiveDefinite(3, k=3), manifolds.Euclidean(2)]
    return Peer(by_hand(manifolds.Product(parts), cost, grad), list(x0))


def _squares(x: Any) -> Any:
    return np.vdot(x, x)


def _logsumexp(x: Any) -> Any:
    """Along the first axis. At these sizes SciPy's is several times as slow."""
    peak = x.max(0)
    return peak + np.log(np.exp(x - peak).sum(0))


DESCENT, TRUST = optimizers.SteepestDescent, optimizers.TrustRegions
CG = optimizers.ConjugateGradient
PEERS: dict[Any, tuple[Callable[..., Peer], Any]] = {
    problems.unit_columns: (unit_columns, functools.partial(CG, "FletcherReeves")),
    problems.eigenvector: (functools.partial(dominant, manifolds.Sphere), DESCENT),
    problems.subspace: (functools.partial(dominant, manifolds.Grassmann), TRUST),
    problems.complex_subspace: (functools.partial(dominant, manifolds.ComplexGrassmann), TRUST),
    problems.low_rank: (low_rank, functools.partial(CG, "PolakRibiere")),
    problems.low_rank_psd: (low_rank_psd, TRUST),
    problems.regression: (regression, TRUST),
    problems.rotations: (rotations, DESCENT),
    problems.packing: (packing, CG),
    problems.pca: (pca, TRUST),
    problems.correlation: (correlation, TRUST),
    problems.mixture: (mixture, DESCENT),
}


def case(make: Callable[[np.random.Generator], problems.Example]) -> Case:
    cost, x0, manifold, method, args, least, *_ = make(np.random.default_rng(0))
    pose, optimizer = PEERS[make]
    # Pymanopt's default, which its line search cannot reach in the mixture's cost of about 2,000.
    tol = 1e-4 if make is problems.mixture else 1e-6
    problem = Problem(cost, x0, manifold, [pose(x0, *args)], least, tol, {"args": args})
    return Case(problem, method, optimizer)


CASES = {name: functools.partial(case, make) for name, make in problems.EXAMPLES.items()}

if __name__ == "__main__":
    main(__doc__, CASES)
