"""Probability distributions on manifolds, with densities and differentiable samples."""

from riemkit.distributions._von_mises_fisher import VonMisesFisher
from riemkit.distributions._wrapped_normal import WrappedNormal

__all__ = ["VonMisesFisher", "WrappedNormal"]
