"""Matrices with orthonormal columns: the Stiefel manifold and the Grassmannian."""
