"""Probability vectors and doubly stochastic matrices, under the Fisher metric."""
