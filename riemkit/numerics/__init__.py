"""Complex numbers as real pairs, and functions of symmetric matrices with right derivatives.

The rest of this package is private: numerical building blocks that know no manifold.
"""

from riemkit.numerics._complex import as_complex, as_real
from riemkit.numerics.linalg._matrix_functions import sym_expm, sym_funcm, sym_logm, sym_sqrtm

__all__ = ["as_complex", "as_real", "sym_expm", "sym_funcm", "sym_logm", "sym_sqrtm"]
