"""`dim`, `tangent_basis` and tangent coordinates, against each oracle's projection and metric."""

import math

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from tests.budget import dtypes, jax_share, share, slow_to_compile
from tests.oracles import BY_NAME, FOR_THIS_BACKEND
from tests.support import array, assert_close, compiled, dtype_of, eps, gradient, tensor

_dtype = dtypes(tensorflow="float32", jax="float64")


class Ellipsoid(manifolds.Manifold):
    """A user's manifold with a metric of its own, and no word on coordinates."""

    ndims = 1
    weights = np.array([1.0, 4.0, 0.01, 9.0], "float32")

    def projx(self, x):
        return x / ops.norm(x, axis=-1, keepdims=True)

    def proju(self, x, u):
        return u - ops.sum(x * u, axis=-1, keepdims=True) * x

    def inner(self, x, u, v, keepdims=False):
        return ops.sum(u * v * tensor(self.weights), axis=-1, keepdims=keepdims)


@pytest.mark.parametrize("geometry", FOR_THIS_BACKEND, ids=repr)
def test_the_basis_is_orthonormal_and_spans_the_tangent_space(geometry, dtype):
    manifold, oracle, rng = geometry.manifold, geometry.oracle, np.random.default_rng(0)
    for shape in share(geometry.shapes, geometry.shapes[:1]):
        x, size = geometry.points(rng, 2, shape), math.prod(shape)
        axes = np.eye(size).reshape(size, *shape)
        projection = np.reshape([oracle.proju(x[0], axis) for axis in axes], (size, size))
        dim = np.linalg.matrix_rank(projection, 1e-8)
        assert manifold.dim(shape) == manifold.dim(x.shape) == dim

        basis = manifold.tangent_basis(x.astype(dtype))
        assert (tuple(basis.shape), dtype_of(basis)) == ((2, dim, *shape), dtype)
        for point, own in zip(x, array(basis).astype("float64"), strict=True):
            gram = np.array([[oracle.inner(point, a, b) for a in own] for b in own])
            assert_close(gram, np.eye(dim), 100 * eps(dtype))
            assert_close(geometry.each("proju", [point] * dim, own), own, 100 * eps(dtype))

        u = geometry.tangents(rng, x)
        expected = np.array(
            [
                [oracle.inner(p, t, b) for b in own]
                for p, t, own in zip(x, u, array(basis).astype("float64"), strict=True)
            ]
        )
        c = manifold.to_coordinates(x.astype(dtype), u.astype(dtype))
        assert_close(c, expected, 100 * eps(dtype))
        assert_close(manifold.from_coordinates(x.astype(dtype), c), u, 100 * eps(dtype))


# Reflections, an eigendecomposition, padding, and the loop of the default basis.
OWN_BASES = [
    BY_NAME[name] for name in ("Sphere", "SPDBuresWasserstein", "Correlation", "DoublyStochastic")
]


@slow_to_compile
@pytest.mark.parametrize("geometry", jax_share(FOR_THIS_BACKEND, OWN_BASES), ids=repr)
def test_coordinates_broadcast_compile_and_have_derivatives(geometry):
    manifold, rng = geometry.manifold, np.random.default_rng(1)
    x = geometry.points(rng, 1)
    c = rng.standard_normal((3, 2, manifold.dim(geometry.shape)))
    u = compiled(manifold.from_coordinates)(tensor(x), tensor(c))
    assert_close(u, np.tensordot(c, array(manifold.tangent_basis(x))[0], 1), 1e-12)
    assert_close(compiled(manifold.to_coordinates)(tensor(x), u), c, 1e-12)

    def cost(x, c):
        return ops.sin(manifold.from_coordinates(x, c))

    v, step = geometry.tangents(rng, x), 1e-5
    ends = [geometry.each("retr", x, t * v) for t in (step, -step)]
    slope = (array(cost(ends[0], c)) - array(cost(ends[1], c))).sum() / (2 * step)
    assert_close(np.sum(gradient(cost, x, c)[0] * v), slope, 1e-6)


@pytest.mark.parametrize(
    "manifold", [manifolds.Stiefel(), manifolds.Grassmannian(), manifolds.Sphere()], ids=repr
)
def test_frames_with_a_singular_or_negative_top_block(manifold):
    eye = np.eye(5, dtype="float32")
    frames = np.stack([eye[:, :2], -eye[:, :2], eye[:, 3:], -eye[:, [1, 0]], eye[:, [4, 0]]])
    x = frames if manifold.ndims == 2 else frames[..., 0]
    basis = array(manifold.tangent_basis(x))
    assert manifold.check_vector_on_tangent(x[:, None], basis)
    rows = basis.reshape(*basis.shape[:2], -1)
    assert_close(rows @ rows.mT, np.tile(np.eye(rows.shape[1]), (5, 1, 1)), 1e-6)


def test_large_points_need_no_basis():
    manifold = manifolds.Stiefel()
    x = manifold.random((20_000, 3), seed=0)  # Its basis would take 14 GB.
    u = manifold.random_tangent(x, seed=1)
    c = manifold.to_coordinates(x, u)
    assert_close(np.linalg.norm(array(c)), 1, 1e-5)
    assert_close(manifold.from_coordinates(x, c), u, 1e-6)


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (manifolds.Sphere(), (1,)),
        (manifolds.Grassmannian(), (2, 2)),
        (manifolds.SpecialOrthogonal(), (1, 1)),
        (manifolds.DoublyStochastic(), (1, 1)),
    ],
    ids=repr,
)
def test_dimension_zero(manifold, shape):
    x = manifold.random((2, *shape), seed=0)
    assert manifold.dim(shape) == 0
    assert tuple(manifold.tangent_basis(x).shape) == (2, 0, *shape)
    c = manifold.to_coordinates(x, ops.zeros_like(x))
    assert_close(manifold.from_coordinates(x, c), np.zeros((2, *shape)))


def test_a_users_manifold_gets_defaults_in_its_own_metric():
    manifold = Ellipsoid()
    x = array(manifold.random((3, 4), seed=0))
    basis = array(manifold.tangent_basis(x))
    assert manifold.dim(4) == 3
    assert_close(basis @ x[..., None], 0, 1e-5)
    assert_close(basis * manifold.weights @ basis.mT, np.tile(np.eye(3), (3, 1, 1)), 1e-5)
    u = manifold.random_tangent(x, seed=0)
    assert_close(manifold.from_coordinates(x, manifold.to_coordinates(x, u)), u, 1e-4)
    assert manifolds.Product((manifold, (2, 4)), (manifolds.Sphere(), 3)).dim(11) == 8


def test_a_subclass_with_another_metric_does_not_inherit_closed_forms():
    class Stretched(manifolds.Sphere):
        def inner(self, x, u, v, keepdims=False):
            return 4 * super().inner(x, u, v, keepdims)

    c = Stretched().to_coordinates([1.0, 0.0, 0.0], [0.0, 3.0, 4.0])
    assert_close(np.linalg.norm(array(c)), 10, 1e-5)


def test_a_tensor_curvature_broadcasts():
    x, u = np.array([0.3, 0.4], "float32"), np.array([1.0, 0.0], "float32")
    ball = manifolds.Poincare(tensor([-1.0, -2.0], "float32"))
    assert_close(ball.to_coordinates(x, u), [[2 / 0.75, 0], [2 / 0.5, 0]], 1e-6)
    assert_close(ball.tangent_basis(x), [0.375 * np.eye(2), 0.25 * np.eye(2)], 1e-6)


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match=r"`c` has shape \(3,\), but needs a last axis of 2"):
        manifolds.Sphere().from_coordinates([1.0, 0.0, 0.0], [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"has shape \(2, 3\), but needs a shape .* n >= p"):
        manifolds.Stiefel().dim((2, 3))
    with pytest.raises(ValueError, match="needs every size"):
        manifolds.Sphere().dim((None,))
