"""Functions of symmetric matrices, whose derivatives are right at repeated eigenvalues.

The rest of this package is private: numerical building blocks that know no manifold.
"""

from riemkit.numerics.linalg._matrix_functions import sym_expm, sym_funcm, sym_logm, sym_sqrtm

__all__ = ["sym_expm", "sym_funcm", "sym_logm", "sym_sqrtm"]
