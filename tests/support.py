"""Helpers for tests that run on all three backends."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit.backend import Native

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent
FRONT_ENDS = {"riemkit.torch": "torch", "riemkit.optax": "jax"}


def is_available(name):
    """Whether a dotted name can be imported here: it is in no front end of another backend."""
    return FRONT_ENDS.get(".".join(name.split(".")[:2]), BACKEND) == BACKEND


@functools.cache
def device():
    """The kind of device that Keras puts tensors on, by PyTorch's names: "cpu" or "cuda"."""
    if BACKEND == "torch":
        return ops.zeros(()).device.type
    return "cpu" if keras.distribution.list_devices()[0].startswith("cpu") else "cuda"


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"a feature of {backends}")


def require_fused_kernels():
    if device() != "cpu":
        pytest.skip("only a CPU takes the fused kernels")


def tensor(value, dtype=None):
    value = np.array(value, dtype)
    return ops.convert_to_tensor(value, value.dtype.name)


def array(value):
    return ops.convert_to_numpy(value)


def dtype_of(value):
    return keras.backend.standardize_dtype(value.dtype)


def eps(dtype):
    return float(np.finfo(dtype).eps)


def assert_close(actual, expected, atol=0.0, rtol=0.0):
    """Unlike NumPy's, this wants equal shapes and accepts no NaN."""
    actual, expected = (
        array(actual),
        np.asarray(array(expected) if ops.is_tensor(expected) else expected),
    )
    assert expected.shape in (actual.shape, ())
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol, atol, equal_nan=False)


def assert_same(actual, expected):
    np.testing.assert_array_equal(array(actual), array(expected), strict=True)


def gradient(function, *args):
    """The gradients of `sum(function(*args))`, as arrays."""

    def total(*args):
        # PyTorch will not differentiate a result that ignores its arguments.
        return ops.sum(function(*args)) + 0 * ops.sum(args[0])

    return [array(grad) for grad in ops.grad(total, tuple(range(len(args))))(*map(tensor, args))]


def hessian_product(function, x, v):
    if BACKEND == "torch":  # There `ops.grad` cannot be nested.
        import torch

        return array(torch.autograd.functional.vhp(function, x, v)[1])
    return array(ops.grad(lambda y: ops.sum(ops.grad(function)(y) * v))(x))


def variable(value, manifold=None, dtype=None):
    value = np.array(value, dtype)
    result = keras.Variable(tensor(value), dtype=value.dtype.name)
    if manifold is not None:
        riemkit.assign_to_manifold(result, manifold)
    return result


def sparse(ids, values):
    return riemkit.SparseRows(tensor(ids, "int32"), tensor(values))


def compiled(function):
    """`function` as the backend's compiler sees it."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    return function


def no_grad():
    """Keras's own optimizers need this on PyTorch."""
    if BACKEND != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def run_python(*args, **environment):
    """Run Python in a new process, on this backend unless told otherwise."""
    environment = os.environ | {"KERAS_BACKEND": BACKEND} | environment
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def without_numpy_route(monkeypatch):
    """For a module that imports it: eager SPD calls run the code that traces and derivatives do."""
    monkeypatch.setattr(Native, "host_arrays", lambda *_: None)


def checks_without_reading():
    """On a GPU, PyTorch gives NaN for a point that is off its manifold, and does not raise."""
    return BACKEND == "torch" and device() != "cpu"


def assert_raises(function, *args, match, is_off=False):
    """An eager call raises. If that is for a point that `is_off` its manifold, it may give NaN."""
    if is_off and checks_without_reading():
        assert np.isnan(array(function(*args))).any()
    else:
        with pytest.raises(ValueError, match=match):
            function(*args)


def assert_off_manifold(function, *args, match):
    assert_raises(function, *args, match=match, is_off=True)


def assert_refused(function, *args, match, is_off=False):
    """An eager call raises, and a compiled one gives NaN."""
    assert_raises(function, *args, match=match, is_off=is_off)
    if BACKEND != "torch":
        assert np.isnan(array(compiled(function)(*args))).any()


@pytest.fixture(autouse=True)
def without_x64():
    """For a folder whose conftest.py imports it: users of plain PyTorch leave Keras's mode off."""
    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("off")
    yield
    keras.config.set_x64_mode(mode)


@pytest.fixture(autouse=True)
def on_keras_device():
    """For a folder whose conftest.py imports it: PyTorch's own tensors go on the GPU, if any."""
    import torch

    with contextlib.nullcontext() if device() == "cpu" else torch.device(device()):
        yield
