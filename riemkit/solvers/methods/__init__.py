"""The methods of `minimize` and `Solver`, a file for each."""

from typing import Any

from riemkit.solvers.methods._conjugate_gradient import ConjugateGradient
from riemkit.solvers.methods._gradient_descent import GradientDescent
from riemkit.solvers.methods._lbfgs import LBFGS
from riemkit.solvers.methods._method import Method
from riemkit.solvers.methods._nelder_mead import NelderMead
from riemkit.solvers.methods._trust_region import TrustRegion

METHODS: dict[str, Method] = {
    "gradient-descent": GradientDescent(),
    "cg": ConjugateGradient(),
    "lbfgs": LBFGS(),
    "trust-region": TrustRegion(),
    "nelder-mead": NelderMead(),
}


def as_method(method: Any) -> Method:
    """The argument `method`, given as a value or by its name."""
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        raise TypeError(f"`method` must be a value, as in {method.__name__}(); got the class.")
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"Unknown `method` {method!r}. It must be one of {list(METHODS)}, or a value such as "
            "riemkit.solvers.LBFGS(memory=20)."
        )
    return METHODS[method]
