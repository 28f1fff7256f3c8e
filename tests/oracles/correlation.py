"""Correlation matrices, with the derivatives of their chart taken by complex steps."""

import numpy as np

from riemkit import manifolds
from tests.oracles import spd
from tests.oracles.geometry import Geometry
from tests.oracles.precise import cholesky, inv, is_exact, sym


def standardized(x):
    scales = np.diag(x) ** -0.5
    return sym(x * scales * scales[:, None]) * (1 - np.eye(len(x))) + np.eye(len(x))


class Correlation(spd.Charted):
    def point(self, rng, shape):
        return standardized(super().point(rng, shape))

    def is_point(self, x, tolerance):
        return (np.diag(x) == 1).all() and super().is_point(x, tolerance)

    def proju(self, x, u):
        return sym(u) * (1 - np.eye(len(x)))

    def tangent(self, rng, x, length=1.0):
        u = self.proju(x, rng.standard_normal(x.shape))
        return u * length / np.sqrt(self.inner(x, u, u))

    def chart(self, x):
        factor = cholesky(x)
        return np.tril(factor / np.diag(factor)[:, None], -1)

    def unchart(self, s):
        scaled = s + np.eye(len(s))
        return standardized(scaled @ scaled.T)

    def pull(self, x, w):
        return self.unchart(self.chart(x) + 1e-100j * w).imag * 1e100

    def push(self, x, u):
        if is_exact(x):
            return super().push(x, u)
        factor = spd.complex_step_cholesky(x, u)
        return np.tril(factor / np.diag(factor)[:, None], -1).imag * 1e100

    def retr(self, x, u):
        inverse = inv(self.chart(x) + np.eye(len(x)))
        change = inverse @ self.push(x, u) @ inverse
        size2 = sum(a @ a / (b @ b) for a, b in zip(change, inverse, strict=True))
        return self.exp(x, u / max(size2, 1) ** 0.5)

    def rgrad(self, x, g):
        eye = np.eye(len(x))
        basis = [self.pull(x, np.outer(eye[i], eye[j])) for i, j in np.argwhere(np.tril(1 - eye))]
        return sum(np.sum(g * u) * u for u in basis)


ROWS = [Geometry(manifolds.Correlation(), Correlation(), ((4, 4), (2, 2)))]
