"""Sparse Cholesky factorisations, from two libraries. Each keeps its ordering and its pattern.

Intel's PARDISO is supernodal, which a graph with much fill needs, but exists only for x86-64.
QDLDL runs everywhere. Their orderings eliminate landmarks before cameras, and so form the Schur
complement.
"""

import importlib.util
from typing import Any, Protocol

import numpy as np

from riemkit.solvers.lsq.problem._vectors import Array

HAS_PARDISO = importlib.util.find_spec("pymklpardiso") is not None
_ORDERING, _NESTED_DISSECTION = 1, 2  # An entry of PARDISO's `iparm`, and its value for METIS.


class Cholesky(Protocol):
    """Factorises matrices of one pattern: an upper triangle, with its diagonal, in CSR form."""

    def factorize(self, values: Array) -> bool:
        """Factorise the matrix with these entries. Returns whether it is positive definite."""

    def solve(self, b: Array) -> Array:
        """The last matrix's inverse, times a vector."""


class Pardiso:
    def __init__(self, indptr: Array, indices: Array) -> None:
        # The package's Python wrapper of this class checks each row in a loop, which takes as long
        # as three factorisations. That is why `pyproject.toml` pins its version.
        from pymklpardiso._mkl_pardiso import MTYPE_REAL_SYM_POSDEF, PardisoSolver

        self._solver, self._is_analysed = PardisoSolver(MTYPE_REAL_SYM_POSDEF, 0), False
        # Its minimum degree is slow where one point is in very many rows, as a camera is, and on
        # a large mesh leaves up to twice the work. Elsewhere it is the quicker.
        degrees = np.diff(indptr) + np.bincount(indices)
        if len(degrees) > 2**15 or degrees.max() > 2**9:
            self._solver.set_iparm(_ORDERING, _NESTED_DISSECTION)
        self._solver.set_pattern(ia=indptr, ja=indices, n=len(degrees))

    def factorize(self, values: Array) -> bool:
        try:
            (self._solver.refactor_values if self._is_analysed else self._solver.factor)(values)
        except RuntimeError as error:
            if "zero pivot" not in str(error):
                raise
            return False
        self._is_analysed = True
        return True

    def solve(self, b: Array) -> Array:
        return self._solver.solve(b)


class Qdldl:
    def __init__(self, indptr: Array, indices: Array) -> None:
        from scipy import sparse

        places, size = np.arange(len(indices), dtype=float), len(indptr) - 1
        self._matrix = sparse.csr_array((places, indices, indptr), (size, size)).tocsc()
        self._order = self._matrix.data.astype(np.intp)
        self._solver: Any = None

    def factorize(self, values: Array) -> bool:
        import qdldl

        self._matrix.data = values[self._order]
        if self._solver is not None:
            self._solver.update(self._matrix, upper=True)  # It does not report a pivot of 0.
        else:
            try:
                self._solver = qdldl.Solver(self._matrix, upper=True)
            except RuntimeError:
                return False
        return bool((self._solver.factors()[1] > 0).all())

    def solve(self, b: Array) -> Array:
        return self._solver.solve(b)


def make_cholesky(indptr: Array, indices: Array) -> Cholesky:
    """The factorisation for the pattern with these CSR arrays."""
    return (Pardiso if HAS_PARDISO else Qdldl)(indptr, indices)
