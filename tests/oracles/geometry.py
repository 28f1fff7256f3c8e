"""One row of the shared contract."""

import dataclasses

import numpy as np

from riemkit import manifolds
from tests.oracles.elementary import Flat


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """A manifold, its oracle, and the shapes of a point: a generic one, then the smallest."""

    manifold: manifolds.Manifold
    oracle: Flat
    shapes: tuple
    lacks: tuple = ()  # Of exp, log and ptransp.
    unit: float = 1.0  # The size of a point, which absolute tolerances are relative to.

    def __repr__(self):
        options = [
            v for v in self.manifold.get_config().values() if isinstance(v, str | float | int)
        ]
        return type(self.manifold).__name__ + "-".join(map(str, options))

    @property
    def shape(self):
        return self.shapes[0]

    def has(self, method):
        return method not in self.lacks

    def points(self, rng, count, shape=None):
        shape = self.shape if shape is None else shape
        return np.array([self.oracle.point(rng, shape) for _ in range(count)])

    def others(self, rng, points):
        return np.array([self.oracle.other(rng, x) for x in points])

    def tangents(self, rng, points, length=1.0):
        """`length` is one number, or one for each point."""
        lengths = np.broadcast_to(length, len(points))
        return np.array(
            [self.oracle.tangent(rng, *pair) for pair in zip(points, lengths, strict=True)]
        )

    def each(self, name, *batches):
        """The oracle's method `name` over batches."""
        rows = zip(*(np.asarray(batch, "float64") for batch in batches), strict=True)
        return np.array([getattr(self.oracle, name)(*row) for row in rows])

    def contains(self, points, tolerance):
        return all(self.oracle.is_point(x, tolerance) for x in np.asarray(points, "float64"))
