"""Siegel space, as the symplectic matrices among the positive definite ones."""

import numpy as np

from riemkit import manifolds
from tests.oracles import spd
from tests.oracles.elementary import Flat
from tests.oracles.geometry import Geometry
from tests.oracles.precise import funcm, inv, sym

CONE = spd.AffineInvariant()


def each_part(function, *pairs):
    return np.stack([function(*(z[..., i] for z in pairs)) for i in (0, 1)], -1)


class Siegel(Flat):
    reach = 0.9

    def point(self, rng, shape):
        return np.stack([sym(rng.standard_normal(shape[:2])) / 2, CONE.point(rng, shape)], -1)

    def is_point(self, x, tolerance):
        is_symmetric = np.isfinite(x).all() and np.array_equal(x[..., 0], x[..., 0].T)
        return is_symmetric and CONE.is_point(x[..., 1], tolerance)

    def proju(self, x, u):
        return each_part(sym, u)

    def inner(self, x, u, v):
        return each_part(lambda a, b: CONE.inner(x[..., 1], a, b), u, v).sum()

    def rgrad(self, x, g):
        return each_part(lambda a: CONE.rgrad(x[..., 1], a), g)

    def tangent(self, rng, x, length=1.0):
        root = funcm(x[..., 1], "sqrt")
        u = each_part(lambda a: sym(root @ a @ root), rng.standard_normal(x.shape))
        return u * length / np.sqrt(self.inner(x, u, u))

    def retr(self, x, u):
        u = u * 8 / max(8, np.sqrt(self.inner(x, u, u)))
        return np.stack([x[..., 0] + u[..., 0], CONE.retr(x[..., 1], u[..., 1])], -1)

    def transp(self, x, y, v):
        return each_part(lambda a: CONE.transp(x[..., 1], y[..., 1], a), v)

    def embed(self, x):
        real, imag = x[..., 0], x[..., 1]
        return np.block(
            [[imag + real @ inv(imag) @ real, real @ inv(imag)], [inv(imag) @ real, inv(imag)]]
        )

    def push(self, x, u):
        """The derivative of `embed`."""
        real, lower = x[..., 0], inv(x[..., 1])
        change = -lower @ u[..., 1] @ lower
        corner = u[..., 0] @ lower + real @ change
        top = u[..., 1] + corner @ real + real @ lower @ u[..., 0]
        return np.block([[top, corner], [corner.T, change]])

    def exp(self, x, u):
        n, end = len(x), CONE.exp(self.embed(x), self.push(x, u))
        imag = inv(end[n:, n:])
        return np.stack([sym(end[:n, n:] @ imag), sym(imag)], -1)

    def ptransp(self, x, u, v):
        n, y = len(x), self.exp(x, u)
        moved = CONE.ptransp(self.embed(x), self.push(x, u), self.push(x, v))
        real = (moved[:n, n:] - y[..., 0] @ moved[n:, n:]) @ y[..., 1]
        return np.stack([sym(real), sym(-y[..., 1] @ moved[n:, n:] @ y[..., 1])], -1)

    def exact_dist(self, x, y):
        return CONE.exact_dist(self.embed(x), self.embed(y)) / 2**0.5


ROWS = [Geometry(manifolds.Siegel(), Siegel(), ((3, 3, 2), (1, 1, 2)))]
