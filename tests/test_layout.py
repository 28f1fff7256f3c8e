"""The structure of the source: small folders, imports that go one way, and no reaching inside."""

import ast
import graphlib

import pytest

from tests.support import ROOT

# A folder imports only from the tiers before its own.
TIERS = [
    ["_config"],
    ["backend"],
    ["numerics"],
    ["manifolds"],
    ["distributions"],
    ["updates"],
    ["variable"],
    ["optimizers", "torch", "optax", "solvers", "layers"],
    ["plot"],
    ["_pickles"],
]
# The one folder that may import a package, beside `backend`.
FRONT_ENDS = {"tensorflow": None, "torch": "torch", "jax": "optax", "optax": "optax"}
RANKS = {folder: rank for rank, tier in enumerate(TIERS) for folder in tier}
PATHS = sorted((ROOT / "riemkit").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in PATHS}
SUBMODULES = [name for name in TREES if name != "riemkit"]


def folder(module):
    return module.split(".")[1]


def nodes(module, kind):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]


def imports(module):
    """The modules that `module` imports, in its functions too."""
    found = {alias.name for node in nodes(module, ast.Import) for alias in node.names}
    for node in nodes(module, ast.ImportFrom):
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        found |= {name if name in TREES else node.module for name in names}
    return found


def test_no_folder_has_more_than_18_modules():
    for directory in {path.parent for path in PATHS}:
        assert len(list(directory.glob("*.py"))) <= 18, directory


def test_folders_import_only_from_those_above_them():
    for module in SUBMODULES:
        for other in imports(module) & TREES.keys():
            is_inside = folder(other) == folder(module)
            assert is_inside or RANKS[folder(other)] < RANKS[folder(module)], (module, other)


def test_modules_import_each_other_in_no_cycle():
    graph = {module: imports(module) & TREES.keys() for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_backend_folder_and_a_front_end_import_a_backend_or_its_private_parts():
    for module in SUBMODULES:
        for name in imports(module):
            if (package := name.partition(".")[0]) in FRONT_ENDS:
                assert folder(module) in ("backend", FRONT_ENDS[package]), (module, name)
            if name.startswith("keras.src"):
                assert module == "riemkit.backend.keras_internals", (module, name)
            if name.startswith(("tensorflow.python", "jax._src", "torch._")):
                assert module == "riemkit.backend._tensorflow._internals", (module, name)


def test_other_folders_use_only_the_manifold_protocol():
    inside = [module for module in SUBMODULES if folder(module) == "manifolds"]
    classes = [node for module in inside for node in nodes(module, ast.ClassDef)]
    members = {getattr(item, "name", "") for node in classes for item in node.body}
    members |= {node.attr for module in inside for node in nodes(module, ast.Attribute)}
    private = {name for name in members if name.startswith("_") and not name.endswith("__")}
    private -= {"_replace", "_asdict", "_fields"}  # Public members of named tuples.
    assert {"_contains", "_validates"} <= private
    for module in set(SUBMODULES) - set(inside):
        assert imports(module) & set(inside) <= {"riemkit.manifolds", "riemkit.manifolds.protocol"}
        for node in nodes(module, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            assert is_own or node.attr not in private, (module, ast.unparse(node))


@pytest.mark.parametrize("module", ["gc", "dis"])
def test_the_interpreter_is_not_imported(module):
    assert not [name for name in TREES if module in imports(name)]


def test_the_interpreter_is_not_inspected():
    tricks = {
        "__closure__",
        "__code__",
        "__globals__",
        "getclosurevars",
        "getrefcount",
        "_getframe",
    }
    for module in TREES:
        assert not tricks & {node.attr for node in nodes(module, ast.Attribute)}, module
