"""Matrices of a fixed low rank, held as their factors."""
