"""Keras layers whose weights lie on manifolds."""

from riemkit.layers._embedding import ManifoldEmbedding

__all__ = ["ManifoldEmbedding"]
