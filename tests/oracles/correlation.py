"""Correlation matrices, with each row of the Cholesky factor on a hyperboloid."""

import numpy as np

from riemkit import manifolds
from tests.oracles import spd
from tests.oracles.geometry import Geometry
from tests.oracles.precise import cholesky, entrywise, inv, norm, sym


def standardized(x):
    scales = np.diag(x) ** -0.5
    return sym(x * scales * scales[:, None]) * (1 - np.eye(len(x))) + np.eye(len(x))


class Correlation(spd.SPD):
    """A row `(a, h)` of the factor is the point `(a, 1) / h`, whose time is on the diagonal."""

    def point(self, rng, shape):
        return standardized(super().point(rng, shape))

    def is_point(self, x, tolerance):
        return (np.diag(x) == 1).all() and super().is_point(x, tolerance)

    def proju(self, x, u):
        return sym(u) * (1 - np.eye(len(x)))

    def tangent(self, rng, x, length=1.0):
        u = self.proju(x, rng.standard_normal(x.shape))
        return u * length / np.sqrt(self.inner(x, u, u))

    def lorentz(self, a, b):
        return np.sum(a * b * (1 - 2 * np.eye(len(a))), axis=1, keepdims=True)

    def lift(self, x):
        factor = cholesky(x)
        return (np.tril(factor, -1) + np.eye(len(x))) / np.diag(factor)[:, None]

    def push(self, x, u):
        factor = cholesky(x)
        whitened = inv(factor) @ u @ inv(factor).T
        change = factor @ (np.tril(whitened) - np.diag(np.diag(whitened)) / 2)
        rates = np.tril(change, -1) - self.lift(x) * np.diag(change)[:, None]
        return rates / np.diag(factor)[:, None]

    def factor(self, p):
        return (np.tril(p, -1) + np.eye(len(p))) / np.diag(p)[:, None]

    def inner(self, x, u, v):
        return self.lorentz(self.push(x, u), self.push(x, v)).sum()

    def rgrad(self, x, g):
        eye = np.eye(len(x))
        basis = [sym(np.outer(eye[i], eye[j])) for i, j in np.argwhere(np.tril(1 - eye))]
        pushed = [self.push(x, a) for a in basis]
        gram = [[self.lorentz(a, b).sum() for a in pushed] for b in pushed]
        return np.tensordot(np.linalg.solve(gram, [np.sum(g * a) for a in basis]), basis, 1)

    def exp(self, x, u):
        w = self.push(x, u)
        size = abs(self.lorentz(w, w)) ** 0.5 + 1e-100
        end = entrywise("cosh", size) * self.lift(x) + entrywise("sinh", size) / size * w
        return standardized(self.factor(end) @ self.factor(end).T)

    def transp(self, x, y, v):
        p, q, w = self.lift(x), self.lift(y), self.push(x, v)
        w = w + self.lorentz(q, w) / (1 - self.lorentz(p, q)) * (p + q)
        change = (np.tril(w, -1) - self.factor(q) * np.diag(w)[:, None]) / np.diag(q)[:, None]
        return 2 * self.proju(y, change @ self.factor(q).T)

    def ptransp(self, x, u, v):
        return self.transp(x, self.exp(x, u), v)

    def exact_dist(self, x, y):
        cosh = np.maximum(-self.lorentz(self.lift(x), self.lift(y)), 1)
        return norm(entrywise("acosh", cosh))


ROWS = [Geometry(manifolds.Correlation(), Correlation(), ((4, 4), (2, 2)))]
