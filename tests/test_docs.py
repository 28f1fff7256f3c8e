"""The README and the manual: their code runs, and their names exist.

`make docs` checks the links between the manual's pages.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import re

import keras
import pytest

import riemkit
from tests.budget import share
from tests.pages import blocks, read
from tests.support import BACKEND, FRONT_ENDS, ROOT, is_available, only_on

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
MODULES = [
    "riemkit",
    *(
        f"riemkit.{found.name}"
        for found in pkgutil.iter_modules(riemkit.__path__)
        if found.name not in ("backend", "updates") and not found.name.startswith("_")
    ),
]
MODULES = list(filter(is_available, MODULES))
# The pages that are written for one backend.
BACKENDS = {"pytorch.md": "torch", "geoopt.md": "torch", "jax.md": "jax"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


# That page's code needs several devices, so `tests/distributed` runs it.
WITH_CODE = [page for page in PAGES if any(blocks(page)) and page.name != "distributed.md"]
FOR_ALL = [page for page in WITH_CODE if page.name not in BACKENDS]
FOR_THIS = [page for page in WITH_CODE if BACKENDS.get(page.name) == BACKEND]


@pytest.mark.parametrize(
    "page", share(FOR_ALL, [README, DOCS / "index.md"]) + FOR_THIS, ids=name_of
)
def test_code_runs(page, tmp_path, monkeypatch):
    """A block that names a front end runs on the backend of that front end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "docs"}
    for block in blocks(page):
        if all(is_available(module) for module in FRONT_ENDS if module in block):
            exec(compile(block, str(page), "exec"), names)


def readme_targets():
    text = read(README)
    return re.findall(r"\]\((?!https?:)([^)]+)\)", text) + re.findall(r'src="([^"]+)"', text)


def test_readme_links_and_images_exist():
    for target in readme_targets():
        path, _, anchor = target.partition("#")
        assert (ROOT / path).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", read(ROOT / path), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, target


def test_readme_links_to_every_page():
    pages = {name_of(page) for page in PAGES[1:] if page.parent.name != "reference"}
    assert not pages - set(readme_targets())


def exports(module):
    return {name: getattr(module, name) for name in module.__all__}


@functools.cache
def public():
    """Every class and function that some `__all__` lists, by its full name."""
    return {
        f"{module}.{name}": value
        for module in MODULES
        for name, value in exports(importlib.import_module(module)).items()
        if not inspect.ismodule(value)
    }


def test_reference_has_every_public_name():
    text = "".join(map(read, DOCS.glob("reference/*.md")))
    names = filter(is_available, re.findall(r"^::: (\S+)", text, re.MULTILINE))
    shown = list(map(pkgutil.resolve_name, names))
    assert not [name for name, value in public().items() if value not in shown]
    # The reference leaves out whatever has no docstring.
    assert not [name for name, value in public().items() if not value.__doc__]


def test_full_names_exist():
    for page in PAGES:
        for name in filter(is_available, re.findall(r"`(riemkit(?:\.\w+)+)", read(page))):
            pkgutil.resolve_name(name)


def riemkit_column(page):
    """The code in each table's column that is headed "riemkit"."""
    for table in re.findall(r"(?:^\|.*\n)+", read(page), re.MULTILINE):
        header, _, *rows = (line.strip("|\n").split("|") for line in table.splitlines())
        if header[0] in (" Keras 2 ", " model "):
            continue
        column = header.index(" riemkit ")
        for row in rows:
            yield from re.findall(r"`([^`]+)`", row[column])


def members(cls):
    """Its public attributes. A dataclass's fields are among them, with or without a default."""
    names = [*dir(cls), *getattr(cls, "__dataclass_fields__", ())]
    return {name: getattr(cls, name, None) for name in names if not name.startswith("_")}


@functools.cache
def vocabulary():
    """What each short name can mean: a public class or function, or a member of such a class."""
    meanings = {"assign": [keras.Variable.assign]}
    for full_name, value in public().items():
        found = {full_name.rpartition(".")[2]: value}
        for name, meaning in (found | members(value) if inspect.isclass(value) else found).items():
            meanings.setdefault(name, []).append(meaning)
    return meanings


def meanings_of(node):
    code = ast.unparse(node)
    if code.startswith(("riemkit.", "keras.")):
        return [pkgutil.resolve_name(code)]
    if isinstance(node, ast.Name):
        return vocabulary().get(node.id, [])
    owner = node.value.func if isinstance(node.value, ast.Call) else node.value
    classes = [cls for cls in meanings_of(owner) if inspect.isclass(cls)]
    if classes:
        return [members(cls)[node.attr] for cls in classes if node.attr in members(cls)]
    return vocabulary().get(node.attr, [])


def parameters(value):
    return set(inspect.signature(value).parameters) if callable(value) else set()


@functools.cache
def arguments():
    functions = [*public().values(), *members(riemkit.manifolds.Manifold).values()]
    return set().union(*map(parameters, functions))


def exists(code):
    """Whether riemkit has what the code names or calls. Names inside a call stand for values."""
    if option := re.fullmatch(r"(\w+)=.*", code):
        return option[1] in arguments()
    tree = ast.parse(code, mode="eval").body
    if isinstance(tree, ast.Name | ast.Attribute):
        return bool(meanings_of(tree)) or code in arguments()
    return all(
        any({k.arg for k in call.keywords} <= parameters(f) for f in meanings_of(call.func))
        for call in ast.walk(tree)
        if isinstance(call, ast.Call)
    )


@pytest.mark.parametrize(
    "peer", ["tensorflow-riemopt", pytest.param("geoopt", marks=only_on("torch")), "pymanopt"]
)
def test_moving_guides_give_names_that_exist(peer):
    given = list(riemkit_column(DOCS / "moving" / f"{peer}.md"))
    assert given
    assert not [code for code in given if not exists(code)]


def test_a_peers_name_does_not_pass_for_ours():
    for code in [
        "expmap",
        "Lorentz()",
        "Poincare(c=1)",
        "Sphere().exp0(u)",
        "keepdim=True",
        "Result.point",
    ]:
        assert not exists(code), code
