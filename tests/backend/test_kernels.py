"""What a backend writes out in other operations gives the values of NumPy, also when traced."""

import re

import numpy as np
import pytest
from keras import ops
from scipy.stats import ortho_group

from riemkit.backend import native
from tests.support import BACKEND, only_on

EPSILON = np.finfo(np.float32).eps


def traced(function):
    """On TensorFlow, a graph that is not for XLA, as an export traces it."""
    if BACKEND != "tensorflow":
        return function
    import tensorflow as tf

    return tf.function(function, autograph=False)


@pytest.mark.parametrize(
    ("name", "value", "slope", "largest"),
    [("asinh", np.arcsinh, lambda x: 1 / np.hypot(1, x), 1e18), ("sinh", np.sinh, np.cosh, 80)],
)
def test_values_and_slopes_keep_their_relative_accuracy(name, value, slope, largest):
    sizes = np.geomspace(1e-30, largest, 4000)
    x = np.concatenate([sizes, -sizes, [0]]).astype(np.float32)
    function, exact = getattr(native, name), x.astype(np.float64)
    gradient = traced(lambda x: native.gradient(lambda x: ops.sum(function(x)), x))
    found, slopes = (ops.convert_to_numpy(f(ops.array(x))) for f in (traced(function), gradient))
    # To a few roundings of the result, and one of the argument.
    allowed = EPSILON * (4 * np.abs(value(exact)) + np.abs(exact) * slope(exact))
    assert (np.abs(found - value(exact)) <= allowed).all()
    np.testing.assert_allclose(slopes, slope(exact), rtol=64 * EPSILON)


def test_clearing_low_bits():
    integers = np.array([0, 1, 4097, -1, -4097, 2**31 - 1, -(2**31)], np.int32)
    found = traced(lambda x: native.clear_low_bits(x, 12))(ops.array(integers))
    np.testing.assert_array_equal(ops.convert_to_numpy(found), integers & -4096)


@only_on("tensorflow")
def test_determinants_where_xla_has_no_kernel(monkeypatch):
    monkeypatch.setattr("riemkit.backend._tensorflow._kernels.XLA_HAS_DET", False)
    rng = np.random.default_rng(0)
    swaps = [np.eye(7)[rng.permutation(7)] for _ in range(10)]
    q = np.stack([*ortho_group.rvs(7, 20, rng), *swaps, np.eye(7), -np.eye(7)]).reshape(4, 8, 7, 7)
    rough = ops.array(q + 1e-3 * rng.standard_normal(q.shape), "float32")
    found = native.compile_pure(native.orthogonal_det)(rough)
    np.testing.assert_array_equal(found, np.sign(np.linalg.det(q)))


@only_on("jax")
def test_a_large_batch_is_factorised_in_parts_that_jaxlib_does_not_split():
    import jax

    root = np.random.default_rng(0).normal(size=(3, 67, 16, 16)).astype("float32")
    a = root @ root.mT + 16 * np.eye(16, dtype="float32")
    factor = jax.jit(lambda a: native.invert_lower(native.cholesky(a)))
    np.testing.assert_allclose(factor(a), np.linalg.inv(np.linalg.cholesky(a)), 0, 1e-6)
    calls = [line for line in factor.lower(a).as_text().splitlines() if "@lapack_" in line]
    batches = {size for line in calls for size in re.findall(r"<(\d+)x16x16", line)}
    assert batches == {"1", "2"}
