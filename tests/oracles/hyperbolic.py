"""Both models of hyperbolic space, by the unit hyperboloid, whose geodesics are plane sections."""

import dataclasses

import mpmath
import numpy as np

from tests.oracles.elementary import Flat, Sphere
from tests.oracles.precise import exact, is_exact


def minkowski(a, b):
    return a[1:] @ b[1:] - a[0] * b[0]


@dataclasses.dataclass
class Hyperbolic(Flat):
    """A subclass has `lift` and `lower`, which take a point and a tangent there and back."""

    curvature: float

    @property
    def radius(self):
        return 1 / mpmath.sqrt(-mpmath.mpf(self.curvature))

    def flow(self, x, u, v):
        kind = object if is_exact(x) else float
        (start, u), (_, v) = self.lift(x, u), self.lift(x, v)
        speed = mpmath.sqrt(minkowski(u, u))
        u = u / (speed or 1)
        end = start * mpmath.cosh(speed) + u * mpmath.sinh(speed)
        v = v + (u * (mpmath.cosh(speed) - 1) + start * mpmath.sinh(speed)) * minkowski(u, v)
        return [(result * self.radius).astype(kind) for result in self.lower(end, v)]

    def exp(self, x, u):
        return self.flow(x, u, u)[0]

    def ptransp(self, x, u, v):
        return self.flow(x, u, v)[1]

    def exact_dist(self, x, y):
        (x, _), (y, _) = self.lift(x, x), self.lift(y, y)
        return self.radius * mpmath.re(mpmath.acosh(-minkowski(x, y)))


class Poincare(Hyperbolic):
    @property
    def reach(self):
        return 3 * float(self.radius)

    def point(self, rng, shape):
        return Sphere().point(rng, shape) * rng.uniform(0.1, 0.8) * float(self.radius)

    def is_point(self, x, tolerance):
        return exact(x) @ exact(x) < self.radius**2

    def factor(self, x):
        return float(2 / (1 + self.curvature * (exact(x) @ exact(x))))

    def inner(self, x, u, v):
        return self.factor(x) ** 2 * np.sum(u * v)

    def rgrad(self, x, g):
        return g / self.factor(x) ** 2

    def transp(self, x, y, v):
        return v * self.factor(x) / self.factor(y)

    def lift(self, x, u):
        x, u = exact(x) / self.radius, exact(u) / self.radius
        factor = 2 / (1 - x @ x)
        rate = factor**2 * (x @ u)
        return np.append(factor - 1, x * factor), np.append(rate, u * factor + x * rate)

    def lower(self, x, u):
        y = x[1:] / (1 + x[0])
        return y, (u[1:] - y * u[0]) / (1 + x[0])


class Hyperboloid(Hyperbolic):
    @property
    def reach(self):
        return float(self.radius)

    def resolution(self, x):
        return (x[0] / self.reach) ** 2

    def above(self, s):
        """The point with this spatial part."""
        return np.append(np.sqrt(s @ s - 1 / self.curvature), s)

    def point(self, rng, shape):
        return self.above(Sphere().point(rng, shape[0] - 1) * rng.uniform(0.1, 1.2) * self.reach)

    def is_point(self, x, tolerance):
        return abs(self.above(x[1:])[0] - x[0]) <= tolerance * x[0]

    def proju(self, x, u):
        return u - self.curvature * minkowski(x, u) * x

    def inner(self, x, u, v):
        return float(self.radius**2 * minkowski(self.lift(x, u)[1], self.lift(x, v)[1]))

    def rgrad(self, x, g):
        return self.proju(x, np.append(-g[0], g[1:]))

    def tangent(self, rng, x, length=1.0):
        w = np.append(0, Sphere().point(rng, len(x) - 1) * length)
        return self.carried(self.above(0 * x[1:]), x, w)

    def carried(self, x, y, v):
        return v + minkowski(y, v) / (-1 / self.curvature - minkowski(x, y)) * (x + y)

    def retr(self, x, u):
        return self.exp(x, u)

    def transp(self, x, y, v):
        origin = self.above(0 * x[1:])
        return self.carried(origin, y, self.carried(x, origin, v))

    def lift(self, x, u):
        s, u = exact(x[1:]) / self.radius, exact(u[1:]) / self.radius
        time = mpmath.sqrt(1 + s @ s)
        return np.append(time, s), np.append(s @ u / time, u)

    def lower(self, x, u):
        return x, u
