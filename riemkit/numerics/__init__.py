"""Numerical building blocks that know no manifold. None of them is public."""

__all__: list[str] = []
