"""Each geometry once more, by other formulas, in NumPy, SciPy and mpmath.

Functions take and return one float64 point or tangent. Adding a row to `GEOMETRIES` puts a
manifold under the whole contract, the optimizers and the embedding layer.
"""

import dataclasses

import mpmath
import numpy as np
import scipy.linalg

from riemkit import manifolds

mpmath.mp.dps = 60


class Flat:
    reach = 30.0  # How long a step can be and still be the shortest way to its end.

    def point(self, rng, shape):
        return 3 * rng.standard_normal(shape)

    def is_point(self, x, tolerance):
        return np.isfinite(x).all()

    def proju(self, x, u):
        return u

    def inner(self, x, u, v):
        return np.sum(u * v)

    def rgrad(self, x, g):
        return self.proju(x, g)

    def retr(self, x, u):
        return x + u

    def transp(self, x, y, v):
        return self.proju(y, v)

    def exp(self, x, u):
        return x + u

    def ptransp(self, x, u, v):
        """The transport of `v` to `exp(x, u)`."""
        return v

    def dist(self, x, y):
        return np.linalg.norm(x - y)

    def tangent(self, rng, x, length=1.0):
        u = self.proju(x, self.proju(x, rng.standard_normal(np.shape(x))))
        size = np.sqrt(self.inner(x, u, u))
        return u * (length / size if size > 1e-12 else 0)


class Sphere(Flat):
    reach = 3.0

    def point(self, rng, shape):
        return self.retr(0, rng.standard_normal(shape))

    def is_point(self, x, tolerance):
        return abs(np.linalg.norm(x) - 1) <= tolerance

    def proju(self, x, u):
        return (np.eye(len(x)) - np.outer(x, x)) @ u

    def retr(self, x, u):
        return (x + u) / np.linalg.norm(x + u)

    def exp(self, x, u):
        return self.ptransp(x, u, x)

    def ptransp(self, x, u, v):
        return scipy.linalg.expm(np.outer(u, x) - np.outer(x, u)) @ v

    def dist(self, x, y):
        x, y = exact(x), exact(y)
        return float(mpmath.re(mpmath.acos(x @ y / mpmath.sqrt((x @ x) * (y @ y)))))


class Frames(Flat):
    reach = 1.5

    def point(self, rng, shape):
        return np.linalg.qr(rng.standard_normal(shape))[0]

    def is_point(self, x, tolerance):
        return np.abs(x.T @ x - np.eye(x.shape[1])).max() <= tolerance

    def retr(self, x, u):
        return scipy.linalg.polar(x + u)[0]


@dataclasses.dataclass
class Stiefel(Frames):
    metric: str
    retraction: str

    def proju(self, x, u):
        return u - x @ x.T @ u + x @ (x.T @ u - u.T @ x) / 2

    def gram(self, x):
        return np.eye(len(x)) - (x @ x.T / 2 if self.metric == "canonical" else 0)

    def inner(self, x, u, v):
        return np.trace(u.T @ self.gram(x) @ v)

    def rgrad(self, x, g):
        return np.linalg.solve(self.gram(x), self.proju(x, g))

    def generator(self, x, u):
        half = (np.eye(len(x)) - x @ x.T / 2) @ u @ x.T
        return half - half.T

    def retr(self, x, u):
        if self.retraction == "qr":
            q, r = np.linalg.qr(x + u)
            return q * np.sign(np.diag(r))
        if self.retraction == "cayley":
            w, eye = self.generator(x, u), np.eye(len(x))
            return np.linalg.solve(eye - w / 2, (eye + w / 2) @ x)
        return super().retr(x, u)

    def exp(self, x, u):
        if self.metric == "canonical":
            return scipy.linalg.expm(self.generator(x, u)) @ x
        return scipy.linalg.expm(u @ x.T - x @ u.T) @ x @ scipy.linalg.expm(-x.T @ u)


class Grassmannian(Frames):
    def proju(self, x, u):
        return (np.eye(len(x)) - x @ x.T) @ u

    def exp(self, x, u):
        return self.ptransp(x, u, x)

    def ptransp(self, x, u, v):
        return scipy.linalg.expm(u @ x.T - x @ u.T) @ v

    def dist(self, x, y):
        x, y = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        overlap = (x.T * x) ** -1 * (x.T * y) * (y.T * y) ** -1 * (y.T * x)
        cosines2 = [overlap[0, 0]] if overlap.rows == 1 else mpmath.eig(overlap, right=False)
        angles = (mpmath.re(mpmath.acos(mpmath.sqrt(abs(c)))) for c in cosines2)
        return float(mpmath.norm(list(angles)))


@dataclasses.dataclass
class Poincare(Flat):
    """By way of the unit hyperboloid, whose geodesics are plane sections."""

    curvature: float

    @property
    def radius(self):
        return 1 / mpmath.sqrt(-mpmath.mpf(self.curvature))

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

    def flow(self, x, u, v):
        (start, u), (_, v) = self.lift(x, u), self.lift(x, v)
        speed = mpmath.sqrt(minkowski(u, u))
        u = u / (speed or 1)
        end = start * mpmath.cosh(speed) + u * mpmath.sinh(speed)
        v = v + (u * (mpmath.cosh(speed) - 1) + start * mpmath.sinh(speed)) * minkowski(u, v)
        y = end[1:] / (1 + end[0])
        results = y, (v[1:] - y * v[0]) / (1 + end[0])
        return [(result * self.radius).astype(float) for result in results]

    def exp(self, x, u):
        return self.flow(x, u, u)[0]

    def ptransp(self, x, u, v):
        return self.flow(x, u, v)[1]

    def dist(self, x, y):
        (x, _), (y, _) = self.lift(x, x), self.lift(y, y)
        return float(self.radius * mpmath.re(mpmath.acosh(-minkowski(x, y))))


def exact(x):
    return np.array([mpmath.mpf(float(number)) for number in x], object)


def minkowski(a, b):
    return a[1:] @ b[1:] - a[0] * b[0]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A manifold, its oracle, and the shapes of a point: a generic one, then the smallest."""

    manifold: manifolds.Manifold
    oracle: Flat
    shapes: tuple
    has_log: bool = True
    unit: float = 1.0  # The size of a point, which absolute tolerances are relative to.

    def __repr__(self):
        options = "-".join(map(str, self.manifold.get_config().values()))
        return type(self.manifold).__name__ + options

    @property
    def shape(self):
        return self.shapes[0]

    def points(self, rng, count, shape=None):
        shape = self.shape if shape is None else shape
        return np.array([self.oracle.point(rng, shape) for _ in range(count)])

    def tangents(self, rng, points, length=1.0):
        return np.array([self.oracle.tangent(rng, x, length) for x in points])

    def each(self, name, *batches):
        """The oracle's method `name` over batches."""
        rows = zip(*(np.asarray(batch, "float64") for batch in batches), strict=True)
        return np.array([getattr(self.oracle, name)(*row) for row in rows])

    def contains(self, points, tolerance):
        return all(self.oracle.is_point(x, tolerance) for x in np.asarray(points, "float64"))


FRAME_SHAPES = ((7, 3), (3, 3), (4, 1))
GEOMETRIES = [
    Geometry(manifolds.Euclidean(), Flat(), ((),), unit=10),
    Geometry(manifolds.Euclidean(2), Flat(), ((2, 3),), unit=10),
    Geometry(manifolds.Sphere(), Sphere(), ((5,), (2,))),
    *(
        Geometry(manifolds.Stiefel(*options), Stiefel(*options), FRAME_SHAPES, has_log=False)
        for options in [("euclidean", "polar"), ("canonical", "qr"), ("canonical", "cayley")]
    ),
    Geometry(manifolds.Grassmannian(), Grassmannian(), ((7, 3), (3, 2), (4, 1))),
    *(
        Geometry(manifolds.Poincare(k), Poincare(k), ((5,), (1,)), unit=(-k) ** -0.5)
        for k in (-1.0, -5.0, -1e-6)
    ),
]
WITH_LOG = [geometry for geometry in GEOMETRIES if geometry.has_log]
BY_NAME = {repr(geometry): geometry for geometry in GEOMETRIES}
# Compiling takes seconds, and a curvature changes only the constants in what is compiled.
DISTINCT_CODE = [g for g in GEOMETRIES if getattr(g.manifold, "curvature", -5.0) == -5.0]
# For what the engine does alike on every manifold.
ONE_OF_EACH = [g for g in DISTINCT_CODE if getattr(g.manifold, "retraction", "polar") == "polar"]
