"""What the benchmarks share: contestants are warmed up, take turns, and are checked afterwards."""

import ctypes
import dataclasses
import gc
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import keras
from steps import device

Step = Callable[[], object]

WARM_UP = 3
TURN_SECONDS = 0.04
COLUMNS = f"{'median ms':>10}   {'quartiles':17}{'first s':>8}{'peak MB':>9}{'off by':>9}"


@dataclasses.dataclass
class Contestant:
    """Something to time.

    Attributes:
        prepare: Makes a gradient, untimed, and returns the timed step.
        is_sound: Whether the points have moved, and are still on their manifold.
        defect: How far the points are from their manifold now, where that is measured.
        peak: The most bytes that the warm-up added to the process: state, compiler, temporaries.
    """

    name: str
    prepare: Callable[[], Step]
    is_sound: Callable[[], bool]
    defect: Callable[[], float | None] = lambda: None
    seconds: list[float] = dataclasses.field(default_factory=list)
    peak: float = float("nan")

    def run(self) -> None:
        step = self.prepare()
        began = time.perf_counter()
        step()
        self.seconds.append(time.perf_counter() - began)

    def take_turn(self) -> None:
        """Step for a while, and keep the last time: the previous library's threads spin on."""
        kept, began = len(self.seconds), time.perf_counter()
        while time.perf_counter() - began < TURN_SECONDS:
            self.run()
        del self.seconds[kept:-1]

    def warm_up(self) -> None:
        before = reset_peak()
        for _ in range(WARM_UP):
            self.run()
        self.peak = resident("VmHWM") - before

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP:])

    def report(self) -> str:
        low, _, high = (1e3 * t for t in statistics.quantiles(self.seconds[WARM_UP:]))
        times = f"{1e3 * self.median:10.2f}   {f'{low:.2f} to {high:.2f}':17}"
        off = "" if (defect := self.defect()) is None else f"{defect:9.1e}"
        return f"  {self.name:30}{times}{self.seconds[0]:8.2f}{self.peak / 1e6:9.0f}{off}"


def race(subject: str, rounds: int, *contestants: Contestant) -> list[float]:
    """The median seconds of each. They take turns, so that a slow spell falls on all of them."""
    for contestant in contestants:
        contestant.warm_up()
    for _ in range(rounds):
        for contestant in contestants:
            contestant.take_turn()
    print(f"\n{subject}")
    for contestant in contestants:
        if not contestant.is_sound():
            raise SystemExit(f"{contestant.name}: the points did not move, or left the manifold.")
        print(contestant.report(), flush=True)
    return [contestant.median for contestant in contestants]


def heading() -> None:
    setting = f"{keras.backend.backend()} on {device()}, {os.cpu_count()} cores"
    print(f"\n{setting:32}{COLUMNS}")


def reset_peak() -> float:
    """Hand free memory back, and start the record anew from here. Linux alone allows it."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError, TypeError):
        return float("nan")
    return resident("VmRSS")


def resident(field: str) -> float:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * float(found[1]) if found else float("nan")
