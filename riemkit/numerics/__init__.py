"""Numerical building blocks that know no manifold. The matrix functions are public."""

from riemkit.numerics._symmetric import sym_expm, sym_funcm, sym_logm, sym_sqrtm

__all__ = ["sym_expm", "sym_funcm", "sym_logm", "sym_sqrtm"]
