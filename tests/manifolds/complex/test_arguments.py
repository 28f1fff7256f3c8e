"""Complex arrays in place of real pairs: in conversions, methods, the mean and the solvers."""

import pickle

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.layers import FrechetPooling, ManifoldEmbedding
from riemkit.manifolds import (
    ComplexCircle,
    ComplexEuclidean,
    ComplexSphere,
    Euclidean,
    Reshaped,
    Sphere,
)
from riemkit.numerics import as_complex, as_real
from tests.budget import beyond_share, share, slow_to_compile
from tests.oracles import BY_NAME, FURTHER
from tests.oracles.complex_vectors import to_complex, to_pairs
from tests.support import (
    array,
    assert_close,
    assert_off_manifold,
    assert_same,
    compiled,
    dtype_of,
    gradient,
    only_on,
    tensor,
)

COMPLEX = share([g for g in FURTHER if g.manifold.is_complex], [BY_NAME["ComplexSphere"]])
TYPES = [("float32", "complex64"), ("float64", "complex128")]


def normal(rng, *shape):
    return to_complex(rng.standard_normal((*shape, 2)))


@pytest.mark.parametrize(("real", "whole"), TYPES)
def test_conversions_are_exact_inverses(real, whole):
    z = normal(np.random.default_rng(0), 3, 2).astype(whole)
    for given in (z, tensor(z), keras.Variable(tensor(z), dtype=whole), list(tensor(z))):
        assert_same(as_real(given), tensor(to_pairs(z)))
        assert_same(as_complex(given), tensor(z))
    assert_same(compiled(as_complex)(tensor(to_pairs(z))), tensor(z))
    assert_same(as_real(tensor(z.real)), tensor(to_pairs(z.real)))
    weights = tensor([2, 3], real)
    [grad] = gradient(lambda x: as_real(as_complex(x)) * weights, to_pairs(z))
    assert_close(grad, np.broadcast_to([2, 3], grad.shape))


def test_lists_and_16_bits_give_complex64():
    assert_same(as_real([1j, 2]), tensor([[0, 1], [2, 0]], "float32"))
    assert dtype_of(as_complex([1, 2])) == "complex64"
    assert dtype_of(as_complex(tensor([1, 2], "float16"))) == "complex64"
    with pytest.raises(ValueError, match=r"shape \(3,\), but needs a last axis of 2"):
        as_complex([1.0, 2.0, 3.0])


def test_conversions_are_nodes_of_a_model(tmp_path):
    x = keras.Input((3, 2))
    z = as_complex(x)
    keras.Model(x, as_real(ComplexSphere().projx(z * z))).save(path := tmp_path / "model.keras")
    z = normal(np.random.default_rng(0), 4, 3).astype("complex64")
    expected = to_pairs(z**2 / np.linalg.norm(z**2, axis=-1, keepdims=True))
    assert_close(keras.saving.load_model(path)(to_pairs(z)), expected, 1e-6)


@pytest.mark.parametrize("geometry", COMPLEX, ids=repr)
def test_methods_give_for_complex_arrays_what_they_give_for_pairs(geometry):
    manifold, rng = geometry.manifold, np.random.default_rng(0)
    x = geometry.points(rng, 3)
    u, v = (geometry.tangents(rng, x, 0.3) for _ in range(2))
    y, t = geometry.each("retr", x, u), np.array([0.1, 0.5, 1.0])
    pairs = [x, y, u, v]
    arrays = [to_complex(a) for a in pairs]
    points = {
        "projx": "0",
        "proju": "03",
        "egrad2rgrad": "01",
        "retr": "02",
        "transp": "013",
        "exp": "02",
        "log": "01",
        "pairmean": "01",
        "tangent_basis": "0",
    }
    numbers = {"inner": "023", "norm": "02", "dist": "01", "dist2": "01"}
    for name, places in (
        points | numbers | {"to_coordinates": "02", "pairwise_dist": "01"}
    ).items():
        method = getattr(manifold, name)
        actual, expected = (method(*(a[int(i)] for i in places)) for a in (arrays, pairs))
        assert_same(actual, as_complex(expected) if name in points else expected)
    z, w = arrays[0], arrays[2]
    for kept in (manifold.norm(z, w, True), manifold.dist(z, arrays[1], keepdims=True)):
        assert tuple(kept.shape) == (3,) + (1,) * (z.ndim - 1)
    for times in (t, t.reshape(kept.shape), list(t)):
        assert_same(manifold.geodesic(z, w, times), as_complex(manifold.geodesic(x, u, t)))
    assert_same(manifold.retr_transp(z, w, w)[1], as_complex(manifold.retr_transp(x, u, u)[1]))
    assert_close(as_real(manifold.from_coordinates(z, manifold.to_coordinates(z, w))), u, 1e-13)
    assert_same(manifold.exp(x, w), manifold.exp(z, w))  # A weight beside complex data.
    assert manifold.check_shape(z)
    assert manifold.check_point_on_manifold(z)
    assert manifold.check_vector_on_tangent(z, manifold.random_tangent(z, seed=0))
    drawn = manifold.random(z.shape, "complex64", seed=1)
    assert_same(drawn, as_complex(manifold.random(x.shape, seed=1)))
    mean = riemkit.frechet_mean(manifold, np.stack([z, arrays[1]]), axis=-z.ndim - 1)
    assert_close(manifold.dist(mean, manifold.pairmean(z, arrays[1])), 0, 1e-12)


def test_a_real_array_beside_a_complex_one_is_read_by_its_shape():
    assert_close(ComplexSphere().dist([1, 0, 0], [1j, 0, 0]), np.pi / 2, 1e-6)
    assert_close(ComplexCircle().dist(np.ones(3), np.exp(1j * np.arange(3))), [0, 1, 2], 1e-15)
    with pytest.raises(ValueError, match="could be pairs or numbers with no imaginary part"):
        ComplexCircle().dist(np.array([1.0, 0.0]), 1j)
    with pytest.raises(ValueError, match=r"\(3,\), but needs.*real and the imaginary part"):
        ComplexSphere().projx([1.0, 0.0, 0.0])
    assert_off_manifold(ComplexCircle().dist, 1j, [1, 2j], match=r"`y\[1\]` is not on.*modulus 1")


def test_what_must_be_real_names_the_remedy():
    z = tensor([1j, 0], "complex64")
    for call in (
        lambda: Sphere().projx(z),
        lambda: ComplexSphere().geodesic(z, 0 * z, z[0]),
        lambda: riemkit.minimize(ops.sum, z, Euclidean()),
        lambda: ManifoldEmbedding(1, 2, Sphere(), weights=z[None]),
        lambda: riemkit.assign_to_manifold(keras.Variable(z, dtype="complex64"), ComplexSphere()),
    ):
        with pytest.raises(ValueError, match=r"real float type; got complex64.*as_real"):
            call()
    with pytest.raises(ValueError, match="need a complex manifold"):
        Sphere().projx([1j, 0])
    with pytest.raises(ValueError, match="`weights` must be real"):
        riemkit.frechet_mean(ComplexCircle(), [1j, 1], np.array([1, 1j]))
    with pytest.raises(TypeError, match="return its real part"):
        riemkit.minimize(ops.sum, z, ComplexSphere())
    with pytest.raises(ValueError, match=r"\(batch, steps, ..., coordinates, 2\).*as_real"):
        FrechetPooling(ComplexSphere())(ops.ones((4, 5, 3)))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_numpy_matrices_and_lists_of_traced_times():
    assert_close(as_real(np.matrix([[1j, 2]])), [[[0, 1], [2, 0]]])
    path = compiled(lambda t: as_real(ComplexCircle().geodesic(1 + 0j, 1j, [t, 2 * t])))
    assert_close(path(tensor(0.5, "float32")), to_pairs(np.exp([0.5j, 1j])), 1e-6)


def test_an_embedding_takes_a_complex_table_and_needs_the_axis_of_pairs():
    table, ids = np.exp(1j * np.arange(6).reshape(3, 2)), np.arange(3)
    phases = ManifoldEmbedding(3, (2, 2), ComplexCircle(), weights=table)
    assert_close(phases(ids), to_pairs(table), 1e-6)
    with pytest.raises(ValueError, match=r"as \(2, 2\).*Reshaped\(ComplexSphere\(\), \(3, 2\)\)"):
        ManifoldEmbedding(3, 2, ComplexSphere())
    whole = ManifoldEmbedding(3, 2, Reshaped(ComplexSphere(), (3, 2)))
    assert_close(np.linalg.norm(array(whole(ids))), 1, 1e-6)


def test_flat_space_keeps_its_argument_apart_from_the_axis_of_pairs():
    flat = ComplexEuclidean(2)
    assert (flat.ndims, flat.dim((3, 4, 2)), repr(flat)) == (3, 24, "ComplexEuclidean(ndims=2)")
    for copy in (pickle.loads(pickle.dumps(flat)), ComplexEuclidean.from_config(flat.get_config())):
        assert copy == flat != ComplexEuclidean(1)
        assert copy.ndims == 3


@slow_to_compile
@pytest.mark.parametrize(
    ("whole", "tolerance", "method"),
    [
        ("complex128", 1e-7, "lbfgs"),
        pytest.param("complex64", 2e-3, "cg", marks=beyond_share),
        pytest.param("complex128", 1e-7, "trust-region", marks=beyond_share),
    ],
)
def test_an_eigenvector_and_a_linear_system_together(whole, tolerance, method):
    rng, seen = np.random.default_rng(0), []
    a, b = normal(rng, 5, 5), normal(rng, 5)
    a = a @ a.conj().T / 5 + np.eye(5)
    matrix, target = tensor(a, whole), tensor(b, whole)

    def cost(point):
        x, w = point["x"], point["w"]
        misfit = ops.abs(ops.matmul(matrix, w) - target)
        return ops.real(ops.sum(ops.conj(x) * ops.matmul(matrix, x))) + ops.sum(misfit**2)

    start = {"x": np.eye(5, dtype=whole)[0], "w": np.zeros(5, whole)}
    manifolds = {"x": ComplexSphere(), "w": ComplexEuclidean()}
    result = riemkit.minimize(cost, start, manifolds, method, callback=seen.append)
    assert result.converged
    assert dtype_of(result.x["x"]) == dtype_of(seen[0].x["w"]) == whole
    least = np.linalg.eigh(a)[1][:, 0]
    assert_close(abs(np.vdot(least, array(result.x["x"]))), 1, tolerance)
    assert_close(as_real(result.x["w"]), to_pairs(np.linalg.solve(a, b)), tolerance)
    assert riemkit.solvers.check_gradient(cost, start, manifolds)
    assert riemkit.solvers.check_retraction(manifolds, start)


@beyond_share
def test_phase_synchronisation_reaches_the_certified_optimum():
    rng = np.random.default_rng(0)
    phases, noise = np.exp(2j * np.pi * rng.random(30)), normal(rng, 30, 30)
    c = np.outer(phases, phases.conj()) + 0.3 * (noise + noise.conj().T)
    matrix = tensor(c)

    def cost(x):
        z = as_complex(x)  # A real start gives the cost real pairs.
        return -ops.real(ops.sum(ops.conj(z) * ops.matmul(matrix, z)))

    result = riemkit.minimize(cost, to_pairs(np.ones(30)), ComplexCircle())
    z = to_complex(array(result.x))
    # The dual certificate of Bandeira, Boumal and Singer (2017) is positive semidefinite.
    assert np.linalg.eigvalsh(np.diag((z.conj() * (c @ z)).real) - c)[0] > -1e-7
    assert abs(np.vdot(z, phases)) > 29.5


@only_on("tensorflow")
@pytest.mark.slow
def test_a_cost_with_complex_eigenvalues_is_kept_from_xla():
    a = normal(np.random.default_rng(0), 3, 3).astype("complex64")
    a = a @ a.conj().T

    def cost(z):  # The least that a unit vector can add to the eigenvalues' sum of squares.
        return ops.sum(ops.abs(ops.eigh(a + z[:, None] * ops.conj(z))[0]) ** 2)

    with pytest.warns(UserWarning, match="wrong eigenvalues"):
        result = riemkit.minimize(cost, np.eye(3, dtype="complex64")[0], ComplexSphere())
    values = np.linalg.eigvalsh(a)
    assert_close(result.cost, np.sum(values**2) + 2 * values[0] + 1, rtol=1e-5)
