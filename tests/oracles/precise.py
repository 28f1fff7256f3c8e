"""Matrix algebra on float arrays by SciPy, and on object arrays by mpmath at 80 digits."""

import mpmath
import numpy as np
import scipy.linalg

mpmath.mp.dps = 80

_to_mpf = np.vectorize(lambda t: t if isinstance(t, mpmath.mpf) else mpmath.mpf(float(t)), "O")


def exact(x):
    return _to_mpf(x)


def is_exact(*arrays):
    return any(np.asarray(a).dtype == object for a in arrays)


def entrywise(name, x):
    """The function that NumPy and mpmath both call `name`."""
    return np.vectorize(getattr(mpmath, name), "O")(x) if is_exact(x) else getattr(np, name)(x)


def norm(x):
    return np.sum(x * x) ** 0.5


def sym(a):
    return (a + a.T) / 2


def _array(matrix):
    return np.array(matrix.tolist(), object)


def eigh(a):
    if not is_exact(a):
        return np.linalg.eigh(sym(a))
    values, basis = mpmath.eigsy(mpmath.matrix(sym(a).tolist()))
    return _array(values)[:, 0], _array(basis)


def funcm(a, name):
    values, basis = eigh(a)
    return basis * entrywise(name, values) @ basis.T


def inv(a):
    return _array(mpmath.matrix(a.tolist()) ** -1) if is_exact(a) else np.linalg.inv(a)


def cholesky(a):
    if not is_exact(a):
        return np.linalg.cholesky(sym(a))
    return _array(mpmath.cholesky(mpmath.matrix(sym(a).tolist()), tol=0))


def expm_times(a, x):
    """expm(a) @ x."""
    if not is_exact(a, x):
        return scipy.linalg.expm(a) @ x
    total, term, k = x, x, 0
    while norm(term) > 1e-50:
        k += 1
        term = a @ term / k
        total = total + term
    return total


def orthonormal(x):
    """The polar factor of a matrix that is orthonormal but for rounding."""
    for _ in range(4 if is_exact(x) else 2):
        x = x @ (3 * np.eye(x.shape[1]) - x.T @ x) / 2
    return x


def lyapunov(x, u):
    """The `s` with `s x + x s = u`."""
    eye = np.eye(len(x))
    return (inv(np.kron(x, eye) + np.kron(eye, x)) @ u.ravel()).reshape(x.shape)
