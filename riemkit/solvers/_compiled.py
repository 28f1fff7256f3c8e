"""Compile a cost once, and keep the result for as long as the cost lives and is unchanged."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.solvers import _cost
from riemkit.solvers._arguments import require_on_manifold
from riemkit.solvers._cost import Cost
from riemkit.solvers._method import Method
from riemkit.solvers._parcel import Parcel
from riemkit.solvers._program import Program
from riemkit.solvers._reads import Reads, reads
from riemkit.solvers._space import Space

_MOST_FOR_A_COST = 32


class _Witness(NamedTuple):
    """The cost at one point. It shows a change of data that `reads` cannot see."""

    x: Tensor
    state: list[tuple[Variable, Tensor]]
    value: bytes


class _Kept(NamedTuple):
    program: Program
    reads: Reads
    witness: _Witness | None


_shelves: dict[int, dict[Any, _Kept]] = {}  # By the id of the cost, or of a method's object.


@contextlib.contextmanager
def prepared(
    cost: Cost, method: Method[Any], parts: Sequence[Tensor], tol: Tensor
) -> Iterator[tuple[Program, Parcel]]:
    """A program for `cost`, and its run from `parts`. The program is the caller's alone."""
    shelf, key = _shelf(cost), (getattr(cost, "__func__", None), method)
    kept, now = shelf.pop(key, None), _reads(cost, method)
    if kept and not _is_current(kept, cost, now):
        kept = None
    program = kept.program if kept else Program(method)
    program.cost = cost
    try:
        run, is_on_manifold = program.begin(parts, tol)
        if not is_on_manifold:
            require_on_manifold(method.space.factors, parts)
        kept = kept or _compiled(program, cost, run, method.space.joined(parts), now)
        yield program, run
    finally:
        program.cost = None
        if kept:
            shelf[key] = kept
            for old in list(shelf)[:-_MOST_FOR_A_COST]:
                del shelf[old]


def _is_current(kept: _Kept, cost: Cost, now: Reads) -> bool:
    program, then, witness = kept
    if not program.is_whole:
        return True
    if not then.holds_in(now):
        return False
    if witness is None:
        return True
    with keras.StatelessScope(witness.state):
        return _bits(cost, program.space, witness.x) == witness.value


def _compiled(program: Program, cost: Cost, run: Parcel, x: Tensor, before: Reads) -> _Kept:
    # Uncompiled first, so that a mistake has a plain traceback, and a model builds its weights.
    value = _bits(cost, program.space, x)
    if not program.is_whole:
        return _Kept(program, before, None)
    program.variables = _reads(cost, program.method).variables
    if failure := _failure_to_compile(program, run):
        program.is_whole = False
        _cost.value_and_gradient(cost, program.space, x)  # It may not run in any way.
        message = "minimize cannot compile this cost, and calls it from Python, which is slower."
        warnings.warn(f"{message} {failure}", stacklevel=5)
    after = _reads(cost, program.method)
    after.drop_tallies(before)
    if after.is_complete:
        return _Kept(program, after, None)
    state = [(variable, native.read(variable)) for variable in program.variables]
    return _Kept(program, after, _Witness(x, state, value))


def _failure_to_compile(program: Program, run: Parcel) -> str | None:
    try:
        program.advance(run, 0, np.zeros(program.space.batch), 0)
    except Exception as error:
        return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
    return None


def _bits(cost: Cost, space: Space, x: Tensor) -> bytes:
    return ops.convert_to_numpy(_cost.value(cost, space, x)).tobytes()


def _reads(cost: Cost, method: Method[Any]) -> Reads:
    manifolds = [factor.manifold for factor in method.space.factors]
    return reads(cost, *manifolds) if native.compiles else Reads()


def _shelf(cost: Cost) -> dict[Any, _Kept]:
    owner = getattr(cost, "__self__", cost)
    if id(owner) not in _shelves:
        try:
            weakref.finalize(owner, _shelves.pop, id(owner), None)
        except TypeError:  # Nothing would tell when it is gone.
            return {}
    return _shelves.setdefault(id(owner), {})
