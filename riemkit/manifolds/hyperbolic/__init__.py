"""Hyperbolic space: the Poincaré ball and the hyperboloid."""
