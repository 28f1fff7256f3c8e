"""`GeneralizedStiefel` beyond the contract: eigenproblems, hard `b`, and `b` as a value."""

import copy
import pickle

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from keras import ops

import riemkit
from riemkit.manifolds import GeneralizedStiefel, Product, Sphere
from tests.budget import beyond_share, share, slow_to_compile
from tests.oracles import other_frames
from tests.support import (
    array,
    assert_close,
    assert_off_manifold,
    compiled,
    eps,
    only_on,
    run_python,
    tensor,
    variable,
)


def definite(n, condition=10.0, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n)))[0]
    return basis * np.geomspace(1, 1 / condition, n) @ basis.T


def defect(x, b):
    x = array(x).astype("float64")
    return np.abs(x.mT @ b @ x - np.eye(x.shape[-1])).max()


@slow_to_compile
@pytest.mark.parametrize("dtype", share(["float32", "float64"], ["float32"]))
def test_generalized_eigenvalues_of_one_b_after_another(dtype):
    a = definite(12, seed=9)
    for seed, unit, condition in [(0, 1e-20, 3), (1, 1e20, 10)]:
        b, cost = unit * definite(12, condition, seed), tensor(unit * a, dtype)
        manifold = GeneralizedStiefel(b)
        start = manifold.random((12, 3), dtype, seed=0)
        result = riemkit.minimize(lambda x, c=cost: ops.sum(x * (c @ x)), start, manifold)
        values = scipy.linalg.eigh(unit * a, b, eigvals_only=True)
        assert result.converged
        assert float(result.cost) == pytest.approx(values[:3].sum(), 1000 * eps(dtype))
        assert defect(result.x, b) < 100 * eps(dtype)


@slow_to_compile
def test_variables_of_one_shape_keep_their_own_b():
    bs = [definite(4, seed=seed) for seed in (0, 1, 0)]
    weights = [variable(array(m.random((4, 2), seed=0)), m) for m in map(GeneralizedStiefel, bs)]
    optimizer = riemkit.optimizers.RiemannianAdam(0.1)
    for _ in range(3):
        optimizer.apply([ops.ones((4, 2))] * 3, weights)
    assert max(defect(w.value, b) for w, b in zip(weights, bs, strict=True)) < 2e-6


@beyond_share
@pytest.mark.parametrize(("dtype", "condition"), [("float32", 1e8), ("float64", 1e12)])
def test_an_ill_conditioned_b_costs_only_what_rounding_must(dtype, condition):
    b = definite(30, condition)
    manifold, rng = GeneralizedStiefel(b), np.random.default_rng(0)
    bound = eps(dtype) * condition**0.5 + eps("float64") * condition
    x = manifold.random((4, 30, 3), dtype, seed=0)
    u = manifold.random_tangent(x, seed=1)
    gradient = manifold.egrad2rgrad(x, rng.standard_normal(x.shape).astype(dtype))
    for y in (x, manifold.projx(x + 1), manifold.retr(x, u), manifold.exp(x, u)):
        assert defect(y, b) < bound
        assert manifold.check_point_on_manifold(y)
        assert not manifold.check_point_on_manifold(1.1 * y)
    assert manifold.check_vector_on_tangent(x, u)
    assert manifold.check_vector_on_tangent(x, gradient)
    assert not manifold.check_vector_on_tangent(x, x)
    assert_close(manifold.dist(x, manifold.exp(x, u)), np.ones(4), 10 * bound)
    # Along the large eigenvalues a point is small, and loses nothing.
    values, vectors = np.linalg.eigh(b)
    small = (vectors / np.sqrt(values))[:, -2:].astype(dtype)
    assert_close(manifold.projx(small), small, 10 * eps(dtype))


@beyond_share
@pytest.mark.parametrize("units", [1e-25, 1e25, np.geomspace(1e-9, 1e9, 5)], ids=str)
def test_rows_in_any_units(units):
    b, units = definite(5), np.broadcast_to(units, 5)[:, None]
    plain, scaled = GeneralizedStiefel(b), GeneralizedStiefel(units * b * units.T)
    x, y = array(plain.random((2, 5, 2), seed=0))
    xs, ys = np.float32([x, y] / units)
    assert_close(array(scaled.random((2, 5, 2), seed=0)) * units, [x, y], 1e-5)
    assert_close(scaled.dist(xs, ys), plain.dist(x, y), 1e-5)
    assert_close(array(scaled.retr(xs, ys)) * units, plain.retr(x, y), 1e-5)
    gradient = scaled.egrad2rgrad(xs, np.float32(y * units))
    assert_close(array(gradient) * units, plain.egrad2rgrad(x, y), 1e-5)
    for size in (0, 1e-30, 1e30):
        assert defect(scaled.projx(np.float32(size * y)), scaled.b) < 2e-6
    assert_off_manifold(scaled.norm, 2 * xs, ys, match="`x` is not on the manifold")


@beyond_share
def test_close_pairs_in_a_large_table():
    geometry, rng = other_frames.ROWS[0], np.random.default_rng(0)
    xs = geometry.others(rng, [geometry.points(rng, 1)[0]] * 4)
    ys = geometry.each("exp", xs, geometry.tangents(rng, xs, 1e-5))
    xs, ys = np.float32(xs), np.float32(ys)
    table = geometry.manifold.unchecked()._pairwise_by_products(tensor(xs), tensor(ys))
    assert_close(table, geometry.manifold.dist(xs[:, None], ys), rtol=1e-4)
    assert_close(ops.diagonal(table), geometry.each("dist", xs, ys), rtol=1e-5)


def test_b_of_any_kind_is_copied():
    b = np.float32([[2, 1], [1, 3]])
    weight = variable(b)
    kinds = [GeneralizedStiefel(given) for given in ([[2, 1], [1, 3]], b, tensor(b), weight)]
    b[0, 0] = 9
    weight.assign(b)
    assert len(set(kinds)) == 1
    assert kinds[1].b.tolist() == [[2, 1], [1, 3]]
    with pytest.raises(ValueError, match="read-only"):
        kinds[1].b[0, 0] = 9


@pytest.mark.parametrize("n", [2, 20])
def test_the_last_bit_of_b_tells_manifolds_apart(n):
    b = definite(n)
    other = b.copy()
    other[-1, -1] = np.nextafter(b[-1, -1], 9)
    first, second = GeneralizedStiefel(b), GeneralizedStiefel(other)
    assert first != second
    assert hash(first) != hash(second)
    assert repr(first) != repr(second)
    assert len(repr(first)) < 250
    assert Product((first, (n, 1)), (Sphere(), 2)) != Product((second, (n, 1)), (Sphere(), 2))
    assert first.static_config() == second.static_config()
    for twin in (pickle.loads(pickle.dumps(first)), copy.deepcopy(first)):
        assert twin == first
        assert not twin.b.flags.writeable


LOAD = """
import sys, keras, numpy as np, riemkit
layer = keras.saving.load_model(sys.argv[1] + "/model.keras").layers[0]
np.save(sys.argv[1] + "/b.npy", layer.kernel.constraint.manifold.b)
"""


@beyond_share
def test_a_saved_model_keeps_b_exactly_in_a_new_process(tmp_path):
    b = definite(6)
    constraint = riemkit.OnManifold(GeneralizedStiefel(b))
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(2, kernel_constraint=constraint)]
    )
    model.save(tmp_path / "model.keras")
    process = run_python("-c", LOAD, tmp_path)
    assert process.returncode == 0, process.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), b, strict=True)


RANK_3 = np.random.default_rng(3).standard_normal((4, 3))


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (np.ones((2, 3)), r"square matrix; got the shape \(2, 3\)"),
        ([1.0, 2.0], r"square matrix; got the shape \(2,\)"),
        (np.ones((0, 0)), "square matrix"),
        ([[1.0, 0.0], [0.0]], "square matrix of real numbers"),
        (None, "square matrix of real numbers"),
        (np.eye(2, dtype=complex), "real numbers"),
        ([[1, 0], [0, np.nan]], "finite"),
        (1e-30 * np.array([[1, 0.1], [0, 1]]), r"symmetric, but b\[0, 1\] is 1e-31"),
        ([[1, 0], [0, -2]], "positive definite, but has -2 on its diagonal"),
        ([[1, 2], [2, 1]], "positive definite, but its eigenvalues go from -1 to 3"),
        (RANK_3 @ RANK_3.T, "positive definite.*singular"),
        ([[1, 1 - 2e-16], [1 - 2e-16, 1]], "positive definite.*singular"),
    ],
)
def test_a_bad_b_is_refused_with_its_fault(b, message):
    with pytest.raises(ValueError, match=message):
        GeneralizedStiefel(b)


def test_other_errors_name_their_cause():
    with pytest.raises(TypeError, match=r"sparse.*b\.toarray\(\)"):
        GeneralizedStiefel(scipy.sparse.eye(3))
    for shape in [(4, 2), (3, 4)]:
        with pytest.raises(ValueError, match="n >= p >= 1, and n = 3, the size of `b`"):
            GeneralizedStiefel(np.eye(3)).random(shape)
    with pytest.raises(ValueError, match="units that float32 cannot hold"):
        GeneralizedStiefel(1e-90 * np.eye(3)).random((3, 1))


@only_on("tensorflow", "jax")
def test_a_traced_b_is_refused_and_a_trace_leaves_nothing_behind():
    with pytest.raises(ValueError, match="must be a constant"):
        compiled(lambda b: GeneralizedStiefel(b).projx(b))(ops.eye(2))
    manifold, x = GeneralizedStiefel(4 * np.eye(2)), ops.eye(2) / 2
    for run in (compiled, lambda f: f):
        assert_close(run(lambda x: manifold.inner(x, x, x))(x), 2)


@only_on("torch")
def test_a_first_call_in_inference_mode_does_not_stop_training():
    import torch

    manifold, x = GeneralizedStiefel(4 * np.eye(2)), torch.eye(2) / 2
    with torch.inference_mode():
        manifold.inner(x, x, x)
    u = x.clone().requires_grad_()
    manifold.inner(x, u, u).backward()
    assert_close(u.grad, 4 * np.eye(2))
