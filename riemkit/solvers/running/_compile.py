"""Compile the operations of a space, one evaluation of a cost, or the whole loop.

Each result takes and returns NumPy arrays. Its first argument is the data that the manifolds and
the cost read now. It holds none of that, and so serves every problem with the same traces.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np

from riemkit.backend import Binder, Tensor, native, ops
from riemkit.solvers import _loop
from riemkit.solvers._control import repeat
from riemkit.solvers._objective import Oracle, Point, Trial, make_oracle
from riemkit.solvers._problem import require_gradient
from riemkit.solvers._space import OPERATIONS, Space
from riemkit.solvers.methods._method import Method
from riemkit.solvers.running._cache import Novelty

# From the data of a problem to its oracle on tensors.
OracleBinder = Callable[[Any], Oracle]


class CompiledSpace:
    """The operations of a space of built-in manifolds. Each compiles on its first call."""

    def __init__(self, bind: Binder) -> None:
        def compiled(name: str) -> Callable[..., Any]:
            return native.compile_for_numpy(lambda data, *xs: getattr(bind(data), name)(*xs))

        self.bind, self.novelty = bind, Novelty()
        self._operations = {name: compiled(name) for name in OPERATIONS}

    def operations(self, data: Any) -> dict[str, Callable[..., Any]]:
        return {name: functools.partial(f, data) for name, f in self._operations.items()}


class CompiledCost:
    """The derivatives of a traced cost. Given a built-in space, a whole trial is one call.

    Attributes:
        is_tried: Whether it has had its first call, on which XLA compiles.
        failure: Why that call failed, if it did.
        has_hessian: False once its Hessian products have failed to compile.
        work: For each method, the evaluations that its runs have made from Python.
    """

    def __init__(self, bind: Binder, bind_space: Binder | None) -> None:
        self.bind, self._is_whole = bind, bind_space is not None
        self.failure: str | None = None
        self.is_tried, self.has_hessian = False, True
        self.work: collections.Counter[Hashable] = collections.Counter()
        if bind_space is None:
            first = lambda data, x: require_gradient(*bind(data[1])[0](x))  # noqa: E731
            second = lambda data, x, u: bind(data[1])[1](x, u)  # noqa: E731
        else:
            bind_oracle = oracle_binder(bind_space, bind, True)
            first = lambda data, rows: _pack(bind_oracle(data).evaluate(rows[0], rows[1:]))  # noqa: E731
            second = lambda data, *xs: bind_oracle(data).hessian(*xs)  # noqa: E731
        self._first, self._second = map(native.compile_for_numpy, (first, second))

    def oracle(self, space: Space, data: Any) -> Oracle:
        """The oracle on NumPy arrays, for the data of the space and that of the cost."""
        first, second = (functools.partial(f, data) for f in (self._first, self._second))
        if not self._is_whole:
            return make_oracle(space, first, second)
        return Oracle(
            space, lambda x, rows: _unpack(*first(np.concatenate([x[None], rows]))), second
        )


def oracle_binder(bind_space: Binder, bind_cost: Binder, with_hessian: bool) -> OracleBinder:
    def bind(data: Any) -> Oracle:
        first, second = bind_cost(data[1])
        second = second if with_hessian else None
        return make_oracle(bind_space(data[0]), lambda x: require_gradient(*first(x)), second)

    return bind


def _pack(trial: Trial) -> tuple[Tensor, Tensor]:
    """A trial as two arrays, as each argument and result adds to the time of a compiled call."""
    (x, cost, gradient, norm, egrad, sensitivity), step, change, tangents, slope, length2 = trial
    vectors = ops.concatenate([ops.stack([x, gradient, egrad, step, change]), tangents])
    return vectors, ops.stack([cost, norm, sensitivity, slope, length2])


def _unpack(vectors: Any, numbers: Any) -> Trial:
    cost, norm, sensitivity, slope, length2 = numbers
    point = Point(vectors[0], cost, vectors[1], norm, vectors[2], sensitivity)
    return Trial(point, vectors[3], vectors[4], vectors[5:], slope, length2)


class CompiledLoop:
    """The whole loop of a method, which runs a chunk of iterations in each call.

    Attributes:
        max_chunk: The most iterations in a chunk. A large batch gets short ones, for its log.
        pace: How many iterations fit in one chunk, as last measured.
    """

    def __init__(self, method: Method, bind: OracleBinder, batch: tuple[int, ...]) -> None:
        self._method, self._bind = method, bind
        self.max_chunk, self.pace = int(np.clip(2**16 / max(1, math.prod(batch)), 16, 256)), 1
        self._compiled = native.compile_for_numpy(self._chunk)

    def __call__(
        self, data: Any, state: _loop.State, count: int, max_iterations: int, is_watched: bool
    ) -> tuple[_loop.State, Any]:
        """The state after up to `count` iterations, and the `snapshot` after each."""
        limits = np.array([count, max_iterations, is_watched], "int32")
        self._structure = keras.tree.map_structure(lambda _: 0, state)
        state, log, taken = self._compiled(data, limits, *keras.tree.flatten(state))
        return state, log[:taken]

    def _chunk(self, data: Any, limits: Tensor, *leaves: Tensor) -> Any:
        oracle, state = self._bind(data), keras.tree.pack_sequence_as(self._structure, leaves)

        def goes_on(carry: tuple[_loop.State, Tensor, Tensor]) -> Tensor:
            return (carry[2] < limits[0]) & ops.any(_loop.is_descending(carry[0]))

        def once(carry: tuple[_loop.State, Tensor, Tensor]) -> tuple[_loop.State, Tensor, Tensor]:
            state, log, taken = carry
            state = _loop.iterate(self._method, oracle, state, limits[1])
            iterations, cost, norm = _loop.snapshot(state)
            row = ops.stack([ops.cast(iterations, oracle.space.dtype), cost, norm])
            return state, native.put_chunk(log, taken, row[None]), taken + 1

        log = native.full((self.max_chunk, 3, *state.best.cost.shape), 0, state.best.cost)
        state, log, taken = repeat(goes_on, once, (state, log, 0 * limits[0]))
        return _loop.finish(oracle, state, limits[2] > 0), log, taken
