"""The loop of one method on one space, compiled as far as the cost allows."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.numerics._batches import expand_like
from riemkit.solvers import _cost, _loop
from riemkit.solvers._arguments import members
from riemkit.solvers._cost import Cost
from riemkit.solvers._loop import Run
from riemkit.solvers._method import Method
from riemkit.solvers._parcel import Parcel, layout_of, unwrapped, wrapped
from riemkit.solvers._stopping import Limits


class Leg(NamedTuple):
    """A stretch of a run between two returns to Python."""

    run: Run
    first: Tensor  # The iteration that it began at.
    # [iteration from the first, cost or gradient norm, problem]. Later rows repeat the latest.
    rows: Tensor


class Report(NamedTuple):
    """The end of a leg. Apart from the best points, these are arrays in the shape of the batch."""

    parts: Sequence[Tensor]
    status: Any
    iterations: Any
    tol: Any
    rows: Any


class Program:
    """Functions that are compiled when first called.

    Attributes:
        cost: Set only while a run is under way, so that a kept program does not keep it alive.
        variables: Keras's variables that the cost reads. JAX would take them for constants.
        is_whole: Whether the cost is compiled with the rest, or called between two halves.
        pace: The iterations that fit in a leg, as last measured.
    """

    def __init__(self, method: Method[Any]) -> None:
        self.method, self.space = method, method.space
        self.cost: Cost | None = None
        self.variables: Sequence[Variable] = ()
        self.is_whole = native.compiles
        self.pace = 1
        # Each round writes all rows, so a large batch gets few.
        self.longest_leg = int(np.clip(2**16 / max(1, math.prod(self.space.batch)), 16, 256))
        self.begin = native.compile_constant(self._begin)
        self._whole = native.compile_constant(self._leg)
        self._depart = native.compile_constant(functools.partial(_loop.depart, method))
        self._arrive = native.compile_constant(self._recorded)

    def advance(self, parcel: Parcel, first: int, pause: Any, most: int) -> tuple[Parcel, Report]:
        """Run each problem from the iteration `first` to its `pause`, of `most` in all."""
        counts = np.stack(np.broadcast_arrays(first, most, pause)).astype("int32")
        if self.is_whole:
            values = [ops.stop_gradient(native.read(variable)) for variable in self.variables]
            parcel, (parts, *numbers) = self._whole(parcel, counts, values)
        else:
            parcel, (parts, *numbers) = self._leg(parcel, ops.convert_to_tensor(counts), [])
        return parcel, Report(parts, *(ops.convert_to_numpy(n)[..., 0] for n in numbers))

    def _begin(self, parts: Sequence[Tensor], tol: Tensor) -> tuple[Parcel, Tensor]:
        """A new run, and whether it starts on the manifold."""
        checks = [ops.all(members(*pair)) for pair in zip(self.space.factors, parts, strict=True)]
        run = _loop.begin(self.method, self.space.joined(parts), tol)
        self._layout = layout_of(run)
        return wrapped(run), ops.all(ops.stack(checks))

    def _leg(self, parcel: Parcel, counts: Tensor, values: list[Tensor]) -> tuple[Parcel, Report]:
        run = unwrapped(parcel, self._layout)
        first, most, pause = ops.unstack(counts[..., None])
        limits, row = Limits(most, pause), _row(run)
        leg = Leg(run, first, ops.broadcast_to(row, (self.longest_leg + 1, *row.shape)))

        def goes_on(leg: Leg) -> Tensor:
            return ops.any(_loop.is_active(leg.run, limits))

        if self.is_whole:
            with keras.StatelessScope(list(zip(self.variables, values, strict=True))):
                (leg,) = ops.while_loop(goes_on, lambda leg: (self._round(leg, limits),), (leg,))
        else:
            while goes_on(leg):
                leg = self._round(leg, limits)
        run, parts = leg.run, self.space.manifold.unchecked().split(leg.run.best.x)
        return wrapped(run), Report(
            parts, run.status, run.watch.iterations, run.scale.tol, leg.rows
        )

    def _round(self, leg: Leg, limits: Limits) -> Leg:
        assert self.cost is not None
        depart = functools.partial(_loop.depart, self.method) if self.is_whole else self._depart
        arrive = self._recorded if self.is_whole else self._arrive
        move = depart(leg.run, limits)
        return arrive(leg, limits, move, *_cost.value_and_gradient(self.cost, self.space, move.end))

    def _recorded(self, leg: Leg, limits: Limits, *arrival: Any) -> Leg:
        run = _loop.arrive(self.method, leg.run, limits, *arrival)
        ahead = expand_like(ops.arange(self.longest_leg + 1, dtype="int32"), leg.rows)
        is_due = ahead >= run.watch.iterations - leg.first
        return leg._replace(run=run, rows=ops.where(is_due, _row(run), leg.rows))


def _row(run: Run) -> Tensor:
    return ops.stack([run.best.cost, run.best.norm])
