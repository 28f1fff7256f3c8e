"""Constraints beside the manifold, by an augmented Lagrangian."""
