"""Geometries of complex numbers, which are stored as real pairs."""
