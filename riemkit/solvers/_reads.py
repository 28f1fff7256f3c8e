"""What a function can read besides its arguments.

A compiled cost holds the data that it read while it was traced. If a notebook then changes that
data, the old code would solve the old problem and call it converged. So a compiled cost is used
again only while everything that it can reach is as it was.
"""

import contextlib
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

Path: TypeAlias = tuple[Any, ...]
Members: TypeAlias = Iterable[tuple[Any, Any]]


class Reads(NamedTuple):
    marks: dict[Path, Any]  # For each way to reach an object, a value that changes when it does.
    variables: list[Variable]  # Keras's. Their values are arguments of the compiled code.


class _Identity:
    """Equal only for one object, which it holds so that no other takes its place."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.held is other.held


def reads(*roots: Any) -> Reads:
    """Follow closures, globals, containers and attributes, but not the code of libraries."""
    found = Reads({}, [])
    seen: dict[int, tuple[Path, Any]] = {}
    pending: list[tuple[Path, Any]] = [((i,), root) for i, root in enumerate(roots)]
    while pending:
        path, value = pending.pop()
        if value is None or isinstance(value, numbers.Number | str | bytes):
            found.marks[path] = type(value), value if value == value else "nan"
        elif id(value) in seen:
            found.marks[path] = seen[id(value)][0]
        else:
            seen[id(value)] = path, value
            found.marks[path], members = _opened(value)
            pending.extend(((*path, key), member) for key, member in members)
            if isinstance(value, keras.Variable):
                found.variables.append(value)
    return found


def _opened(value: Any) -> tuple[Any, Members]:
    """A mark of `value` itself, and what can be reached from it."""
    if native.is_variable(value) or ops.is_tensor(value):
        return _Identity(value), ()
    if isinstance(value, types.FunctionType):
        return value.__code__, _function_members(value)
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
    if isinstance(value, list | tuple | set | frozenset):
        return len(value), enumerate(value)
    if hasattr(type(value), "__array__"):
        array = np.asarray(value, order="C")
        if array.dtype.hasobject:
            return array.shape, enumerate(array.flat)
        return (array.dtype, array.shape, zlib.crc32(array.reshape(-1).view("uint8").data)), ()
    return _opened_instance(value)


def _opened_instance(value: Any) -> tuple[Any, Members]:
    state = (
        object.__getstate__(value)
        if hasattr(value, "__dict__") or hasattr(value, "__slots__")
        else None
    )
    parts = state if isinstance(state, tuple) else (state,)  # Its __dict__, and then its slots.
    members = {key: member for part in parts if part for key, member in part.items()}
    if _is_library(type(value).__module__):
        members = {key: member for key, member in members.items() if not key.startswith("_")}
    if isinstance(value, keras.Layer):
        members["variables"] = value.variables
    is_opaque = not hasattr(value, "__dict__") and not members
    mark = _Identity(value) if is_opaque else frozenset(members)
    return mark, [*members.items(), ("__class__", type(value))]


def _function_members(function: types.FunctionType) -> Members:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    yield "attributes", vars(function)
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield index, cell.cell_contents
    if not _is_library(function.__globals__.get("__name__")):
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
