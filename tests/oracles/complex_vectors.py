"""Flat complex space, phases and complex unit vectors. Points are pairs, as in a variable."""

import numpy as np

from riemkit import manifolds
from tests.oracles.elementary import Flat, Sphere
from tests.oracles.geometry import Geometry


def to_complex(pairs):
    return pairs[..., 0] + 1j * pairs[..., 1]


def to_pairs(z):
    return np.stack([np.real(z), np.imag(z)], -1)


class UnitVectors(Sphere):
    """Of any number of complex entries. The great circles are those of the real sphere."""

    def proju(self, x, u):
        z, w = to_complex(x), to_complex(u)
        return to_pairs(w - np.vdot(z, w).real * z)

    def ptransp(self, x, u, v):
        return super().ptransp(x.ravel(), u.ravel(), v.ravel()).reshape(x.shape)

    def exact_dist(self, x, y):
        return super().exact_dist(x.ravel(), y.ravel())


ROWS = [
    Geometry(manifolds.ComplexEuclidean(1), Flat(), ((3, 2),), unit=10),
    Geometry(manifolds.ComplexCircle(), UnitVectors(), ((2,),)),
    Geometry(manifolds.ComplexSphere(), UnitVectors(), ((3, 2), (1, 2))),
]
