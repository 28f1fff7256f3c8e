"""The package as a whole: its imports, and the code in its docstrings."""

import ast
import doctest
import importlib
import pkgutil
import re

import riemkit
from tests.budget import beyond_jax_share
from tests.support import BACKEND, ROOT, only_on, run_python

RANKS = {"backend": 0, "numerics": 1, "manifolds": 2, "variable": 3}
RANKS |= dict.fromkeys(["optimizers", "layers", "solvers"], 4) | {"plot": 5}
SOURCES = [p for p in (ROOT / "riemkit").rglob("*.py") if p != ROOT / "riemkit" / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_folders_import_only_from_those_above_them():
    for path in SOURCES:
        part = path.relative_to(ROOT / "riemkit").parts[0]
        for name in imports(path):
            package, _, rest = name.partition(".")
            assert not name.startswith(("keras.src", "tensorflow.python")), path
            assert part == "backend" or package not in ("tensorflow", "jax", "torch"), path
            if package == "riemkit":
                other = rest.partition(".")[0]
                assert other == part or RANKS[other] < RANKS[part], (path, name)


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


@beyond_jax_share
def test_docstring_examples():
    attempted = 0
    for found in pkgutil.walk_packages(riemkit.__path__, "riemkit."):
        if not re.fullmatch(r"riemkit\.backend\._(tensorflow|jax|torch)", found.name):
            result = doctest.testmod(importlib.import_module(found.name))
            assert not result.failed, found.name
            attempted += result.attempted
    assert attempted
