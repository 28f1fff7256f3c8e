"""The worst errors against mpmath at the hard places: `make accuracy` prints the table.

Inputs are rounded to the dtype first, and the truth is computed from the rounded inputs.

- `dist`: the relative error.
- `log` and the gradient of `dist`: the error of the part along a random unit tangent, relative to
  the true length. The truth is a finite difference of the distance, at 80 digits.
- `exp`: the distance from the true end, for a step of length 1 or less, in radii of curvature.
"""

import dataclasses
import sys

import keras
import numpy as np

from riemkit.manifolds import Stiefel
from tests.oracles import BY_NAME, Geometry
from tests.oracles.precise import exact
from tests.support import BACKEND, array, eps, gradient

MEASURES = ("dist", "log", "gradient", "exp")
CONDITION = {"float32": 1e4, "float64": 1e10}
DEPTH = {"float32": 8.0, "float64": 20.0}
SMALLEST = {"float32": 1e-12, "float64": 1e-24}


@dataclasses.dataclass(frozen=True)
class Place:
    """Points of a geometry, and for each another point far off and another nearly the same."""

    geometry: Geometry
    name: str
    shape: tuple
    start: object = None  # (oracle, rng, shape, dtype) -> a point
    end: object = None  # (oracle, rng, x) -> a point; by default, another start
    step: float = 1e-19  # Of the finite difference, as a fraction of the distance.

    def __repr__(self):
        return f"{self.geometry} {self.name}"

    def draw(self, rng, dtype, count):
        oracle = self.geometry.oracle

        def start():
            if self.start is None:
                return oracle.point(rng, self.shape)
            return self.start(oracle, rng, self.shape, dtype)

        def another(x, u):
            y = np.array(oracle.exp(exact(x), exact(u)), float)
            resolved = oracle.dist(x.astype(dtype), y.astype(dtype)) > 1e-20
            return y if resolved else another(x, 4 * u)

        x = np.array([start() for _ in range(2 * count)])
        far = [self.end(oracle, rng, point) if self.end else start() for point in x[:count]]
        lengths = self.geometry.unit * eps(dtype) ** rng.uniform(0.1, 0.6, count)
        steps = self.geometry.tangents(rng, x[count:], lengths)
        near = [another(p, u) for p, u in zip(x[count:], steps, strict=True)]
        return x.astype(dtype), np.array(far + near, float).astype(dtype)


def ill_conditioned(oracle, rng, shape, dtype):
    exponents = np.append(
        [-0.5, 0.5], rng.choice([-0.5, 0.5, rng.uniform(-0.5, 0.5)], shape[0] - 2)
    )
    return oracle.with_eigenvalues(rng, CONDITION[dtype] ** exponents)


def deep(oracle, rng, shape, dtype):
    direction = rng.standard_normal(shape)
    origin = oracle.above(0 * direction[1:]) if hasattr(oracle, "above") else 0 * direction
    return oracle.exp(origin, oracle.tangent(rng, origin, DEPTH[dtype] * float(oracle.radius)))


def many_scales(oracle, rng, shape, dtype):
    return SMALLEST[dtype] ** rng.uniform(-1, 1, shape)


def near_a_face(oracle, rng, shape, dtype):
    return oracle.normalized(SMALLEST[dtype] ** (rng.uniform(0, 1, shape) ** 3))


def scaled_columns(oracle, rng, shape, dtype):
    return oracle.point(rng, shape) * CONDITION[dtype] ** rng.uniform(-0.5, 0.5, shape[0])


def at_angle(angle):
    """The end of a step whose largest singular value is `angle`."""

    def end(oracle, rng, x):
        u = oracle.tangent(rng, x)
        turn = u[:-1, :-1] if hasattr(oracle, "weight") else u
        return oracle.exp(x, u * angle / np.linalg.norm(turn, 2))

    return end


def at_distance(length):
    return lambda oracle, rng, x: oracle.exp(x, oracle.tangent(rng, x, length))


HALF_TURN = at_angle(np.pi - 1e-3)
PLACES = [
    Place(BY_NAME["Euclidean2"], "anywhere", (2, 3)),
    Place(BY_NAME["Sphere"], "1e-3 from the cut locus", (5,), end=HALF_TURN),
    *(
        Place(BY_NAME[name], "2.2 apart", (7, 3), end=at_distance(2.2))
        for name in ("Stiefeleuclidean-polar", "Stiefelcanonical-qr")
    ),
    Place(
        BY_NAME["Grassmannian"], "1e-3 from the cut locus", (7, 3), end=at_angle(np.pi / 2 - 1e-3)
    ),
    *(
        Place(
            BY_NAME["SpecialOrthogonal"], f"n = {n}, 1e-3 from the cut locus", (n, n), end=HALF_TURN
        )
        for n in (3, 5)
    ),
    Place(BY_NAME["SpecialEuclidean2.5"], "1e-3 from the cut locus", (4, 4), end=HALF_TURN),
    Place(BY_NAME["Poincare-5.0"], "8 (20) radii out", (5,), deep),
    Place(BY_NAME["Hyperboloid-5.0"], "8 (20) radii out", (5,), deep),
    *(
        Place(BY_NAME["SPD" + name], "condition 1e4 (1e10)", (4, 4), ill_conditioned)
        for name in ("AffineInvariant", "LogEuclidean", "LogCholesky", "BuresWasserstein")
    ),
    Place(BY_NAME["Cholesky"], "condition 1e4 (1e10)", (3, 3), scaled_columns),
    Place(BY_NAME["Positive"], "1e±12 (1e±24)", (), many_scales),
    Place(BY_NAME["Simplex"], "entries to 1e-12 (1e-24)", (5,), near_a_face, step=1e-29),
]


def worst_errors(place, dtype, count):
    geometry, rng = place.geometry, np.random.default_rng(0)
    manifold, oracle = geometry.manifold, geometry.oracle
    x, y = place.draw(rng, dtype, count)
    v = geometry.tangents(rng, x.astype(float))
    u = geometry.tangents(rng, x.astype(float), rng.uniform(0, geometry.unit, len(x))).astype(dtype)
    results = (
        manifold.dist(x, y),
        manifold.log(x, y),
        gradient(manifold.dist, x, y)[0],
        manifold.exp(x, u),
    )
    errors = []
    for x_i, y_i, u_i, v_i, dist, log, grad, end in zip(
        x, y, u, v, *map(array, results), strict=True
    ):
        start, goal, direction = exact(x_i), exact(y_i), exact(v_i)
        true = oracle.exact_dist(start, goal)
        step = true * place.step
        slope = (oracle.exact_dist(start + step * direction, goal) - true) / step
        along = oracle.inner(start, exact(log), direction)
        miss = oracle.exact_dist(oracle.exp(start, exact(u_i)), exact(end)) / geometry.unit
        slope_error = np.sum(exact(grad) * direction) - slope
        errors.append([exact(dist) / true - 1, along / true + slope, slope_error, miss])
    return dict(zip(MEASURES, np.abs(np.array(errors, float)).max(axis=0), strict=True))


def main(count=20):
    keras.config.set_x64_mode("explicit_x64")
    print(f"{BACKEND}, {2 * count} pairs a row: float32 (float64)\n")
    print("| manifold | place | " + " | ".join(MEASURES) + " |\n" + "| --- " * 6 + "|")
    for place in PLACES:
        narrow, wide = (worst_errors(place, dtype, count) for dtype in ("float32", "float64"))
        cells = [f"{narrow[name]:.0e} ({wide[name]:.0e})".replace("e-0", "e-") for name in MEASURES]
        manifold = place.geometry.manifold
        name = " ".join(
            [f"`{type(manifold).__name__}`", *filter(None, [getattr(manifold, "metric", "")])]
        )
        print(f"| {name} | {place.name} | {' | '.join(cells)} |", flush=True)
    for metric in ("euclidean", "canonical"):
        stiefel = Stiefel(metric)
        for shape in [(4, 2), (8, 3), (12, 8), (40, 10)]:
            x, y = (stiefel.random((5 * count, *shape), seed=seed) for seed in (0, 1))
            found = np.isfinite(array(stiefel.dist(x, y)))
            print(f"Stiefel {metric} {shape}: {found.sum()} of {len(found)} random pairs converge")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
