"""What the benchmarks share: contestants are warmed up, take turns, and are checked afterwards."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
from numpy.typing import NDArray

WIDTH = 64
BATCH = 4096
WARM_UP = 3
MOST_GROWTH = 1.5

Array = NDArray[np.float32]


@dataclasses.dataclass
class Contestant:
    """`prepare` makes a gradient, untimed, and returns the timed step."""

    name: str
    start: Array
    prepare: Callable[[], Callable[[], object]]
    table: Callable[[], Array]
    seconds: list[float] = dataclasses.field(default_factory=list)

    def run(self) -> None:
        step = self.prepare()
        began = time.perf_counter()
        step()
        self.seconds.append(time.perf_counter() - began)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP:])

    def report(self) -> str:
        low, _, high = (1e3 * t for t in statistics.quantiles(self.seconds[WARM_UP:]))
        first = self.seconds[0]
        return f"{self.name:44}{1e3 * self.median:8.1f}   {low:6.1f} to {high:<6.1f}{first:8.2f}"

    def verify(self) -> None:
        table = self.table()
        if np.array_equal(table, self.start) or not (np.linalg.norm(table, axis=1) < 1).all():
            raise SystemExit(f"{self.name}: the points did not move, or left the ball.")


def noise(rows: int, seed: int, size: float = 1) -> Array:
    return np.random.default_rng(seed).normal(0, size, (rows, WIDTH)).astype(np.float32)


def race(rounds: int, *contestants: Contestant) -> float:
    """The first contestant's median time over the second's."""
    for _ in range(WARM_UP + rounds):
        for contestant in contestants:
            contestant.run()
    for contestant in contestants:
        contestant.verify()
        print(contestant.report(), flush=True)
    return contestants[0].median / contestants[1].median


def heading(subject: str) -> None:
    print(f"Keras {keras.version()} on {keras.backend.backend()}, {os.cpu_count()} cores\n")
    print(f"{subject:44}{'median ms':>9}   {'quartiles':15}{'first, s':>8}")
