"""What `args` holds reaches the user's functions intact, or is refused."""

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import minimize
from riemkit.manifolds import Euclidean
from tests.support import BACKEND, assert_close, tensor

GOAL, START = np.float32([1, 2]), np.float32([0, 0])


def distance(x, goal, *_):
    return ops.sum(ops.square(x - goal))


def sparse_identity():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.sparse.eye(2)
    if BACKEND == "jax":
        from jax.experimental import sparse

        return sparse.eye(2, dtype="float32")
    return tensor(np.eye(2), "float32").to_sparse()


@pytest.fixture
def x64_off(monkeypatch):
    """The default of Keras, and of JAX."""
    monkeypatch.setattr(keras.src.backend.config, "_X64_MODE", "off")
    if BACKEND == "jax":
        import jax

        before = jax.config.jax_explicit_x64_dtypes
        jax.config.update("jax_explicit_x64_dtypes", "warn")
    yield
    if BACKEND == "jax":
        jax.config.update("jax_explicit_x64_dtypes", before)


@pytest.mark.filterwarnings("error::UserWarning")
def test_numpy_indices_need_no_x64_mode(x64_off):
    def cost(x, order):
        return distance(ops.take(x, order), tensor(GOAL, "float32"))

    assert_close(minimize(cost, START, Euclidean(), args=np.arange(2)[::-1]).x, [2, 1], 1e-5)


def solve_with_large_integers():
    def cost(x, large):
        return distance(x, ops.cast(large, "float32") / 2.0**32)

    return minimize(cost, START, Euclidean(), args=np.array([1, 2]) * 2**32).x


def test_large_integers_do_not_wrap():
    assert_close(solve_with_large_integers(), GOAL, 1e-5)


def test_large_integers_do_not_wrap_without_x64_mode(x64_off):
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="do not fit in int32"):
            solve_with_large_integers()
    else:
        assert_close(solve_with_large_integers(), GOAL, 1e-5)


def test_a_mask_is_not_dropped():
    with pytest.raises(TypeError, match="masked array"):
        minimize(distance, START, Euclidean(), args=np.ma.array(GOAL, mask=[False, True]))


def test_a_preconditioner_gets_nested_tensors_as_arrays_and_sparse_ones_as_they_are():
    sparse, seen = sparse_identity(), []

    def preconditioner(x, u, goal, data, log):
        log.append((type(data["dense"]), data["sparse"] is sparse))
        return u

    args = GOAL, {"dense": tensor(GOAL, "float32"), "sparse": sparse}, seen
    result = minimize(distance, START, Euclidean(), args=args, preconditioner=preconditioner)
    assert_close(result.x, GOAL, 1e-5)
    assert set(seen) == {(np.ndarray, True)}


def test_a_container_without_arrays_is_not_copied():
    def cost(x, goal, log):
        log.append(None)
        return distance(x, goal)

    minimize(cost, START, Euclidean(), args=(GOAL, calls := []))
    assert calls
