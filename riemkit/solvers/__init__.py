"""Minimise one smooth function to high accuracy, and check derivatives."""

from riemkit.solvers._checks import Check, check_gradient, check_retraction
from riemkit.solvers._minimize import minimize
from riemkit.solvers._result import Result

__all__ = ["Check", "Result", "check_gradient", "check_retraction", "minimize"]
