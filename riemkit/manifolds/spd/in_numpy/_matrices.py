"""Batched matrix algebra in NumPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


def sym(a: Array) -> Array:
    """The symmetric part."""
    return (a + a.mT) / 2


def diagonal(a: Array) -> Array:
    """The diagonal of each matrix, as a vector."""
    return np.diagonal(a, axis1=-2, axis2=-1)


def flat(a: Array) -> Array:
    """The entries of each matrix, as a vector."""
    return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])


def norm2(a: Array) -> Array:
    """The squared Frobenius norm."""
    return np.vecdot(flat(a), flat(a))


def product_t(a: Array, b: Array) -> Array:
    """`a bᵀ`. For `a aᵀ` NumPy would call a routine that is slower on small matrices."""
    return a @ np.ascontiguousarray(b.mT)


def from_spectrum(values: Array, basis: Array) -> Array:
    """The symmetric matrix with these eigenvalues and eigenvectors."""
    return (basis * values[..., None, :]) @ basis.mT


def funcm(a: Array, function: Callable[[Array], Array]) -> Array:
    """A function of symmetric matrices."""
    values, basis = np.linalg.eigh(a)
    return from_spectrum(function(values), basis)


def invert_lower(lower: Array) -> Array:
    """The inverse of a lower triangular matrix, by way of its transpose, which needs no pivots."""
    return np.ascontiguousarray(np.linalg.inv(lower.mT).mT)


def with_diagonal(a: Array, entries: Array) -> Array:
    """A copy of `a` with another diagonal."""
    a, places = a.copy(), np.arange(a.shape[-1])
    a[..., places, places] = entries
    return a


def log_ratio(a: Array, b: Array, difference: Array) -> Array:
    """`log(a / b)` for positive numbers, with the relative accuracy of `difference = a − b`."""
    return np.copysign(np.log1p(np.abs(difference) / np.minimum(a, b)), difference)
