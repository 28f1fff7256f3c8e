"""Keep old pickles loading. A pickle names the module of each class, and modules move."""

import importlib
import sys

# {a module that holds these classes now: the modules of earlier releases that defined them}
_MOVED = {
    "riemkit.manifolds": (
        "_cholesky _doubly_stochastic _grassmannian _hyperboloid _mean _poincare _simplex "
        "_spd_affine_invariant _spd_bures_wasserstein _spd_log_cholesky _spd_log_euclidean "
        "_special_euclidean _special_orthogonal _stiefel"
    ),
    "riemkit.optimizers": "_adadelta _adagrad _adam _lars _novograd _rmsprop _rule _sgd",
    "riemkit.layers": "_hyperbolic",
    "riemkit.numerics": "_symmetric",
    "riemkit.variable": "_stock",
}


def register_old_modules() -> None:
    """Make each old module's name stand for the package that exports its classes."""
    for package, modules in _MOVED.items():
        for module in modules.split():
            sys.modules[f"{package}.{module}"] = importlib.import_module(package)
