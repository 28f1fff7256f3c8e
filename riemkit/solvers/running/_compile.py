"""Compile one evaluation of a cost, or the whole loop.

Each result takes and returns NumPy arrays. Its first argument is the data that the manifolds and
the cost read now. It holds none of that, and so serves every problem with the same traces.
"""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np

from riemkit.backend import Binder, Tensor, native, ops
from riemkit.solvers import _loop
from riemkit.solvers._control import repeat
from riemkit.solvers._objective import Oracle, make_oracle
from riemkit.solvers._problem import require_gradient
from riemkit.solvers.methods._method import Method

# From the data of a problem to its oracle on tensors.
OracleBinder = Callable[[Any], Oracle]


class CompiledCost:
    """The derivatives of a traced cost. Each compiles on its first call.

    Attributes:
        is_tried: Whether it has had that call.
        failure: Why the call failed, if it did.
        has_hessian: False once its Hessian products have failed to compile.
        work: For each method and kind of manifold, the `Oracles.work` done from Python so far.
    """

    def __init__(self, bind: Binder) -> None:
        self.bind, self.is_tried, self.has_hessian = bind, False, True
        self.failure: str | None = None
        self.work: collections.Counter[Hashable] = collections.Counter()
        compiled = native.compile_for_numpy
        self.value_and_gradient = compiled(lambda data, x: require_gradient(*bind(data)[0](x)))
        self.hessian_product = compiled(lambda data, x, u: bind(data)[1](x, u))


def oracle_binder(bind_space: Binder, bind_cost: Binder, with_hessian: bool) -> OracleBinder:
    """The data is a pair: that of the space, and that of the cost."""

    def bind(data: Any) -> Oracle:
        first, second = bind_cost(data[1])
        second = second if with_hessian else None
        return make_oracle(bind_space(data[0]), lambda x: require_gradient(*first(x)), second)

    return bind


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
