"""`WrappedNormal` against SciPy's normal density, quadrature and finite differences."""

import numpy as np
import pytest
from keras import ops
from scipy import special, stats

from riemkit.distributions import WrappedNormal
from riemkit.manifolds import Hyperboloid, Poincare, Sphere, Stereographic
from tests.budget import beyond_jax_share, beyond_share, dtypes, share, slow_to_compile
from tests.derivatives import float64_throughout
from tests.support import (
    array,
    assert_close,
    assert_refused,
    assert_same,
    compiled,
    dtype_of,
    eps,
    gradient,
    hessian_product,
    tensor,
    variable,
)

dtype = dtypes(tensorflow="float32", jax="float64")
MODELS = [Poincare, Hyperboloid, Stereographic]


def boosted(loc, u, c):
    """On the hyperboloid, `exp` of `u` at the origin, boosted to the spatial part `loc`."""
    angle = np.sqrt(c) * np.linalg.norm(u, axis=-1, keepdims=True)
    s = np.sinh(angle) / angle * u
    return s + (np.cosh(angle) + c * (s @ loc)[:, None] / (1 + np.sqrt(1 + c * loc @ loc))) * loc


def in_model(model, s, c):
    tau = np.sqrt(1 + c * np.sum(s * s, axis=-1, keepdims=True))
    return np.concatenate([tau / np.sqrt(c), s], -1) if model is Hyperboloid else s / (1 + tau)


@pytest.mark.parametrize("dim", share([1, 2, 3, 40, 768], [3]))
@pytest.mark.parametrize("model", share(MODELS, MODELS[:2]))
def test_each_model_has_the_normal_density_over_the_jacobian(model, dim, dtype):
    random, c = np.random.default_rng(0), 0.7
    loc = random.normal(size=dim) / np.sqrt(dim)
    scale = random.uniform(0.5, 2, dim) / np.sqrt(dim)
    u = scale * random.normal(size=(6, dim)) * np.array([1e-3, 0.3, 0.8, 1, 1, 2])[:, None]
    angle = np.sqrt(c) * np.linalg.norm(u, axis=-1)
    expected = stats.norm(0, scale).logpdf(u).sum(-1) - (dim - 1) * np.log(np.sinh(angle) / angle)
    loc, x = (tensor(in_model(model, s, c), dtype) for s in (loc, boosted(loc, u, c)))
    found = WrappedNormal(model(-c), loc, scale).log_prob(x)
    assert dtype_of(found) == dtype
    assert_close(found, expected, atol=eps(dtype) * (200 + 30 * dim))


@beyond_share
def test_a_far_point_of_the_hyperboloid_has_a_finite_density():
    x = Hyperboloid().exp0(tensor([0, 150, 0], "float64"))
    expected = stats.norm(0, 50).logpdf([150, 0]).sum() - np.log(np.sinh(150) / 150)
    assert_close(WrappedNormal(Hyperboloid(), [1, 0, 0], 50).log_prob(x), expected, rtol=1e-13)


def polar_grid(curvature, dim, reach, loc):
    """Points about `loc` in one plane, and the volume for which each stands.

    In two dimensions they cover the plane, and else one ray, which serves a single scale.
    """
    manifold, (nodes, weights) = Stereographic(curvature), special.roots_legendre(150)
    reach = np.pi / np.sqrt(curvature) if curvature > 0 else reach
    r, turns = (nodes + 1) * reach / 2, np.linspace(0, 2 * np.pi, 64 if dim == 2 else 1, False)
    u = np.zeros((len(turns), len(r), max(dim, 2)))
    u[..., 0], u[..., 1] = np.outer(np.cos(turns), r), np.outer(np.sin(turns), r)
    across = r * np.sinc(np.sqrt(complex(curvature)) * r / np.pi).real
    area = np.log(2) + dim / 2 * np.log(np.pi) - special.gammaln(dim / 2)
    volumes = area + (dim - 1) * np.log(across) + np.log(weights * reach / 2 / len(turns))
    return manifold.exp(loc, manifold.from_coordinates(loc, u[..., :dim])), volumes


@pytest.mark.parametrize(
    ("curvature", "dim", "scale"),
    share(
        [
            (-1.5, 2, [0.4, 1.0]),
            (-1.0, 768, 0.1),
            (0.0, 3, 1.0),
            (2.0, 1, 2.0),
            (2.0, 2, [0.4, 1.0]),
            (1.0, 2, 5.5),
            (0.5, 3, 0.3),
            (0.5, 3, 3.0),
            (1.0, 768, 1.4),
        ],
        [(2.0, 2, [0.4, 1.0])],
    ),
)
def test_the_density_integrates_to_1(curvature, dim, scale):
    loc = tensor(np.full(dim, 0.3 / np.sqrt(dim)))
    x, volumes = polar_grid(curvature, dim, np.max(scale) * (np.sqrt(dim) + 7), loc)
    for given in share([curvature, tensor(curvature)], [curvature]):
        found = array(WrappedNormal(Stereographic(given), loc, scale).log_prob(x))
        assert_close(np.exp(found + volumes).sum(), 1, atol=1e-9)


@beyond_share
@pytest.mark.parametrize("curvature", [-1.0, 0.0, 2.0])
def test_samples_follow_the_density(curvature):
    manifold, loc = Stereographic(curvature), tensor([0.5, -0.2])
    normal, (grid, volumes) = (
        WrappedNormal(manifold, loc, [1.5, 0.6]),
        polar_grid(curvature, 2, 12, loc),
    )
    masses, x = np.exp(array(normal.log_prob(grid)) + volumes), normal.sample(20000, seed=0)
    for probe in ([0.0, 0.0], [0.5, 0.5], [0.8, -0.2]):
        on_grid, drawn = (np.exp(-array(manifold.dist2(probe, z))) for z in (grid, x))
        assert abs(drawn.mean() - (masses * on_grid).sum()) < 4 * drawn.std() / np.sqrt(len(drawn))


def test_a_seed_gives_the_same_points_in_the_ball_and_on_the_hyperboloid(dtype):
    ball, loc, scale = Poincare(-0.7), tensor([0.5, -0.2, 0.3], dtype), [0.2, 1.0, 0.5]
    x = WrappedNormal(ball, loc, scale).sample(6, seed=0)
    y = WrappedNormal(Hyperboloid(-0.7), ball.to_hyperboloid(loc), scale).sample(6, seed=0)
    assert_close(Hyperboloid(-0.7).to_poincare(y), x, atol=16 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("model", MODELS)
def test_the_scale_is_in_the_manifolds_metric(model):
    """The mean squared distance is `Σ scale²`, with the gradient `2 scale`, wherever `loc` is."""
    manifold, scale = model(-2.0), np.array([0.1, 0.5, 1.0])
    loc = manifold.exp0(manifold.from_spatial(tensor([1.0, 0.5, 0.0])))

    def spread(scale):
        return ops.mean(manifold.dist2(loc, WrappedNormal(manifold, loc, scale).sample(20000, 0)))

    assert_close(gradient(spread, scale)[0], 2 * scale, rtol=0.04)


@beyond_jax_share
@slow_to_compile
@pytest.mark.parametrize(
    ("model", "curvature"),
    share(
        [(Poincare, -0.7), (Hyperboloid, -0.7), *((Stereographic, k) for k in (-0.7, 0.0, 3.0))],
        [(Poincare, -0.7)],
    ),
)
def test_derivatives_in_loc_scale_and_curvature_are_the_differences(model, curvature):
    def function(packed):
        manifold = model(packed[0])
        loc, x = (manifold.exp0(manifold.from_spatial(packed[i : i + 2])) for i in (1, 3))
        normal = WrappedNormal(manifold, loc, packed[5:])
        value = normal.log_prob(x) + ops.sum(ops.sin(manifold.log0(normal.sample(2, seed=0))))
        return value if curvature > 0 else value + normal.log_prob(loc)

    packed = np.array([curvature, 0.3, -0.2, -0.4, 0.1, 0.9, 0.6])
    v = np.random.default_rng(0).normal(size=7)
    ends = packed + 1e-6 * v, packed - 1e-6 * v
    ahead, behind = (array(function(tensor(end))) for end in ends)
    assert_close(gradient(function, packed)[0] @ v, (ahead - behind) / 2e-6, rtol=1e-7)
    ahead, behind = (gradient(function, end)[0] for end in ends)
    with float64_throughout():
        found = hessian_product(function, tensor(packed), tensor(v))
    assert_close(found, (ahead - behind) / 2e-6, atol=1e-7, rtol=1e-6)


@beyond_jax_share
@slow_to_compile
def test_each_curvature_of_a_batch_is_its_own(dtype):
    """They are given with a last axis of 1, which must not pass for an axis of the samples."""
    curvatures, loc = [-1.0, -1e-20, 0.0, 1e-20, 2.0], tensor([[0.3, 0.1]] * 5, dtype)
    x = tensor([[[0.3, 0.1]], [[-0.5, 0.2]]], dtype)

    def density(k):
        return WrappedNormal(Stereographic(k), loc, 0.8).log_prob(x)

    given = np.array(curvatures, dtype)[:, None]
    alone = [array(density(k))[:, 0] for k in curvatures]
    assert_close(compiled(density)(tensor(given)), np.transpose(alone), rtol=32 * eps(dtype))
    assert_close(np.array(alone)[:, 0], 2 * stats.norm(0, 0.8).logpdf(0), rtol=8 * eps(dtype))
    assert np.isfinite(gradient(density, given)[0]).all()


@beyond_share
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("loc", "scale", "curvature", "batch"),
    [
        ((), (), (), ()),
        ((3,), (3,), (), (3,)),
        ((4,), (4, 1), (4,), (4,)),
        ((4,), (4, 3), (4, 1), (4,)),
        ((), (2, 1, 3), (4,), (2, 4)),
        ((2, 4), (), (2, 1), (2, 4)),
        ((0,), (0, 1), (), (0,)),
    ],
)
def test_shapes(model, loc, scale, curvature, batch):
    size, manifold = 3 + model.time_coordinates, model(np.full(curvature, -1.0))
    normal = WrappedNormal(manifold, model(-1.0).random((*loc, size)), np.ones(scale))
    x = normal.sample(5, seed=0)
    assert tuple(x.shape) == (5, *batch, size)
    assert tuple(normal.log_prob(x).shape) == (5, *batch)
    assert tuple(normal.log_prob(model(-1.0).random(size)).shape) == batch


@beyond_share
def test_variables_are_read_at_each_call():
    curvature, loc, scale = (variable(value, dtype="float32") for value in (-1, [0, 0], 1))
    normal = WrappedNormal(Poincare(curvature), loc, scale)
    curvature.assign(-2)
    loc.assign([0.25, 0.5])
    scale.assign(0.5)
    fresh = WrappedNormal(Poincare(tensor(-2, "float32")), [0.25, 0.5], 0.5)
    assert_same(normal.sample(3, seed=0), fresh.sample(3, seed=0))
    assert_same(normal.log_prob([0.1, 0]), fresh.log_prob([0.1, 0]))


@beyond_share
def test_16_bits_are_computed_and_returned_in_float32():
    loc = ops.cast(tensor([0.5, 0.25], "float32"), "bfloat16")
    normal, wide = WrappedNormal(Poincare(), loc, 2), WrappedNormal(Poincare(), [0.5, 0.25], 2)
    assert_same(normal.sample(3, seed=0), wide.sample(3, seed=0))
    assert_same(normal.log_prob([0.999, 0]), wide.log_prob([0.999, 0]))


BAD = [
    (Poincare(), [0, 0], -0.5, [0, 0], "`scale` must be positive and finite; got -0.5"),
    (Poincare(), [1.5, 0], 1, [0, 0], "`loc` is not on the manifold"),
    (Poincare(), [0, 0], [1, 0], [0, 0], "`scale` must be positive and finite; got 0"),
    (Poincare(), [0, 0], 1, [[0, 0], [0, 2]], r"`x\[1\]` is not on the manifold"),
    (Hyperboloid(), [1, 0, 0], np.inf, [1, 0, 0], "finite; got inf"),
    (Hyperboloid(), [1, 0, 0], 1, [1, 1, 0], "`x` is not on the manifold"),
    (Stereographic(4.0), [0, 0], 3, [1, 0], r"at most 5.67 / sqrt\(curvature\)"),
]


@pytest.mark.parametrize(("manifold", "loc", "scale", "x", "match"), share(BAD, BAD[:2]))
def test_bad_values_are_refused(manifold, loc, scale, x, match):
    def density(loc, scale, x):
        return WrappedNormal(manifold, loc, scale).log_prob(x)

    assert_refused(density, *(tensor(v, "float32") for v in (loc, scale, x)), match=match)


def test_bad_shapes_and_types_are_refused():
    four = np.zeros((4, 2), "float32")
    with pytest.raises(TypeError, match="must be a Poincare"):
        WrappedNormal(Sphere(), [1, 0], 1)
    with pytest.raises(ValueError, match=r"must be 2, .* `scale\[..., None\]`"):
        WrappedNormal(Poincare(), four, np.ones(4))
    with pytest.raises(ValueError, match="last axis must be 2"):
        WrappedNormal(Hyperboloid(), [1, 0, 0], np.ones(3))
    with pytest.raises(ValueError, match=r"\(4,\) for `loc`, \(3,\) for `scale`"):
        WrappedNormal(Poincare(), four, np.ones((3, 1)))
    with pytest.raises(ValueError, match=r"`x` has shape \(3,\)"):
        WrappedNormal(Poincare(), four, 1).log_prob([0, 0, 0])
