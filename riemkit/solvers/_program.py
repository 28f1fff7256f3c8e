"""The loop of one method on one space, compiled as far as the cost allows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.solvers import _cost, _loop
from riemkit.solvers._arguments import members
from riemkit.solvers._cost import Cost
from riemkit.solvers._loop import Run
from riemkit.solvers._method import Method
from riemkit.solvers._stopping import Limits
from riemkit.solvers._trial import Move


class Leg(NamedTuple):
    """A run, and the cost and gradient norm at each iteration since it last left Python.

    A problem's later rows repeat its latest.
    """

    run: Run
    first: Tensor  # The iteration of the first row.
    rows: Tensor


class Program:
    """Functions that are compiled when first called.

    Attributes:
        cost: Set only while a run is under way, so that a kept program does not keep it alive.
        is_whole: Whether the cost is compiled with the rest, or called between two halves.
        pace: The iterations that fit between two returns to Python, as last measured.
    """

    def __init__(self, method: Method[Any], variables: Sequence[Variable] = ()) -> None:
        self.method, self.space, self.variables = method, method.space, variables
        self.cost: Cost | None = None
        self.is_whole = native.compiles
        self.pace = 1
        # Each round writes all rows, so a large batch gets few.
        self.longest_leg = max(16, 256 // math.isqrt(max(1, math.prod(self.space.batch))))
        self.begin = native.compile_constant(self._begin)
        self._whole = native.compile_constant(self._loop)
        self._depart = native.compile_constant(functools.partial(_loop.depart, method))
        self._arrive = native.compile_constant(self._recorded)

    def advance(self, run: Run, limits: Limits, first: Tensor) -> tuple[Leg, Sequence[Tensor]]:
        """Run from the iteration `first` to the pause. Also gives the parts of the best points."""
        if self.is_whole:
            values = [ops.stop_gradient(native.read(variable)) for variable in self.variables]
            return self._whole(run, limits, first, values)
        leg = self._new_leg(run, first)
        while ops.any(_loop.is_active(leg.run, limits)):
            leg = self._round(leg, limits, self._depart, self._arrive)
        return leg, self.space.manifold._split(leg.run.best.x)

    def _begin(self, parts: Sequence[Tensor]) -> tuple[Run, Tensor]:
        """A new run, and whether it starts on the manifold."""
        checks = [ops.all(members(*pair)) for pair in zip(self.space.factors, parts, strict=True)]
        return _loop.begin(self.method, self.space.joined(parts)), ops.all(ops.stack(checks))

    def _loop(
        self, run: Run, limits: Limits, first: Tensor, values: list[Tensor]
    ) -> tuple[Leg, Sequence[Tensor]]:
        depart = functools.partial(_loop.depart, self.method)
        # JAX would take the values of Keras's variables for constants.
        with keras.StatelessScope(list(zip(self.variables, values, strict=True))):
            (leg,) = ops.while_loop(
                lambda leg: ops.any(_loop.is_active(leg.run, limits)),
                lambda leg: (self._round(leg, limits, depart, self._recorded),),
                (self._new_leg(run, first),),
            )
        return leg, self.space.manifold._split(leg.run.best.x)

    def _round(
        self, leg: Leg, limits: Limits, depart: Callable[..., Move], arrive: Callable[..., Leg]
    ) -> Leg:
        assert self.cost is not None
        move = depart(leg.run, limits)
        return arrive(leg, limits, move, *_cost.value_and_gradient(self.cost, self.space, move.end))

    def _recorded(self, leg: Leg, limits: Limits, *arrival: Any) -> Leg:
        run = _loop.arrive(self.method, leg.run, limits, *arrival)
        ahead = ops.arange(leg.rows.shape[0], dtype="int32")[(..., *[None] * len(run.status.shape))]
        is_due = leg.first + ahead >= run.watch.iterations
        return Leg(run, leg.first, ops.where(is_due, _row(run), leg.rows))

    def _new_leg(self, run: Run, first: Tensor) -> Leg:
        row = _row(run)
        return Leg(run, first, ops.broadcast_to(row, (self.longest_leg + 1, *row.shape)))


def _row(run: Run) -> Tensor:
    return ops.concatenate([run.best.cost, run.best.norm], axis=-1)
