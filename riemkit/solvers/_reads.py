"""What a function can read besides its arguments.

A compiled cost holds the data that it read while it was traced. If a notebook then changes that
data, the old code would solve the old problem and call it converged. So a compiled cost is used
again only while everything that it can reach is as it was.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import numbers
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from riemkit.backend import Variable, native
from riemkit.manifolds import Manifold

Path: TypeAlias = tuple[Any, ...]
Members: TypeAlias = Iterable[tuple[Any, Any]]


@dataclasses.dataclass
class Reads:
    """What a function could reach at one moment.

    Attributes:
        marks: For each way to reach an object, a value that changes when the object does.
        variables: Keras's. Their values are arguments of the compiled code, so they have no mark.
        is_complete: Whether no object kept part of its state to itself.
    """

    marks: dict[Path, Any] = dataclasses.field(default_factory=dict)
    variables: list[Variable] = dataclasses.field(default_factory=list)
    is_complete: bool = True

    def holds_in(self, later: "Reads") -> bool:
        return all(p in later.marks and later.marks[p] == mark for p, mark in self.marks.items())

    def drop_tallies(self, earlier: "Reads") -> None:
        """Forget the counters and logs that the function has changed by running since `earlier`."""
        tallies = {
            path
            for path, mark in self.marks.items()
            if isinstance(mark, _Count)
            and isinstance(earlier.marks.get(path), _Count)
            and earlier.marks[path] != mark
        }
        for path in list(self.marks) if tallies else ():
            if any(path[:depth] in tallies for depth in range(1, len(path) + 1)):
                del self.marks[path]


class _Count(NamedTuple):
    """The mark of an integer, or of a list by its length."""

    kind: type
    number: int


class _Hidden(NamedTuple):
    """The mark of an object that has more state than can be seen."""

    visible: Any


class _Identity:
    """Equal only for one object, which it holds so that no other takes its place."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.held is other.held


def reads(*roots: Any) -> Reads:
    """Follow closures, globals, containers and attributes, but not the code of libraries."""
    found = Reads()
    seen: dict[int, tuple[Path, Any]] = {}
    pending: list[tuple[Path, Any]] = [((i,), root) for i, root in enumerate(roots)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, int):
            found.marks[path] = _Count(type(value), value)
        elif value is None or isinstance(value, numbers.Number | str | bytes):
            found.marks[path] = type(value), value if value == value else "nan"
        elif id(value) in seen:
            found.marks[path] = seen[id(value)][0]
        else:
            seen[id(value)] = path, value
            found.marks[path], members = _opened(value)
            pending.extend(((*path, key), member) for key, member in members)
            if isinstance(value, keras.Variable):
                found.variables.append(value)
            found.is_complete &= not isinstance(found.marks[path], _Hidden)
    return found


def _opened(value: Any) -> tuple[Any, Members]:
    """A mark of `value` itself, and what can be reached from it."""
    if native.is_variable(value) or ops.is_tensor(value):
        return _Identity(value), ()
    if isinstance(value, types.FunctionType):
        is_installed = _is_library(value.__globals__.get("__name__"))
        mark = _Hidden(value.__code__) if is_installed else value.__code__
        return mark, _function_members(value, with_globals=not is_installed)
    if isinstance(value, types.MethodType):
        return None, enumerate((value.__func__, value.__self__))
    if isinstance(value, functools.partial):
        return None, enumerate((value.func, value.args, value.keywords))
    if isinstance(value, property | staticmethod | classmethod):
        return None, enumerate(getattr(value, name, None) for name in ("fget", "__func__"))
    if isinstance(value, type | types.ModuleType):
        members = dict(_namespace_members(value))
        return (id(value), frozenset(members)), members.items()
    if isinstance(value, Mapping):
        return tuple(map(repr, value)), enumerate(value.values())
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return _Count(type(value), len(value)), enumerate(value)
    if hasattr(type(value), "__array__"):
        array = np.asarray(value, order="C")
        if array.dtype.hasobject:
            return array.shape, enumerate(array.flat)
        return (array.dtype, array.shape, zlib.crc32(array.reshape(-1).view("uint8").data)), ()
    return _opened_instance(value)


def _opened_instance(value: Any) -> tuple[Any, Members]:
    if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return _Hidden(_Identity(value)), ()
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)  # Its __dict__, and then its slots.
    members = {key: member for part in parts if part for key, member in part.items()}
    is_foreign = _is_library(type(value).__module__)
    if is_foreign:
        members = {key: member for key, member in members.items() if not key.startswith("_")}
    if isinstance(value, keras.Layer):
        members |= {"variables": value.variables, "layers": getattr(value, "layers", ())}
    names = frozenset(members)
    mark = _Hidden(names) if is_foreign and not isinstance(value, Manifold) else names
    return mark, [*members.items(), ("__class__", type(value))]


def _function_members(function: types.FunctionType, with_globals: bool) -> Members:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    yield "attributes", vars(function)
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield index, cell.cell_contents
    if with_globals:
        for name in _global_names(function.__code__):
            yield ("global", name), function.__globals__.get(name)


def _namespace_members(space: type | types.ModuleType) -> Members:
    if not _is_library(space.__module__ if isinstance(space, type) else space.__name__):
        yield "bases", getattr(space, "__bases__", ())
        for name, member in vars(space).items():
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, member


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    inner = (_global_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own).union(*inner)


@functools.cache
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "__main__":
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or package in sys.stdlib_module_names or package == "riemkit"
