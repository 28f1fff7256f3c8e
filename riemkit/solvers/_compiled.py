"""Compile a cost once, and keep the result for as long as the cost lives and is unchanged."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, native
from riemkit.solvers import _cost
from riemkit.solvers._arguments import require_on_manifold
from riemkit.solvers._cost import Cost
from riemkit.solvers._method import Method
from riemkit.solvers._parcel import Parcel
from riemkit.solvers._program import Program
from riemkit.solvers._reads import Path, Reads, reads

_MOST_FOR_A_COST = 32


class _Kept(NamedTuple):
    program: Program
    marks: dict[Path, Any]


_shelves: dict[int, dict[Any, _Kept]] = {}  # By the id of the cost, or of a method's object.


@contextlib.contextmanager
def prepared(
    cost: Cost, method: Method[Any], parts: Sequence[Tensor], tol: Tensor
) -> Iterator[tuple[Program, Parcel]]:
    """A program for `cost`, and its run from `parts`. The program is the caller's alone."""
    shelf, key = _shelf(cost), (getattr(cost, "__func__", None), method)
    kept, before = shelf.pop(key, None), _reads(cost, method)
    if kept and any(before.marks.get(path, ...) != mark for path, mark in kept.marks.items()):
        kept = None
    program = kept.program if kept else Program(method)
    program.cost = cost
    try:
        run, is_on_manifold = program.begin(parts, tol)
        if not is_on_manifold:
            require_on_manifold(method.space.factors, parts)
        if kept is None:
            _compile(program, cost, run, method.space.joined(parts))
            # What a cost changes by running, such as a counter or a cache, is not its data.
            after = _reads(cost, method).marks
            kept = _Kept(program, {p: m for p, m in before.marks.items() if after.get(p, ...) == m})
        yield program, run
    finally:
        program.cost = None
        if kept:
            shelf[key] = kept
            for old in list(shelf)[:-_MOST_FOR_A_COST]:
                del shelf[old]


def _compile(program: Program, cost: Cost, run: Parcel, x: Tensor) -> None:
    # Uncompiled first, so that a mistake has a plain traceback, and a model builds its weights.
    _cost.value(cost, program.space, x)
    if not program.is_whole:
        return
    program.variables = _reads(cost, program.method).variables
    try:
        program.advance(run, 0, np.zeros(program.space.batch), 0)
    except Exception as error:
        failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    else:
        return
    program.is_whole = False
    _cost.value_and_gradient(cost, program.space, x)  # It may not run in any way.
    warnings.warn(
        f"minimize cannot compile this cost, and calls it from Python, which is slower. {failure}",
        stacklevel=5,
    )


def _reads(cost: Cost, method: Method[Any]) -> Reads:
    manifolds = [factor.manifold for factor in method.space.factors]
    return reads(cost, *manifolds) if native.compiles else Reads({}, [])


def _shelf(cost: Cost) -> dict[Any, _Kept]:
    owner = getattr(cost, "__self__", cost)
    if id(owner) not in _shelves:
        try:
            weakref.finalize(owner, _shelves.pop, id(owner), None)
        except TypeError:  # Nothing would tell when it is gone.
            return {}
    return _shelves.setdefault(id(owner), {})
