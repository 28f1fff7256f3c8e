"""Any constant curvature, by the Möbius formulas of Bachmann, Bécigneul and Ganea, in mpmath."""

import dataclasses

import mpmath
import numpy as np

from riemkit import manifolds
from tests.oracles.elementary import Flat, Sphere
from tests.oracles.geometry import Geometry
from tests.oracles.precise import exact, is_exact


def even(function, t):
    """function(√t) / √t, which is real for either sign of `t`."""
    root = mpmath.sqrt(t)
    return mpmath.re(function(root) / root) if abs(t) > 1e-70 else mpmath.mpf(1)


class Mobius:
    """Each method takes and returns mpmath numbers, and is analytic in the curvature `k`."""

    def __init__(self, k):
        self.k = mpmath.mpf(k)

    def gap(self, x):
        return 1 + self.k * (x @ x)

    def mobius_add(self, x, y):
        xx, xy, yy = (self.k * (a @ b) for a, b in [(x, x), (x, y), (y, y)])
        return (x * (1 - 2 * xy - yy) + y * (1 + xx)) / (1 - 2 * xy + xx * yy)

    def exp0(self, u):
        return u * even(mpmath.tan, self.k * (u @ u))

    def log0(self, y):
        return y * even(mpmath.atan, self.k * (y @ y))

    def exp(self, x, u):
        return self.mobius_add(x, self.exp0(u / self.gap(x)))

    def log(self, x, y):
        return self.log0(self.mobius_add(-x, y)) * self.gap(x)

    def dist(self, x, y):
        return mpmath.sqrt(self.dist2(x, y))

    def dist2(self, x, y):
        u = self.log0(self.mobius_add(-x, y))
        return 4 * (u @ u)

    def pairmean(self, x, y):
        return self.exp(x, self.log(x, y) / 2)

    def ptransp(self, x, y, v):
        add = self.mobius_add
        return add(-add(y, -x), add(y, add(-x, v))) * (self.gap(y) / self.gap(x))

    def invert(self, x, v):
        """A point and a tangent in the chart about infinity."""
        size = self.k * (x @ x)
        return x / size, (v - x * (2 * (x @ v) / (x @ x))) / size

    def retr(self, x, u):
        if self.gap(x) <= 4.5:
            return x + u
        return self.invert(sum(self.invert(x, u)), u)[0]

    def transp(self, x, y, v):
        if self.gap(x) <= 4.5:
            return v * (self.gap(y) / self.gap(x))
        (x, v), (y, _) = self.invert(x, v), self.invert(y, v)
        return self.invert(y, v * (self.gap(y) / self.gap(x)))[1]


@dataclasses.dataclass
class Stereographic(Flat):
    """For a curvature that is not negative."""

    curvature: float

    @property
    def radius(self):
        return (self.curvature or 1) ** -0.5

    @property
    def reach(self):
        return self.radius

    def call(self, name, *arrays):
        result = getattr(Mobius(self.curvature), name)(*map(exact, arrays))
        return result if is_exact(*arrays) else result.astype(float)

    def point(self, rng, shape):
        return Sphere().point(rng, shape) * rng.uniform(0.1, 1.3) * self.radius

    def factor(self, x):
        return 2 / (1 + self.curvature * (x @ x))

    def inner(self, x, u, v):
        return self.factor(x) ** 2 * np.sum(u * v)

    def rgrad(self, x, g):
        return g / self.factor(x) ** 2

    def retr(self, x, u):
        return self.call("retr", x, u)

    def transp(self, x, y, v):
        return self.call("transp", x, y, v)

    def exp(self, x, u):
        return self.call("exp", x, u)

    def ptransp(self, x, u, v):
        return self.call("ptransp", x, self.exp(x, u), v)

    def exact_dist(self, x, y):
        return Mobius(self.curvature).dist(x, y)


ROWS = [
    Geometry(manifolds.Stereographic(2.0), Stereographic(2.0), ((5,), (1,)), unit=0.5**0.5),
    Geometry(manifolds.Stereographic(0.0), Stereographic(0.0), ((3,),)),
]
