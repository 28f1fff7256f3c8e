"""The methods of `minimize`, a file for each, by the names that select them."""

from typing import Any

from riemkit.solvers._method import Method
from riemkit.solvers.methods._conjugate_gradient import ConjugateGradient
from riemkit.solvers.methods._gradient_descent import GradientDescent
from riemkit.solvers.methods._lbfgs import LBFGS
from riemkit.solvers.methods._trust_region import TrustRegion

METHODS: dict[str, Method[Any]] = {
    "gradient-descent": GradientDescent(),
    "cg": ConjugateGradient(),
    "lbfgs": LBFGS(),
    "trust-region": TrustRegion(),
}
