"""Positive definite matrices, by the textbook formulas with their square roots and inverses."""

import numpy as np
import scipy.integrate
import scipy.linalg

from tests.oracles.elementary import Flat
from tests.oracles.precise import (
    cholesky,
    eigh,
    entrywise,
    funcm,
    inv,
    is_exact,
    lyapunov,
    norm,
    orthonormal,
    sym,
)


class SPD(Flat):
    reach = 0.9

    def with_eigenvalues(self, rng, values):
        basis = np.linalg.qr(rng.standard_normal((len(values),) * 2))[0]
        return sym(basis * values @ basis.T)

    def point(self, rng, shape):
        return self.with_eigenvalues(rng, np.exp(rng.uniform(-1, 0.5, shape[0])))

    def is_point(self, x, tolerance):
        scales = np.abs(np.diag(x)) ** -0.5
        return np.array_equal(x, x.T) and np.linalg.eigvalsh(x * scales * scales[:, None])[0] > 0

    def proju(self, x, u):
        return sym(u)

    def rgrad(self, x, g):
        """From the metric alone."""
        basis = [sym(np.outer(*np.eye(len(x))[[i, j]])) for i, j in np.argwhere(np.tri(len(x)))]
        gram = [[self.inner(x, a, b) for a in basis] for b in basis]
        return np.tensordot(np.linalg.solve(gram, [np.sum(g * a) for a in basis]), basis, 1)

    def retr(self, x, u):
        return self.exp(x, u)

    def tangent(self, rng, x, length=1.0):
        root = funcm(x, "sqrt")  # So that no direction is much longer than another in any metric.
        u = sym(root @ rng.standard_normal(x.shape) @ root)
        return u * length / np.sqrt(self.inner(x, u, u))


class AffineInvariant(SPD):
    def inner(self, x, u, v):
        return np.trace(inv(x) @ u @ inv(x) @ v)

    def rgrad(self, x, g):
        return x @ sym(g) @ x

    def retr(self, x, u):
        step = u @ inv(x) / max(8, np.sqrt(self.inner(x, u, u)))
        return sym(np.linalg.matrix_power(np.eye(len(x)) + step + step @ step / 2, 8) @ x)

    def transp(self, x, y, v):
        carry = cholesky(y) @ inv(cholesky(x))
        return sym(carry @ v @ carry.T)

    def exp(self, x, u):
        root = funcm(x, "sqrt")
        return sym(root @ funcm(inv(root) @ u @ inv(root), "exp") @ root)

    def ptransp(self, x, u, v):
        carry = scipy.linalg.expm(u @ inv(x) / 2)
        return sym(carry @ v @ carry.T)

    def exact_dist(self, x, y):
        whiten = inv(cholesky(x))
        return norm(entrywise("log", eigh(whiten @ y @ whiten.T)[0]))


class Charted(SPD):
    """A subclass has `chart`, its inverse `unchart`, and the derivative `pull` of that."""

    def push(self, x, u):
        """For mpmath numbers."""
        return (self.chart(x + 1e-25 * u) - self.chart(x)) / 1e-25

    def inner(self, x, u, v):
        return np.sum(self.push(x, u) * self.push(x, v))

    def transp(self, x, y, v):
        return sym(self.pull(y, self.push(x, v)))

    def exp(self, x, u):
        return sym(self.unchart(self.chart(x) + self.push(x, u)))

    def ptransp(self, x, u, v):
        return self.transp(x, self.exp(x, u), v)

    def exact_dist(self, x, y):
        return norm(self.chart(x) - self.chart(y))


class LogEuclidean(Charted):
    def chart(self, x):
        return funcm(x, "log")

    def unchart(self, s):
        return funcm(s, "exp")

    def weigh(self, x, a, power):
        """A power of the derivative of `unchart`, which is ∫ xᵗ a x¹⁻ᵗ dt, by Gauss's rule."""
        (values, basis), (nodes, weights) = eigh(x), _GAUSS
        powers, basis = values ** ((1 + nodes[:, None]) / 2), orthonormal(basis)
        means = powers.T * weights / weights.sum() @ powers[::-1]
        return basis @ (basis.T @ a @ basis * means**power) @ basis.T

    def pull(self, x, w):
        return self.weigh(x, w, 1)

    def push(self, x, u):
        return super().push(x, u) if is_exact(x) else self.weigh(x, u, -1)

    def rgrad(self, x, g):
        return self.pull(x, self.pull(x, sym(g)))


_GAUSS = np.polynomial.legendre.leggauss(20)


def complex_step_cholesky(x, u):
    """Cholesky's own recurrence, whose imaginary part is 1e-100 of the derivative along `u`."""
    rest, factor = x + 1e-100j * u, np.zeros(x.shape, complex)
    for j in range(len(x)):
        factor[j:, j] = rest[j:, j] / np.sqrt(rest[j, j])
        rest = rest - np.outer(factor[:, j], factor[:, j])
    return factor


class LogCholesky(Charted):
    def chart(self, x):
        factor = cholesky(x)
        return np.tril(factor, -1) + np.diag(entrywise("log", np.diag(factor)))

    def unchart(self, s):
        factor = np.tril(s, -1) + np.diag(entrywise("exp", np.diag(s)))
        return factor @ factor.T

    def pull(self, x, w):
        factor = cholesky(x)
        return 2 * sym((np.tril(w, -1) + np.diag(np.diag(w * factor))) @ factor.T)

    def push(self, x, u):
        if is_exact(x):
            return super().push(x, u)
        factor = complex_step_cholesky(x, u)
        return (np.tril(factor, -1) + np.diag(np.log(np.diag(factor)))).imag * 1e100


class BuresWasserstein(SPD):
    reach = 0.25  # Short of the boundary.

    def inner(self, x, u, v):
        return np.sum(lyapunov(x, u) * v) / 2

    def transp(self, x, y, v):
        return 2 * sym(lyapunov(x, v) @ funcm(x, "sqrt") @ funcm(y, "sqrt"))

    def limited(self, x, u, v):
        values, basis = np.linalg.eigh(lyapunov(x, u))
        damping = basis / np.maximum(1, np.maximum(values, -2 * values)) @ basis.T
        step, momentum = damping @ lyapunov(x, u), damping @ lyapunov(x, v) @ damping
        return 2 * sym(step @ x), 2 * sym(momentum @ x)

    def exp(self, x, u):
        stretch = np.eye(len(x)) + lyapunov(x, u)
        return sym(stretch @ x @ stretch)

    def ptransp(self, x, u, v):
        """SciPy's solution of `v' = a x b + b x a`, where `x' = a x + x a` and `v = b x + x b`."""
        rate = lyapunov(x, u)

        def change(t, v):
            stretch = np.eye(len(x)) + t * rate
            here, a = stretch @ x @ stretch, np.linalg.solve(stretch, rate)
            b = scipy.linalg.solve_continuous_lyapunov(here, v.reshape(x.shape))
            return 2 * sym(a @ here @ b).ravel()

        atol = 1e-15 * np.abs(v).max() + 1e-300
        options = {"method": "DOP853", "rtol": 3e-14, "atol": atol, "max_step": 0.1}
        end = scipy.integrate.solve_ivp(change, (0, 1), v.ravel(), **options).y[:, -1]
        return sym(end.reshape(x.shape))

    def exact_dist(self, x, y):
        factor = cholesky(x)
        fidelity = entrywise("sqrt", eigh(factor.T @ y @ factor)[0]).sum()
        return abs(np.trace(x + y) - 2 * fidelity) ** 0.5
