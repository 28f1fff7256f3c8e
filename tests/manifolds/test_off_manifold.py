"""A point far off its manifold is refused, and a rounding error off it is forgiven."""

import re

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import manifolds as m
from tests.budget import all_slow, jax_share, share, tensorflow_share
from tests.oracles import DISTINCT_CODE, ONE_OF_EACH
from tests.support import (
    BACKEND,
    array,
    assert_close,
    assert_off_manifold,
    compiled,
    device,
    gradient,
    only_on,
    tensor,
)

EYE, MIRROR, FRAME = np.eye(2), np.diag([1.0, -1]), np.eye(3, 2)
SPD = (m.SPDAffineInvariant(), m.SPDLogEuclidean(), m.SPDLogCholesky())
# A manifold, a point of it, and one that is off it.
CASES = [
    (m.Poincare(), [0, 0], [1.5, 0]),
    (m.Sphere(), [1, 0, 0], [2, 0, 0]),
    (m.SPDLogEuclidean(), EYE, np.diag([1, 0])),
    (m.Poincare(-4.0), [0, 0], [0.5005, 0]),
    (m.Sphere(), [1, 0, 0], [0, 0, 0]),
    (m.Hyperboloid(), [1, 0, 0], [0, 0, 1]),
    (m.Hyperboloid(), [1, 0, 0], [-1, 0, 0]),
    (m.Hyperboloid(-4.0), [0.5, 0, 0], [1, 0, 0]),
    (m.Positive(), 1, 0),
    (m.Simplex(), [0.5, 0.5], [1, 1]),
    (m.Simplex(), [0.5, 0.5], [1.001, -0.001]),
    (m.Stiefel(), FRAME, FRAME + 0.1),
    (m.Grassmannian(), FRAME, 2 * FRAME),
    (m.SpecialOrthogonal(), EYE, MIRROR),
    (m.SpecialOrthogonal(), np.eye(4), np.diag([1, 1, 1, -1])),
    (m.SpecialEuclidean(), np.eye(3), [[1, 0, 0], [0, 1, 0], [2, 3, 1]]),
    (m.SpecialEuclidean(), np.eye(3), np.diag([2, 2, 1])),
    (m.Cholesky(), EYE, [[1, 1], [0, 1]]),
    (m.Cholesky(), EYE, MIRROR),
    *((spd, EYE, off) for spd in SPD for off in (1e-26 * MIRROR, [[1, 0], [0.5, 1]], 0 * EYE)),
    (m.SPDBuresWasserstein(), EYE, 1e-26 * MIRROR),
    (m.Product((m.Euclidean(), 1), (m.Poincare(), (2, 1))), [5, 0, 0], [5, 0, 2]),
    (m.Reshaped(m.Sphere(), (1, 2, 2)), [EYE], [np.diag([1, 2])]),
]
CASES = [(manifold, np.float32([on, off])) for manifold, on, off in CASES]
IDS = [f"{i}-{type(manifold).__name__}" for i, (manifold, _) in enumerate(CASES)]


def traced(function):
    """`function` where it cannot read a value: compiled, or under `torch.vmap`."""
    if BACKEND != "torch":
        return compiled(function)
    return lambda *args: ops.vectorized_map(lambda a: function(*a), [z[None] for z in args])[0]


NAMED = [pytest.param(*case, id=name) for case, name in zip(CASES, IDS, strict=True)]


@pytest.mark.parametrize(("manifold", "points"), jax_share(NAMED, NAMED[:6] + NAMED[-2:]))
def test_every_method_names_the_point(manifold, points):
    on, zero = points[:1], np.zeros_like(points)
    calls = {
        "x": [(name, points, zero) for name in ("proju", "egrad2rgrad", "norm", "retr", "exp")],
        "y": [(name, on, points) for name in ("dist", "dist2", "log", "pairmean")],
        "xs": [("pairwise_dist", points, on)],
    }
    for argument, group in calls.items():
        for name, *args in group:
            message = re.escape(f"`{argument}[1]` is not on the manifold")
            assert_off_manifold(getattr(manifold, name), *args, match=message)


TRACED = share(CASES, [CASES[i] for i in tensorflow_share((0, 1, 2, -2), (0, 1, -2))])


@pytest.mark.parametrize(("manifold", "points"), all_slow(TRACED))
def test_traced_code_gives_nan_and_spares_the_rest_of_the_batch(manifold, points):
    def both(x, y):
        return ops.concatenate([manifold.dist(x, y)[None], manifold.pairwise_dist(y[:1], x)])

    table = array(traced(both)(tensor(points), tensor(points[:1])))
    assert np.isnan(table[:, 1]).all()
    assert_close(tensor(table[:, 0]), 0, 1e-6)


def test_a_learned_curvature_moves_the_rim():
    ball = m.Poincare(tensor([-1.0, -4.0], "float32"))
    assert_off_manifold(ball.log0, [0.6, 0.0], match=r"`y\[1\]`")


@pytest.mark.parametrize("geometry", share(DISTINCT_CODE, ONE_OF_EACH), ids=repr)
def test_rounding_is_forgiven(geometry):
    rng = np.random.default_rng(0)
    x = geometry.points(rng, 3)
    u = np.float32(geometry.tangents(rng, x))
    coarse = ops.cast(ops.cast(tensor(x, "float32"), "bfloat16"), "float32")
    assert_close(geometry.manifold.norm(coarse, u), 1, 0.2)


def test_what_lies_on_an_edge_but_has_a_distance():
    assert_close(m.Sphere().dist([0.707, 0.707], [1.0, 0.0]), np.pi / 4, 1e-3)
    assert_close(m.Simplex().dist([1.0, 0.0], [0.0, 1.0]), np.pi, 1e-6)
    assert_close(m.SPDBuresWasserstein().dist(np.ones((2, 2)), 0 * EYE), 2**0.5, 1e-6)
    assert_close(m.Hyperboloid().dist([0.0, 0.0], [np.cosh(1), np.sinh(1)]), 1, 1e-6)  # Padding.
    assert 15 < float(m.Poincare().dist([1.0, 0.0], [0.0, 0.0])) < 20  # As tanh(20) rounds.


def test_inferring_shapes_refuses_nothing():
    lengths = keras.layers.Lambda(lambda x: m.Stiefel().norm(m.Stiefel().retr(x, 0 * x), x))
    assert lengths.compute_output_spec(keras.Input((3, 2))).shape == (None,)


@only_on("torch")
@pytest.mark.parametrize("geometry", [g for g in DISTINCT_CODE if g.has("log")], ids=repr)
def test_autocast_does_not_narrow_the_geometry(geometry):
    import torch

    rng, manifold = np.random.default_rng(0), geometry.manifold
    x = geometry.points(rng, 3)
    x, y = np.float32(x), np.float32(geometry.others(rng, x))

    def narrowed(x, y):
        with torch.autocast(device(), torch.bfloat16):
            return manifold.dist(x, y)

    assert_close(narrowed(x, y), manifold.dist(x, y))
    assert_close(tensor(gradient(narrowed, x, y)), gradient(manifold.dist, x, y))
