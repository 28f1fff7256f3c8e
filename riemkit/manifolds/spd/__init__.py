"""Symmetric positive definite matrices under four metrics, and their Cholesky factors."""
