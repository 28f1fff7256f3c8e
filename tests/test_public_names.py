"""What is public: exactly the names, members and arguments that `public_names.txt` lists.

Changing or removing a line that the manual shows needs an upgrade step in `CHANGELOG.md`.
`python -m tests.test_public_names` prints the list as the code has it.
"""

import importlib
import inspect
import pkgutil

import riemkit
from tests.support import ROOT

FOLDERS = [
    "distributions",
    "layers",
    "manifolds",
    "numerics",
    "optimizers",
    "plot",
    "solvers",
    "variable",
]
MODULES = [riemkit, *(importlib.import_module(f"riemkit.{name}") for name in FOLDERS)]


def arguments(value):
    """The names and kinds of the arguments; one that has a default ends in `=`."""
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return ""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(value).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "")


def members(cls, exported):
    """The public members that riemkit gives `cls`, without those of an exported base."""
    bases = [base for base in cls.__mro__[1:] if base in exported]
    own = [base for base in cls.__mro__ if base.__module__.startswith("riemkit.")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    foreign = [base for base in cls.__mro__ if base not in own]
    return sorted(name for name in names if not any(hasattr(b, name) for b in bases + foreign))


def listing():
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    for module in MODULES:
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{arguments(value)}"
            for member in members(value, exported) if inspect.isclass(value) else []:
                yield f"{module.__name__}.{name}.{member}{arguments(getattr(value, member))}"


def test_the_public_names_are_those_listed():
    promised = (ROOT / "tests" / "public_names.txt").read_text(encoding="utf-8").splitlines()
    assert list(listing()) == promised


def test_nothing_else_looks_public():
    for module in MODULES:
        files = {found.name: found.ispkg for found in pkgutil.iter_modules(module.__path__)}
        visible = {name for name in {*vars(module), *files} if not name.startswith("_")}
        loose = {name for name in visible - set(module.__all__) if not files.get(name)}
        assert loose == ({"protocol"} if module is riemkit.manifolds else set())


if __name__ == "__main__":
    print(*listing(), sep="\n")
