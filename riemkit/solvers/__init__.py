"""Minimise one function or a sum of squares to high accuracy, and check derivatives."""

from riemkit.solvers._checks import Check, check_gradient, check_hessian, check_retraction
from riemkit.solvers._control import select
from riemkit.solvers._minimize import minimize
from riemkit.solvers._objective import Objective, Point, Trial
from riemkit.solvers._result import Result
from riemkit.solvers._solver import Solver
from riemkit.solvers.implicit._solution import Solution
from riemkit.solvers.lsq._covariance import marginal_covariance
from riemkit.solvers.lsq._least_squares import least_squares
from riemkit.solvers.lsq.problem._residuals import Residuals
from riemkit.solvers.methods._conjugate_gradient import ConjugateGradient
from riemkit.solvers.methods._gradient_descent import GradientDescent
from riemkit.solvers.methods._lbfgs import LBFGS
from riemkit.solvers.methods._line_search import line_search
from riemkit.solvers.methods._method import Method, Step
from riemkit.solvers.methods._nelder_mead import NelderMead
from riemkit.solvers.methods._trust_region import TrustRegion

__all__ = [
    "LBFGS",
    "Check",
    "ConjugateGradient",
    "GradientDescent",
    "Method",
    "NelderMead",
    "Objective",
    "Point",
    "Residuals",
    "Result",
    "Solution",
    "Solver",
    "Step",
    "Trial",
    "TrustRegion",
    "check_gradient",
    "check_hessian",
    "check_retraction",
    "least_squares",
    "line_search",
    "marginal_covariance",
    "minimize",
    "select",
]
