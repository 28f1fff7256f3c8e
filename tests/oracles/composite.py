"""Points that are made of other points, each found by an array of indices."""

import dataclasses
import math

import numpy as np

from tests.oracles.elementary import Flat, Positive
from tests.oracles.frames import Rotations
from tests.oracles.precise import is_exact, norm


class Composite(Flat):
    """A subclass has `parts(shape)`: pairs of an oracle and its places in the flattened point."""

    reach = 1.0

    def fixed(self, shape):
        """The entries of a point that belong to no part."""
        return np.zeros(shape)

    def each(self, name, *arrays):
        parts = self.parts(arrays[0].shape)
        return [getattr(oracle, name)(*(a.ravel()[at] for a in arrays)) for oracle, at in parts]

    def join(self, shape, values):
        whole = np.zeros(math.prod(shape), object if is_exact(*values) else float)
        for (_, at), value in zip(self.parts(shape), values, strict=True):
            whole[at] = value
        return whole.reshape(shape)

    def point(self, rng, shape):
        points = [oracle.point(rng, at.shape) for oracle, at in self.parts(shape)]
        return self.join(shape, points) + self.fixed(shape)

    def is_point(self, x, tolerance):
        parts = self.parts(x.shape)
        rebuilt = self.join(x.shape, [x.ravel()[at] for _, at in parts]) + self.fixed(x.shape)
        members = (oracle.is_point(x.ravel()[at], tolerance) for oracle, at in parts)
        return np.array_equal(rebuilt, x) and all(members)

    def proju(self, x, u):
        return self.join(x.shape, self.each("proju", x, u))

    def inner(self, x, u, v):
        return sum(self.each("inner", x, u, v))

    def rgrad(self, x, g):
        return self.join(x.shape, self.each("rgrad", x, g))

    def retr(self, x, u):
        return self.join(x.shape, self.each("retr", x, u)) + self.fixed(x.shape)

    def transp(self, x, y, v):
        return self.join(x.shape, self.each("transp", x, y, v))

    def limited(self, x, u, v):
        return [self.join(x.shape, z) for z in zip(*self.each("limited", x, u, v), strict=True)]

    def exp(self, x, u):
        return self.join(x.shape, self.each("exp", x, u)) + self.fixed(x.shape)

    def ptransp(self, x, u, v):
        return self.join(x.shape, self.each("ptransp", x, u, v))

    def exact_dist(self, x, y):
        return norm(np.array(self.each("exact_dist", x, y)))


@dataclasses.dataclass
class Product(Composite):
    """Each copy of a factor is listed on its own."""

    pairs: list

    def parts(self, shape):
        ends = np.cumsum([math.prod(shape) for _, shape in self.pairs])
        places = np.split(np.arange(ends[-1]), ends[:-1])
        return [(o, at.reshape(shape)) for (o, shape), at in zip(self.pairs, places, strict=True)]

    def factors(self, x):
        return self.parts(x.shape)


@dataclasses.dataclass
class Transposed(Composite):
    """`Reshaped(..., transpose=True)`."""

    oracle: Flat

    def parts(self, shape):
        return [(self.oracle, np.arange(math.prod(shape)).reshape(-1, shape[-1]).T)]


class Cholesky(Composite):
    def parts(self, shape):
        below = np.flatnonzero(np.tri(shape[0], k=-1))
        return [(Weighted(1.0), below), (Positive(), np.flatnonzero(np.eye(shape[0])))]


@dataclasses.dataclass
class Weighted(Flat):
    weight: float

    def point(self, rng, shape):
        return rng.uniform(-1, 1, shape)

    def inner(self, x, u, v):
        return self.weight * np.sum(u * v)

    def rgrad(self, x, g):
        return g / self.weight

    def exact_dist(self, x, y):
        return (self.weight * np.sum((x - y) ** 2)) ** 0.5


@dataclasses.dataclass
class RigidMotions(Composite):
    weight: float
    reach = 3.0

    def parts(self, shape):
        places = np.arange(math.prod(shape)).reshape(shape)
        return [(Rotations(), places[:-1, :-1]), (Weighted(self.weight), places[:-1, -1])]

    def fixed(self, shape):
        return np.diag(np.eye(shape[0])[-1])
