"""Small problems for `least_squares`, with their costs in NumPy."""

import numpy as np
from keras import ops
from scipy.spatial.transform import Rotation

from riemkit import least_squares, manifolds
from riemkit.solvers import Residuals
from tests.support import array

FLAT, SE = manifolds.Euclidean(1), manifolds.SpecialEuclidean()


def motions(rng, count, turn=1.0, shift=1.0):
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(turn * rng.normal(size=(count, 3))).as_matrix()
    poses[:, :3, 3] = shift * rng.normal(size=(count, 3))
    return poses


def chordal(a, b, measured):
    return ops.reshape((b - a @ measured)[:, :3], (-1, 12))


def ring(noise=0.1, seed=0):
    """Twelve poses in a ring with chords: a start near the truth, `i`, `j` and measurements."""
    rng = np.random.default_rng(seed)
    truth, i = motions(rng, 12, shift=3), np.tile(np.arange(12), 2)
    j = (i + np.repeat([1, 7], 12)) % 12
    measured = np.linalg.inv(truth[i]) @ truth[j] @ motions(rng, 24, noise, noise)
    return truth @ motions(rng, 12, 0.2, 0.2), i, j, measured


def solve_ring(start, i, j, measured, function=chordal, **options):
    edges = Residuals(function, [("poses", i), ("poses", j)], args=(measured,))
    return least_squares([edges], {"poses": start}, {"poses": SE}, **options)


def difference(a, b, measured):
    return b - a - measured


def chain(measured=None, i=(0, 1, 2, 0), j=(1, 2, 3, 3), function=difference, **options):
    """Four edges between points of the plane. Most tests share this one compiled graph."""
    measured = np.arange(8.0).reshape(4, 2) if measured is None else measured
    return Residuals(function, [("x", i), ("x", j)], args=(measured,), **options)


def solve_chain(group=None, x0=None, **options):
    x0 = np.zeros((4, 2)) if x0 is None else x0
    options.setdefault("fixed", {"x": [0]})
    return least_squares([chain() if group is None else group], {"x": x0}, {"x": FLAT}, **options)


def incidence(i, j, count):
    return np.eye(count)[list(j)] - np.eye(count)[list(i)]


def chain_solution(measured):
    """With point 0 fixed at the origin."""
    matrix = incidence((0, 1, 2, 0), (1, 2, 3, 3), 4)[:, 1:]
    return np.concatenate([np.zeros((1, 2)), np.linalg.lstsq(matrix, measured)[0]])


def points(result, name="x"):
    return array(result.x[name])
