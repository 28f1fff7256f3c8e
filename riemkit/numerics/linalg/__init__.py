"""Factorisations, matrix functions and Krylov solvers."""
