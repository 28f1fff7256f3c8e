"""The package as a whole: the code in its docstrings, and running without TensorFlow."""

import doctest
import importlib
import pkgutil
import re

import pytest

import riemkit
from tests.budget import beyond_jax_share, slow_to_compile
from tests.support import BACKEND, is_available, only_on, run_python


@only_on("jax", "torch")
def test_trains_where_tensorflow_is_not_installed():
    script = """
import sys
sys.modules["tensorflow"] = None
import keras
from tests.optimizers.resumable import build, fit
print(keras.backend.backend(), int(fit(build()).optimizer.iterations))
"""
    result = run_python("-c", script, KERAS_X64_MODE="off")
    assert result.stdout.split() == [BACKEND, "2"], result.stderr


@only_on("tensorflow", "jax")
def test_the_torch_front_end_names_the_backend_that_it_needs():
    with pytest.raises(ImportError, match="KERAS_BACKEND=torch"):
        importlib.import_module("riemkit.torch")


@beyond_jax_share
@slow_to_compile
def test_docstring_examples():
    attempted = 0
    for found in pkgutil.walk_packages(riemkit.__path__, "riemkit."):
        if not re.fullmatch(
            r"riemkit\.backend\._(tensorflow|jax|torch)", found.name
        ) and is_available(found.name):
            result = doctest.testmod(importlib.import_module(found.name))
            assert not result.failed, found.name
            attempted += result.attempted
    assert attempted
