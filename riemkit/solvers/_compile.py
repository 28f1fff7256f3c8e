"""Compile the loop, and keep it for later problems whose traces have the same keys.

Compiled code takes the data of the manifolds and of the cost as arguments, and holds none of it.
"""

import collections
import contextlib
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from keras import ops

from riemkit.backend import Binder, Tensor, native
from riemkit.backend.dtypes import as_tensor
from riemkit.solvers import _loop, _sampling
from riemkit.solvers._loop import Limits, LoopState
from riemkit.solvers._method import Method
from riemkit.solvers._problem import Problem, require_gradient
from riemkit.solvers._result import Report
from riemkit.solvers._space import Space
from riemkit.solvers._tree import ravel

T = TypeVar("T")
Raveled: TypeAlias = list[Tensor]

_CACHE_SIZE = 32  # A problem takes two entries: its `_Loop`, and that loop compiled with its cost.
_cache: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_cache_lock = threading.Lock()
_warned: weakref.WeakSet[Any] = weakref.WeakSet()  # The costs that could not be compiled.


_EVER_NEW = (
    "Each of the last costs had a graph of its own, and TensorFlow never frees compiled code. A "
    "cost is compiled when its graph is seen again."
)


class _Novelty:
    """Bounds the memory of a backend that keeps compiled code, where each cost is a new graph."""

    _MOST_IN_A_ROW = 8

    def __init__(self) -> None:
        self._in_a_row = 0
        self._declined: collections.deque[int] = collections.deque(maxlen=_CACHE_SIZE)

    def admits(self, graph: Hashable, is_compiled: bool) -> bool:
        """Whether to run this graph compiled."""
        self._in_a_row = 0 if is_compiled else self._in_a_row + 1
        if self._in_a_row <= self._MOST_IN_A_ROW or hash(graph) in self._declined:
            return True
        self._declined.append(hash(graph))
        return False


class _Loop:
    """The loop of one method on one space, for any cost. Each part compiles on its first call."""

    def __init__(self, method: Method[Any], bind_space: Binder, batch: tuple[int, ...]) -> None:
        self._method, self._bind_space, self.novelty = method, bind_space, _Novelty()
        # Each round writes the whole history of its chunk, so a large batch gets short chunks.
        self.max_chunk = int(np.clip(2**16 / max(1, math.prod(batch)), 16, 256))
        self.start = native.compile_constant(self._start)
        self.place = native.compile_constant(self._place)
        self.resume = native.compile_constant(self._resume)

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            """`function(space, *args)`, which takes the space's arrays in place of it."""
            return native.compile_constant(lambda arrays, *xs: function(bind_space(arrays), *xs))

        # The two halves of a round, and of a sample, for a cost that is called from Python.
        self._propose = compiled(self._proposal)
        self._update = compiled(self._updated)
        self._take_step = compiled(_sampling.take_step)
        self._pack_sample = compiled(_sampling.pack_sample)

    def compiled_chunk(self, bind_cost: Binder) -> Callable[..., tuple[Raveled, Report]]:
        """`eager_chunk` as one compiled loop, which takes the cost's arrays in place of it."""

        def chunk(cost_arrays: Any, space_arrays: Any, raveled: Raveled, counts: Tensor) -> Any:
            space, evaluate = self._bind_space(space_arrays), bind_cost(cost_arrays)
            state, history, limits = self._unpack_state(raveled, counts)

            def one_round(state: LoopState, history: Tensor) -> tuple[LoopState, Tensor]:
                with space.factorizing(state.point.x):
                    proposal = _loop.propose(self._method, space, state, limits)
                    evaluation = require_gradient(*evaluate(proposal.end))
                    return self._updated(space, state, history, limits, proposal, *evaluation)

            def is_active(state: LoopState, _: Tensor) -> Tensor:
                return _loop.is_active(state, limits)

            return _pack_state(space, *ops.while_loop(is_active, one_round, (state, history)))

        return native.compile_constant(chunk)

    def eager_chunk(
        self, problem: Problem, space_arrays: Any, raveled: Raveled, counts: Any
    ) -> tuple[Raveled, Report]:
        """Run rounds up to the limits `counts`, with the cost called from Python."""
        state, history, limits = self._unpack_state(raveled, ops.convert_to_tensor(counts))
        while _loop.is_active(state, limits):
            proposal = self._propose(space_arrays, state, limits)
            cost = problem.value_and_gradient(proposal.end)
            state, history = self._update(space_arrays, state, history, limits, proposal, *cost)
        return _pack_state(problem.unknowns.space, state, history)

    def compiled_sample(self, bind_cost: Binder) -> Callable[..., Tensor]:
        """`eager_sample` as one compiled function, which takes the cost's arrays in place of it."""

        def sample(cost_arrays: Any, space_arrays: Any, request: Tensor) -> Tensor:
            space = self._bind_space(space_arrays)
            end = _sampling.take_step(space, request)
            return _sampling.pack_sample(space, request, end, *bind_cost(cost_arrays)(end))

        return native.compile_constant(sample)

    def eager_sample(self, problem: Problem, space_arrays: Any, request: Tensor) -> Tensor:
        """One sample of a `Neighbourhood`, with the cost called from Python."""
        end = self._take_step(space_arrays, request)
        return self._pack_sample(space_arrays, request, end, *problem.value_and_gradient(end))

    def _place(self, space_arrays: Any, raveled: Raveled) -> tuple[Tensor, ...]:
        space, state = self._bind_space(space_arrays), self._unravel(raveled)
        x = state.best.x
        return x, space.generic_tangent(x), space.given_units(x), *_loop.least_units(space, state)

    def _resume(self, space_arrays: Any, raveled: Raveled, resumes: Tensor, x: Tensor) -> Raveled:
        space, state = self._bind_space(space_arrays), self._unravel(raveled)
        return ravel(_loop.resume(self._method, space, state, resumes, x))[0]

    def _start(self, space_arrays: Any, parts: Sequence[Tensor], tol: Tensor) -> Any:
        space = self._bind_space(space_arrays)
        x, is_on_manifold = space.join(*parts)
        raveled, self._unravel = ravel(_loop.init(self._method, space, x, tol))
        return raveled, x, is_on_manifold

    def _unpack_state(self, raveled: Raveled, counts: Tensor) -> tuple[LoopState, Tensor, Limits]:
        state, limits = self._unravel(raveled), Limits(*ops.unstack(counts[..., None]))
        return state, _loop.init_history(state, self.max_chunk + 1), limits

    def _proposal(self, space: Space, state: LoopState, limits: Limits) -> _loop.Proposal:
        with space.factorizing(state.point.x):
            return _loop.propose(self._method, space, state, limits)

    def _updated(
        self, space: Space, state: LoopState, history: Tensor, limits: Limits, *evaluated: Any
    ) -> tuple[LoopState, Tensor]:
        with space.factorizing(state.point.x, evaluated[0].end):
            state = _loop.update(self._method, space, state, limits, *evaluated)
        return state, _loop.update_history(history, state, limits)


def _pack_state(space: Space, state: LoopState, history: Tensor) -> tuple[Raveled, Report]:
    parts, iterations = space.split(state.best.x), state.progress.iterations
    return ravel(state)[0], Report(parts, state.status, iterations, state.scale.tol, history)


class Pace:
    """How many iterations of a loop fit in one chunk, as last measured."""

    iterations = 1


class _Program(NamedTuple):
    """A loop that is compiled with its cost, or the reason why it cannot be."""

    chunk: Callable[..., tuple[Raveled, Report]] | None
    sample: Callable[..., Tensor] | None
    failure: str | None
    pace: Pace


class Run:
    """One problem on its way to a minimum, in compiled code as far as its cost allows.

    Attributes:
        start: The vector of `x0`.
        parts: The arrays of the best point, as of the last call of `advance`.
        python_calls: How often the loop has called a cost that is not compiled.
        max_chunk: The most iterations that one call of `advance` may take.
        pace: Kept with the compiled code, so that a later run needs few calls.
    """

    def __init__(self, problem: Problem, method: Method[Any], tol: Tensor) -> None:
        unknowns = problem.unknowns
        self._batch = batch = unknowns.space.batch
        space = unknowns.space.trace(unknowns.parts, 2 + method.transported_count)
        key = None if space.key is None else (method, space.key)
        loop = _cached(key, lambda: _Loop(method, space.detach(), batch))
        self._state, x, is_on_manifold = loop.start(space.arrays, unknowns.parts, tol)
        if not is_on_manifold:
            unknowns.require_on_manifold()
        self.start, self.max_chunk, self.pace = x, loop.max_chunk, Pace()
        self.python_calls = 0

        def counted(point: Any) -> Tensor:
            self.python_calls += 1
            return problem.cost(point)

        self._chunk = functools.partial(loop.eager_chunk, Problem(counted, unknowns), space.arrays)
        self._sample = functools.partial(loop.eager_sample, problem, space.arrays)
        self._place = functools.partial(loop.place, space.arrays)
        self._resume, self._dtype = (
            functools.partial(loop.resume, space.arrays),
            unknowns.space.dtype,
        )
        if native.compiles:
            problem.check(x)
            if failure := self._compile(problem, x, loop, key, space.arrays):
                problem.check_derivative(x)  # It raises if the cost cannot run this way either.
                _warn_once(problem.cost, failure)
        else:
            problem.check_derivative(x)

    def advance(self, first: Any, pause: Any, max_iterations: int, tests_early: bool) -> Report:
        """Run each problem from its iteration `first` to its `pause`, or to its end."""
        limits = np.broadcast_arrays(first, pause, max_iterations, tests_early)
        counts = np.stack(limits).astype("int32")
        self._state, (self.parts, *numbers) = self._chunk(self._state, counts)
        return Report(self.parts, *(ops.convert_to_numpy(n)[..., 0] for n in numbers))

    def place(self) -> list[Any]:
        """With a row for each problem: its best point, a generic tangent, and three units."""
        count = math.prod(self._batch)
        return [ops.convert_to_numpy(a).reshape(count, -1) for a in self._place(self._state)]

    def sample(self, request: Any) -> Any:
        """Evaluate a request of a `Neighbourhood`, which has a row for each problem."""
        packed = self._sample(as_tensor(request.reshape(*self._batch, -1), self._dtype))
        return ops.convert_to_numpy(packed).reshape(len(request), -1)

    def resume(self, resumes: Any, x: Any) -> None:
        """Let the problems in `resumes` go on from their rows of `x`."""
        resumes, x = resumes.reshape(*self._batch, 1), x.reshape(*self._batch, -1)
        arguments = ops.convert_to_tensor(resumes), as_tensor(x.astype(self._dtype), self._dtype)
        self._state = self._resume(self._state, *arguments)

    def _compile(
        self, problem: Problem, x: Tensor, loop: _Loop, key: Hashable | None, space_arrays: Any
    ) -> str | None:
        """Switch to a loop that is compiled with the cost, or return why there is none."""
        try:
            cost = problem.trace(x)
        except Exception as error:
            return _first_line(error)

        program_key = None if key is None or cost.key is None else (key, cost.key)
        if native.keeps_compiled_code and not loop.novelty.admits(cost.key, program_key in _cache):
            return _EVER_NEW

        def build() -> _Program:
            try:
                chunk = loop.compiled_chunk(bind_cost := cost.detach())
                # XLA compiles on the first call, so make one that runs no round.
                idle = np.full((4, *self._batch), -1, "int32")
                chunk(cost.arrays, space_arrays, self._state, idle)
                native.release_memory()  # Before the cost needs its own.
            except Exception as error:
                return _Program(None, None, _first_line(error), Pace())
            return _Program(chunk, loop.compiled_sample(bind_cost), None, Pace())

        program = _cached(program_key, build)
        if program.chunk and program.sample:
            self._sample = functools.partial(program.sample, cost.arrays, space_arrays)
            self._chunk = functools.partial(program.chunk, cost.arrays, space_arrays)
        self.pace = program.pace
        return program.failure


def _cached(key: Hashable | None, build: Callable[[], T]) -> T:
    """`build()`, or its earlier result for `key`. The least recently used entries are dropped."""
    if key is None:
        return build()
    with _cache_lock:
        if key in _cache:
            _cache.move_to_end(key)
            return _cache[key]
    value = build()
    with _cache_lock:
        _cache[key] = value
        while len(_cache) > _CACHE_SIZE:
            _cache.popitem(last=False)
    return value


def _warn_once(cost: Any, failure: str) -> None:
    function = getattr(cost, "__func__", cost)  # A bound method is a new object each time.
    with contextlib.suppress(TypeError):  # Not every callable can be kept in a weak set.
        if function in _warned:
            return
        _warned.add(function)
    message = "minimize cannot compile this cost, and calls it from Python, which is slower."
    warnings.warn(f"{message} {failure}", stacklevel=4)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
