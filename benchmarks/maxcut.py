"""The max-cut relaxation of a large sparse graph by trust regions, beside Pymanopt.

Both get the same NumPy and SciPy functions and the same start, and stop at the same gradient norm.
The time of riemkit is that of its first call in the process, with its tests for a minimum.
"""

import argparse
import collections
import time
from typing import Any

import keras
import numpy as np
import pymanopt
import scipy.sparse
from choices import BACKENDS, ran_on_each_backend
from solver_problems import by_hand, configure

import riemkit
from riemkit.manifolds import Sphere

TOL = 1e-6


def random_graph(nodes: int, degree: int, rng: np.random.Generator) -> Any:
    """The adjacency matrix of a graph whose edges join nodes drawn uniformly."""
    ends = rng.integers(nodes, size=(2, nodes * degree // 2))
    ends = ends[:, ends[0] != ends[1]]
    edges = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes))
    return ((edges + edges.T) > 0).astype("float64")


def compare(nodes: int, degree: int, rank: int) -> None:
    """Minimise `tr(YᵀAY) / 4` over unit rows. Half the edges less that is the relaxed cut."""
    rng, calls = np.random.default_rng(0), collections.Counter[str]()
    adjacency, start = random_graph(nodes, degree, rng), rng.standard_normal((nodes, rank))
    start /= np.linalg.norm(start, axis=1, keepdims=True)

    def cost(y: Any) -> Any:
        return np.sum(y * (adjacency @ y)) / 4

    def grad(y: Any) -> Any:
        calls["grad"] += 1
        return adjacency @ y / 2

    def hessp(_: Any, u: Any) -> Any:
        calls["hessp"] += 1
        return adjacency @ u / 2

    def with_riemkit() -> tuple[float, int, bool]:
        found = riemkit.minimize(cost, start, Sphere(), "trust-region", TOL, grad=grad, hessp=hessp)
        return found.cost, found.iterations, found.converged

    def with_pymanopt() -> tuple[float, int, bool]:
        manifold = pymanopt.manifolds.Oblique(rank, nodes)  # Its points have unit columns.
        problem = by_hand(
            manifold, lambda x: cost(x.T), lambda x: grad(x.T).T, lambda x, u: hessp(x.T, u.T).T
        )
        solver = pymanopt.optimizers.TrustRegions(min_gradient_norm=TOL, verbosity=0)
        found = solver.run(problem, initial_point=start.T)
        return found.cost, found.iterations, found.gradient_norm <= TOL

    print(f"\n{keras.backend.backend()}: {nodes} nodes, {adjacency.nnz // 2} edges, rank {rank}")
    seconds, cuts = [], []
    for name, solve in (("riemkit", with_riemkit), ("Pymanopt", with_pymanopt)):
        calls.clear()
        began = time.perf_counter()
        least, iterations, converged = solve()
        seconds.append(time.perf_counter() - began)
        cuts.append(adjacency.nnz / 4 - least)
        print(
            f"  {name:9}{seconds[-1]:7.1f} s, relaxed cut {cuts[-1]:.6f}, {iterations} iterations, "
            f"{calls['hessp']} Hessian products, {calls['grad']} gradients"
            + ", NOT CONVERGED"
            * (not converged),
            flush=True,
        )
    print(f"  {seconds[1] / seconds[0]:.2f} times as fast" + "  MISSED" * (seconds[0] > seconds[1]))
    if cuts[0] < cuts[1] * (1 - 1e-5):  # At a low rank there are local minima, close in value.
        raise SystemExit("riemkit has ended at a worse point than Pymanopt.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=10_000)
    add("--degree", type=int, default=10, help="the mean number of a node's neighbours")
    add("--rank", type=int, default=10, help="the number of columns of the factor")
    add("--backend", choices=BACKENDS, action="append")
    add("--here", action="store_true", help="run on KERAS_BACKEND alone")
    arguments = parser.parse_args()
    if ran_on_each_backend(arguments):
        return
    configure()
    compare(arguments.nodes, arguments.degree, arguments.rank)


if __name__ == "__main__":
    main()
