"""Solve single problems, batches and a preconditioned problem by each method, beside Pymanopt."""

import functools
from collections.abc import Callable

import numpy as np
import solver_problems as problems
from pymanopt import optimizers
from solver_race import Case, main

# Pymanopt has no L-BFGS, so its conjugate gradients stand in.
PEERS = {
    "gradient-descent": optimizers.SteepestDescent,
    "cg": optimizers.ConjugateGradient,
    "lbfgs": optimizers.ConjugateGradient,
    "trust-region": optimizers.TrustRegions,
}
ITERATION_RATIO, PCA_SPEED, BATCH_SPEED = 1.5, 1, 20  # The targets.
# Each problem, with the least speed beside Pymanopt's, and the methods.
PROBLEMS = {
    "digits PCA": (problems.digits_pca, PCA_SPEED, [*PEERS]),
    "Brockett": (problems.brockett, 0, [*PEERS]),
    "eigenvectors": (problems.eigenvectors, BATCH_SPEED, [*PEERS]),
    "alignments": (problems.alignments, BATCH_SPEED, [*PEERS]),
    # Pymanopt's steepest descent takes no preconditioner.
    "Laplacian": (problems.laplacian, 0, ["cg", "lbfgs", "trust-region"]),
}


def case(
    make: Callable[[np.random.Generator], problems.Problem], method: str, speed: float
) -> Case:
    ratio = ITERATION_RATIO if method in ("cg", "trust-region") else np.inf
    return Case(make(np.random.default_rng(0)), method, PEERS[method], speed, ratio)


CASES = {
    f"{name}, {method}": functools.partial(case, make, method, speed)
    for name, (make, speed, methods) in PROBLEMS.items()
    for method in methods
}

if __name__ == "__main__":
    main(__doc__, CASES)
